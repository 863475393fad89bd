"""Where a flat range of a rank's parameter lies in the whole parameter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from maingrad.plan.spec import ParamSpec, Span

Box = tuple[Span, ...]
"""A rectangle: one span per dimension."""


@dataclass(frozen=True)
class Region:
    """A rectangle of the whole parameter, and the strided place of its elements in a flat range."""

    box: Box
    offset: int
    strides: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    @property
    def index(self) -> tuple[slice, ...]:
        """Selects the rectangle from the whole parameter."""
        return tuple(slice(start, stop) for start, stop in self.box)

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


def regions(spec: ParamSpec, tp_rank: int, span: Span) -> list[Region]:
    """The regions that together are the flat range `span` of this rank's part of the parameter."""
    shape = spec.local_shape(tp_rank)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    found = []
    for box in boxes(shape, *span):
        for local, whole in _unsplit(spec, tp_rank, box):
            corner = sum(start * stride for (start, _), stride in zip(local, strides, strict=True))
            found.append(Region(whole, corner - span[0], strides))
    return found


def _unsplit(spec: ParamSpec, tp_rank: int, box: Box) -> Iterator[tuple[Box, Box]]:
    """Cuts a local rectangle at the seams of the split, into pairs of a local and a global rectangle."""
    if spec.boxes:
        corner = [start for start, _ in spec.boxes[tp_rank]]
        yield box, tuple((start + at, stop + at) for (start, stop), at in zip(box, corner, strict=True))
        return
    if spec.split is None:
        yield box, box
        return
    dim, seam = spec.split.dim, 0
    for start, stop in spec.split.parts[tp_rank]:
        begin, end = max(box[dim][0], seam), min(box[dim][1], seam + stop - start)
        if begin < end:
            local, whole = (begin, end), (begin - seam + start, end - seam + start)
            yield (*box[:dim], local, *box[dim + 1 :]), (*box[:dim], whole, *box[dim + 1 :])
        seam += stop - start
