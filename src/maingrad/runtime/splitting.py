"""Composes tensor, sequence and context parallel, for the planner and the engine."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.comm.world import World
from maingrad.parallel.context.apply import Slicer, cut_at_entry, slice_blocks
from maingrad.parallel.context.attention import attend_across
from maingrad.parallel.context.plan import plan_sequence
from maingrad.parallel.tensor.apply import refuse_direct_use, split_layers
from maingrad.parallel.tensor.plan import plan_tensor
from maingrad.parallel.tensor.rng import TensorRng
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan
from maingrad.plan.spec import ParamSpec
from maingrad.strategy import Strategy
from maingrad.transforms.compile import compiles
from maingrad.transforms.fuse import Fused


def plan_splits(model: nn.Module, plan: ModelPlan, strategy: Strategy, in_fp32: Sequence[str]) -> SplitPlan:
    """Refuses what cannot be split. It needs no process group, and changes nothing."""
    splits = SplitPlan()
    if strategy.tp > 1:
        splits = plan_tensor(model, plan, strategy.tp_plan, strategy.tp, in_fp32)
    if strategy.cp > 1 or strategy.sequence_parallel:
        splits = plan_sequence(model, plan, splits, strategy)
    return splits


class Splitter:
    """Changes a model as its SplitPlan says."""

    def __init__(
        self,
        model: nn.Module,
        splits: SplitPlan,
        specs: Sequence[ParamSpec],
        mesh: Mesh,
        world: World,
        strategy: Strategy,
    ) -> None:
        pairs = zip(model.parameters(), specs, strict=True)
        self._partial = {id(p): spec.name for p, spec in pairs if spec.boxes or spec.partial}
        self._model, self._splits, self._device = model, splits, world.device
        self._tensor = world.group(mesh.along("tp"), "activations")
        self.context = world.group(mesh.along("cp"), "activations")
        self._slicer = Slicer(self.context, self._tensor if strategy.sequence_parallel else Group())
        self._compiles = compiles(strategy, world.device)

    def split(self, fused: Mapping[str, Fused], active: Callable[[], bool]) -> None:
        """Call right after `fuse`. `active` says whether the engine has seeded the generators."""
        model, splits = self._model, self._splits
        rng = TensorRng(self._device, self._tensor.rank, active, compiled=self._compiles)
        sliced = splits.stack.blocks if splits.stack is not None and self._slicer.sequence.size > 1 else ()
        scopes = split_layers(model, splits, fused, self._tensor, rng, sliced)
        if splits.stack is not None:
            slice_blocks(model, splits.stack, scopes, self._slicer, self._device, active)
            for name in splits.stack.attentions if self.context.size > 1 else ():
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
        if self._splits.stack is not None:
            cut_at_entry(self._model, self._splits.stack, self._slicer)
