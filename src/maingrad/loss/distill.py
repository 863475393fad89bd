"""Distillation. The teacher keeps its head's inputs, and both sides' logits are made chunk by chunk."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import apply
from maingrad.comm.group import Group
from maingrad.errors import MaingradError
from maingrad.kernels.cross_entropy import IGNORED
from maingrad.kernels.divergence import divergence
from maingrad.kernels.head import Summand, chunk_rows, head_sum
from maingrad.kernels.matmul import product
from maingrad.loss.tokens import Tokens


class Teaching:
    """Collects the teacher's `Tokens`, so that they outlast its forward."""

    def __init__(self, *, copies: bool) -> None:
        """`copies` says that the head's weights are freed after a forward, as under ZeRO 3."""
        self._copies = copies
        self._kept: dict[str, Any] = {}

    def __call__(self, tokens: Tokens) -> Tokens:
        if tokens.head is None or not self._copies:
            return tokens
        if not self._kept:
            weight, bias = tokens.head.weight, tokens.head.bias
            self._kept = {"weight": weight.clone(), "bias": None if bias is None else bias.clone()}
        return replace(tokens, head=replace(tokens.head, **self._kept))


@dataclass(frozen=True)
class Distillation:
    """An Engine's `token_loss_fn`, for micro-batches whose `extras` are the teacher's `Tokens`."""

    beta: float
    """0 is the forward KL divergence, 1 the reverse, and 0.5 Jensen-Shannon's."""
    temperature: float

    def loss(self, student: Tokens, teacher: Any, total: torch.Tensor) -> torch.Tensor:
        if not isinstance(teacher, Tokens) or len(teacher.targets) != len(student.targets):
            raise MaingradError("the teacher has not read this micro-batch on the student's layout")
        if teacher.vocabulary != student.vocabulary:
            raise MaingradError(
                f"the teacher has {teacher.vocabulary} logits and the student {student.vocabulary}: "
                "distillation needs one vocabulary"
            )
        summand = self._summand(student, teacher)
        if student.head is not None:
            return head_sum(student.inputs, student.head, summand, total)
        value: torch.Tensor = apply(_OfLogits, student.inputs, summand)
        return value

    def _summand(self, student: Tokens, teacher: Tokens) -> Summand:
        transforms = (
            student.transform.times(1 / self.temperature),
            teacher.transform.times(1 / self.temperature),
        )
        group, first = (Group(), 0) if student.head is None else (student.head.group, student.head.first)
        counted, head = (student.targets != IGNORED).float(), teacher.head
        operands: list[Any] = []

        def teacher_logits(rows: slice, width: int) -> torch.Tensor:
            """The student's columns of them."""
            logits = teacher.inputs[rows]
            if head is not None:
                operands[:] = weight, bias = operands or head.operands(logits.dtype)
                logits = product(logits, weight.t(), bias, emulate=head.emulate)[:, : len(head.weight)]
                if head.group.size == group.size:  # one vocabulary is always cut in the same places
                    return logits
                logits = F.pad(logits, (head.first, head.vocabulary - head.first - len(head.weight)))
                head.group.all_reduce(logits).wait()
            return logits[:, first : first + width].contiguous()

        def summand(rows: slice, logits: torch.Tensor, upstream: torch.Tensor | None) -> torch.Tensor:
            factor = None if upstream is None else counted[rows] * upstream
            both = logits, teacher_logits(rows, logits.shape[1])
            return divergence(both, transforms, self.beta, group, factor) * counted[rows]

        return summand


class _OfLogits(torch.autograd.Function):
    """For a student that has made its whole logits."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, summand: Summand) -> torch.Tensor:
        ctx.gradient = gradient = logits.to(torch.float32, copy=True)
        size, one = chunk_rows(logits.device, logits.shape[1]), gradient.new_ones(())
        chunks = [slice(start, start + size) for start in range(0, len(logits), size)]
        return torch.cat([summand(rows, gradient[rows], one) for rows in chunks]).sum()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.gradient * upstream, None
