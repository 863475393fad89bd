"""One rank's safetensors file, written and read in place.

The safetensors library would copy every tensor before writing, and cannot checksum as it goes.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import xxhash

from maingrad.checkpoint.disk import check_size, checksum, damage, reading, writing
from maingrad.checkpoint.index import DTYPE_NAMES, DTYPES, DataFile, Part, Stored, chunk_key
from maingrad.checkpoint.rectangles import Shape
from maingrad.errors import DamagedCheckpointError
from maingrad.plan.regions import boxes
from maingrad.plan.spec import Span

BLOCK = 2**20
AT_ONCE = 2**26
"""The most bytes that pass through a temporary buffer."""
_LENGTH = 8
"""The bytes that hold the header's length."""


def raw(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous host tensor, not copied."""
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def slabs(tensor: torch.Tensor) -> Iterator[tuple[slice, ...]]:
    """Indices that select a tensor's elements in order, at most AT_ONCE bytes each."""
    count, step = tensor.numel(), AT_ONCE // tensor.itemsize
    for start in range(0, count, step):
        for box in boxes(tuple(tensor.shape), start, min(start + step, count)):
            yield tuple(slice(*span) for span in box)


def lay_out(parts: Sequence[Part]) -> tuple[bytes, list[int]]:
    """A file's header, and the byte at which each part begins."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, size = [0] * len(parts), 0
    # Largest element size first, as the library does: every tensor is then aligned.
    for at, part in sorted(enumerate(parts), key=lambda pair: -pair[1].data.itemsize):
        starts[at] = size
        header[chunk_key(part.name, part.offset)] = {
            "dtype": DTYPE_NAMES[part.data.dtype],
            "shape": list(part.data.shape),
            "data_offsets": [size, size := size + part.data.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 64 + 64 - _LENGTH)
    return len(text).to_bytes(_LENGTH, "little") + text, [_LENGTH + len(text) + start for start in starts]


def write_file(path: Path, parts: Sequence[Part], block: int) -> tuple[DataFile, list[int]]:
    """Writes and fsyncs the file. Also returns the byte at which each part begins."""
    header, starts = lay_out(parts)

    def pieces() -> Iterator[memoryview]:
        yield memoryview(header)
        for _, part in sorted(zip(starts, parts, strict=True), key=lambda pair: pair[0]):
            for index in slabs(part.data):
                yield raw(part.data[index].contiguous().cpu())

    sums, state, written, flushed = [], xxhash.xxh3_64(), 0, 0
    with writing(path), path.open("xb") as file:
        for piece in pieces():
            while piece:
                room = block - written % block
                head, piece = piece[:room], piece[room:]
                state.update(head)
                written += file.write(head)
                if written % block == 0:
                    sums.append(state.intdigest())
                    state.reset()
            if written - flushed >= 16 * BLOCK and hasattr(os, "posix_fadvise"):
                # On Linux this starts the write-back, so the disk works while we copy and not only in fsync.
                os.posix_fadvise(file.fileno(), flushed, written - flushed, os.POSIX_FADV_DONTNEED)
                flushed = written
        file.flush()
        os.fsync(file.fileno())
    return DataFile(path.name, written, block, sums + [state.intdigest()] * (written % block > 0)), starts


class OpenFile:
    """Holds no descriptor between calls: a checkpoint may have thousands of files."""

    def __init__(self, folder: Path, file: DataFile) -> None:
        self.path, self._file = folder / file.name, file
        self.verified: set[int] = set()
        """The blocks that matched their checksums."""
        check_size(self.path, file.size)

    @cached_property
    def _header(self) -> tuple[Any, int]:
        """The parsed header, and the byte at which it ends."""
        self.verify([(0, _LENGTH)])
        length = int.from_bytes(self._bytes(0, _LENGTH), "little")
        self.verify([(0, _LENGTH + length)])
        return json.loads(self._bytes(_LENGTH, length)), _LENGTH + length

    def find(self, name: str, offset: Shape, shape: Shape) -> Stored:
        with damage(self.path):
            header, data = self._header
            found = header[chunk_key(name, offset)]
            (start, stop), dtype = found["data_offsets"], DTYPES[found["dtype"]]
            fits = 0 <= start <= stop <= self._file.size - data
            if (
                tuple(found["shape"]) != shape
                or stop - start != math.prod(shape) * dtype.itemsize
                or not fits
            ):
                raise ValueError(f"its part of {name} is not what the index says")
            return Stored(data + start, dtype)

    def verify(self, spans: Iterable[Span]) -> None:
        """Checks the blocks that these ranges of bytes touch."""
        block, size = self._file.block, self._file.size
        wanted: set[int] = set()
        for start, stop in spans:
            if stop > size:
                raise DamagedCheckpointError(f"{self.path} is malformed: it ends before its contents do")
            wanted.update(range(start // block, -(-stop // block)))
        if not (wanted := wanted - self.verified):
            return
        buffer = memoryview(bytearray(min(block, size)))
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            for number in sorted(wanted):
                start = number * block
                view = buffer[: min(block, size - start)]
                self._fill(file.fileno(), view, start)
                if checksum(view) != self._file.checksums[number]:
                    raise DamagedCheckpointError(
                        f"{self.path} was altered: bytes {start} to {start + len(view)} do not match their "
                        "checksum"
                    )
                self.verified.add(number)

    def read_into(self, view: memoryview, start: int) -> None:
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            self._fill(file.fileno(), view, start)

    def _bytes(self, start: int, count: int) -> bytearray:
        buffer = bytearray(count)
        self.read_into(memoryview(buffer), start)
        return buffer

    def _fill(self, descriptor: int, view: memoryview, start: int) -> None:
        while view:
            count = os.preadv(descriptor, [view], start)
            if not count:
                raise DamagedCheckpointError(f"{self.path} is truncated: it ends at byte {start}")
            view, start = view[count:], start + count
