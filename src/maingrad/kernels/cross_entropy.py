"""Cross-entropy and the labels' log-probabilities, over chunks of the head's logits."""

from collections.abc import Callable
from typing import Any

import torch

from maingrad.comm.autograd import Collective, apply
from maingrad.comm.group import Group
from maingrad.kernels.head import Head, Transform, head_sum, in_blocks, sweep
from maingrad.kernels.triton_support import runs_triton

IGNORED = -100

Observe = Callable[[slice, torch.Tensor, torch.Tensor, torch.Tensor], object]
"""Gets some tokens, their logits, their log-sum-exp and their targets' logits."""


def head_loss(
    hidden: torch.Tensor, head: Head, transform: Transform, targets: torch.Tensor, total: torch.Tensor
) -> torch.Tensor:
    """The summed cross-entropy, as `head_sum` gives it."""
    hidden, targets = hidden.reshape(-1, hidden.shape[-1]), targets.reshape(-1)
    counted, columns = _counted(targets, head), targets - head.first

    def summand(rows: slice, logits: torch.Tensor, upstream: torch.Tensor | None) -> torch.Tensor:
        normaliser, chosen = normalised(logits, columns[rows], transform, head.group)
        if upstream is not None:
            _kernels(logits)[1](logits, columns[rows], normaliser, counted[rows] * upstream, transform)
        return (normaliser - chosen) * counted[rows]

    return head_sum(hidden, head, summand, total)


def head_log_probs(
    hidden: torch.Tensor,
    head: Head,
    transform: Transform,
    targets: torch.Tensor,
    observe: Observe | None = None,
) -> torch.Tensor:
    """In FP32, with the shape of `targets`; 0 where one is ignored. Backward makes the logits again."""
    flat = hidden.reshape(-1, hidden.shape[-1])
    values: torch.Tensor = apply(
        _LogProbs, flat, head.weight, head.bias, head, transform, targets.reshape(-1), observe
    )
    return values.view(targets.shape)


class _LogProbs(Collective):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: Any
    ) -> torch.Tensor:
        head, transform, targets, observe = rest
        counted, columns = _counted(targets, head), targets - head.first
        normaliser, chosen = hidden.new_empty(2, len(hidden), dtype=torch.float32)

        def note(rows: slice, logits: torch.Tensor) -> None:
            normaliser[rows], chosen[rows] = normalised(logits, columns[rows], transform, head.group)
            if observe is not None:
                observe(rows, logits, normaliser[rows], chosen[rows])

        with torch.autocast(hidden.device.type, enabled=False):
            sweep(hidden, head, note)
        ctx.save_for_backward(hidden, normaliser, counted, columns)
        ctx.head, ctx.transform = head, transform
        return torch.where(counted != 0, (chosen - normaliser) * counted, 0)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, normaliser, counted, columns = ctx.saved_tensors
        factor = (-upstream * counted).where(counted != 0, 0)

        def overwrite(rows: slice, logits: torch.Tensor) -> None:
            _kernels(logits)[1](logits, columns[rows], normaliser[rows], factor[rows], ctx.transform)

        return *sweep(hidden, ctx.head, overwrite, ctx.needs_input_grad[:3]), *[None] * 4


def _counted(targets: torch.Tensor, head: Head) -> torch.Tensor:
    """Checking labels on a GPU would need a host sync, so one that is out of range makes the loss NaN."""
    real = targets != IGNORED
    return real.float().masked_fill_(real & ((targets < 0) | (targets >= head.vocabulary)), torch.nan)


def normalised(
    logits: torch.Tensor, columns: torch.Tensor, transform: Transform, group: Group
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's log-sum-exp and its target's logit, over all the group's shards of the vocabulary."""
    statistics = _kernels(logits)[0](logits, columns, transform)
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


def _locate(logits: torch.Tensor, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's target as a safe index, and whether it really lies in these columns."""
    index = columns.clamp(0, logits.shape[1] - 1)
    return index[:, None], (index == columns)[:, None]


def statistics(logits: torch.Tensor, columns: torch.Tensor, transform: Transform) -> torch.Tensor:
    """Two FP32 rows: each token's log-sum-exp, and its target's logit (0 if that is not in these columns)."""
    index, here = _locate(logits, columns)
    chosen = transform.of(logits.gather(1, index)).where(here, 0)[:, 0]
    tops, masses = [], []
    for (block,) in in_blocks(logits):
        values = transform.of(block)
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
    for block, target, minus_one, shift, scale in in_blocks(*by_token):
        values = transform.of(block)
        slope = None if transform.cap is None else transform.cap - values.square() / transform.cap
        values.sub_(shift).exp_().scatter_add_(1, target, minus_one).mul_(scale)
        block.copy_(values if slope is None else values.mul_(slope))
    return logits
