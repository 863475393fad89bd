"""Recomputes blocks in backward instead of keeping their activations."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from maingrad.compat import own_buffers
from maingrad.state.module_buffers import state_buffers
from maingrad.transforms.rng import current_graph_rng
from maingrad.transforms.wrap import Wrapper


def recomputed_blocks(blocks: int, fraction: float) -> set[int]:
    """Spread evenly, so that every pipeline stage gets its share. Any fraction above 0 takes at least one."""
    count = math.ceil(round(blocks * fraction, 9))
    return {index * blocks // count for index in range(count)}


class Recomputed(Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # By `partial`, because checkpoint would take some of the block's keywords for its own.
        run: Callable[..., Any] = partial(self.__wrapped__, **kwargs)
        if (graph_rng := current_graph_rng()) is not None:
            run = graph_rng.repeatable(run)
        anchor = next((value for value in kwargs.values() if isinstance(value, torch.Tensor)), None)
        return checkpoint(
            lambda _, *inputs: run(*inputs),
            anchor,  # checkpoint finds the device, whose generator it must restore, among these
            *args,
            use_reentrant=False,
            preserve_rng_state=graph_rng is None,
            context_fn=lambda: (nullcontext(), _BufferSnapshot(self.module)),
        )


class _BufferSnapshot:
    """Swaps in copies of the buffers as the forward saw them, so that recomputation updates none twice."""

    def __init__(self, module: nn.Module) -> None:
        self._saved = [
            (owner, name, buffer.clone())
            for owner in module.modules()
            for name, buffer in state_buffers(owner, aliases=True).items()
        ]
        self._live: list[torch.Tensor | None] = []

    def __enter__(self) -> None:
        self._live = [own_buffers(owner)[name] for owner, name, _ in self._saved]
        for owner, name, value in self._saved:
            own_buffers(owner)[name] = value.clone()

    def __exit__(self, *error: object) -> None:
        for (owner, name, _), buffer in zip(self._saved, self._live, strict=True):
            own_buffers(owner)[name] = buffer
