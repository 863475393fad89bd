"""Checksums, durable writes, and I/O and parsing errors as a CheckpointError that names the file."""

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from maingrad.errors import CheckpointError, DamagedCheckpointError


def checksum(data: bytes | memoryview) -> int:
    # Unlike the one-shot functions of some versions, update() lets other threads run.
    state = xxhash.xxh3_64()
    state.update(data)
    return state.intdigest()


def check_size(path: Path, expected: int) -> None:
    with reading(path):
        size = path.stat().st_size
    if size != expected:
        cause = "is truncated" if size < expected else "was altered"
        raise DamagedCheckpointError(f"{path} {cause}: it has {size} bytes, not {expected}")


def sync(path: Path) -> None:
    """fsyncs a file, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def write_synced(path: Path, content: bytes | memoryview) -> None:
    with writing(path):
        path.write_bytes(content)
        sync(path)


@contextmanager
def trying_to(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if verb == "read" and isinstance(error, FileNotFoundError):
            raise DamagedCheckpointError(f"{path} is missing") from None
        raise CheckpointError(f"cannot {verb} {path}: {getattr(error, 'strerror', None) or error}") from None


reading, writing = partial(trying_to, "read"), partial(trying_to, "write")


def digest(content: Mapping[str, Any]) -> str:
    """A checksum of the JSON content, not of the bytes, so that line ends and indentation may change."""
    return f"{checksum(json.dumps(content, sort_keys=True, separators=(',', ':')).encode()):016x}"


@contextmanager
def damage(path: Path) -> Iterator[None]:
    """Reports an error in parsing what was read from `path` as damage to that file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedCheckpointError(f"{path} is malformed: {cause}") from error
