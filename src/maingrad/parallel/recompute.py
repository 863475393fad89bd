"""Recomputes blocks in backward instead of keeping their activations."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from maingrad.parallel.rng import capturing
from maingrad.parallel.wrap import Wrapper


def recomputed_blocks(blocks: int, fraction: float) -> set[int]:
    """Spread evenly, so that every pipeline stage gets its share. Any fraction above 0 takes at least one."""
    count = math.ceil(round(blocks * fraction, 9))
    return {index * blocks // count for index in range(count)}


class Recomputed(Wrapper):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # By `partial`, because checkpoint would take some of the block's keywords for its own.
        run = partial(self.__wrapped__, **kwargs)
        anchor = next((value for value in kwargs.values() if isinstance(value, torch.Tensor)), None)
        return checkpoint(
            lambda _, *inputs: run(*inputs),
            anchor,  # checkpoint finds the device, whose generator it must restore, among these
            *args,
            use_reentrant=False,
            preserve_rng_state=not capturing(),
            context_fn=lambda: (nullcontext(), KeepBuffers(self._module)),
        )


class KeepBuffers:
    """Around a forward that only repeats another: it must not move running statistics again."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._saved: list[tuple[nn.Module, str, torch.Tensor, torch.Tensor]] = []

    def __enter__(self) -> None:
        self._saved = [
            (module, name, buffer, buffer.clone())
            for module in self._module.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    def __exit__(self, *error: object) -> None:
        for module, name, buffer, value in self._saved:
            buffer.data.copy_(value)
            module._buffers[name] = buffer
