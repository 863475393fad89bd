"""Ranks that are threads of this process. One that fails leaves no other waiting, as a real rank would."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeVar

import torch

from maingrad.comm.group import Group, Work
from maingrad.errors import MaingradError

_Result = TypeVar("_Result")


class Threads:
    """The ranks take turns, from one collective to the next, so they share no state at any moment."""

    def __init__(self, size: int) -> None:
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._running = list(range(size))
        self._given: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
        self._errors: list[Exception] = []
        self._arrivals = 0

    def run(self, function: Callable[[int], _Result]) -> list[_Result]:
        """Calls it on every rank, and raises the first error."""
        results: dict[int, _Result] = {}

        def main(rank: int) -> None:
            self._turns[rank].acquire()
            try:
                # Else all ranks' backwards would share a GPU's one autograd thread.
                with torch.autograd.set_multithreading_enabled(False):
                    results[rank] = function(rank)
            except Exception as error:
                self._errors.append(error)
            finally:
                following = self._following(rank)
                self._running.remove(rank)
                self._turns[following].release()

        threads = [threading.Thread(target=main, args=(rank,), daemon=True) for rank in self._running]
        for thread in threads:
            thread.start()
        self._turns[0].release()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]
        return [results[rank] for rank in range(len(threads))]

    def exchange(
        self, key: object, members: Sequence[int], rank: int, tensor: torch.Tensor
    ) -> list[torch.Tensor]:
        given = self._given[key]
        given[rank] = tensor.detach().clone()
        self._arrivals += 1
        while len(given) < len(members):
            before = self._arrivals
            self._turns[self._following(rank)].release()
            self._turns[rank].acquire()
            if self._arrivals == before:  # in a whole round
                raise MaingradError("the ranks do not reach the same collectives")
        self._given.pop(key, None)
        return [given[member] for member in members]

    def _following(self, rank: int) -> int:
        return self._running[(self._running.index(rank) + 1) % len(self._running)]


class ThreadGroup(Group):
    """It has the collectives that activations need."""

    def __init__(self, threads: Threads, members: Sequence[int], rank: int) -> None:
        super().__init__()
        self.rank, self.size = members.index(rank), len(members)
        self._threads, self._members, self._calls = threads, members, count()

    def _from_all(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        members = self._members
        return self._threads.exchange((members, next(self._calls)), members, members[self.rank], tensor)

    def all_reduce(self, tensor: torch.Tensor) -> Work:
        tensor.copy_(torch.stack(self._from_all(tensor)).sum(0))
        return Work()

    def reduce_scatter(self, whole: torch.Tensor, bounds: Sequence[int]) -> Work:
        return self.all_reduce(whole)

    def all_gather(self, whole: torch.Tensor, bounds: Sequence[int]) -> Work:
        torch.cat(self._from_all(whole[bounds[self.rank] : bounds[self.rank + 1]]), out=whole)
        return Work()

    def all_to_all(self, sent: torch.Tensor, arrived: torch.Tensor, rows: object = None) -> Work:
        torch.stack([theirs[self.rank] for theirs in self._from_all(sent)], out=arrived)
        return Work()
