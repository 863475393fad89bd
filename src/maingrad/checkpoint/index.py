"""A checkpoint's index: its files, and which rectangle of which tensor each holds.

docs/reference/checkpoints.md specifies the format. Every later release must read what this one writes.
"""

import math
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from maingrad.checkpoint.rectangles import Shape, ends, ravel
from maingrad.errors import CheckpointError

INDEX = "index.json"
FORMAT = "maingrad-checkpoint"
VERSION = 3
OUR_FILE = re.compile(r"maingrad-(\d{5,}(\.\d+)?\.safetensors|table(\.\d+)?\.bin)")
"""All of a checkpoint's files but its index."""

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
"""By safetensors' names. The table stores a dtype as its position here, so new ones go last."""
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Part(NamedTuple):
    """A rectangle of a named tensor: what a rank saves, or wants loaded."""

    name: str
    shape: Shape
    """Of the whole tensor."""
    offset: Shape
    """Where `data` begins in the whole tensor."""
    data: torch.Tensor
    """On any device, with any strides."""
    lent: bool = False
    """The caller will not change `data` before `Saver.await_lent`, so a background save need not copy it."""

    @classmethod
    def whole(cls, name: str, data: torch.Tensor) -> "Part":
        return cls(name, tuple(data.shape), (0,) * data.dim(), data)


class Stored(NamedTuple):
    """A chunk within its file."""

    start: int
    dtype: torch.dtype


class Chunk(NamedTuple):
    """A stored rectangle."""

    file: int
    offset: Shape
    shape: Shape
    stored: Stored | None = None
    """Version 1 leaves this to the file's header."""


@dataclass
class Entry:
    """A stored tensor. Its chunks cover each element once, and are in the order of their offsets."""

    shape: Shape
    dtype: torch.dtype
    chunks: Sequence[Chunk]
    longest: int
    """The largest distance, in flat indices, from a chunk's first element to its last."""

    def near(self, offset: Shape, sizes: Shape) -> Sequence[Chunk]:
        """All chunks that overlap a rectangle, and some that only share its rows."""
        first, last = ends(self.shape, offset, sizes)
        return self.chunks[self._count_before(first - self.longest) : self._count_before(last + 1)]

    def _count_before(self, element: int) -> int:
        """Gallops from where equal chunks would put the answer, so it reads only a few of any number."""

        def first(chunk: Chunk) -> int:
            return ravel(self.shape, chunk.offset)

        chunks, count, step = self.chunks, len(self.chunks), 1
        low = high = min(max(element, 0) * count // math.prod(self.shape), count)
        while low > 0 and first(chunks[low - 1]) >= element:
            low, high, step = max(low - step, 0), low - 1, 2 * step
        while high < count and first(chunks[high]) < element:
            low, high, step = high + 1, min(high + step, count), 2 * step
        return bisect_left(chunks, element, low, high, key=first)


class DataFile(NamedTuple):
    """Its size is 0 if its rank had nothing to write, and there is then no file."""

    name: str
    size: int
    block: int
    """Each block of this many bytes has a checksum, so that a reader verifies only what it reads."""
    checksums: Sequence[int]


@dataclass
class Index:
    """Its sequences are read lazily from the disk."""

    files: Sequence[DataFile]
    tensors: dict[str, Entry]
    values: dict[str, Any]
    checksum: str
    held: Callable[[], AbstractContextManager[None]]
    """A context in which those reads share one file descriptor."""
    check: Callable[[], None]
    """Raises if any of those reads would."""


def data_file(rank: int, generation: int) -> str:
    return f"maingrad-{rank:05d}{f'.{generation}' if generation else ''}.safetensors"


def table_file(generation: int) -> str:
    return f"maingrad-table{f'.{generation}' if generation else ''}.bin"


def as_folder(directory: object) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise CheckpointError(f"a checkpoint needs the name of a folder, not {directory!r}")
    return Path(directory).expanduser()


def chunk_key(name: str, offset: Sequence[int]) -> str:
    """A chunk's key in its safetensors file."""
    return f"{name}@{','.join(map(str, offset))}"


def under(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's tensors or values of one kind, without their prefix."""
    return {name.removeprefix(prefix): one for name, one in named.items() if name.startswith(prefix)}
