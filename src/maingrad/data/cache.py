"""The token cache. The first rank to ask for an entry builds it, and publishes it by an atomic rename.

An entry is a file with its arrays' bytes, a JSON footer with their offsets, the footer's length, and a
checksum of all that.
"""

import filecmp
import hashlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from maingrad.data.options import DataOptions
from maingrad.errors import cannot

_POLL_SECONDS = 0.2
_ABANDONED_SECONDS = 3600
_BLOCK = 1 << 20
# The folder may hold the user's files too.
_OUR_PARTIALS = f"{'[0-9a-f]' * 32}.*.{'[0-9a-f]' * 32}.partial"

# Called with how many bytes of the input are done.
Report = Callable[[int], None]
# Writes the arrays, and returns the footer.
Builder = Callable[[BinaryIO, Report], dict[str, Any]]


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    footer: dict[str, Any]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _checksum(file: BinaryIO, size: int) -> bytes:
    """Of the first `size` bytes. It leaves the file at their end."""
    file.seek(0)
    value = 0
    for at in range(0, size, _BLOCK):
        value = zlib.crc32(file.read(min(_BLOCK, size - at)), value)
    return value.to_bytes(4, "little")


class Cache:
    def __init__(self, options: DataOptions) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.folder = Path(options.data_cache_dir or Path(home, "maingrad", "data")).absolute()
        self._fresh_after = time.time() if options.overwrite_cache else 0
        # Any change to this package may change the tokens, so its source is part of every key.
        self._code = digest([file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))])

    def get(self, kind: str, key: object, build: Builder, report: Report = lambda done: None) -> CacheEntry:
        """The entry for `key`. While another process builds it, wait, and report that one's progress."""
        path = self.folder / f"{digest([self._code, key])}.{kind}"
        with cannot(f"write the token cache in {self.folder}", ". Name another folder with --data_cache_dir"):
            if entry := self._read(path):
                return entry
            self.folder.mkdir(parents=True, exist_ok=True)
            lock, progress = FileLock(f"{path}.lock"), Path(f"{path}.progress")
            while True:
                try:
                    with lock.acquire(timeout=_POLL_SECONDS):
                        return self._read(path) or self._build(path, build, progress, report)
                except Timeout:
                    with suppress(OSError, ValueError):
                        report(int(progress.read_text()))
                except NotImplementedError:
                    # A file system without locks: each rank builds, and the first to finish publishes.
                    return self._build(path, build, progress, report)

    def _read(self, path: Path) -> CacheEntry | None:
        try:
            with open(path, "rb") as file:
                stale = os.fstat(file.fileno()).st_mtime < self._fresh_after
                end = file.seek(-12, os.SEEK_END)
                if stale or _checksum(file, end + 8) != file.read():
                    return None
                file.seek(end)
                length = int.from_bytes(file.read(8), "little")
                file.seek(end - length)
                return CacheEntry(path, json.loads(file.read(length)))
        except (OSError, ValueError):
            return None

    def _build(self, path: Path, build: Builder, progress: Path, report: Report) -> CacheEntry:
        reported = time.monotonic()

        def share_progress(done: int) -> None:
            nonlocal reported
            report(done)
            if time.monotonic() - reported > _POLL_SECONDS:
                progress.write_text(str(done))
                reported = time.monotonic()

        for old in self.folder.glob(_OUR_PARTIALS):
            with suppress(OSError):
                if time.time() - old.stat().st_mtime > _ABANDONED_SECONDS:
                    old.unlink()
        partial = Path(f"{path}.{uuid.uuid4().hex}.partial")
        try:
            with open(partial, "w+b") as file:
                footer = build(file, share_progress)
                text = json.dumps(footer).encode()
                file.write(text + len(text).to_bytes(8, "little"))
                file.write(_checksum(file, file.tell()))
                file.flush()
                os.fsync(file.fileno())
            # Another node may have mapped the file, and over NFS would lose it if it were replaced.
            if path.exists() and filecmp.cmp(partial, path, shallow=False):
                os.utime(path)
            else:
                os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
            progress.unlink(missing_ok=True)
        return CacheEntry(path, footer)
