"""Seeded permutations that are the same in every release: a resumed run depends on them."""

from typing import Any

import numpy as np
import numpy.typing as npt

# Up to this size a permutation is cheaper to hold than to compute.
_HELD = 1 << 12
_ROUNDS = 6


def shuffled(size: int, *key: int) -> npt.NDArray[np.int64]:
    # NumPy freezes RandomState's stream, but may change Generator's in any release.
    return np.random.RandomState(key).permutation(size)


def permuted(positions: npt.NDArray[Any], size: int, *key: int) -> npt.NDArray[np.int64]:
    """What a shuffle of `range(size)` has at these positions, in memory that does not grow with `size`.

    It is a Feistel network, applied again to whatever falls outside the range.
    """
    if size <= _HELD:
        return shuffled(size, *key).take(positions)
    half = np.uint64(((size - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    salts = np.random.RandomState(key).randint(0, 2**63, _ROUNDS, np.uint64)
    values, todo = positions.astype(np.uint64), np.arange(len(positions))
    while len(todo):
        left, right = values[todo] >> half, values[todo] & mask
        for salt in salts:
            mixed = (right ^ salt) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed >> np.uint64(32) & mask)
        values[todo] = left << half | right
        todo = todo[values[todo] >= size]
    return values.astype(np.int64)
