"""A checkpoint's index: its files, and which rectangle of which tensor each holds.

docs/checkpoints.md specifies the format. Every later release must read what this one writes.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from maingrad.errors import CheckpointError, DamagedCheckpointError

INDEX = "index.json"
FORMAT = "maingrad-checkpoint"
VERSION = 1
DATA_FILE = re.compile(r"maingrad-\d{5,}(\.\d+)?\.safetensors")
DIGITS = 16
"""Of one checksum."""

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
"""By safetensors' names."""
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

Shape = tuple[int, ...]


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


class Chunk(NamedTuple):
    """A stored rectangle."""

    file: int
    offset: Shape
    shape: Shape


@dataclass
class Entry:
    """A stored tensor. Its chunks cover each element once."""

    shape: Shape
    dtype: torch.dtype
    chunks: list[Chunk] = field(default_factory=list)


class DataFile(NamedTuple):
    name: str
    size: int
    block: int
    """Each stretch of this many bytes has a checksum, so that a reader need check only what it reads."""
    checksums: str


@dataclass
class Index:
    files: list[DataFile] = field(default_factory=list)
    tensors: dict[str, Entry] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    checksum: str = ""
    """Of the index that was read."""

    def add(self, other: "Index") -> None:
        """Takes in what another rank has written."""
        for name, theirs in other.tensors.items():
            self.add_chunks(name, theirs, len(self.files))
        self.files += other.files
        for key, value in other.values.items():
            self.values.setdefault(key, value)

    def add_chunks(self, name: str, given: Entry, first_file: int = 0) -> None:
        entry = self.tensors.setdefault(name, Entry(given.shape, given.dtype))
        if entry.shape != given.shape:
            raise CheckpointError(f"{name} is saved both as {list(entry.shape)} and as {list(given.shape)}")
        if entry.dtype != given.dtype:
            entry.dtype = torch.promote_types(entry.dtype, given.dtype)
        entry.chunks += [chunk._replace(file=chunk.file + first_file) for chunk in given.chunks]

    def check_cover(self) -> None:
        for name, entry in self.tensors.items():
            if not tiles(entry.shape, entry.chunks):
                raise ValueError(f"the parts of {name} do not cover each of its elements once")

    def to_bytes(self) -> bytes:
        content = {
            "format": FORMAT,
            "version": VERSION,
            "files": [file._asdict() for file in self.files],
            "tensors": {
                name: {"dtype": DTYPE_NAMES[entry.dtype], "shape": entry.shape, "chunks": entry.chunks}
                for name, entry in self.tensors.items()
            },
            "values": self.values,
        }
        # Through JSON once, so that the checksum is of what a reader will see.
        content = json.loads(json.dumps(content, allow_nan=False))
        return json.dumps(content | {"checksum": _digest(content)}, separators=(",", ":")).encode() + b"\n"


def as_folder(directory: object) -> Path:
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise CheckpointError(f"a checkpoint needs the name of a folder, not {directory!r}")
    return Path(directory).expanduser()


def chunk_key(name: str, offset: Sequence[int]) -> str:
    """What a chunk is called in its file."""
    return f"{name}@{','.join(map(str, offset))}"


def checksum(data: bytes | memoryview) -> str:
    # Unlike the one-shot functions of some versions, update() lets other threads run.
    state = xxhash.xxh3_64()
    state.update(data)
    return state.hexdigest()


def tiles(shape: Shape, chunks: Sequence[Chunk]) -> bool:
    """Whether the chunks cover each element exactly once.

    A rectangle is the signed sum of the orthants at its corners, so all but the whole's corners must cancel.
    """
    balance: dict[Shape, int] = {}
    for weight, offset, sizes in [(-1, (0,) * len(shape), shape), *((1, c.offset, c.shape) for c in chunks)]:
        if len(offset) != len(shape) or len(sizes) != len(shape):
            return False
        corners: list[tuple[Shape, int]] = [((), weight)] if math.prod(sizes) else []
        for start, size, limit in zip(offset, sizes, shape, strict=True):
            if not 0 <= start <= start + size <= limit:
                return False
            ends = [(start, 1), (start + size, -1)][: 1 + (start + size < limit)]
            corners = [((*corner, end), sign * flip) for corner, sign in corners for end, flip in ends]
        for corner, sign in corners:
            balance[corner] = balance.get(corner, 0) + sign
    return not any(balance.values())


def read_index(folder: Path) -> Index:
    """The index of a checkpoint whose files are all there, at their full size."""
    path = folder / INDEX
    with reading(folder):
        if not folder.is_dir():
            raise CheckpointError(f"there is no checkpoint at {folder}: it is not a folder")
        if not path.exists():
            raise _without_index(folder)
    index = parse_index(path)
    with damage(path):
        index.check_cover()
    for file in index.files:
        with reading(folder / file.name):
            size = (folder / file.name).stat().st_size
        if size != file.size:
            cause = "is truncated" if size < file.size else "was altered"
            raise DamagedCheckpointError(
                f"{folder / file.name} {cause}: it has {size} bytes, not {file.size}"
            )
    return index


def parse_index(path: Path) -> Index:
    with reading(path):
        text = path.read_bytes()
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(
            f"{path} is truncated or was altered: it is not JSON ({error})"
        ) from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise DamagedCheckpointError(f"{path} is not the index of a maingrad checkpoint")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this maingrad reads up to {VERSION}: upgrade maingrad"
        )
    with damage(path):
        files = [DataFile(*(file[key] for key in DataFile._fields)) for file in content["files"]]
        for file in files:
            if re.search(r"[/\\\0]", file.name) or file.name in ("", ".", ".."):
                raise DamagedCheckpointError(f"{path} points outside its folder, to {file.name!r}")
        if (digest := content.pop("checksum")) != _digest(content):
            raise DamagedCheckpointError(f"{path} was altered: it does not match its checksum")
        for file in files:
            if _count(file.block) < 1 or len(file.checksums) != DIGITS * -(-_count(file.size) // file.block):
                raise ValueError(f"{file.name} has the wrong number of checksums")
        tensors = {name: _entry(entry, len(files)) for name, entry in content["tensors"].items()}
        return Index(files, tensors, dict(content["values"]), digest)


def _entry(given: Mapping[str, Any], files: int) -> Entry:
    chunks = [Chunk(_count(file), _counts(offset), _counts(shape)) for file, offset, shape in given["chunks"]]
    if any(chunk.file >= files for chunk in chunks):
        raise ValueError("a chunk lies in a file that is not listed")
    return Entry(_counts(given["shape"]), DTYPES[given["dtype"]], chunks)


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a size")
    return value


def _counts(values: Sequence[object]) -> Shape:
    return tuple(map(_count, values))


def _digest(content: Mapping[str, Any]) -> str:
    """Of the content and not the bytes, so that line ends and indentation may change."""
    return checksum(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def _without_index(folder: Path) -> CheckpointError:
    names = sorted((path.name for path in folder.iterdir()), key=lambda name: (len(name), name))
    if any(DATA_FILE.fullmatch(name) for name in names):
        return DamagedCheckpointError(f"{folder / INDEX} is missing")
    inner = [name for name in names if name.startswith("checkpoint-")]
    hint = ""
    if inner:
        hint = f". Name one of the checkpoints in it, such as {folder / inner[-1]}"
    elif "config.json" in names:
        hint = ". It looks like a from_pretrained folder, which --model and Engine(weights=...) read"
    return CheckpointError(f"{folder} is not a maingrad checkpoint: it has no {INDEX}{hint}")


@contextmanager
def damage(path: Path) -> Iterator[None]:
    """Around code that takes apart what was read from `path`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedCheckpointError(f"{path} is malformed: {cause}") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror or error}") from None
