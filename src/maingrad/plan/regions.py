"""Where a flat range of a rank's parameter lies in the whole parameter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from maingrad.plan.spec import Box, ParamSpec, Span, extent, index_of


@dataclass(frozen=True)
class Region:
    """A rectangle of the whole parameter, and the strided place of its elements in a flat range."""

    box: Box
    offset: int
    strides: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return extent(self.box)

    @property
    def index(self) -> tuple[slice, ...]:
        """Selects the rectangle from the whole parameter."""
        return index_of(self.box)

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        """Selects the rectangle from a contiguous tensor that holds just the flat range."""
        return flat.as_strided(self.shape, self.strides, int(flat.storage_offset()) + self.offset)


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The rectangles that a flat range of a row-major tensor covers, in order: at most three in a matrix."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    row = math.prod(shape[1:])
    first, last = -(-start // row), stop // row

    def within(index: int, begin: int, end: int) -> Iterator[Box]:
        for rest in boxes(shape[1:], begin - index * row, end - index * row):
            yield ((index, index + 1), *rest)

    if first > last:
        yield from within(last, start, stop)
        return
    yield from within(first - 1, start, first * row)
    if first < last:
        yield ((first, last), *((0, size) for size in shape[1:]))
    yield from within(last, last * row, stop)


def regions(spec: ParamSpec, rank: int, span: Span) -> list[Region]:
    """The regions that together are the flat range `span` of a rank's part of the parameter."""
    shape = spec.local_shape(rank)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    found = []
    for covered in boxes(shape, *span):
        origin = [0] * len(shape)  # of the rank's next box, within its part
        for box in spec.boxes_of(rank):
            # What `covered` has of this box, in the box's own coordinates.
            common = [
                (max(start - at, 0), min(stop - at, size))
                for (start, stop), at, size in zip(covered, origin, extent(box), strict=True)
            ]
            if all(start < stop for start, stop in common):
                first = sum(
                    (start + at) * n for (start, _), at, n in zip(common, origin, strides, strict=True)
                )
                whole = tuple(
                    (at + start, at + stop) for (start, stop), (at, _) in zip(common, box, strict=True)
                )
                found.append(Region(whole, first - span[0], strides))
            if shape:
                origin[spec.dim] += extent(box)[spec.dim]
    return found
