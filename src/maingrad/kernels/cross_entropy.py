"""The output head and cross-entropy, over chunks of tokens, so that the whole logits never exist."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from maingrad.comm.autograd import apply
from maingrad.comm.group import Group
from maingrad.kernels.linear import add_outer
from maingrad.kernels.matmul import add_product, aligned, fp32_product, product
from maingrad.kernels.sink import Sink
from maingrad.kernels.triton_support import runs_triton

IGNORED = -100

# How many logits a CPU thread handles at once, so that they stay in cache between passes.
_HOST_LOGITS = 2**17


class Transform(NamedTuple):
    """What a model does to its logits: ``scale * z``, or ``cap * tanh(scale * z)``."""

    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class Head:
    """A linear output layer. Under tensor parallel it holds the vocabulary's rows from `first` on."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    sink: Sink | None
    vocabulary: int
    emulate: bool
    group: Group
    first: int = 0


def head_loss(
    hidden: torch.Tensor, head: Head, transform: Transform, targets: torch.Tensor, total: torch.Tensor
) -> torch.Tensor:
    """Adds the summed loss to `total`, and returns a zero that stands for it in the autograd graph.

    With gradients on, all the work happens in backward: only there is the upstream gradient known, and the
    logits are then made once. So `total` has the loss only after backward.
    """
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
    inputs = (hidden, head.weight, head.bias)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        stand_in: torch.Tensor = apply(_HeadLoss, *inputs, head, transform, targets, total)
        return stand_in
    _run(hidden, head, transform, targets, total, None, (False, False, False))
    return total.new_zeros((), dtype=torch.float32)


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden)
        ctx.rest = rest
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        head, transform, targets, total = ctx.rest
        needs = ctx.needs_input_grad[:3]
        return *_run(ctx.saved_tensors[0], head, transform, targets, total, upstream, needs), *[None] * 4


def _run(
    hidden: torch.Tensor,
    head: Head,
    transform: Transform,
    targets: torch.Tensor,
    total: torch.Tensor,
    upstream: torch.Tensor | None,
    needs: tuple[bool, ...],
) -> tuple[torch.Tensor | None, ...]:
    width = len(head.weight)
    # Padded once, here, so that no GEMM has to copy the logits. The padding's logits are zero, and stay so.
    weight = aligned(head.weight.to(hidden.dtype), 0)
    weight = weight.float() if head.emulate else weight
    bias = None if head.bias is None else aligned(head.bias.to(hidden.dtype), 0)
    sink = head.sink if head.sink is not None and head.sink.open else None
    split = head.group.size > 1  # partial sums are then rounded only after the all-reduce
    d_hidden = hidden.new_empty(hidden.shape, dtype=torch.float32 if split else None) if needs[0] else None
    d_weight = torch.zeros_like(head.weight, dtype=torch.float32) if needs[1] and sink is None else None
    d_bias = weight.new_zeros(width, dtype=torch.float32) if needs[2] else None

    counted = (targets != IGNORED).float()
    # Checking labels on a GPU would need a host sync, so one that is out of range makes the loss NaN.
    counted.masked_fill_((targets != IGNORED) & ((targets < 0) | (targets >= head.vocabulary)), torch.nan)
    columns = targets - head.first
    statistics, differentiate = _kernels(hidden)
    size = chunk_rows(hidden.device, head.vocabulary // head.group.size)
    sums = []

    def chunk(rows: slice) -> None:
        """A function, so that its logits are freed before the next chunk's are made."""
        padded = product(hidden[rows], weight.t(), bias, emulate=head.emulate)
        logits = padded[:, :width]
        normaliser, chosen = _across(head.group, statistics(logits, columns[rows], transform))
        total.add_(((normaliser - chosen) * counted[rows]).sum(dtype=torch.float64))
        if upstream is None:
            return
        gradient = differentiate(logits, columns[rows], normaliser, counted[rows] * upstream, transform)
        if d_hidden is not None:
            d_hidden[rows] = (
                fp32_product(padded, weight) if split else product(padded, weight, emulate=head.emulate)
            )
            sums.append(head.group.all_reduce(d_hidden[rows]))
        if d_weight is not None:
            add_product(d_weight, gradient.t(), hidden[rows])
        elif needs[1] and sink is not None:
            add_outer(sink, gradient, hidden[rows])
        if d_bias is not None:
            d_bias.add_(gradient.sum(0, dtype=torch.float32))

    for start in range(0, len(hidden), size):
        chunk(slice(start, start + size))
    for work in sums:
        work.wait()
    return None if d_hidden is None else d_hidden.to(hidden.dtype), d_weight, d_bias


def chunk_rows(device: torch.device, vocabulary: int) -> int:
    """Every chunk reads and writes the head's whole gradient, so it needs enough rows to amortise that."""
    if device.type == "cuda":
        return 4096 if vocabulary <= 2**17 else 2048
    return 256 if vocabulary <= 2**16 else 128


def _across(group: Group, statistics: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Combines the log-sum-exp and the target's logit over the shards of the vocabulary."""
    if group.size == 1:
        return statistics[0], statistics[1]
    parts = statistics.new_empty(group.size, *statistics.shape)
    parts[group.rank] = statistics
    group.all_gather(parts.view(-1), range(0, parts.numel() + 1, statistics.numel())).wait()
    return parts[:, 0].logsumexp(0), parts[:, 1].sum(0)


def _kernels(like: torch.Tensor) -> tuple[Any, Any]:
    if runs_triton(like.device):
        from maingrad.kernels import triton_cross_entropy

        return triton_cross_entropy.statistics, triton_cross_entropy.differentiate
    return statistics, differentiate


def _transformed(logits: torch.Tensor, transform: Transform) -> torch.Tensor:
    """An FP32 copy."""
    values = logits.to(torch.float32, copy=True)
    if transform.scale != 1:
        values *= transform.scale
    return values if transform.cap is None else values.tanh_().mul_(transform.cap)


def _locate(logits: torch.Tensor, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's target as a safe index, and whether it really lies in these columns."""
    index = columns.clamp(0, logits.shape[1] - 1)
    return index[:, None], (index == columns)[:, None]


def statistics(logits: torch.Tensor, columns: torch.Tensor, transform: Transform) -> torch.Tensor:
    """Two FP32 rows: each token's log-sum-exp, and its target's logit (0 if that is not in these columns)."""
    index, here = _locate(logits, columns)
    chosen = _transformed(logits.gather(1, index), transform).where(here, 0)[:, 0]
    tops, masses = [], []
    for block in logits.split(_block_rows(logits)):
        values = _transformed(block, transform)
        tops.append(values.amax(1, keepdim=True))
        masses.append(values.sub_(tops[-1]).exp_().sum(1))
    return torch.stack([torch.cat(masses).log_() + torch.cat(tops)[:, 0], chosen])


def differentiate(
    logits: torch.Tensor,
    columns: torch.Tensor,
    normaliser: torch.Tensor,
    factor: torch.Tensor,
    transform: Transform,
) -> torch.Tensor:
    """Overwrites the logits with the gradient of ``sum(factor * loss)``, and returns them."""
    index, here = _locate(logits, columns)
    by_token = (logits, index, -here.float(), normaliser[:, None], (factor * transform.scale)[:, None])
    blocks = (tensor.split(_block_rows(logits)) for tensor in by_token)
    for block, target, minus_one, shift, scale in zip(*blocks, strict=True):
        values = _transformed(block, transform)
        slope = None if transform.cap is None else transform.cap - values.square() / transform.cap
        values.sub_(shift).exp_().scatter_add_(1, target, minus_one).mul_(scale)
        block.copy_(values if slope is None else values.mul_(slope))
    return logits


def _block_rows(logits: torch.Tensor) -> int:
    threads = torch.get_num_threads()
    return len(logits) if logits.is_cuda else threads * max(_HOST_LOGITS // logits.shape[1], 1)
