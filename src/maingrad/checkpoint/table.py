"""The part of an index that grows with the job: fixed-size records in a file, read a page at a time."""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from maingrad.checkpoint.disk import check_size, checksum, reading, write_synced
from maingrad.checkpoint.index import DTYPES, Chunk, DataFile, Stored, data_file, table_file
from maingrad.checkpoint.rectangles import Shape, rectangle
from maingrad.errors import DamagedCheckpointError

T = TypeVar("T")
Words = NDArray[np.uint64]

WORD = np.dtype("<u8")
_PAGE = 504
"""Bytes. The page's checksum makes it 512."""
_CHECKSUM = struct.Struct("<Q")
_STRIDE = _PAGE + _CHECKSUM.size
_PAGES_AT_ONCE = 2048
_CHUNK = struct.Struct("<QQQII")
"""Its first and its last element, the byte at which it starts, its file, and its dtype."""
_FILE = struct.Struct("<QQ")
"""Its size, and the index of its first checksum."""
_DTYPES = tuple(DTYPES.values())


def write_table(folder: Path, generation: int, chunks: Words, files: Words, sums: Words) -> dict[str, Any]:
    """Writes and fsyncs the table, and returns its entry in the index."""
    padding = np.zeros(-(chunks.size + files.size + sums.size) % (_PAGE // WORD.itemsize), WORD)
    words = np.concatenate([chunks.ravel(), files.ravel(), sums, padding], dtype=WORD)
    content = words.view(np.uint8).data
    seed = checksum(content)
    checks = [
        _page_checksum(content[start : start + _PAGE], seed, number)
        for number, start in enumerate(range(0, len(content), _PAGE))
    ]
    pages = np.column_stack([words.reshape(len(checks), -1), np.array(checks, WORD)])
    write_synced(folder / table_file(generation), pages.data)
    return {"chunks": len(chunks), "files": len(files), "checksums": len(sums), "seed": f"{seed:016x}"}


def _page_checksum(content: bytes | memoryview, seed: int, number: int) -> int:
    """Seeded, so that a valid page of another table, or from elsewhere in this one, does not match."""
    return xxhash.xxh3_64_intdigest(content, (seed + number) % 2**64)


class Table:
    """Caches the pages that it has read. The file is open only within `held`."""

    def __init__(
        self, folder: Path, generation: int, chunks: int, files: int, checksums: int, seed: int
    ) -> None:
        self._path, self._generation, self._seed = folder / table_file(generation), generation, seed
        self._files, self._files_start = files, chunks * _CHUNK.size
        self._checksums_start = self._files_start + files * _FILE.size
        self._size = self._checksums_start + checksums * _CHECKSUM.size
        self._page_count = -(-self._size // _PAGE)
        self._pages: dict[int, bytes] = {}
        self._holders = 0
        self._file: FileIO | None = None
        check_size(self._path, self._page_count * _STRIDE)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Reads within it open the file once: on a network file system, an open is a round trip."""
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders and self._file is not None:
                self._file.close()
                self._file = None

    def check(self) -> None:
        """Verifies every page, without caching any."""
        with self.held():
            for first in range(0, self._page_count, _PAGES_AT_ONCE):
                self._checked(first, min(_PAGES_AT_ONCE, self._page_count - first))

    def chunks(self, shape: Shape, start: int, count: int) -> Sequence[Chunk]:
        def chunk(_: int, first: int, last: int, byte: int, file: int, dtype: int) -> Chunk:
            return Chunk(file, *rectangle(shape, first, last), Stored(byte, _DTYPES[dtype]))

        return _Records(self, _CHUNK, start * _CHUNK.size, count, chunk)

    def files(self, block: int) -> Sequence[DataFile]:
        """By rank."""

        def file(rank: int, size: int, first: int) -> DataFile:
            start, count = self._checksums_start + first * _CHECKSUM.size, -(-size // block)
            checksums = _Records(self, _CHECKSUM, start, count, lambda _, value: value)
            return DataFile(data_file(rank, self._generation), size, block, checksums)

        return _Records(self, _FILE, self._files_start, self._files, file)

    def read(self, start: int, stop: int) -> bytes:
        if stop > self._size:
            raise DamagedCheckpointError(f"{self._path} is malformed: it ends before its contents do")
        first, last = start // _PAGE, (stop - 1) // _PAGE
        return b"".join(map(self._page, range(first, last + 1)))[start - first * _PAGE : stop - first * _PAGE]

    def _page(self, number: int) -> bytes:
        if number not in self._pages:
            self._pages[number] = self._checked(number, 1)[:_PAGE]
        return self._pages[number]

    def _checked(self, first: int, count: int) -> bytes:
        with self.held(), reading(self._path):
            self._file = self._file or self._path.open("rb", buffering=0)
            pages = os.pread(self._file.fileno(), count * _STRIDE, first * _STRIDE)
        for number, at in enumerate(range(0, count * _STRIDE, _STRIDE), first):
            expected = _page_checksum(pages[at : at + _PAGE], self._seed, number)
            if pages[at + _PAGE : at + _STRIDE] != _CHECKSUM.pack(expected):
                raise DamagedCheckpointError(
                    f"{self._path} was altered: bytes {number * _STRIDE} to {(number + 1) * _STRIDE} do not "
                    "match their checksum"
                )
        return pages


class _Records(Sequence[T]):
    """A lazy sequence of records. `make` builds an item from a record's number and fields."""

    def __init__(
        self, table: Table, form: struct.Struct, start: int, count: int, make: Callable[..., T]
    ) -> None:
        self._table, self._form, self._start, self._count, self._make = table, form, start, count, make

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> Any:
        numbers = range(self._count)[index]
        if isinstance(numbers, range):
            return [self[number] for number in numbers]
        start = self._start + numbers * self._form.size
        return self._make(numbers, *self._form.unpack(self._table.read(start, start + self._form.size)))
