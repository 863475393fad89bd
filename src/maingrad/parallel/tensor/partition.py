"""How features and attention heads are partitioned over ranks."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from maingrad.plan.spec import Span

# A GEMM whose sizes are not multiples of this falls back to much slower kernels.
_GRAIN = 8


def spans(size: int, ranks: int) -> list[Span]:
    """Equal parts where the size allows it, and else nearly equal ones."""
    grain = _GRAIN if size % ranks and size >= 8 * _GRAIN * ranks else 1
    bounds = [size // grain * rank // ranks * grain for rank in range(ranks)]
    return list(pairwise([*bounds, size]))


def side_by_side(sizes: Sequence[int], ranks: int) -> tuple[tuple[Span, ...], ...]:
    """For each rank, its part of each of the projections that are concatenated in one weight."""
    starts = accumulate(sizes, initial=0)
    each = [
        [(start + begin, start + end) for begin, end in spans(size, ranks)]
        for size, start in zip(sizes, starts, strict=False)
    ]
    return tuple(zip(*each, strict=True))


def key_value_heads(heads: int, key_values: int, ranks: int) -> list[list[int]]:
    """The key-value heads that each rank needs for its query heads, each for equally many of them.

    One head is listed on several ranks if there are fewer than ranks, and even twice on a rank whose query
    heads would otherwise fall into groups of different sizes.
    """
    own, group = heads // ranks, heads // key_values
    step = math.gcd(own, group)
    return [[head // group for head in range(rank * own, (rank + 1) * own, step)] for rank in range(ranks)]


def divisors(number: int) -> str:
    """For a message, as in "1, 3 or 9"."""
    *most, last = (str(size) for size in range(1, number + 1) if number % size == 0)
    return f"{', '.join(most)} or {last}" if most else last
