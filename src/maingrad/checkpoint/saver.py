"""Saves rectangles of named tensors and JSON values from all ranks, synchronously or in the background."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from maingrad.checkpoint.datafile import BLOCK, write_file
from maingrad.checkpoint.folder import Staging, staging_folder
from maingrad.checkpoint.index import Part, as_folder, data_file
from maingrad.checkpoint.manifest import Manifest, join_manifests
from maingrad.comm.group import Group
from maingrad.comm.world import World
from maingrad.compat import version_of
from maingrad.errors import CheckpointError
from maingrad.options import AnyPath
from maingrad.plan.layout import aligned
from maingrad.state.offload import host_zeros

Contents = tuple[Iterable[Part], Mapping[str, Any]]


class Saver:
    """One save at a time. All ranks call its methods together, and all get the same result or error."""

    def __init__(self, world: World, block: int = BLOCK) -> None:
        self._world, self._block = world, block
        self._pending: _Save | None = None
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        """Reused between background saves: page faults and pinning cost more than the copy."""

    @property
    def pending(self) -> bool:
        """Whether `finish` has yet to report on a save."""
        return self._pending is not None

    def save(self, directory: AnyPath, contents: Callable[[], Contents], *, wait: bool = True) -> None:
        """`contents` gives this rank's parts and values, and must not communicate.

        The parts of all ranks must cover each element once. A value is taken from the first rank that has it.
        """
        self.finish()
        world, staging = self._world, None
        # The writer thread needs its own process group, to keep its collectives in order.
        group = world.group(world.everyone, "host for saves")
        try:
            with world.together():
                folder = as_folder(directory).absolute()  # The program may change directory meanwhile.
                given, values = contents()
                parts = [part._replace(data=part.data.detach()) for part in given]
                manifest = Manifest(parts, values)
                parts = [part for part in parts if part.data.numel()]
                if world.rank == 0:
                    staging = Staging(folder)
                if not wait:
                    parts = self._snapshot(parts)
            inside, generation = world.first(staging and (staging.inside, staging.generation))
        except BaseException:
            if staging is not None:
                staging.close()
            raise
        path = staging_folder(folder, inside) / data_file(world.rank, generation)
        save = _Save(group, folder, staging, path, parts, manifest, self._block)
        if wait:
            save.write()
        else:
            weakref.finalize(save, _report_unraised, save.failures, world.rank)
            save.start()
            self._pending = save

    def finish(self, *, wait: bool = True) -> bool:
        """Whether no save is under way any more. It raises the error of one that failed, once."""
        save = self._pending
        if save is None:
            return True
        if not wait and self._world.host.maximum(torch.tensor([int(save.is_alive())], device="cpu")):
            return False
        save.join()
        self._pending = None
        if save.failures:
            raise save.failures.pop()
        return True

    def await_lent(self) -> None:
        """Waits until the parts with ``lent=True`` have been written, and may change. Not a collective."""
        if self._pending is not None:
            self._pending.released.wait()

    def _snapshot(self, parts: list[Part]) -> list[Part]:
        copied = [part for part in parts if not part.lent]
        size, cuda = sum(aligned(part.data.nbytes) for part in copied), self._world.device.type == "cuda"
        if len(self._buffer) < size:
            self._buffer = self._buffer.new_empty(0)
            self._buffer = (
                host_zeros(size, torch.uint8, pinned=True) if cuda else self._buffer.new_empty(size)
            )
        copies, start = [], 0
        for part in copied:
            data = part.data
            copy = self._buffer[start : start + data.nbytes].view(data.dtype).view(data.shape)
            copies.append(part._replace(data=copy.copy_(data, non_blocking=cuda)))
            start += aligned(data.nbytes)
        for device in {part.data.device for part in copied if part.data.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return [part for part in parts if part.lent] + copies


def await_writers(timeout: float | None) -> None:
    """Waits for this process's background saves, after an error that the other ranks may not have met.

    Their main threads need not take part: a writer talks only to the other writers, which have all started.
    """
    for thread in threading.enumerate():
        if isinstance(thread, _Save):
            thread.join(timeout)


@dataclass(eq=False, repr=False)
class _Save(threading.Thread):
    """Every rank writes its file and its manifest; then rank 0 joins the manifests, and commits.

    `write` does that on the caller's thread, and `start` in the background.
    """

    group: Group
    folder: Path
    staging: Staging | None
    path: Path
    parts: list[Part]
    manifest: Manifest
    block: int

    def __post_init__(self) -> None:
        # Not a daemon: a program that ends finishes its save first.
        super().__init__(name="maingrad save", daemon=False)
        self._lent = [(part, version_of(part.data)) for part in self.parts if part.lent]
        self.released = threading.Event()
        if not self._lent:
            self.released.set()
        self.failures: list[Exception] = []

    def write(self) -> None:
        try:
            failure = self._on_every_rank(self._write_own) or self._on_every_rank(self._commit)
        finally:
            if self.staging is not None:
                self.staging.close()
        # No rank goes on while the temporary folder is still there, or locked.
        self._on_every_rank(lambda: None)
        if failure:
            raise CheckpointError(failure)

    def run(self) -> None:
        try:
            self.write()
        except CheckpointError as error:
            self.failures.append(CheckpointError(f"the background save of {self.folder} failed: {error}"))
        except Exception as error:  # A broken collective keeps its type, by which a lost rank is recognised.
            self.failures.append(error.with_traceback(None))

    def _on_every_rank(self, work: Callable[[], None]) -> str | None:
        """Runs `work`, and returns the lowest failing rank's message on all ranks."""
        failure = None
        try:
            work()
        except CheckpointError as error:
            failure = str(error)
        except Exception as error:  # Whatever it is, the other ranks must not be left waiting.
            failure = f"cannot write {self.folder}: rank {self.group.rank} met {error!r}"
        return self.group.fold(failure, lambda lower, higher: lower or higher)

    def _write_own(self) -> None:
        try:
            if not self.path.parent.is_dir():
                raise CheckpointError(
                    f"cannot write {self.folder}: rank {self.group.rank} does not see what rank 0 made "
                    "there. All ranks must name the same folder, on a file system that they share"
                )
            if self.parts:
                self.manifest.written(self.parts, *write_file(self.path, self.parts, self.block))
            for part, version in self._lent:
                if version_of(part.data) != version:
                    raise CheckpointError(f"{part.name} was changed while it was being written")
        finally:
            self.parts, self._lent = [], []
            self.released.set()
        self.manifest.write(self.path.parent, self.group.rank)

    def _commit(self) -> None:
        if (staging := self.staging) is not None:
            try:
                index = join_manifests(staging.path, self.group.size, staging.generation, self.block)
            except ValueError as error:
                raise CheckpointError(f"cannot write {self.folder}: {error}") from None
            staging.commit(index)


def _report_unraised(failures: list[Exception], rank: int) -> None:
    """Prints a failure that no later call has raised."""
    if failures and rank == 0:
        print(f"maingrad: error: {failures[0]}", file=sys.stderr)
