"""The output head over chunks of tokens, forward and backward, so that the whole logits never exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from maingrad.comm.autograd import apply
from maingrad.comm.group import Group
from maingrad.kernels.linear import add_outer
from maingrad.kernels.matmul import add_product, aligned, fp32_product, product
from maingrad.kernels.sink import Sink

# How many logits a CPU thread handles at once, so that they stay in cache between passes.
_HOST_LOGITS = 2**17

Visit = Callable[[slice, torch.Tensor], object]
"""Gets some tokens and their logits. In backward it overwrites those with their gradient."""
Summand = Callable[[slice, torch.Tensor, torch.Tensor | None], torch.Tensor]
"""A `Visit` that returns each token's loss. In backward it also gets the sum's upstream gradient."""


class Transform(NamedTuple):
    """What a model does to its logits: ``scale * z``, or ``cap * tanh(scale * z)``."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Transform":
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def of(self, logits: torch.Tensor) -> torch.Tensor:
        """An FP32 copy."""
        values = logits.to(torch.float32, copy=True)
        if self.scale != 1:
            values *= self.scale
        return values if self.cap is None else values.tanh_().mul_(self.cap)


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

    def operands(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Padded once, so that no GEMM has to copy the logits. The padding's logits are zero, and stay so."""
        weight = aligned(self.weight.to(dtype), 0)
        bias = None if self.bias is None else aligned(self.bias.to(dtype), 0)
        return weight.float() if self.emulate else weight, bias


def head_sum(hidden: torch.Tensor, head: Head, summand: Summand, total: torch.Tensor) -> torch.Tensor:
    """Adds the tokens' losses to `total`, and returns a zero that stands for their sum in the autograd graph.

    With gradients on, all the work happens in backward: only there is the upstream gradient known, and the
    logits are then made once. So `total` has the loss only after backward.
    """

    def adding(upstream: torch.Tensor | None) -> Visit:
        return lambda rows, logits: total.add_(summand(rows, logits, upstream).sum(dtype=torch.float64))

    inputs = (hidden, head.weight, head.bias)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs):
        stand_in: torch.Tensor = apply(_HeadSum, *inputs, head, adding)
        return stand_in
    sweep(hidden, head, adding(None))
    return total.new_zeros((), dtype=torch.float32)


class _HeadSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *rest: Any
    ) -> torch.Tensor:
        ctx.save_for_backward(hidden)
        ctx.rest = rest
        return hidden.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        head, adding = ctx.rest
        return *sweep(ctx.saved_tensors[0], head, adding(upstream), ctx.needs_input_grad[:3]), None, None


def sweep(
    hidden: torch.Tensor, head: Head, visit: Visit, needs: Sequence[bool] = (False, False, False)
) -> tuple[torch.Tensor | None, ...]:
    """Returns the gradients of the input, the weight and the bias, as far as backward `needs` them."""
    width = len(head.weight)
    weight, bias = head.operands(hidden.dtype)
    sink = head.sink if head.sink is not None and head.sink.open else None
    split = head.group.size > 1  # partial sums are then rounded only after the all-reduce
    d_hidden = hidden.new_empty(hidden.shape, dtype=torch.float32 if split else None) if needs[0] else None
    d_weight = torch.zeros_like(head.weight, dtype=torch.float32) if needs[1] and sink is None else None
    d_bias = weight.new_zeros(width, dtype=torch.float32) if needs[2] else None
    size = chunk_rows(hidden.device, head.vocabulary // head.group.size)
    sums = []

    def chunk(rows: slice) -> None:
        """A function, so that its logits are freed before the next chunk's are made."""
        padded = product(hidden[rows], weight.t(), bias, emulate=head.emulate)
        visit(rows, gradient := padded[:, :width])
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


def in_blocks(logits: torch.Tensor, *by_token: torch.Tensor) -> "zip[tuple[torch.Tensor, ...]]":
    """Runs of tokens, for elementwise work."""
    threads = torch.get_num_threads()
    rows = len(logits) if logits.is_cuda else threads * max(_HOST_LOGITS // logits.shape[1], 1)
    return zip(*(tensor.split(rows) for tensor in (logits, *by_token)), strict=True)
