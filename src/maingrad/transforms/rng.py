"""RNG seeds keyed by seed, step, micro-batch and block, so that dropout does not depend on the layout."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any

import torch
from torch import nn

from maingrad.transforms.wrap import Method, Wrapper

_PER_RANK = 2**63
_GRAPH_RNG: ContextVar["GraphRng | None"] = ContextVar("graph RNG", default=None)

Key = tuple[object, ...]


def capturing() -> bool:
    """A GPU's generator cannot be read or seeded while a graph is captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generators(device: torch.device) -> list[torch.Generator]:
    """The CPU generator first: a model on a GPU may draw there too."""
    if device.type != "cuda" or capturing():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


class GraphRng:
    """Gives a CUDA graph the random numbers that an eager run of the same micro-batch would draw.

    A segment lasts from one seeding to the next. The warm-up run shows which segments draw, and how each seed
    derives from an earlier one. In the capture each of those segments has a generator of its own, whose
    seed the graph reads anew at every replay.
    """

    def __init__(self, device: torch.device) -> None:
        self.generators: dict[int, torch.Generator] = {}
        """By segment."""
        self.on_host = False
        """Whether the model draws on the CPU too, which a graph would freeze."""
        self._device = device
        self._default = torch.cuda.default_generators[device.index]
        self._own_state = self._default.graphsafe_get_state()
        self._seeds: list[int] = []
        self._derivations: list[tuple[int, Key]] = []
        self._states: list[torch.Tensor] = []
        self._offsets: dict[int, int] = {}
        """For the segments that repeat a part of another, how far that one had drawn."""

    def tracking(self) -> AbstractContextManager[None]:
        """Around one micro-batch's forward and backward."""
        self._seeds, self._derivations = [], []
        return self._current()

    def seed(self, key: Key) -> None:
        """Before a replay, with the key that `keyed` would get."""
        seeds = [_hash(key)]
        for parent, rest in self._derivations[1:] if self.generators else ():
            seeds.append(_hash((seeds[parent], *rest)) if rest else seeds[parent])
        for number, generator in self.generators.items():
            generator.manual_seed(seeds[number]).set_offset(self._offsets.get(number, 0))

    def repeatable(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """For a recomputed forward: its second call draws what its first drew."""
        seed, calls = self._seeds[-1], count()
        offset = 0 if capturing() else self._default.get_offset()

        def run(*args: Any) -> Any:
            if not next(calls):
                return forward(*args)
            with self._current(), _seeded(self._device, seed, (seed,)):  # backward has a thread of its own
                if not capturing():
                    self._offsets[len(self._seeds) - 1] = offset
                    self._default.set_offset(offset)
                    self._states[1] = self._default.get_state()
                return forward(*args)

        return run

    def begin(self, seed: int, key: Key) -> None:
        """After a seeding. A `key` starts with the seed that it derives from, and may be only that."""
        number = len(self._seeds)
        self._derivations.append((self._seeds.index(key[0]) if key[0] in self._seeds else 0, key[1:]))
        self._seeds.append(seed)
        if not capturing():
            self._states = [generator.get_state() for generator in generators(self._device)]
        elif number in self.generators:
            self._default.graphsafe_set_state(self.generators[number])

    def end(self) -> None:
        states, self._states = self._states, []
        if capturing():
            self._default.graphsafe_set_state(self._own_state)
        elif states:
            self.on_host |= not torch.equal(states[0], torch.default_generator.get_state())
            if not torch.equal(states[1], self._default.get_state()):
                self.generators[len(self._seeds) - 1] = self._default.clone_state()

    @contextmanager
    def _current(self) -> Iterator[None]:
        token = _GRAPH_RNG.set(self)
        try:
            yield
        finally:
            _GRAPH_RNG.reset(token)


def current_graph_rng() -> GraphRng | None:
    """Set while a CUDA graph is warmed up or captured."""
    return _GRAPH_RNG.get()


def seed_with(device: torch.device, *key: object) -> None:
    _seed(device, _hash(key), key)


def draw_apart(device: torch.device, rank: int) -> None:
    """Switches to a per-rank stream. The seed's top bit records that: recomputation restores only seeds."""
    if (seed := torch.default_generator.initial_seed()) < _PER_RANK:
        _seed(device, _PER_RANK + _hash(seed) // 2 + rank)


def draw_alike(device: torch.device, rank: int) -> None:
    """Ends `draw_apart`: the ranks that shared a stream before it share one again."""
    if (seed := torch.default_generator.initial_seed()) >= _PER_RANK:
        _seed(device, _hash(seed - rank))


def _hash(key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def _seed(device: torch.device, seed: int, key: Key = (None,)) -> None:
    if (tracker := _GRAPH_RNG.get()) is not None:
        tracker.end()
    for generator in generators(device):
        generator.manual_seed(seed)
    if tracker is not None:
        tracker.begin(seed, key)


def keyed(device: torch.device, key: Key) -> AbstractContextManager[None]:
    """Around one micro-batch's forward. The user's RNG state is restored afterwards."""
    return _seeded(device, _hash(key), key)


@contextmanager
def _seeded(device: torch.device, seed: int, key: Key) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in generators(device)]
    _seed(device, seed, key)
    try:
        yield
    finally:
        if (tracker := _GRAPH_RNG.get()) is not None:
            tracker.end()
        for generator, state in states:
            generator.set_state(state)


def key_block(module: nn.Module, block: int, device: torch.device, active: Callable[[], bool]) -> None:
    """Reseeds before and after a block, so that its random numbers are independent of all others.

    Each key derives from the current seed. An activation checkpoint restores that seed with the generator's
    state, so recomputation finds the same keys, while a block that is called twice gets new ones.
    """

    def reseeding(forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if not active():  # the user has called the block by itself
            return forward(*args, **kwargs)
        before = torch.default_generator.initial_seed()
        seed_with(device, before, block)
        result = forward(*args, **kwargs)
        seed_with(device, before, block, "after")
        return result

    Wrapper(module, reseeding)
