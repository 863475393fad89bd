"""Samples each step's global batch, independently of the layout, and shards it over the replicas."""

import atexit
import copy
import math
import multiprocessing
import os
import random
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from multiprocessing.util import Finalize
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import DataLoader, Dataset

from maingrad.data.collate import Collator
from maingrad.errors import MaingradError

# A micro-batch before it is fetched: its first sample's position in the run, and its samples' indices.
_Indices = tuple[int, list[int]]


class Samples(Protocol):
    """Any map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def _shuffled(size: int, *key: int) -> npt.NDArray[np.int64]:
    # NumPy freezes RandomState's stream, but may change Generator's in any release.
    return np.random.RandomState(key).permutation(size)


class Subset:
    def __init__(self, whole: Samples, indices: npt.NDArray[np.int64]) -> None:
        self.whole = whole
        self.indices = indices
        self.draws_random_numbers = getattr(whole, "draws_random_numbers", True)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.whole[int(self.indices[index])]


def hold_out(
    samples: Samples, fraction: float, seed: int = 0, *, most: int | None = None
) -> tuple[Subset, Subset]:
    """Samples to train on, and a random `fraction` (up to `most`) to evaluate on: at least one of each."""
    size = len(samples)
    if not 0 < fraction < 1:
        raise MaingradError(f"the held-out fraction must be above 0 and below 1, not {fraction!r}")
    if size < 2:
        raise MaingradError(f"cannot hold out a part of {size} sample(s). Give more data, or eval_data")
    count = min(max(round(fraction * size), 1), size - 1, most or size)
    # The key is longer than an epoch's, so the shuffles differ.
    order = _shuffled(size, seed, 0, 1)
    return Subset(samples, np.sort(order[count:])), Subset(samples, np.sort(order[:count]))


@dataclass(eq=False)
class SampleOrder:
    """A resumable sampler: each epoch is a seeded shuffle, cut into global batches.

    An epoch's last step is short, or with `drop_last` left out. `position`, the number of samples consumed,
    is the only state: set it to resume, on any layout.
    """

    size: int
    global_batch_size: int
    seed: int
    position: int = 0
    _: KW_ONLY
    shuffle: bool = True
    drop_last: bool = False

    def __post_init__(self) -> None:
        if self.size == 0:
            raise MaingradError("the data set is empty")
        if self.drop_last and self.size < self.global_batch_size:
            raise MaingradError(
                f"dropping the last, short step leaves nothing of {self.size} samples in steps of "
                f"{self.global_batch_size}. Keep that step, or lower the batch size"
            )
        self._shuffled_epoch: int | None = None
        self._shuffled = np.arange(0)

    @property
    def steps_per_epoch(self) -> int:
        return (math.floor if self.drop_last else math.ceil)(self.size / self.global_batch_size)

    @property
    def epoch(self) -> float:
        return self.position / self.size

    def take(self) -> list[int]:
        """The next step's samples, for all replicas together."""
        epoch, start = divmod(self.position, self.size)
        stop = min(start + self.global_batch_size, self.size)
        dropped = self.drop_last and self.size - stop < self.global_batch_size
        self.position += (self.size if dropped else stop) - start
        if not self.shuffle:
            return list(range(start, stop))
        if epoch != self._shuffled_epoch:
            self._shuffled, self._shuffled_epoch = _shuffled(self.size, self.seed, epoch), epoch
        indices: list[int] = self._shuffled[start:stop].tolist()
        return indices

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "size": self.size, "seed": self.seed, "shuffle": self.shuffle}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved position. The batch size may differ; size, seed and shuffle may not."""
        for name in ("size", "seed", "shuffle"):
            if state[name] != getattr(self, name):
                what = "number of samples" if name == "size" else name
                raise MaingradError(
                    f"the checkpoint's {what} is {state[name]}, but this run's is {getattr(self, name)}, so "
                    "the run cannot go on with the samples that it has not seen. Resume with the same "
                    "data, max_length, packing and seed"
                )
        self.position = state["position"]


@dataclass(frozen=True)
class _Fetcher(Dataset[list[Any]]):
    """Fetches and collates a step's micro-batches, seeding the global RNGs for each."""

    samples: Samples
    collate: Callable[[list[Any]], Any]
    seed: int

    @property
    def draws_random_numbers(self) -> bool:
        return getattr(self.samples, "draws_random_numbers", True) or type(self.collate) is not Collator

    def __getitem__(self, step: Sequence[_Indices]) -> list[Any]:
        if not self.draws_random_numbers:
            return [self._fetch(indices) for _, indices in step]
        batches = []
        with _forked_rngs():
            for position, indices in step:
                key = int(np.random.SeedSequence([self.seed, position]).generate_state(1)[0])
                random.seed(key)
                np.random.seed(key)
                torch.default_generator.manual_seed(key)
                batches.append(self._fetch(indices))
        return batches

    def _fetch(self, indices: list[int]) -> Any:
        return self.collate([self.samples[index] for index in indices])


@contextmanager
def _forked_rngs() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _shard(indices: Sequence[int], position: int, size: int, dp_rank: int, dp_size: int) -> list[_Indices]:
    starts = range(dp_rank * size, len(indices), dp_size * size)
    return [(position + at, list(indices[at : at + size])) for at in starts]


class StepBatches:
    """One replica's micro-batches, a step at a time.

    Micro-batches go round-robin: replica r's i-th is the step's (i x dp_size + r)-th, which is the index
    that seeds dropout in the engine. Random numbers that the user's dataset or collator draws are seeded by
    the micro-batch's position too, so augmentation survives a resume and a change of layout.

    `prefetch` steps are prepared ahead, by `workers` processes or else by a thread. A thread would share the
    global RNGs with dropout, so without workers the user's own code is not prefetched.
    """

    def __init__(
        self,
        samples: Samples,
        order: SampleOrder,
        collate: Callable[[list[Any]], Any],
        *,
        micro_batch_size: int,
        dp_rank: int,
        dp_size: int,
        prefetch: int = 2,
        workers: int = 0,
    ) -> None:
        self.samples = samples
        self.order = order
        self._fetcher = _Fetcher(samples, collate, order.seed)
        self._share = (micro_batch_size, dp_rank, dp_size)
        self._prefetch = prefetch
        self._workers = workers
        self._ahead: Generator[list[Any], None, None] | None = None
        self._expected: int | None = None

    def take(self) -> list[Any]:
        """The next step's micro-batches. On a short step there may be none."""
        if self._ahead is None or self._expected != self.order.position:
            self.close()
            self._ahead = self._fetched()
        # If the fetch raises, the position stays and the next call starts afresh.
        self._expected = None
        batches = next(self._ahead)
        self.order.take()
        self._expected = self.order.position
        return batches

    def _fetched(self) -> Generator[list[Any], None, None]:
        fetcher, steps = self._fetcher, _steps(copy.copy(self.order), self._share)
        if self._workers:
            return _in_workers(fetcher, steps, max(self._prefetch, 1), self._workers)
        if self._prefetch and not fetcher.draws_random_numbers:
            return _in_thread(fetcher, steps, self._prefetch)
        return (fetcher[step] for step in steps)

    def state_dict(self) -> dict[str, Any]:
        """The position after the steps taken, whatever has been prefetched. The same on every rank."""
        return self.order.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.order.load_state_dict(state)

    def close(self) -> None:
        """Stop the prefetch thread or the workers."""
        if self._ahead is not None:
            self._ahead.close()
        self._ahead = None

    def __enter__(self) -> "StepBatches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _steps(order: SampleOrder, share: tuple[int, int, int]) -> Iterator[list[_Indices]]:
    while True:
        position = order.position
        yield _shard(order.take(), position, *share)


def _in_workers(
    fetcher: _Fetcher, steps: Iterator[list[_Indices]], depth: int, workers: int
) -> Generator[list[Any], None, None]:
    # Imported here: it loads torch's compiler, 150 MB that tokenising does not need.
    from maingrad.compat import stop_workers

    loader = DataLoader(
        fetcher,
        batch_size=None,
        sampler=steps,
        collate_fn=list,
        num_workers=workers,
        prefetch_factor=depth,
        worker_init_fn=_start_worker,
        # Without its own generator, starting the workers would advance the global one.
        generator=torch.Generator(),
    )
    batches = iter(loader)
    # At exit multiprocessing sends its children SIGTERM and waits, and the workers ignore SIGTERM. So stop
    # them first: by Finalize in a multiprocessing child, and by atexit before torch disables its shutdown.
    stop = Finalize(None, stop_workers, (batches,), exitpriority=20)
    atexit.register(stop)
    try:
        yield from batches
    finally:
        atexit.unregister(stop)
        stop()


def end_with_parent() -> None:
    """For a DataLoader's worker, which otherwise waits for ever to hand a result to a killed parent."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_worker(worker: int) -> None:
    end_with_parent()
    # Slurm and Ctrl-C signal every process, and the rank needs its workers until it has saved.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def _in_thread(
    fetcher: _Fetcher, steps: Iterator[list[_Indices]], depth: int
) -> Generator[list[Any], None, None]:
    pool = ThreadPoolExecutor(1, thread_name_prefix="maingrad-prefetch")
    pending: deque[Future[list[Any]]] = deque()
    try:
        for step in steps:
            pending.append(pool.submit(fetcher.__getitem__, step))
            if len(pending) > depth:
                yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def eval_batches(
    samples: Samples,
    collate: Callable[[list[Any]], Any],
    *,
    micro_batch_size: int,
    dp_rank: int,
    dp_size: int,
    per_call: int = 8,
) -> Iterator[list[Any]]:
    """Each sample once, in order: this replica's micro-batches, in lists of up to `per_call`.

    Every replica gets equally many lists, so all call the engine equally often; the last may be empty.
    """
    fetcher, size = _Fetcher(samples, collate, seed=0), micro_batch_size * dp_size * per_call
    for start in range(0, len(samples), size):
        indices = range(start, min(start + size, len(samples)))
        yield fetcher[_shard(indices, start, micro_batch_size, dp_rank, dp_size)]
