"""A 64-bit digest of a tensor's values that any layout computes in parts, on any device.

Each element's FP32 bits are multiplied by a pseudo-random odd number for each of its indices, and the
products are added modulo 2**64. Checkpoints store it: docs/reference/checkpoints.md fixes the numbers.
"""

from collections.abc import Sequence

import numpy as np
import torch

from maingrad.plan.regions import boxes, regions
from maingrad.plan.spec import ParamSpec, Span, index_of

MODULUS = 2**64
_AT_ONCE = {"cpu": 2**17, "cuda": 2**23}
"""Elements: within the cache on a CPU, and few launches on a GPU."""


def digest_term(values: torch.Tensor, offset: Sequence[int] = (), device: torch.device | None = None) -> int:
    """Of the rectangle that begins at `offset`. Terms that cover a tensor once add up to its digest."""
    values, device = torch.atleast_1d(values.detach()), device or values.device
    corner = offset or [0] * values.dim()
    factors = [_factors(dim, corner[dim], size).to(device) for dim, size in enumerate(values.shape)]
    total = torch.zeros((), dtype=torch.int64, device=device)
    count, row = values.numel(), max(1, values.shape[-1])
    step = max(1, _AT_ONCE[device.type] // row) * row
    for start in range(0, count, step):
        for index in map(index_of, boxes(tuple(values.shape), start, min(start + step, count))):
            sums = values[index].to(device).float().view(torch.int32).long()
            for dim in reversed(range(values.dim())):
                sums = sums.mul_(factors[dim][index[dim]]).sum(-1)
            total += sums
    return int(total) % MODULUS


def piece_term(
    spec: ParamSpec, rank: int, span: Span, flat: torch.Tensor, device: torch.device | None = None
) -> int:
    """The same for `flat`, which holds the range `span` of a rank's part of the parameter."""
    found = [(one.view(flat), [start for start, _ in one.box]) for one in regions(spec, rank, span)]
    return sum(digest_term(values, corner, device) for values, corner in found) % MODULUS


def _factors(dim: int, start: int, count: int) -> torch.Tensor:
    """SplitMix64's outputs, made odd, so that a change of one element always shows."""
    mixed = np.arange(start, start + count, dtype=np.uint64) + np.uint64((dim << 48) + 1)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(multiplier)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64))
