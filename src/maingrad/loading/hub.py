"""Models on the Hugging Face Hub: one look-up for a job, one commit, and one download for each machine."""

import os
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock

from maingrad.comm.world import World
from maingrad.errors import MaingradError

Place = TypeVar("Place", bound=str | os.PathLike[str] | None)


class HubName(str):
    """A repository's name, fixed at a commit. It goes wherever the name would, and is not looked up again."""

    commit: str | None = None
    files: tuple[str, ...] = ()
    unreachable: str | None = None
    """Why the Hub gave no answer. The commit and the files are then the cache's, if it has any."""

    def download(self, files: Iterable[str]) -> Path:
        """The commit's folder in this machine's cache, once it has these files."""
        from huggingface_hub import hf_hub_download

        if self.commit is None:
            raise self.not_found()
        repository = _cached(self)
        folder = repository / "snapshots" / self.commit
        for file in files:
            if (folder / file).exists():
                continue
            try:
                with self._lock():
                    hf_hub_download(str(self), file, revision=self.commit)
            except Exception as error:  # The client's network errors share no base class across its versions.
                raise MaingradError(f"Cannot download {file} of {self}: {_reason(error)}") from error
        # A download by commit leaves out what an offline run starts from. The cache may be read-only.
        with suppress(OSError):
            if folder.is_dir() and _cached_commit(self) != self.commit:
                (repository / "refs").mkdir(exist_ok=True)
                (repository / "refs" / "main").write_text(self.commit)
        return folder

    def lacks(self, files: Collection[str]) -> bool:
        """Whether the commit is known to have none of these. The cache keeps that for a run offline."""
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache

        def noted(file: str) -> bool:
            return try_to_load_from_cache(str(self), file, revision=self.commit) is _CACHED_NO_EXIST

        if self.unreachable:
            return all(map(noted, files))
        if any(file in self.files for file in files):
            return False
        for file in files:
            # The library notes a file as absent when it fails to download it.
            with suppress(Exception), self._lock():
                if not noted(file):
                    hf_hub_download(str(self), file, revision=self.commit)
        return True

    def _lock(self) -> FileLock:
        """The library's own lock comes after a request, which every rank would then have made."""
        return FileLock(Path(tempfile.gettempdir(), f"maingrad-{os.getuid()}-{self.commit}.lock"))

    def not_found(self) -> MaingradError:
        return MaingradError(
            f"{self!r} is not a local folder, nor a model that can be reached on the Hugging Face Hub: "
            f"{self.unreachable}"
        )


def pin(place: Place, world: World | None = None) -> Place:
    """A `HubName` for a name on the Hub, and anything else as it is. It raises nothing: the name's use does.

    With a `world`, all ranks call it, and the first one asks for all.
    """
    found = place
    if _needs_look_up(place) and (world is None or world.rank == 0):
        found = cast(Place, _look_up(str(place)))
    first = world.first(found if isinstance(found, HubName) else None) if world else None
    return cast(Place, first) if first is not None and first == str(place) else found


def _needs_look_up(place: object) -> bool:
    if isinstance(place, HubName) or not isinstance(place, str | os.PathLike):
        return False
    name = os.fspath(place)
    is_path = name.startswith(("/", ".", "~")) or name.endswith(".safetensors") or os.path.exists(name)
    return bool(name) and not is_path


def _look_up(name: str) -> HubName:
    from huggingface_hub import model_info

    found = HubName(name)
    try:
        info = model_info(name)
        found.commit, found.files = info.sha, tuple(file.rfilename for file in info.siblings or ())
    except Exception as error:
        found.unreachable = _reason(error)
        if commit := _cached_commit(name):
            folder = _cached(name) / "snapshots" / commit
            files = sorted(
                path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()
            )
            found.commit, found.files = commit if files else None, tuple(files)
    return found


def _cached(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))


def _cached_commit(name: str) -> str | None:
    with suppress(OSError, ValueError):
        return (_cached(name) / "refs" / "main").read_text().strip()
    return None


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
