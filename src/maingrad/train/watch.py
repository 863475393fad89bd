"""Names the rank that died or hung, and its phase, from the ranks' heartbeats in the job's store."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from maingrad.compat import default_store
from maingrad.errors import listed

_WAIT_FOR_PEERS_SECONDS = 2.0
_WAIT_FOR_REPORT_SECONDS = 30.0
_POLL_SECONDS = 0.25
_GAVE_UP, _REPORT = "maingrad/gave up", "maingrad/report"
# gloo raises a plain RuntimeError.
_LOST_PEER = re.compile(r"gloo[/:]|Timed out waiting|Connection (closed|reset) by peer|pair closure", re.I)


class RankLostError(RuntimeError):
    """Another rank died, failed or did not answer in time. Every rank that is left raises it."""

    def __init__(self, message: str, first: bool = True, orphaned: bool = False) -> None:
        super().__init__(message)
        self.first = first
        """Whether this is the lowest of the ranks that are left, which prints the error for all."""
        self.orphaned = orphaned
        """Whether the launcher is what was lost."""


class Heartbeat(NamedTuple):
    name: str = "start-up"
    number: int = 0
    """How many phases the rank has entered."""
    ending: str | None = None
    """`waited` if it gave up on the others, `failed` if it raised an error of its own."""
    detail: str | None = None

    @property
    def phase(self) -> str:
        return self.name if self.detail is None or "(" in self.name else f"{self.name} ({self.detail})"


class Watch:
    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._size, self._beat = rank, world_size, Heartbeat()
        self._lock = threading.Lock()
        self._store: Any = None if world_size == 1 else _job_store()

    def enter(self, phase: str) -> None:
        with self._lock:
            self._send(Heartbeat(phase, self._beat.number + 1))

    @contextmanager
    def following(self, detail: Callable[[], str | None]) -> Iterator[None]:
        """A thread adds `detail`, the engine's phase, to a stalled rank's heartbeat: a hung rank cannot."""
        done = threading.Event()

        def poll() -> None:
            seen = None
            while not done.wait(_POLL_SECONDS):
                with self._lock, suppress(RuntimeError):
                    beat = self._beat
                    if beat.number == seen and (now := detail()) != beat.detail:
                        self._send(beat._replace(detail=now))
                    seen = beat.number

        thread = threading.Thread(target=poll, name="maingrad-watch", daemon=True)
        if self._store is not None:
            thread.start()
        try:
            yield
        finally:
            done.set()
            if thread.is_alive():
                thread.join()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turns a broken collective into a RankLostError."""
        try:
            yield
        except RankLostError:
            raise
        except Exception as error:
            gloo_error = isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
            lost = isinstance(error, dist.DistError) or bool(gloo_error)
            if self._store is None:
                raise
            with self._lock, suppress(RuntimeError):
                self._send(self._beat._replace(ending="waited" if lost else "failed"))
            if lost:
                raise self._diagnose() from error
            raise

    def _send(self, beat: Heartbeat) -> None:
        self._beat = beat
        if self._store is not None:
            self._store.set(_key(self._rank), json.dumps(beat))

    def _diagnose(self) -> RankLostError:
        """The first rank to give up reads all heartbeats and stores a report, so the others read one key."""
        try:
            # The process group's store, whose keys do not survive a restart.
            store = default_store()
            first = store.add(_GAVE_UP, 1) == 1
            if first or not _wait_until(lambda: store.check([_REPORT]), _WAIT_FOR_REPORT_SECONDS):
                _wait_until(lambda: store.add(_GAVE_UP, 0) >= self._size - 1, _WAIT_FOR_PEERS_SECONDS)
                beats = read_heartbeats(self._store, self._size)
                waited = (rank for rank, beat in enumerate(beats) if beat.ending == "waited")
                reporter = next(waited, self._rank)
                store.set(_REPORT, json.dumps([blame(beats), reporter]))
            message, reporter = json.loads(store.get(_REPORT))
        except RuntimeError:
            return RankLostError(
                f"rank {self._rank} lost the job's store in {self._beat.phase}: the launcher, or the "
                "machine of rank 0, has gone",
                first=os.environ.get("LOCAL_RANK", "0") == "0",
                orphaned=True,
            )
        return RankLostError(message, first=reporter == self._rank)


def failed_alone() -> bool:
    """Whether this rank's Trainer has raised an error that local rank 0 has not."""
    if not dist.is_initialized():
        return False
    rank, store = dist.get_rank(), _job_store()

    def failed(rank: int) -> bool:
        return _read_heartbeat(store, rank).ending == "failed"

    with suppress(RuntimeError):
        first = rank - int(os.environ.get("LOCAL_RANK", "0"))
        return failed(rank) and not _wait_until(lambda: failed(first), _WAIT_FOR_PEERS_SECONDS)
    return False


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (true := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return true


def read_heartbeats(store: Any, world_size: int) -> list[Heartbeat]:
    return [_read_heartbeat(store, rank) for rank in range(world_size)]


def _read_heartbeat(store: Any, rank: int) -> Heartbeat:
    return Heartbeat(*json.loads(store.get(_key(rank)))) if store.check([_key(rank)]) else Heartbeat()


def blame(beats: list[Heartbeat]) -> str:
    """Names the ranks that failed, or else the ones furthest behind among those that never gave up."""
    failed = [rank for rank, beat in enumerate(beats) if beat.ending == "failed"]
    silent = [rank for rank, beat in enumerate(beats) if beat.ending is None]
    suspects = failed or silent or list(range(len(beats)))
    last = min((beats[rank] for rank in suspects), key=lambda beat: beat.number)
    ranks = [str(rank) for rank in suspects if beats[rank].number == last.number]
    who = f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"
    if failed:
        return f"{who} failed in {last.phase}"
    if silent:
        return f"{who} stopped answering in {last.phase}. If it was only slow, raise --timeout"
    return f"every rank gave up waiting, {who} in {last.phase}. If one was only slow, raise --timeout"


def _job_store() -> object:
    """Without the process group's prefixes, so that the launcher finds the same keys."""
    store: object = default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


def _key(rank: int) -> str:
    # torchrun keeps its store when it restarts the ranks.
    return f"maingrad/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/phase/{rank}"
