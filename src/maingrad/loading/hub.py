"""Pins a Hugging Face Hub model to one commit for the whole job. Each machine downloads a file once."""

import os
import tempfile
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock

from maingrad.comm.world import World
from maingrad.errors import MaingradError, listed
from maingrad.options import AnyPath

Place = TypeVar("Place", bound=AnyPath | None)
_AT_ONCE = 8


class HubName(str):
    """A repository's name, pinned to a commit. It is used like the plain name, and never looked up again."""

    revision = "main"
    cache: str | None = None
    """The cache's folder, if it is not the usual one."""
    commit: str | None = None
    files: tuple[str, ...] = ()
    unreachable: str | None = None
    """Why the look-up failed. The commit and the files then come from the cache, if it has any."""

    def download(self, files: Iterable[str]) -> Path:
        """The commit's folder in this machine's cache, once it has these files."""
        from huggingface_hub import hf_hub_download

        if self.commit is None:
            raise self.not_found()
        with self._lock():
            folder = cached_snapshot(self, self.commit, self.cache)
            missing = [file for file in files if folder is None or not (folder / file).exists()]
            if missing:
                # snapshot_download would list the files again, which not every mirror of the Hub can do.
                fetch = partial(hf_hub_download, str(self), revision=self.commit, cache_dir=self.cache)
                try:
                    with ThreadPoolExecutor(_AT_ONCE) as pool:
                        list(pool.map(fetch, missing))
                except Exception as error:  # The client's network errors share no base class across versions.
                    what = listed(missing)
                    raise MaingradError(f"Cannot download {what} of {self}: {_reason(error)}") from error
            if (folder := cached_snapshot(self, self.commit, self.cache)) is None:
                return Path(os.devnull)  # No file was wanted, and none will be found in this.
            # An offline run starts from this ref, which a download by commit does not write.
            if cached_snapshot(self, self.revision, self.cache) != folder:
                with suppress(OSError):  # The cache may be read-only.
                    (ref := folder.parents[1] / "refs" / self.revision).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    ref.write_text(self.commit)
        return folder

    def lacks(self, files: Collection[str]) -> bool:
        """Whether the commit is known to have none of these. The cache remembers that for offline runs."""
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache

        def known_absent(file: str) -> bool:
            return try_to_load_from_cache(str(self), file, self.cache, self.commit) is _CACHED_NO_EXIST

        if self.unreachable:
            return all(map(known_absent, files))
        if any(file in self.files for file in files):
            return False
        for file in files:
            # The library records a file as absent when it fails to download it.
            with suppress(Exception), self._lock():
                if not known_absent(file):
                    hf_hub_download(str(self), file, revision=self.commit, cache_dir=self.cache)
        return True

    def _lock(self) -> FileLock:
        """The library takes its own lock only after a request, which every rank would then have made."""
        return FileLock(Path(tempfile.gettempdir(), f"maingrad-{os.getuid()}-{self.commit}.lock"))

    def not_found(self) -> MaingradError:
        return MaingradError(
            f"{self!r} is not a local folder, nor a model that can be reached on the Hugging Face Hub: "
            f"{self.unreachable}"
        )


def pin(place: Place, world: World | None = None, revision: str = "main", cache: str | None = None) -> Place:
    """A `HubName` for a name on the Hub, and anything else unchanged. Errors are raised when it is used.

    With a `world`, all ranks call it, and rank 0 does the look-up for all.
    """
    found = place
    if _needs_look_up(place) and (world is None or world.rank == 0):
        found = cast(Place, _look_up(str(place), revision, cache))
    first = world.first(found if isinstance(found, HubName) else None) if world else None
    return cast(Place, first) if first is not None and first == str(place) else found


def _needs_look_up(place: object) -> bool:
    if isinstance(place, HubName) or not isinstance(place, str | os.PathLike):
        return False
    name = os.fspath(place)
    is_path = name.startswith(("/", ".", "~")) or name.endswith(".safetensors") or os.path.exists(name)
    return bool(name) and not is_path


def _look_up(name: str, revision: str, cache: str | None) -> HubName:
    from huggingface_hub import model_info

    found = HubName(name)
    found.revision, found.cache = revision, cache
    try:
        info = model_info(name, revision=None if revision == "main" else revision)
        found.commit, found.files = info.sha, tuple(file.rfilename for file in info.siblings or ())
    except Exception as error:
        found.unreachable = _reason(error)
        if folder := cached_snapshot(name, revision, cache):
            paths = filter(Path.is_file, sorted(folder.rglob("*")))
            found.files = tuple(path.relative_to(folder).as_posix() for path in paths)
            found.commit = folder.name if found.files else None
    return found


def cached_commits(name: str, revision: str) -> list[str]:
    """Those that the usual cache has a folder for: this revision's first, and then the newest."""
    from huggingface_hub import constants

    asked = cached_snapshot(name, revision)
    folders = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
    with suppress(OSError):
        return [one.name for one in sorted(folders, key=lambda one: (one != asked, -one.stat().st_mtime))]
    return []


def cached_snapshot(name: str, revision: str, cache: str | None = None) -> Path | None:
    """The revision's folder in the cache, however few of its files are there. It makes no request."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        return Path(
            snapshot_download(
                str(name), revision=revision, cache_dir=cache, ignore_patterns="*", local_files_only=True
            )
        )
    return None


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
