"""`statistics`, `differentiate` and `moments` of the fused cross-entropy, one program per token.

A row has WIDTH logits, then zeros up to STRIDE. Only masks at that aligned end allow wide loads and stores.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_ScaleAndCap = tuple[float, float | None]


@triton.jit  # type: ignore[untyped-decorator]
def transformed(raw: tl.tensor, scale: tl.tensor, cap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    values = raw.to(tl.float32) * scale
    if CAPPED:
        # tanh from exp, which Triton's interpreter has too. Near zero that cancels, so a series is used.
        decay = tl.exp(-2.0 * tl.abs(values))
        far = tl.where(values < 0, -1.0, 1.0) * (1.0 - decay) / (1.0 + decay)
        square = values * values
        near = values * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * (17.0 / 315.0))))
        values = cap * tl.where(square < 0.02, near, far)
    return values


@triton.jit  # type: ignore[untyped-decorator]
def _statistics(
    logits: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * STRIDE
    top = tl.full((), float("-inf"), tl.float32)
    mass = tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = transformed(tl.load(row + at, mask=at < STRIDE, other=0.0), scale, cap, CAPPED)
        values = tl.where(at < WIDTH, values, float("-inf"))
        higher = tl.maximum(top, tl.max(values, 0))
        mass = mass * tl.exp(top - higher) + tl.sum(tl.exp(values - higher), 0)
        top = higher
    column = tl.load(columns + token)
    raw = tl.load(row + column, mask=(column >= 0) & (column < WIDTH), other=0.0)
    tl.store(out + token, top + tl.log(mass))
    tl.store(out + tokens + token, transformed(raw, scale, cap, CAPPED))


@triton.jit  # type: ignore[untyped-decorator]
def _differentiate(
    logits: tl.tensor,
    columns: tl.tensor,
    normalisers: tl.tensor,
    factors: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = logits + token * STRIDE + at
    values = transformed(tl.load(place, mask=at < STRIDE, other=0.0), scale, cap, CAPPED)
    gradient = tl.exp(values - tl.load(normalisers + token))
    gradient -= tl.where(at == tl.load(columns + token), 1.0, 0.0)
    gradient *= tl.load(factors + token) * scale
    if CAPPED:
        gradient *= cap - values * values / cap
    gradient = tl.where(at < WIDTH, gradient, 0.0)
    tl.store(place, gradient.to(logits.dtype.element_ty), mask=at < STRIDE)


@triton.jit  # type: ignore[untyped-decorator]
def _moments(
    logits: tl.tensor,
    columns: tl.tensor,
    normalisers: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * STRIDE
    column, target, shift = tl.load(columns + token), tl.load(chosen + token), tl.load(normalisers + token)
    entropy, squares = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    total, rivals = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = transformed(tl.load(row + at, mask=at < STRIDE, other=0.0), scale, cap, CAPPED)
        shares = tl.where(at < WIDTH, tl.exp(values - shift), 0.0)
        entropy += tl.sum(shares * (shift - values), 0)
        squares += tl.sum(shares * shares, 0)
        total += tl.sum(tl.where(at < WIDTH, values, 0.0), 0)
        beats = tl.where(at < column, values >= target, values > target) & (at != column) & (at < WIDTH)
        rivals += tl.sum(tl.where(beats, 1.0, 0.0), 0)
    tl.store(out + token, entropy)
    tl.store(out + tokens + token, squares)
    tl.store(out + 2 * tokens + token, total)
    tl.store(out + 3 * tokens + token, rivals)


def row_settings(logits: torch.Tensor, transform: _ScaleAndCap, most: int = 8192) -> dict[str, Any]:
    width, (scale, cap) = logits.shape[1], transform
    return {
        "scale": float(scale),
        "cap": float(cap or 1.0),
        "WIDTH": width,
        "STRIDE": logits.stride(0),
        "CAPPED": cap is not None,
        "BLOCK": min(most, triton.next_power_of_2(width)),
        "num_warps": 8,
    }


def statistics(logits: torch.Tensor, columns: torch.Tensor, transform: _ScaleAndCap) -> torch.Tensor:
    out = logits.new_empty(2, len(logits), dtype=torch.float32)
    _statistics[(len(logits),)](logits, columns, out, len(logits), **row_settings(logits, transform))
    return out


def differentiate(
    logits: torch.Tensor,
    columns: torch.Tensor,
    normaliser: torch.Tensor,
    factor: torch.Tensor,
    transform: _ScaleAndCap,
) -> torch.Tensor:
    settings = row_settings(logits, transform)
    grid = (len(logits), triton.cdiv(logits.shape[1], settings["BLOCK"]))
    _differentiate[grid](logits, columns, normaliser, factor, **settings)
    return logits


def moments(
    logits: torch.Tensor,
    columns: torch.Tensor,
    normaliser: torch.Tensor,
    chosen: torch.Tensor,
    transform: _ScaleAndCap,
) -> torch.Tensor:
    out, tokens = logits.new_empty(4, len(logits), dtype=torch.float32), len(logits)
    _moments[(tokens,)](logits, columns, normaliser, chosen, out, tokens, **row_settings(logits, transform))
    return out
