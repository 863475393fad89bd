"""Reads any rectangles of a checkpoint's tensors, whatever rectangles were written."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from maingrad.checkpoint.datafile import AT_ONCE, OpenFile, raw
from maingrad.checkpoint.disk import damage
from maingrad.checkpoint.index import INDEX, Entry, Part, as_folder
from maingrad.checkpoint.rectangles import check_within, measure, not_covered
from maingrad.checkpoint.versions import read_index
from maingrad.errors import CheckpointError
from maingrad.options import AnyPath
from maingrad.plan.spec import Span


class _Read(NamedTuple):
    """Fills `target` from elements that lie in a file with these strides, from byte `start` on."""

    file: OpenFile
    start: int
    dtype: torch.dtype
    strides: tuple[int, ...]
    target: torch.Tensor

    @property
    def extent(self) -> int:
        """The number of stored elements from the first that is wanted to the last."""
        return 1 + sum((size - 1) * step for size, step in zip(self.target.shape, self.strides, strict=True))

    @property
    def span(self) -> Span:
        return self.start, self.start + self.extent * self.dtype.itemsize

    def run(self) -> None:
        target, extent = self.target, self.extent
        same_layout = extent == target.numel() and target.is_contiguous() and target.dtype == self.dtype
        if same_layout and target.is_cpu:
            self.file.read_into(raw(target), self.start)
        elif extent * self.dtype.itemsize > AT_ONCE:
            dim = next(dim for dim, size in enumerate(target.shape) if size > 1)
            half = target.shape[dim] // 2
            first, second = target.split([half, target.shape[dim] - half], dim)
            middle = self.start + half * self.strides[dim] * self.dtype.itemsize
            self._replace(target=first).run()
            self._replace(target=second, start=middle).run()
        else:
            buffer = torch.empty(extent, dtype=self.dtype, device="cpu")
            self.file.read_into(raw(buffer), self.start)
            target.copy_(buffer.as_strided(target.shape, self.strides))


class Checkpoint:
    """A checkpoint, opened by one process. It has `tensors` (their shapes and dtypes) and JSON `values`.

    To load all or nothing on several ranks, `verify` within ``world.together()``, and then `read`.
    """

    def __init__(self, directory: AnyPath, *, rank: int = 0, ranks: int = 1) -> None:
        """When several `ranks` open it together, they share the check that all its files exist."""
        self.folder = as_folder(directory)
        self.index_path = self.folder / INDEX
        index = self._index = read_index(self.folder, rank, ranks)
        self.tensors, self.values = index.tensors, index.values
        self.identity = index.checksum
        """Differs between any two checkpoints that differ."""
        self._files: dict[int, OpenFile] = {}

    @property
    def bytes_verified(self) -> int:
        """Roughly how much of the files has been read."""
        return sum(len(file.verified) * self._index.files[at].block for at, file in self._files.items())

    def verify(self, parts: Iterable[Part]) -> None:
        """Raises whatever reading these parts would, and changes none of them."""
        self._verified(parts)

    def read(self, parts: Iterable[Part]) -> None:
        """Fills each part's data, casting to its dtype. Nothing is changed unless all checksums match."""
        for read in self._verified(parts):
            read.run()

    def tensor(self, name: str) -> torch.Tensor:
        """A whole tensor, on the host."""
        entry = self._entry(name)
        whole = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self.read([Part.whole(name, whole)])
        return whole

    def _entry(self, name: str) -> Entry:
        if name not in self.tensors:
            raise CheckpointError(f"{self.index_path} has no tensor {name}")
        return self.tensors[name]

    def _verified(self, parts: Iterable[Part]) -> list[_Read]:
        reads: list[_Read] = []
        spans: dict[OpenFile, list[Span]] = defaultdict(list)
        with self._index.held():
            for part in parts:
                with damage(self.index_path):
                    reads += self._reads(part)
            for read in reads:
                spans[read.file].append(read.span)
            for file, wanted in spans.items():
                file.verify(wanted)
        return sorted(reads, key=lambda read: (read.file.path.name, read.start))

    def _reads(self, part: Part) -> Iterator[_Read]:
        entry = self._entry(part.name)
        if entry.shape != tuple(part.shape):
            raise CheckpointError(
                f"{self.index_path} has {part.name} as {list(entry.shape)}, not {list(part.shape)}"
            )
        data, found = part.data.detach(), 0
        if not data.numel():
            return
        check_within(part.name, entry.shape, part.offset, data.shape)
        for chunk in entry.near(part.offset, data.shape):
            box = [
                (max(ours, theirs), min(ours + wanted, theirs + stored))
                for ours, wanted, theirs, stored in zip(
                    part.offset, data.shape, chunk.offset, chunk.shape, strict=True
                )
            ]
            if any(start >= stop for start, stop in box):
                continue
            if chunk.file not in self._files:
                self._files[chunk.file] = OpenFile(self.folder, self._index.files[chunk.file])
            file = self._files[chunk.file]
            stored = chunk.stored or file.find(part.name, chunk.offset, chunk.shape)
            strides = tuple(math.prod(chunk.shape[dim + 1 :]) for dim in range(len(box)))
            skipped = sum(
                (at - of) * step for (at, _), of, step in zip(box, chunk.offset, strides, strict=True)
            )
            target = data[tuple(slice(a - at, b - at) for (a, b), at in zip(box, part.offset, strict=True))]
            found += measure([start for start, _ in box], target.shape)
            yield _Read(file, stored.start + skipped * stored.dtype.itemsize, stored.dtype, strides, target)
        if found % 2**64 != measure(part.offset, data.shape):
            raise ValueError(not_covered(part.name))
