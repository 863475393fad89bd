"""Applies tensor, sequence and context parallel together: they share groups, and wrap the same modules."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.comm.world import World
from maingrad.parallel.context.apply import Slicer, cut_at_entry, slice_blocks
from maingrad.parallel.context.attention import attend_across
from maingrad.parallel.tensor.apply import refuse_direct_use, split_layers
from maingrad.parallel.tensor.rng import TensorRng
from maingrad.runtime.engine_plan import EnginePlan
from maingrad.transforms.compile import compiles
from maingrad.transforms.fuse import Fused


class Splitter:
    def __init__(self, model: nn.Module, engine_plan: EnginePlan, world: World) -> None:
        strategy, pairs = engine_plan.strategy, zip(model.parameters(), engine_plan.specs, strict=True)
        self._partial = {id(p): spec.name for p, spec in pairs if spec.boxes or spec.partial}
        self._model, self._splits, self._stack = model, engine_plan.splits, engine_plan.stack
        self._tensor = world.group(engine_plan.mesh.along("tp"), "activations")
        self.context = world.group(engine_plan.mesh.along("cp"), "activations")
        self._slicer = Slicer(self.context, self._tensor if strategy.sequence_parallel else Group())
        self._device, self._compiles = world.device, compiles(strategy, world.device)

    def split(self, fused: Mapping[str, Fused], active: Callable[[], bool]) -> None:
        """Call right after `fuse`. `active` says whether the engine has seeded the generators."""
        model, stack = self._model, self._stack
        rng = TensorRng(self._device, self._tensor.rank, active, compiled=self._compiles)
        sliced = stack.blocks if stack is not None and self._slicer.sequence.size > 1 else ()
        scopes = split_layers(model, self._splits, fused, self._tensor, rng, sliced)
        if stack is not None:
            slice_blocks(model, stack, scopes, self._slicer, self._device, active)
            for name in stack.attentions if self.context.size > 1 else ():
                attend_across(model.get_submodule(name), self._slicer)

    def rows_of(self, head: str | None) -> Cut | None:
        """How the head's vocabulary is sharded."""
        layer = self._splits.layers.get(head or "")
        return None if layer is None else Cut(self._tensor, 0, layer.sizes, sum(layer.sizes))

    def check_loss(self, loss: torch.Tensor) -> None:
        """Refuses a user's loss that reads a tp-sharded parameter directly."""
        refuse_direct_use(self._partial, loss, self._tensor)

    def cut_at_entry(self) -> None:
        """Call after the blocks are wrapped."""
        if self._stack is not None:
            cut_at_entry(self._model, self._stack, self._slicer)
