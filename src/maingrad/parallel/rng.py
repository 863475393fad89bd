"""Randomness keyed by seed, step, micro-batch and block, so that no layout can shift it."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from maingrad.parallel.wrap import Wrapper

_APART = 2**63
_DRAWS: ContextVar[list[bool] | None] = ContextVar("draws", default=None)


def capturing() -> bool:
    """A GPU's generator cannot be read or set while a graph is captured. Captured models draw nothing."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generators(device: torch.device) -> list[torch.Generator]:
    """The host's generator first: a model on a GPU may draw there too."""
    if device.type != "cuda" or capturing():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[device.index]]


@contextmanager
def watching_draws() -> Iterator[list[bool]]:
    """For each stretch of a keyed forward, the list gets whether it drew a random number."""
    draws: list[bool] = []
    token = _DRAWS.set(draws)
    try:
        yield draws
    finally:
        _DRAWS.reset(token)


def _note_draws(device: torch.device) -> None:
    if (draws := _DRAWS.get()) is not None:
        for generator in generators(device):
            fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
            draws.append(not torch.equal(generator.get_state(), fresh.get_state()))


def seed_with(device: torch.device, *key: object) -> None:
    _note_draws(device)
    _seed(device, _hash(key))


def draw_apart(device: torch.device, rank: int) -> None:
    """Gives this rank a stream of its own. The seed says so, since a checkpoint restores only that."""
    if (seed := torch.default_generator.initial_seed()) < _APART:
        _seed(device, _APART + _hash(seed) // 2 + rank)


def draw_alike(device: torch.device, rank: int) -> None:
    """Ends `draw_apart`: the ranks that shared a stream before it share one again."""
    if (seed := torch.default_generator.initial_seed()) >= _APART:
        _seed(device, _hash(seed - rank))


def _hash(key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def _seed(device: torch.device, seed: int) -> None:
    for generator in generators(device):
        generator.manual_seed(seed)


@contextmanager
def keyed(device: torch.device, *key: object) -> Iterator[None]:
    """Around one micro-batch's forward. The user's own stream of random numbers goes on untouched."""
    states = [(generator, generator.get_state()) for generator in generators(device)]
    _seed(device, _hash(key))
    try:
        yield
        _note_draws(device)
    finally:
        for generator, state in states:
            generator.set_state(state)


class KeyedBlock(Wrapper):
    """What a block draws depends on no draw before it, and what follows on none of the block's.

    Each key is made from the seed that is current. A checkpoint restores that seed with the generator's
    state, so its second forward finds the same keys, and a block that runs twice gets new ones.
    """

    def __init__(
        self, module: nn.Module, block: int, device: torch.device, active: Callable[[], bool]
    ) -> None:
        """A block that the user calls by itself, while `active` is false, leaves the generators alone."""
        super().__init__(module)
        self._block, self._device, self._active = block, device, active

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._active():
            return self.__wrapped__(*args, **kwargs)
        before = torch.default_generator.initial_seed()
        seed_with(self._device, before, self._block)
        result = self.__wrapped__(*args, **kwargs)
        seed_with(self._device, before, self._block, "after")
        return result
