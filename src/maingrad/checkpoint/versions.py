"""Reads the index of any version of the format into an `Index`."""

import json
import math
import re
import struct
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from maingrad.checkpoint.disk import check_size, damage, digest, reading
from maingrad.checkpoint.index import DTYPES, FORMAT, INDEX, OUR_FILE, VERSION, Chunk, DataFile, Entry, Index
from maingrad.checkpoint.rectangles import Shape
from maingrad.checkpoint.table import Table
from maingrad.errors import CheckpointError, DamagedCheckpointError


def read_index(folder: Path, rank: int = 0, ranks: int = 1) -> Index:
    """Also checks that the data files exist at their full size. The `ranks` share that work."""
    path = folder / INDEX
    with reading(folder):
        if not folder.is_dir():
            raise CheckpointError(f"there is no checkpoint at {folder}: it is not a folder")
        if not path.exists():
            raise _without_index(folder)
    content = load_json(path)
    with damage(path):
        if (checksum := content.pop("checksum")) != digest(content):
            raise DamagedCheckpointError(f"{path} was altered: it does not match its checksum")
        index = (_version_1 if content["version"] == 1 else _version_2)(content, path, checksum)
    with index.held():
        files = index.files[rank::ranks]
    for file in files:
        if file.size:
            check_size(folder / file.name, file.size)
    return index


def load_json(path: Path) -> dict[str, Any]:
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
    return content


def _version_2(content: Mapping[str, Any], path: Path, checksum: str) -> Index:
    """The chunks, the files and their checksums are in the table. Version 3 has the same files."""
    given = content["table"]
    chunks, files, checksums = (_count(given[key]) for key in ("chunks", "files", "checksums"))
    table = Table(
        path.parent, _count(content["generation"]), chunks, files, checksums, int(given["seed"], 16)
    )
    tensors = {}
    for name, one in content["tensors"].items():
        shape, (start, count) = _counts(one["shape"]), _counts(one["chunks"])
        if start + count > chunks:
            raise ValueError(f"the chunks of {name} are not in the table")
        listed = table.chunks(shape, start, count)
        tensors[name] = Entry(shape, DTYPES[one["dtype"]], listed, _count(one["longest"]))
    block = _count(content["block"], least=1)
    return Index(table.files(block), tensors, dict(content["values"]), checksum, table.held, table.check)


def _version_1(content: Mapping[str, Any], path: Path, checksum: str) -> Index:
    """The chunks, the files and their checksums are in the JSON."""
    files, tensors = [], {}
    for one in content["files"]:
        name, size, block = one["name"], _count(one["size"], least=1), _count(one["block"], least=1)
        if re.search(r"[/\\\0]", name) or name in ("", ".", ".."):
            raise DamagedCheckpointError(f"{path} points outside its folder, to {name!r}")
        count, checksums = -(-size // block), bytes.fromhex(one["checksums"])
        if len(checksums) != 8 * count:
            raise ValueError(f"{name} has the wrong number of checksums")
        files.append(DataFile(name, size, block, struct.unpack(f">{count}Q", checksums)))
    for name, one in content["tensors"].items():
        shape = _counts(one["shape"])
        chunks = [Chunk(_count(file), _counts(at), _counts(sizes)) for file, at, sizes in one["chunks"]]
        chunks.sort(key=lambda chunk: chunk.offset)
        tensors[name] = Entry(shape, DTYPES[one["dtype"]], chunks, math.prod(shape))
    return Index(files, tensors, dict(content["values"]), checksum, nullcontext, lambda: None)


def _count(value: object, least: int = 0) -> int:
    if type(value) is not int or value < least:
        raise ValueError(f"{value!r} is not a size")
    return value


def _counts(values: Sequence[object]) -> Shape:
    return tuple(map(_count, values))


def _without_index(folder: Path) -> CheckpointError:
    names = sorted((path.name for path in folder.iterdir()), key=lambda name: (len(name), name))
    if any(OUR_FILE.fullmatch(name) for name in names):
        return DamagedCheckpointError(f"{folder / INDEX} is missing")
    inner = [name for name in names if name.startswith("checkpoint-")]
    hint = ""
    if inner:
        hint = f". Name one of the checkpoints in it, such as {folder / inner[-1]}"
    elif "config.json" in names:
        hint = ". It looks like a from_pretrained folder, which --model and Engine(weights=...) read"
    return CheckpointError(f"{folder} is not a maingrad checkpoint: it has no {INDEX}{hint}")
