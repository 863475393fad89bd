"""The GPU path of `adamw`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from maingrad.kernels.masters import Remainder

_BLOCK = 2048


@triton.jit  # type: ignore[untyped-decorator]
def _adamw(
    masters: tl.tensor,
    rounded_up: tl.tensor,
    grads: tl.tensor,
    exp_avgs: tl.tensor,
    exp_avg_sqs: tl.tensor,
    weights: tl.tensor,
    divisor: tl.tensor,
    count: tl.tensor,
    shrink: tl.tensor,
    rest1: tl.tensor,
    beta2: tl.tensor,
    rest2: tl.tensor,
    eps: tl.tensor,
    step_size: tl.tensor,
    correction: tl.tensor,
    HAS_WEIGHT: tl.constexpr,
    COMPACT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With COMPACT, `masters` and `rounded_up` are the two parts of a `Remainder`."""
    # Rows of 8, each with one byte of `rounded_up`.
    row = tl.program_id(0).to(tl.int64) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
    place = tl.arange(0, 8)[None, :]
    at = row[:, None] * 8 + place
    scale = tl.load(divisor)
    live_rows = row < tl.where(scale == scale, count // 8, 0)
    live = live_rows[:, None]
    master = tl.load(masters + at, mask=live, other=0)
    if HAS_WEIGHT:
        weight = tl.load(weights + at, mask=live, other=0.0)
        if COMPACT:
            up = (tl.load(rounded_up + row, mask=live_rows, other=0).to(tl.int32)[:, None] >> place) & 1
            high = weight.to(tl.int16, bitcast=True).to(tl.int32)
            joined = ((high - up) << 16) | (master.to(tl.int32) & 0xFFFF)
            master = tl.where((high & 0x7FFF) == 0, high << 16, joined).to(tl.float32, bitcast=True)
        upcast = weight.to(tl.float32)
        master = tl.where(_rounded(master, weights).to(tl.float32) == upcast, master, upcast)
    grad = tl.load(grads + at, mask=live, other=0.0) / scale
    exp_avg = tl.load(exp_avgs + at, mask=live, other=0.0)
    exp_avg += rest1 * (grad - exp_avg)
    exp_avg_sq = beta2 * tl.load(exp_avg_sqs + at, mask=live, other=0.0) + rest2 * grad * grad
    master = master * shrink - step_size * exp_avg / (tl.sqrt(exp_avg_sq) / correction + eps)
    tl.debug_barrier()  # another thread may store an element than the one that loaded it
    tl.store(exp_avgs + at, exp_avg, mask=live)
    tl.store(exp_avg_sqs + at, exp_avg_sq, mask=live)
    if HAS_WEIGHT:
        weight = _rounded(master, weights)
        tl.store(weights + at, weight, mask=live)
    if COMPACT:
        bits = master.to(tl.int32, bitcast=True)
        up = (weight.to(tl.int16, bitcast=True).to(tl.int32) != (bits >> 16)).to(tl.int32)
        tl.store(masters + at, bits.to(tl.int16), mask=live)
        tl.store(rounded_up + row, tl.sum(up << place, axis=1).to(tl.uint8), mask=live_rows)
    else:
        tl.store(masters + at, master, mask=live)


@triton.jit  # type: ignore[untyped-decorator]
def _rounded(master: tl.tensor, weights: tl.tensor) -> tl.tensor:
    if weights.dtype.element_ty == tl.bfloat16:
        # To nearest even by hand: the interpreter's cast truncates, and the result must equal torch's.
        bits = master.to(tl.uint32, bitcast=True)
        bits = tl.where(master == master, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        rounded = (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = master.to(weights.dtype.element_ty)
    return rounded


def adamw(tensors: Sequence[Any], settings: Sequence[float], divisor: torch.Tensor) -> None:
    """Takes an `AdamRange` and `AdamSettings`."""
    master, count, weight = tensors[0], len(tensors[1]), tensors[4]
    lr, beta1, beta2, eps, weight_decay, step = settings
    _adamw[(triton.cdiv(count, _BLOCK),)](
        *((master.low, master.rounded_up) if isinstance(master, Remainder) else (master, master)),
        *tensors[1:4],
        master if weight is None else weight,
        divisor,
        count,
        shrink=1 - lr * weight_decay,
        rest1=1 - beta1,
        beta2=beta2,
        rest2=1 - beta2,
        eps=eps,
        step_size=lr / (1 - beta1**step),
        correction=math.sqrt(1 - beta2**step),
        HAS_WEIGHT=weight is not None,
        COMPACT=isinstance(master, Remainder),
        BLOCK=_BLOCK,
        num_warps=8,
    )
