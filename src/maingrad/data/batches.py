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
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from itertools import count
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import DataLoader, Dataset

from maingrad.data.collate import IGNORED, Collator, Judged
from maingrad.data.shuffling import permuted, shuffled
from maingrad.errors import MaingradError

_STREAM_STEPS = 32

# A micro-batch before it is fetched: its first sample's position in the run, and its samples' indices.
_Indices = tuple[int, list[Any]]
# The size of a micro-batch, this replica's number, and the number of replicas.
Share = tuple[int, int, int]
# With the seed, it picks each epoch's shuffle. That is computed, and takes no memory, unless the key is None.
ShuffleKey = tuple[int, ...] | None


class StepPlan(NamedTuple):
    """One replica's part of a step. `outcome` goes back to the order, once the step is taken."""

    micro_batches: list[_Indices]
    outcome: Any = None


# The micro-batches, the plan's outcome, and perhaps each sample's targets.
_Fetched = tuple[list[Any], Any, list[int]]


class Samples(Protocol):
    """Any map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Subset:
    def __init__(self, whole: Samples, indices: npt.NDArray[np.int64] | range) -> None:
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
    held = _held_count(size := len(samples), fraction, most)
    # The key is longer than an epoch's, so the shuffles differ.
    order = shuffled(size, seed, 0, 1)
    return Subset(samples, np.sort(order[held:])), Subset(samples, np.sort(order[:held]))


class _Spread(Subset):
    """`size` samples at even distances. Rounded down and up, two of them share out the whole."""

    def __init__(self, whole: Samples, size: int, *, up: bool) -> None:
        super().__init__(whole, range(size))
        self._up = up

    def __getitem__(self, index: int) -> Any:
        return self.whole[((int(self.indices[index]) + self._up) * len(self.whole) - self._up) // len(self)]


def hold_out_evenly(samples: Samples, fraction: float, *, most: int | None = None) -> tuple[Subset, Subset]:
    """As `hold_out`, but every so many samples, which takes no memory."""
    held = _held_count(len(samples), fraction, most)
    return _Spread(samples, len(samples) - held, up=False), _Spread(samples, held, up=True)


def _held_count(size: int, fraction: float, most: int | None) -> int:
    if not 0 < fraction < 1:
        raise MaingradError(f"the held-out fraction must be above 0 and below 1, not {fraction!r}")
    if size < 2:
        raise MaingradError(f"cannot hold out a part of {size} sample(s). Give more data, or eval_data")
    return min(max(round(fraction * size), 1), size - 1, most or size)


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

    # Whether `_advance` gets each sample's targets, and whether `_plans` does the reading.
    _counts_targets = _reads = False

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
        self._key: ShuffleKey = None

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
        return list(self._samples_at(epoch, np.arange(start, stop)).tolist())

    def _samples_at(self, epoch: int, positions: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        if not self.shuffle:
            return positions
        if self._key is not None:
            return permuted(positions, self.size, self.seed, *self._key, epoch)
        if epoch != self._shuffled_epoch:
            self._shuffled, self._shuffled_epoch = shuffled(self.size, self.seed, epoch), epoch
        return self._shuffled[positions]

    def _plans(self, share: Share) -> Iterator[StepPlan]:
        """The steps from here on. The order itself moves only in `_advance`."""
        ahead = copy.copy(self)
        while True:
            position = ahead.position
            yield StepPlan(deal(ahead.take(), position, *share))

    def _advance(self, outcome: Any, targets: list[int]) -> None:
        self.take()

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
class _Fetcher(Dataset[_Fetched]):
    """Fetches and collates a step's micro-batches, seeding the global RNGs for each."""

    samples: Samples
    collate: Callable[[list[Any]], Any]
    seed: int
    counts_targets: bool = False

    @property
    def draws_random_numbers(self) -> bool:
        return getattr(self.samples, "draws_random_numbers", True) or type(self.collate) is not Collator

    def __getitem__(self, step: StepPlan) -> _Fetched:
        batches, targets = [], []
        with forked_rngs() if self.draws_random_numbers else nullcontext():
            for position, indices in step.micro_batches:
                if self.draws_random_numbers:
                    seed_rngs(self.seed, position)
                samples = [self.samples[index] for index in indices]
                targets += [_targets(sample) for sample in samples if self.counts_targets]
                batches.append(self.collate(samples))
        return batches, step.outcome, targets


def _targets(sample: Any) -> int:
    """Of a sample made of text, or of each answer in one."""
    if isinstance(sample, tuple):
        return _targets(sample.answer) if isinstance(sample, Judged) else sum(map(_targets, sample))
    return int(np.count_nonzero(sample["labels"].numpy() != IGNORED))


@dataclass(frozen=True)
class _NextStep(Dataset[_Fetched]):
    """Whatever the index, so that the plans too are made in the thread or the worker."""

    fetcher: _Fetcher
    steps: Iterator[StepPlan]

    def __getitem__(self, index: int) -> _Fetched:
        return self.fetcher[next(self.steps)]


def seed_rngs(*key: int) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def generator_states(device: torch.device) -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_gpu]


def set_generators(states: list[Any], device: torch.device) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if device.type == "cuda":
        torch.cuda.set_rng_state(states[3], device)


@contextmanager
def forked_rngs() -> Iterator[None]:
    states = generator_states(host := torch.device("cpu"))
    try:
        yield
    finally:
        set_generators(states, host)


def deal(indices: Sequence[int], position: int, size: int, dp_rank: int, dp_size: int) -> list[_Indices]:
    """This replica's micro-batches of a step. The cut is the same for any number of replicas."""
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
        self._fetcher = _Fetcher(samples, collate, order.seed, order._counts_targets)
        self._share = (micro_batch_size, dp_rank, dp_size)
        self._prefetch = prefetch
        self._workers = workers
        self._ahead: Generator[_Fetched, None, None] | None = None
        self._expected: int | None = None

    def take(self) -> list[Any]:
        """The next step's micro-batches. On a short step there may be none."""
        if self._ahead is None or self._expected != self.order.position:
            self.close()
            self._ahead = self._fetched()
        # If the fetch raises, the position stays and the next call starts afresh.
        self._expected = None
        batches, outcome, targets = next(self._ahead)
        self.order._advance(outcome, targets)
        self._expected = self.order.position
        return batches

    def _fetched(self) -> Generator[_Fetched, None, None]:
        fetcher, steps, depth = self._fetcher, self.order._plans(self._share), max(self._prefetch, 1)
        if self._workers and self.order._reads:
            # A stream is read in order, so by one worker.
            return _in_workers(_NextStep(fetcher, steps), count(), depth, 1)
        if self._workers:
            return _in_workers(fetcher, steps, depth, self._workers)
        if self._prefetch and not fetcher.draws_random_numbers:
            # A lane tokenises many steps' samples at once. A 4-D mask is too large to hold for so many.
            if self.order._reads and not getattr(fetcher.collate, "document_mask", False):
                depth = max(depth, _STREAM_STEPS)
            return _in_thread(_NextStep(fetcher, steps), depth)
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


def _in_workers(
    fetcher: Dataset[_Fetched], steps: Iterator[Any], depth: int, workers: int
) -> Generator[_Fetched, None, None]:
    # Imported here: it loads torch's compiler, 150 MB that tokenising does not need.
    from maingrad.compat import hide_worker, stop_workers

    def start_alone(worker: int) -> None:
        _start_worker(worker)
        # An iterable data set that finds itself in a worker may give its items in another order.
        hide_worker()

    alone = isinstance(fetcher, _NextStep)
    loader = DataLoader(
        fetcher,
        batch_size=None,
        sampler=steps,
        collate_fn=list,
        num_workers=workers,
        prefetch_factor=depth,
        # A stream's open files and generators cannot be pickled.
        multiprocessing_context="fork" if alone else None,
        worker_init_fn=start_alone if alone else _start_worker,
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
    except MaingradError as error:
        # The DataLoader puts the worker's traceback before the message.
        error.args = (str(error).rpartition(f".{type(error).__name__}: ")[2].rstrip(),)
        raise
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


def _in_thread(steps: _NextStep, depth: int) -> Generator[_Fetched, None, None]:
    pool = ThreadPoolExecutor(1, thread_name_prefix="maingrad-prefetch")
    pending: deque[Future[_Fetched]] = deque()
    try:
        for number in count():
            pending.append(pool.submit(steps.__getitem__, number))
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
        yield fetcher[StepPlan(deal(indices, start, micro_batch_size, dp_rank, dp_size))][0]
