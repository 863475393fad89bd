"""The generalised Jensen-Shannon divergence between a student's and a teacher's logits, and its gradient.

With s, t and m the log-probabilities of the student, the teacher and their mixture, a token's loss is
``beta * KL(t, m) + (1 - beta) * KL(s, m)``. At beta 0 it is ``KL(t, s)``, and at beta 1 ``KL(s, t)``.
"""

import math
from typing import Any, NamedTuple

import torch

from maingrad.comm.group import Group
from maingrad.kernels.cross_entropy import normalised
from maingrad.kernels.head import Transform, in_blocks
from maingrad.kernels.triton_support import runs_triton


class Pair(NamedTuple):
    """The same tokens and the same shard of the vocabulary on both sides, the student's first."""

    logits: tuple[torch.Tensor, torch.Tensor]
    transforms: tuple[Transform, Transform]
    normalisers: torch.Tensor
    beta: float


def divergence(
    logits: tuple[torch.Tensor, torch.Tensor],
    transforms: tuple[Transform, Transform],
    beta: float,
    group: Group,
    factor: torch.Tensor | None,
) -> torch.Tensor:
    """Each token's loss. With `factor`, the student's logits become ``sum(factor * loss)``'s gradient."""
    nowhere = logits[0].new_zeros(len(logits[0]), dtype=torch.long)
    normalisers = [normalised(z, nowhere, how, group)[0] for z, how in zip(logits, transforms, strict=True)]
    pair = Pair(logits, transforms, torch.stack(normalisers), beta)
    kernels: Any = (sums, differentiate)
    if runs_triton(logits[0].device):
        from maingrad.kernels import triton_divergence

        kernels = (triton_divergence.sums, triton_divergence.differentiate)
    both: torch.Tensor = kernels[0](pair)
    group.all_reduce(both).wait()
    of_teacher, of_student = (1.0, 0.0) if beta == 0 else (0.0, 1.0) if beta == 1 else (beta, 1 - beta)
    if factor is not None:
        kernels[1](pair, both[1], factor * ((of_student or 1.0) * transforms[0].scale))
    return of_teacher * both[0] + of_student * both[1]


def _log_probs(pair: Pair, student: torch.Tensor, teacher: torch.Tensor, shifts: torch.Tensor) -> Any:
    s, t = (
        pair.transforms[0].of(student).sub_(shifts[:, :1]),
        pair.transforms[1].of(teacher).sub_(shifts[:, 1:]),
    )
    if pair.beta in (0, 1):
        return s, t, t if pair.beta else s
    return s, t, torch.logaddexp(s + math.log1p(-pair.beta), t + math.log(pair.beta))


def sums(pair: Pair) -> torch.Tensor:
    """Two FP32 rows: this shard's part of KL(t, m), and of KL(s, m)."""
    parts = []
    for blocks in in_blocks(*pair.logits, pair.normalisers.t()):
        s, t, m = _log_probs(pair, *blocks)
        parts.append(torch.stack([(one - m).mul_(one.exp()).sum(1) for one in (t, s)]))
    return torch.cat(parts, 1)


def differentiate(pair: Pair, centre: torch.Tensor, factor: torch.Tensor) -> None:
    """`centre` is the whole KL(s, m)."""
    cap = pair.transforms[0].cap
    for *blocks, mean, scale in in_blocks(
        *pair.logits, pair.normalisers.t(), centre[:, None], factor[:, None]
    ):
        s, t, m = _log_probs(pair, *blocks)
        gradient = (s - m).sub_(mean).mul_(s.exp()) if pair.beta else s.exp().sub_(t.exp())
        if cap is not None:
            gradient *= cap - pair.transforms[0].of(blocks[0]).square_() / cap
        blocks[0].copy_(gradient.mul_(scale))
