"""The GPU path of `add_in_order`."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _add_in_order(
    totals: tl.tensor, terms: tl.tensor, count: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    total, places = tl.load(totals + at, mask=live, other=0.0), terms + at
    for _ in range(rows):
        total += tl.load(places, mask=live, other=0.0)
        places += count
    tl.store(totals + at, total, mask=live)


def add_in_order(total: torch.Tensor, terms: torch.Tensor) -> None:
    _add_in_order[(triton.cdiv(len(total), _BLOCK),)](total, terms, len(total), len(terms), BLOCK=_BLOCK)
