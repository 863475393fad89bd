"""The GPU path of `grouped`. Each program reads `ends` itself, so the host never needs the experts' loads."""

from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _multiply(
    result: tl.tensor,
    rows: tl.tensor,
    matrices: tl.tensor,
    bias: tl.tensor,
    ends: tl.tensor,
    rows_m: tl.tensor,
    rows_k: tl.tensor,
    matrices_e: tl.tensor,
    matrices_k: tl.tensor,
    matrices_n: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BIASED: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Expert e's tiles of rows are numbered from ``start // BLOCK_M + e``, which leaves room for them all."""
    tile, column = _tile(tl.cdiv(N, BLOCK_N))
    numbers = tl.arange(0, PADDED_EXPERTS)
    real = numbers < EXPERTS - 1
    following = tl.load(ends + numbers, mask=real, other=0) // BLOCK_M + numbers + 1
    expert = tl.sum((real & (following <= tile)).to(tl.int32), axis=0)
    start, stop = _span(ends, expert)
    start += (tile - start // BLOCK_M - expert) * BLOCK_M
    if start < stop:
        m, n, k = _indices(start, BLOCK_M), _indices(column * BLOCK_N, BLOCK_N), _indices(0, BLOCK_K)
        in_m, in_n = m[:, None] < stop, n[None, :] < N
        left = rows + m[:, None] * rows_m + k[None, :] * rows_k
        right = (
            matrices + expert.to(tl.int64) * matrices_e + k[:, None] * matrices_k + n[None, :] * matrices_n
        )
        total = _dots(left, right, rows_k, matrices_k, in_m, in_n, K, PRECISION, BLOCK_M, BLOCK_N, BLOCK_K)
        if BIASED:
            total += tl.load(bias + expert.to(tl.int64) * N + n[None, :], mask=in_n, other=0.0).to(tl.float32)
        tl.store(result + m[:, None] * N + n[None, :], total.to(result.dtype.element_ty), mask=in_m & in_n)


# One binary both adds and overwrites: a CUDA graph's capture is the first call that adds.
@triton.jit(do_not_specialize=["overwrite"])  # type: ignore[untyped-decorator]
def _write_outers(
    target: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    left_k: tl.tensor,
    left_m: tl.tensor,
    right_k: tl.tensor,
    right_n: tl.tensor,
    overwrite: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One program sums a tile over all of its expert's rows, so every run gives the same bits."""
    tile, column = _tile(tl.cdiv(N, BLOCK_N))
    expert = tl.program_id(1)
    start, stop = _span(ends, expert)
    if (start < stop) | (overwrite != 0):
        m, n = _indices(tile * BLOCK_M, BLOCK_M), _indices(column * BLOCK_N, BLOCK_N)
        k, in_m, in_n = _indices(start, BLOCK_K), m[:, None] < M, n[None, :] < N
        lefts = left + m[:, None] * left_m + k[None, :] * left_k
        rights = right + k[:, None] * right_k + n[None, :] * right_n
        depth = stop - start
        total = _dots(lefts, rights, left_k, right_k, in_m, in_n, depth, PRECISION, BLOCK_M, BLOCK_N, BLOCK_K)
        places = target + (expert.to(tl.int64) * M + m[:, None]) * N + n[None, :]
        if overwrite != 0:
            tl.store(places, total, mask=in_m & in_n)
        else:  # in L2, which takes no registers for the old values
            tl.atomic_add(places, total, mask=in_m & in_n, sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def _dots(
    left: tl.tensor,
    right: tl.tensor,
    left_k: tl.tensor,
    right_k: tl.tensor,
    in_m: tl.tensor,
    in_n: tl.tensor,
    depth: tl.tensor,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A GEMM's main loop, from the addresses of its first two tiles."""
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, depth, BLOCK_K):
        in_k = tl.arange(0, BLOCK_K) < depth - done
        first = tl.load(left, mask=in_m & in_k[None, :], other=0.0)
        second = tl.load(right, mask=in_k[:, None] & in_n, other=0.0)
        total = tl.dot(first, second, total, input_precision=PRECISION)
        left += tl.cast(left_k, tl.int64) * BLOCK_K
        right += tl.cast(right_k, tl.int64) * BLOCK_K
    return total


@triton.jit  # type: ignore[untyped-decorator]
def _tile(columns: tl.tensor) -> Any:
    """Programs go down bands of 8 tiles, so that those that run together find their operands in L2."""
    program = tl.program_id(0)
    return tl.swizzle2d(program // columns, program % columns, tl.num_programs(0) // columns, columns, 8)


@triton.jit  # type: ignore[untyped-decorator]
def _span(ends: tl.tensor, expert: tl.tensor) -> Any:
    return tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)


@triton.jit  # type: ignore[untyped-decorator]
def _indices(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return (first + tl.arange(0, COUNT)).to(tl.int64)


def _tiling(dtype: torch.dtype, m: int | None, n: int, k: int | None) -> dict[str, Any]:
    """None stands for the number of rows, which must not choose the binary.

    Three stages of 128 x 128 x 64 take 96 KiB. Two programs then share an H100's SM, and one multiplies while
    the other writes its tile.
    """
    side, depth = (64, 32) if dtype == torch.float32 else (128, 64)
    blocks = {
        f"BLOCK_{name}": min(max(triton.next_power_of_2(size or most), 16), most)
        for name, size, most in (("M", m, side), ("N", n, side), ("K", k, depth))
    }
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return blocks | {"PRECISION": "tf32" if tf32 else "ieee", "num_warps": 4, "num_stages": 3}


def multiply(
    result: torch.Tensor,
    rows: torch.Tensor,
    matrices: torch.Tensor,
    bias: torch.Tensor | None,
    ends: torch.Tensor,
) -> None:
    """`result` is contiguous."""
    experts, k, n = matrices.shape
    tiling = _tiling(rows.dtype, None, n, k)
    programs = (len(rows) // tiling["BLOCK_M"] + experts) * triton.cdiv(n, tiling["BLOCK_N"])
    _multiply[(programs,)](
        *(result, rows, matrices, rows if bias is None else bias.contiguous(), ends),
        *(*rows.stride(), *matrices.stride()),
        EXPERTS=experts,
        PADDED_EXPERTS=triton.next_power_of_2(experts),
        K=k,
        N=n,
        BIASED=bias is not None,
        **tiling,
    )


def write_outers(
    target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, overwrite: bool
) -> None:
    """`target` is contiguous."""
    experts, m, n = target.shape
    tiling = _tiling(left.dtype, m, n, None)
    tiles = triton.cdiv(m, tiling["BLOCK_M"]) * triton.cdiv(n, tiling["BLOCK_N"])
    strides = *left.stride(), *right.stride()
    _write_outers[(tiles, experts)](
        target, left, right, ends, *strides, overwrite=int(overwrite), M=m, N=n, **tiling
    )
