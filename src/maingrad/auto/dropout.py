"""Dropout on a DTensor, with a mask that does not depend on how the tensor is placed."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from maingrad.auto.placements import own_box, settled, wrap

_RANGE = 2**31
_MULTIPLIER = 0x45D9F3B


def dropout(input: DTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    # Compiled C++ may assume that no int32 overflows. The low 31 bits are the same in either dtype.
    keep = _mask(input.detach(), p, torch.int64 if torch.compiler.is_compiling() else torch.int32)
    scale = 0.0 if p == 1 else 1 / (1 - p)
    return input.mul_(keep).mul_(scale) if inplace else input * keep * scale


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _mask(like: DTensor, p: float, dtype: torch.dtype) -> Any:
    """Tabulation hashing: one random number for each index of each dimension, combined for each element.

    Every rank draws all those numbers, even outside the mesh, and computes only its own box of the mask.
    """
    mesh, shape, placements = like.device_mesh, like.shape, settled(like.placements)
    tables = torch.randint(_RANGE, (1 + sum(shape),), device=mesh.device_type).to(dtype).split([1, *shape])
    bits = tables[0].reshape(())
    for table, (start, stop) in zip(tables[1:], own_box(shape, mesh, placements), strict=True):
        bits = bits[..., None] ^ table[start:stop]
    keep = (bits * _MULTIPLIER & (_RANGE - 1)) > int(p * _RANGE) - 1
    # Not bool, which torch's own dropout saves: a checkpoint then notices a second forward that took torch's.
    return wrap(keep.to(torch.uint8), mesh, placements, shape)
