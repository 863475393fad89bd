"""Rectangular slices of a tensor, given by an offset and sizes, and the check that they tile it."""

import math
import struct
from collections.abc import Sequence

import xxhash

from maingrad.errors import CheckpointError

Shape = tuple[int, ...]


def ravel(shape: Shape, position: Sequence[int]) -> int:
    """An element's flat index, in row-major order."""
    number = 0
    for size, at in zip(shape, position, strict=True):
        number = number * size + at
    return number


def ends(shape: Shape, offset: Shape, sizes: Shape) -> tuple[int, int]:
    """The flat indices of a rectangle's first and last element, which define it."""
    last = [at + size - 1 for at, size in zip(offset, sizes, strict=True)]
    return ravel(shape, offset), ravel(shape, last)


def rectangle(shape: Shape, first: int, last: int) -> tuple[Shape, Shape]:
    """The offset and the sizes that have these `ends`."""
    offset: Shape = ()
    sizes: Shape = ()
    for size in reversed(shape):
        (first, start), (last, stop) = divmod(first, size), divmod(last, size)
        offset, sizes = (start, *offset), (stop + 1 - start, *sizes)
    return offset, sizes


def check_within(name: str, shape: Shape, offset: Shape, sizes: Shape) -> None:
    if not len(shape) == len(offset) == len(sizes) or not all(
        0 <= at <= limit - size for limit, at, size in zip(shape, offset, sizes, strict=True)
    ):
        raise CheckpointError(f"a part of {name} at {list(offset)} reaches beyond the tensor")


def measure(offset: Sequence[int], sizes: Sequence[int]) -> int:
    """A rectangle's volume modulo 2**64, where every row and column has a random width.

    The measures of rectangles add up to that of a tensor only if they cover each element once, barring a
    64-bit hash collision. So a tiling is checked by one sum, without comparing any two rectangles.
    """

    def edge(dim: int, at: int) -> int:
        return xxhash.xxh3_64_intdigest(struct.pack("<qq", dim, at))

    spans = enumerate(zip(offset, sizes, strict=True))
    return math.prod(edge(dim, at + size) - edge(dim, at) for dim, (at, size) in spans) % 2**64


def not_covered(name: str) -> str:
    return f"the parts of {name} do not cover each of its elements once"
