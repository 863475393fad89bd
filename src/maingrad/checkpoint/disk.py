"""Checksums, durable writes, and I/O errors as a CheckpointError that names the file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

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
