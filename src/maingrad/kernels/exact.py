"""Sums that are the same on any number of ranks: in a fixed order, or exact.

A value is cut into *limbs*: its digits in base 2**18, as whole numbers in float64. Up to 2**35 values add up
limb by limb with no rounding. Digits below 2**-160 are dropped, and no FP32 value has any.
"""

from collections.abc import Iterable
from functools import cache

import torch

from maingrad.kernels.triton_support import runs_triton
from maingrad.plan.layout import ALIGNMENT

LIMBS = 16
_BITS, _LOWEST = 18, -160
_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}
"""Elements: within the cache on a CPU, and few launches on a GPU."""


@cache
def _units(device: torch.device) -> torch.Tensor:
    units = [2.0 ** (_LOWEST + _BITS * limb) for limb in range(LIMBS)]
    return torch.tensor(units, dtype=torch.float64, device=device)


def limbs_of_sum(values: torch.Tensor) -> torch.Tensor:
    """Of a flat tensor. What is not finite shows in the highest limb alone."""
    digits = (values.double() / _units(values.device)[:, None]).trunc_()
    lower = torch.sub(digits[:-1], digits[1:], alpha=2**_BITS).sum(1).nan_to_num_(0, 0, 0)
    return torch.cat([lower, digits[-1:].sum(1)])


def value_of(limbs: torch.Tensor) -> torch.Tensor:
    return (limbs * _units(limbs.device)).sum(-1)


def add_in_order(total: torch.Tensor, terms: Iterable[torch.Tensor]) -> None:
    """A left fold of flat FP32 tensors. The rows of a matrix take one pass and one launch on a GPU."""
    if isinstance(terms, torch.Tensor) and len(total) and runs_triton(total.device):
        from maingrad.kernels import triton_fold

        triton_fold.add_in_order(total, terms)
    else:
        for term in terms:
            total.add_(term)


class Sum:
    """This rank's part of a float64 sum of scalars. If it is `exact`, the terms stay apart until the end."""

    def __init__(self, device: torch.device, *, exact: bool = False) -> None:
        self.exact = exact
        self._total = torch.zeros((), dtype=torch.float64, device=device)
        self._on_host = 0.0
        self._terms: list[torch.Tensor] = []

    def target(self) -> torch.Tensor:
        """A scalar to add one term to, in place, now or later."""
        if not self.exact:
            return self._total
        self._terms.append(torch.zeros_like(self._total))
        return self._terms[-1]

    def add(self, term: float | torch.Tensor) -> None:
        if isinstance(term, torch.Tensor):
            self.target().add_(term.detach().reshape(()))
        elif self.exact:
            self.target().add_(term)
        else:
            self._on_host += term

    def clear(self) -> None:
        self._total.zero_()
        self._on_host, self._terms = 0.0, []

    def part(self) -> torch.Tensor:
        """To be added up over the ranks: a scalar, or if `exact` its limbs."""
        if self.exact:
            return limbs_of_sum(torch.stack([self._total, *self._terms]))
        return self._total + self._on_host if self._on_host else self._total


def limbs_of_squares(tensors: Iterable[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Parameters and shards start on multiples of the alignment, so every layout has the same rows of it.

    A row is summed by halving, since a reduction kernel chooses its order by the number of rows.
    """
    total = torch.zeros(LIMBS, dtype=torch.float64, device=device)
    for tensor in tensors:
        for part in tensor.split(_AT_ONCE[device.type]):
            rows = part.square().view(-1, ALIGNMENT)
            while rows.shape[1] > 1:
                rows = torch.add(*rows.chunk(2, 1))
            total += limbs_of_sum(rows[:, 0])
    return total
