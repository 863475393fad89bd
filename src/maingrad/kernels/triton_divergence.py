"""`sums` and `differentiate` of the divergence. The two sides' rows may have different strides."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from maingrad.kernels.triton_cross_entropy import row_settings, transformed


@triton.jit  # type: ignore[untyped-decorator]
def _divergence(
    student: tl.tensor,
    teacher: tl.tensor,
    normalisers: tl.tensor,
    totals: tl.tensor,
    factors: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_cap: tl.tensor,
    log_beta: tl.tensor,
    log_rest: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TEACHER_STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    END: tl.constexpr,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """END is beta if that is 0 or 1. With GRADIENT it reads each token's centre from `totals`."""
    token = tl.program_id(0).to(tl.int64)
    of_teacher = tl.zeros((), tl.float32)
    of_student = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        place = student + token * STRIDE + at
        values = transformed(tl.load(place, mask=at < STRIDE, other=0.0), scale, cap, CAPPED)
        raw = tl.load(teacher + token * TEACHER_STRIDE + at, mask=at < WIDTH, other=0.0)
        t = transformed(raw, teacher_scale, teacher_cap, TEACHER_CAPPED) - tl.load(
            normalisers + tokens + token
        )
        s = tl.where(at < WIDTH, values - tl.load(normalisers + token), 0.0)
        t = tl.where(at < WIDTH, t, 0.0)
        if END == 0:
            m = s
        elif END == 1:
            m = t
        else:
            top = tl.maximum(s + log_rest, t + log_beta)
            m = top + tl.log(tl.exp(s + log_rest - top) + tl.exp(t + log_beta - top))
        p, q = tl.where(at < WIDTH, tl.exp(s), 0.0), tl.where(at < WIDTH, tl.exp(t), 0.0)
        if GRADIENT:
            gradient = p - q if END == 0 else p * (s - m - tl.load(totals + token))
            gradient *= tl.load(factors + token)
            if CAPPED:
                gradient *= cap - values * values / cap
            tl.store(place, gradient.to(student.dtype.element_ty), mask=at < STRIDE)
        else:
            of_teacher += tl.sum(q * (t - m), 0)
            of_student += tl.sum(p * (s - m), 0)
    if not GRADIENT:
        tl.store(totals + token, of_teacher)
        tl.store(totals + tokens + token, of_student)


def _launch(pair: Any, totals: torch.Tensor, factor: torch.Tensor | None) -> None:
    (student, teacher), (_, (scale, cap)), beta = pair.logits, pair.transforms, pair.beta
    mixed = 0 < beta < 1
    _divergence[(len(student),)](
        student,
        teacher,
        pair.normalisers,
        totals,
        totals if factor is None else factor,
        len(student),
        teacher_scale=float(scale),
        teacher_cap=float(cap or 1.0),
        log_beta=math.log(beta) if mixed else 0.0,
        log_rest=math.log1p(-beta) if mixed else 0.0,
        TEACHER_STRIDE=teacher.stride(0),
        TEACHER_CAPPED=cap is not None,
        END=-1 if mixed else int(beta),
        GRADIENT=factor is not None,
        **row_settings(student, pair.transforms[0], most=2048),
    )


def sums(pair: Any) -> torch.Tensor:
    totals = torch.empty_like(pair.normalisers)
    _launch(pair, totals, None)
    return totals


def differentiate(pair: Any, centre: torch.Tensor, factor: torch.Tensor) -> None:
    _launch(pair, centre, factor)
