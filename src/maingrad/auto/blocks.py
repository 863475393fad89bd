"""The layers around each block's forward: gathering its weights, and recomputing it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from maingrad.auto.layers import call_within
from maingrad.auto.mesh_groups import Crossings, mesh_groups
from maingrad.transforms.recompute import Recomputed, recomputed_blocks
from maingrad.transforms.wrap import Wrapper

if TYPE_CHECKING:
    from maingrad.auto.training import Training

_CROSSINGS = "_maingrad_crossings"


def wrap_blocks(layer: nn.Module, blocks: Sequence[str], training: "Training") -> None:
    """Where they are needed, the compiled step is cut at these, and each block is compiled by itself."""
    again = recomputed_blocks(len(blocks), float(training.strategy.recompute))
    gathers = training.arrangement.policy.shard_weights
    for block, name in enumerate(blocks):
        if block in again or gathers:
            module = layer.get_submodule(name)
            _Inner(module, training)
            if block in again:
                Recomputed(module)
            _Outer(module, training, block if gathers else None)


class _Outer(Wrapper):
    def __init__(self, module: nn.Module, training: "Training", block: int | None) -> None:
        super().__init__(module)
        self._training, self._block = training, block

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training = self._training
        kwargs[_CROSSINGS] = Crossings()
        if training.running:
            return self._run(*args, **kwargs)
        outputs = call_within(training.forward(), self._run, args, kwargs)
        training.passes.watch(outputs)
        return outputs

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self._block is None:
            return self.__wrapped__(*args, **kwargs)
        with self._training.passes.block(self._block) as outputs:
            outputs.append(self.__wrapped__(*args, **kwargs))
        return outputs[0]


class _Inner(Wrapper):
    """Makes a block's second forward just like its first, and keeps it from sending anything again."""

    def __init__(self, module: nn.Module, training: "Training") -> None:
        super().__init__(module)
        self._training = training
        self._compiled: dict[Any, Any] = {None: self.__wrapped__}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training, forward = self._training, self.__wrapped__
        if training.compile not in self._compiled:
            self._compiled[training.compile] = training.compile(
                lambda *args, **kwargs: forward(*args, **kwargs)
            )
        with training.scope(), mesh_groups().keeping(kwargs.pop(_CROSSINGS)):
            return self._compiled[training.compile](*args, **kwargs)
