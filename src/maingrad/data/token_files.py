"""Reads Megatron's and PaddleNLP's token files in place, as windows of `max_length` tokens.

Files are read, not mapped: mapped pages would count as this process's memory.
"""

import os
import struct
import zipfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, takewhile
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import torch

from maingrad.data.cache import digest
from maingrad.data.packing import sample_of
from maingrad.data.sources import NPY_ERRORS
from maingrad.errors import MaingradError, cannot

# By the index's code. 6 and 7 are floats, and only PaddleNLP writes 9 and 10.
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_MMAP, _LAZY = struct.Struct("<9sQBQQ"), struct.Struct("<8sQQQQQQ")
_LFS_POINTER = b"version https://git-lfs"
_FINGERPRINTED, _SEARCHED = 1024, 1 << 20

Ids = npt.NDArray[Any]


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    with cannot(f"read token file {path}"), open(path, "rb", buffering=0) as file:
        yield file


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    data = os.pread(file.fileno(), size, offset) if 0 <= offset < 2**62 else b""
    if len(data) < size:
        raise MaingradError(f"{file.name} is damaged or cut short: it has no {size} bytes at byte {offset:,}")
    return data


def _number(file: BinaryIO, offset: int, size: int = 8) -> int:
    return int.from_bytes(_read(file, offset, size), "little", signed=True)


def _check_size(path: str, expected: int, by: str, spare: int = 0) -> None:
    with _opened(path) as file:
        size = os.fstat(file.fileno()).st_size
    if size not in (expected, expected + spare):
        state = "cut short" if size < expected else "too long"
        raise MaingradError(f"{path} is {state}: it ends at byte {size:,}, and {by} says {expected:,}")


def _head(file: BinaryIO) -> bytes:
    if (head := os.pread(file.fileno(), 64, 0)).startswith(_LFS_POINTER):
        raise MaingradError(f"{file.name} is a Git LFS pointer, not the data. Run: git lfs pull")
    return head


class _TokenFile:
    """`length` ids of `dtype`, from byte `offset` on. `index` is the file that says where documents start."""

    dtype: np.dtype[Any]
    length: int
    offset = 0
    index: str | None = None
    mask: str | None = None

    def __init__(self, path: str) -> None:
        self.path = path

    def ids(self, start: int, stop: int) -> Ids:
        size = self.dtype.itemsize
        with _opened(self.path) as file:
            return np.frombuffer(_read(file, self.offset + start * size, (stop - start) * size), self.dtype)

    def starts(self, start: int, stop: int) -> list[int]:
        """The first token of each document that begins after `start` and before `stop`."""
        raise NotImplementedError


def _between(start_of: Callable[[int], int], documents: int, length: int, start: int, stop: int) -> list[int]:
    """It homes in by the documents' mean length: a bisection would touch many more pages of the index."""
    near, reach = 0, 2
    for _ in range(5 * bool(documents and length)):
        near = min(max(near + (start - start_of(near)) * documents // length, 0), documents - 1)
    while (near > reach and start_of(near - reach) > start) or (
        near + reach < documents and start_of(near + reach) <= start
    ):
        reach *= 4
    bounds = max(near - reach, 0), min(near + reach, documents)
    first = bisect_right(range(documents), start, *bounds, key=start_of)
    return list(takewhile(lambda at: at < stop, map(start_of, range(first, documents))))


class _Indexed(_TokenFile):
    """NAME.bin with NAME.idx, in the `mmap` or the `lazy` form, and perhaps PaddleNLP's loss mask, NAME.lsm.

    The index has an offset for each sequence, and the first sequence of each document.
    """

    index: str

    def __init__(self, path: str) -> None:
        self.path, prefix = path, path.removesuffix(".bin")
        self.index = prefix + ".idx"
        with _opened(self.index) as file:
            lazy = (head := _head(file)).startswith(b"TNTIDX\0\0")
            if not lazy and not head.startswith(b"MMIDIDX\0\0"):
                raise MaingradError(f"{self.index} is damaged at byte 0, or no index of Megatron's")
            header = _LAZY if lazy else _MMAP
            _, version, code, *counts, self._documents = header.unpack(_read(file, 0, header.size))
            if version != 1 or code not in _DTYPES:
                raise MaingradError(f"{self.index} has version {version} and type {code}: no token ids")
            self.dtype, self._sequences = np.dtype(_DTYPES[code]), counts[lazy]
            count = self._sequences
            if lazy:
                self._unit, self._offsets = 1, header.size + 8 * (count + 1)
                # Its sizes are int32 in PaddleNLP, and int64 in Megatron.
                least = self._offsets + 8 * (count + 1) + 4 * counts[2] + 8 * self._documents
                _check_size(self.index, least, "its header", spare=4 * counts[2])
                self._firsts = os.fstat(file.fileno()).st_size - 8 * self._documents
                self.length = _number(file, self._offsets + 8 * count)
            else:
                self._unit, self._offsets = self.dtype.itemsize, header.size + 4 * count
                self._firsts = self._offsets + 8 * count
                _check_size(self.index, self._firsts + 8 * self._documents, "its header")
                last = count and _number(file, self._firsts - 8) // self._unit
                self.length = count and last + _number(file, self._offsets - 4, 4)
        with _opened(path) as file:
            _head(file)
        _check_size(path, self.length * self.dtype.itemsize, self.index)
        if os.path.exists(mask := prefix + ".lsm"):
            _check_size(mask, self.length, self.index)
            self.mask = mask

    def starts(self, start: int, stop: int) -> list[int]:
        def start_of(document: int) -> int:
            sequence = _number(file, at := self._firsts + 8 * document)
            if sequence == self._sequences:
                return self.length
            if 0 <= sequence < self._sequences:
                token = _number(file, at := self._offsets + 8 * sequence) // self._unit
                if 0 <= token <= self.length:
                    return token
            raise MaingradError(f"{self.index} is damaged at byte {at:,}, in document {document + 1:,}")

        with _opened(self.index) as file:
            return _between(start_of, self._documents, self.length, start, stop)


class _Array(_TokenFile):
    """One row of ids in a .npy file. Beside PaddleNLP's NAME_ids.npy, NAME_idx.npz has the lengths."""

    def __init__(self, path: str) -> None:
        self.path = path
        with _opened(path) as file:
            _head(file)
            try:
                old = np.lib.format.read_magic(file) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                shape, _, self.dtype = read(file)
            except NPY_ERRORS as error:
                raise MaingradError(f"{path} is damaged at byte 0, or not from numpy.save: {error}") from None
            self.offset = file.tell()
        if len(shape) != 1 or self.dtype.kind not in "iu":
            raise MaingradError(
                f"{path} holds {self.dtype} of shape {shape}, but a token file is one row of whole numbers. "
                "Save the ids end to end, without padding"
            )
        self.length = shape[0]
        _check_size(path, self.offset + self.length * self.dtype.itemsize, "its header")
        index = path.removesuffix("_ids.npy") + "_idx.npz"
        self.index = index if os.path.exists(index) else None
        self._starts: Ids | None = None

    def starts(self, start: int, stop: int) -> list[int]:
        if self._starts is None:
            try:
                with np.load(str(self.index)) as arrays:
                    ends = np.concatenate([[0], np.cumsum(arrays["lens"], dtype=np.int64)])
                    self._starts = ends[arrays["docs"]] if "docs" in arrays else ends
            except (OSError, ValueError, LookupError, EOFError, zipfile.BadZipFile, zlib.error) as error:
                raise MaingradError(f"{self.index} is damaged, or no index of PaddleNLP's: {error}") from None
            if ends[-1] != self.length:
                raise MaingradError(
                    f"{self.index} counts {ends[-1]:,} tokens, and {self.path} {self.length:,}"
                )
        return _between(self._starts.item, len(self._starts), self.length, start, stop)


class TokenFiles:
    """Windows that overlap by one token, on each file's documents end to end.

    If `packed`, the documents in a window do not see each other. In a file without an index, `eos` ends them.
    """

    draws_random_numbers = False
    chat_template = None
    stop_tokens: Sequence[int] = ()

    def __init__(
        self,
        paths: Sequence[str],
        max_length: int,
        *,
        packed: bool = False,
        vocabulary: int | None = None,
        eos: int | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.max_length, self.packed, self._eos, self._notes = max_length, packed, eos, notes
        self._vocabulary = vocabulary or 2**31
        self._files = [(_Indexed if path.endswith(".bin") else _Array)(path) for path in paths]
        windows = (len(range(0, file.length - 1, max_length - 1)) for file in self._files)
        self._firsts = list(accumulate(windows, initial=0))
        if not len(self):
            raise MaingradError(f"the data set is empty: {paths[0]} has no two tokens to train on")
        contents = []
        for file in self._files:
            if packed and file.index is None and eos is None:
                raise MaingradError(
                    f"packing keeps documents apart, but {file.path} has no index, and the model no "
                    "eos_token_id that would end them. Set one with --config_overrides, or leave packing out"
                )
            edge = min(_FINGERPRINTED, file.length)
            ends = (self._tokens(file, at, at + edge).tobytes() for at in (0, file.length - edge))
            contents.append([file.length, *map(zlib.crc32, ends)])
            if packed and file.index:
                file.starts(0, 0)
        self.fingerprint = digest([contents, max_length, packed])

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        number = bisect_right(self._firsts, index) - 1
        file, start = self._files[number], (index - self._firsts[number]) * (self.max_length - 1)
        stop = min(start + self.max_length, file.length)
        tokens = self._tokens(file, start, stop)
        if not self.packed:
            return sample_of([tokens], packed=False)
        if file.index is None:
            return sample_of(np.split(tokens, np.flatnonzero(tokens[:-1] == self._eos) + 1), packed=True)
        if (starts := file.starts(start, stop)) != sorted(starts):
            raise MaingradError(f"{file.index} is damaged: its documents go backwards near token {start:,}")
        return sample_of(np.split(tokens, [at - start for at in starts]), packed=True)

    def _tokens(self, file: _TokenFile, start: int, stop: int) -> Ids:
        ids = file.ids(start, stop)
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < self._vocabulary:
            at, wrong = next((at, one) for at, one in enumerate(ids.tolist(), start) if not self._known(one))
            raise MaingradError(
                f"{file.path}, token {at:,} (byte {file.offset + at * file.dtype.itemsize:,}): the id is "
                f"{wrong}, but the model has vocab_size={self._vocabulary}. The file is damaged, or from "
                "another tokenizer"
            )
        tokens = ids.astype(np.int32)
        if file.mask is None:
            return tokens
        with _opened(file.mask) as mask:
            return np.where(np.frombuffer(_read(mask, start, stop - start), np.uint8), tokens, ~tokens)

    def _known(self, token: int) -> bool:
        return 0 <= token < self._vocabulary

    def describe(self) -> str:
        tokens, masks = sum(file.length for file in self._files), sum(bool(f.mask) for f in self._files)
        apart = "documents are kept apart" if self.packed else "attention crosses documents (see --packing)"
        if self.packed and (lone := next((file for file in self._files if file.index is None), None)):
            apart += f" by the end token, {self._eos}"
            if self._eos not in (start := lone.ids(0, min(lone.length, _SEARCHED))):
                apart += f", which is NOT in the first {len(start):,} tokens of {lone.path}"
        counts = (
            f"{tokens:,} tokens in {len(self._files):,} token file(s), read in place as {len(self):,} "
            f"sample(s) of up to {self.max_length:,} tokens"
        )
        return "; ".join([counts, apart, *[f"{masks:,} with a loss mask"] * bool(masks), *self._notes])
