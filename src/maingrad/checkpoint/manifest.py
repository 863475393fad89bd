"""Each rank's description of its data file, and how rank 0 joins these into the index.

A manifest is a file in the temporary folder, not a collective: only rank 0 needs it. A job has millions of
chunks, so they are NumPy rows from the start, and rank 0 runs no Python per chunk.
"""

import json
import math
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maingrad.checkpoint.disk import checksum, digest, reading, writing
from maingrad.checkpoint.index import DTYPE_NAMES, DTYPES, FORMAT, VERSION, DataFile, Part
from maingrad.checkpoint.rectangles import Shape, check_within, ends, measure, not_covered
from maingrad.checkpoint.table import WORD, Words, write_table
from maingrad.errors import CheckpointError

_CODES = {dtype: code for code, dtype in enumerate(DTYPES.values())}
_KEY, _MEASURE, _FIRST, _LAST, _START, _KIND = range(_COLUMNS := 6)
"""A chunk's columns. From `_FIRST` on, they are the table's record; `_KIND` holds its file and its dtype."""


class Manifest:
    """The rank with a tensor's first element gives its name, shape and dtype; the others only a hash."""

    def __init__(self, parts: Sequence[Part], values: Mapping[str, Any]) -> None:
        """It refuses what cannot be saved, and keeps nothing that the caller may change."""
        try:
            self._values = json.dumps(dict(values), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"a checkpoint's values must be JSON: {error}") from None
        self._described = []
        for name, shape, offset, data, _ in parts:
            if data.dtype not in DTYPE_NAMES or data.is_meta or data.layout != torch.strided:
                kind = "on the meta device" if data.is_meta else f"a {data.layout} tensor of {data.dtype}"
                raise CheckpointError(f"cannot save {name}: it is {kind}, which safetensors cannot hold")
            if not any(offset) or not data.numel():
                self._described.append((name, tuple(shape), DTYPE_NAMES[data.dtype]))
        self._file = DataFile("", 0, 1, ())
        self._rows: list[tuple[int, ...]] = []
        self._names: list[tuple[str, Shape]] = []

    def written(self, parts: Sequence[Part], file: DataFile, starts: Sequence[int]) -> None:
        """Records the byte of `file` at which each of these non-empty parts begins."""
        self._file = file
        for (name, shape, offset, data, _), start in zip(parts, starts, strict=True):
            check_within(name, shape, offset, sizes := data.shape)
            place = (*ends(shape, offset, sizes), start, _CODES[data.dtype] << 32)
            self._rows.append((_key(name, shape), measure(offset, sizes), *place))
            self._names.append((name, shape))

    def write(self, folder: Path, rank: int) -> None:
        rows, checksums = np.array(self._rows, WORD).reshape(-1, _COLUMNS), self._file.checksums
        rows[:, _KIND] |= rank
        head = json.dumps([self._file.size, len(rows), len(checksums), self._described])
        with writing(path := _path(folder, rank)), path.open("xb") as file:
            file.write(f"{head}\n{self._values}\n".encode())
            file.write(rows.tobytes() + np.array(checksums, WORD).tobytes())
            # The last line is read only to name a tensor that no rank describes.
            file.write(f"\n{json.dumps(self._names)}".encode())


def join_manifests(folder: Path, ranks: int, generation: int, block: int) -> bytes:
    """Replaces the manifests with the table, and returns the index. A gap or overlap is a ValueError."""
    shapes: dict[str, Shape] = {}
    dtypes: dict[str, torch.dtype] = {}
    values: dict[str, Any] = {}
    rows, checksums, files = bytearray(), bytearray(), []
    for rank in range(ranks):
        with reading(path := _path(folder, rank)), path.open("rb") as file:
            size, chunks, sums, described = json.loads(file.readline())
            for key, value in json.loads(file.readline()).items():
                values.setdefault(key, value)
            files.append((size, len(checksums) // WORD.itemsize))
            rows += file.read(chunks * _COLUMNS * WORD.itemsize)
            checksums += file.read(sums * WORD.itemsize)
        for name, shape, dtype in described:
            _check_shape(name, tuple(shape), shapes.setdefault(name, tuple(shape)))
            dtypes.setdefault(name, DTYPES[dtype])
    listed = np.frombuffer(rows, WORD).reshape(-1, _COLUMNS)
    owners = _owners(listed, shapes, folder)
    tensors, records = _arranged(listed, owners, shapes, dtypes)
    del listed, rows
    table = write_table(folder, generation, records, np.array(files, WORD), np.frombuffer(checksums, WORD))
    for rank in range(ranks):
        with writing(path := _path(folder, rank)):
            path.unlink()
    content = {"format": FORMAT, "version": VERSION, "generation": generation, "block": block}
    content |= {"table": table, "tensors": tensors, "values": values}
    return json.dumps(content | {"checksum": digest(content)}, separators=(",", ":")).encode() + b"\n"


def _owners(chunks: Words, shapes: Mapping[str, Shape], folder: Path) -> Any:
    """Each chunk's tensor, by its place in `shapes`."""
    keys = np.array([*(_key(*pair) for pair in shapes.items()), 2**64 - 1], WORD)
    order = np.argsort(keys)
    owners = order[np.searchsorted(keys[order], chunks[:, _KEY])]
    for stray in chunks[keys[owners] != chunks[:, _KEY]][:1].tolist():
        with reading(path := _path(folder, stray[_KIND] % 2**32)):
            names = json.loads(path.read_bytes().rpartition(b"\n")[2])
        name, shape = next(pair for pair in names if _key(*pair) == stray[_KEY])
        _check_shape(name, tuple(shape), shapes.get(name, tuple(shape)))
        raise ValueError(not_covered(name))
    return owners


def _arranged(
    chunks: Words, owners: Any, shapes: Mapping[str, Shape], dtypes: Mapping[str, torch.dtype]
) -> tuple[dict[str, Any], Words]:
    """Each tensor's entry in the index, and the table's records: by tensor, and then by first element."""
    covered, longest = np.zeros((2, len(shapes)), WORD)
    np.add.at(covered, owners, chunks[:, _MEASURE])
    np.maximum.at(longest, owners, chunks[:, _LAST] - chunks[:, _FIRST])
    kinds = owners * len(_CODES) + (chunks[:, _KIND] >> 32).astype(owners.dtype)
    counts = np.bincount(kinds, minlength=len(shapes) * len(_CODES)).reshape(-1, len(_CODES)).tolist()
    tensors, start = {}, 0
    for at, (name, shape) in enumerate(shapes.items()):
        if int(covered[at]) != measure((0,) * len(shape), shape):
            raise ValueError(not_covered(name))
        others = [dtype for dtype, code in _CODES.items() if counts[at][code] and dtype != dtypes[name]]
        tensors[name] = {
            "dtype": DTYPE_NAMES[reduce(torch.promote_types, others, dtypes[name])],
            "shape": shape,
            "chunks": [start, sum(counts[at])],
            "longest": int(longest[at]),
        }
        start += sum(counts[at])
    before = np.cumsum([0, *map(math.prod, shapes.values())], dtype=WORD)
    order = np.argsort(before[owners] + chunks[:, _FIRST])
    return tensors, chunks[order, _FIRST:]


def _check_shape(name: str, shape: Shape, known: Shape) -> None:
    if shape != known:
        raise ValueError(f"{name} is saved both as {list(known)} and as {list(shape)}")


def _key(name: str, shape: Sequence[int]) -> int:
    return checksum(f"{name!a}{list(shape)}".encode())


def _path(folder: Path, rank: int) -> Path:
    return folder / f"manifest-{rank}"
