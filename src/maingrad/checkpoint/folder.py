"""Creating, replacing, listing and deleting checkpoint folders. Each change is one atomic rename."""

import fcntl
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from maingrad.checkpoint.disk import reading, sync, trying_to, write_synced, writing
from maingrad.checkpoint.index import INDEX, OUR_FILE
from maingrad.checkpoint.versions import load_json, read_index
from maingrad.errors import CheckpointError, DamagedCheckpointError
from maingrad.options import AnyPath

_NUMBERED = re.compile(r"checkpoint-([0-9]+)")
_LEFTOVER = re.compile(r"\.checkpoint-[0-9]+\.partial")
_INNER = ".maingrad.partial"


def staging_folder(folder: Path, inside: bool) -> Path:
    return folder / _INNER if inside else folder.with_name(f".{folder.name}.partial")


class Staging:
    """The temporary folder of one save, which rank 0 creates and locks.

    A new checkpoint appears when that folder is renamed. In a folder that exists, the new files take names
    that are free, and renaming the index switches from the old checkpoint to the new.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with writing(folder):
            self.inside = os.path.lexists(folder)
            self.path = staging_folder(folder, self.inside)
            self.generation = self._free_generation() if self.inside else 0
            made = [parent for parent in self.path.parents if not parent.exists()]
            self.path.mkdir(parents=True, exist_ok=True)
            for parent in made:
                sync(parent.parent)
            lock = _lock(self.path)
            if lock is None:
                raise CheckpointError(f"cannot write {folder}: another save to it is under way")
            self._lock = lock
            for path in self.path.iterdir():  # left by a save that was killed
                path.unlink()

    def commit(self, index: bytes) -> None:
        """Writes the index and publishes the checkpoint. All other files must be on the disk."""
        folder, path = self._folder, self.path / INDEX
        write_synced(path, index)
        with writing(folder):
            if not self.inside:
                sync(self.path)
                self.path.rename(folder)
                sync(folder.parent)
                return
            new = _our_files(self.path)
            for name in new:
                (self.path / name).rename(folder / name)
            sync(folder)
            path.replace(folder / INDEX)
            sync(folder)
            for name in set(_our_files(folder)) - set(new):
                (folder / name).unlink()

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        _unlock(self._lock)

    def _free_generation(self) -> int:
        folder = self._folder
        if not folder.is_dir():
            raise CheckpointError(f"cannot write {folder}: it is not a folder")
        taken = _our_files(folder)
        if os.path.lexists(folder / INDEX) and not taken:
            try:
                load_json(folder / INDEX)
            except DamagedCheckpointError:
                raise CheckpointError(
                    f"cannot write {folder}: its {INDEX} is not a checkpoint's, and would be lost"
                ) from None
        used = {int(name.split(".")[1]) if name.count(".") == 2 else 0 for name in taken}
        return min(set(range(len(used) + 1)) - used)


def list_checkpoints(directory: AnyPath) -> list[Path]:
    """The intact ``checkpoint-STEP`` folders in `directory`, by rising step. No tensor data is read."""
    return [path for path, problem in _survey(_expanded(directory)) if problem is None]


def newest_checkpoint(directory: AnyPath) -> Path | None:
    """The intact checkpoint of the highest step, or None if there never was one.

    It warns of each damaged one that it skips, and raises if no intact one is left: a fresh start would
    throw the run away. It also raises rather than skip one that is unreadable or of a newer format.
    """
    passed: list[CheckpointError] = []
    for path, problem in _survey(_expanded(directory), newest_first=True):
        if problem is None:
            for error in passed:
                warnings.warn(f"{error}. Going back to {path}", stacklevel=2)
            return path
        if not isinstance(problem, DamagedCheckpointError):
            raise problem
        passed.append(problem)
    if passed:
        raise DamagedCheckpointError(f"{passed[0]}, and {directory} has no whole checkpoint to go back to")
    return None


def prune_checkpoints(
    directory: AnyPath, keep: int | None, *, protect: Collection[AnyPath] = ()
) -> list[Path]:
    """Deletes all but the `keep` intact checkpoints of the highest steps, and what killed saves have left.

    One process calls it. It spares those in `protect`, links, and all that maingrad did not write.
    """
    if keep is not None and keep < 1:
        raise CheckpointError(f"at least one checkpoint must be kept, not {keep}")
    directory, spared = _expanded(directory), {_expanded(path).resolve() for path in protect}
    with trying_to("clean up", directory):
        for path in filter(_is_plain_folder, directory.glob(".checkpoint-*")):
            if _LEFTOVER.fullmatch(path.name) and (lock := _lock(path)) is not None:
                shutil.rmtree(path, ignore_errors=True)
                _unlock(lock)
    if keep is None:
        return []

    def surplus(*, tables: bool) -> list[Path]:
        whole = [path for path, problem in _survey(directory, tables=tables) if problem is None]
        return [path for path in whole[:-keep] if _is_plain_folder(path) and path.resolve() not in spared]

    # The tables grow with the job, so they are read only if something is about to be deleted.
    old = surplus(tables=True) if surplus(tables=False) else []
    for path in old:
        with trying_to("delete", path):
            _delete(path)
    return old


def _expanded(path: AnyPath) -> Path:
    return Path(os.path.expanduser(path))


def _delete(folder: Path) -> None:
    ours = [INDEX, *_our_files(folder)]
    shutil.rmtree(folder / _INNER, ignore_errors=True)
    if set(os.listdir(folder)) <= set(ours):
        # Renamed first, so that a kill leaves no partial checkpoint under this name.
        shutil.rmtree(folder.rename(staging_folder(folder, inside=False)))
    else:
        for name in ours:
            (folder / name).unlink()


def _survey(
    directory: Path, *, newest_first: bool = False, tables: bool = True
) -> Iterator[tuple[Path, CheckpointError | None]]:
    """Each numbered folder that we wrote, and what is wrong with it."""
    with reading(directory):
        names = os.listdir(directory) if directory.is_dir() else []
    steps = [(int(found[1]), name) for name in names if (found := _NUMBERED.fullmatch(name))]
    for _, name in sorted(steps, reverse=newest_first):
        with reading(folder := directory / name):
            if not (folder.is_dir() and ((folder / INDEX).exists() or _our_files(folder))):
                continue
        try:
            index = read_index(folder)
            if tables:
                index.check()
        except CheckpointError as problem:
            yield folder, problem
        else:
            yield folder, None


def _our_files(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if OUR_FILE.fullmatch(name)]


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _lock(folder: Path) -> int | None:
    """A descriptor that locks the folder until it is closed or the process ends; None if it is locked."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # Some cluster file systems cannot lock a folder.
    return descriptor


def _unlock(descriptor: int) -> None:
    with suppress(OSError):  # A forked data worker may have a copy of the descriptor.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
