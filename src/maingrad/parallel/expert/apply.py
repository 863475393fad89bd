"""Wraps the experts: `fuse_experts` goes inside tensor parallel's wrappers, `wrap_layers` outside them."""

from collections.abc import Collection, Mapping

from torch import nn

from maingrad.comm.group import Group
from maingrad.kernels.sink import Sink
from maingrad.parallel.expert.dispatch import Dispatch
from maingrad.parallel.expert.local import DenseRouting, FusedExperts
from maingrad.parallel.expert.lora import Adapter
from maingrad.parallel.expert.shared import SharedExpert
from maingrad.plan.model import ModelPlan, inside
from maingrad.transforms.fuse import FusedWeight, fuse_router
from maingrad.transforms.wrap import wrapper_of


def fuse_experts(
    model: nn.Module, plan: ModelPlan, sinks: Mapping[int, Sink], group: Group, *, emulate: bool
) -> list[FusedWeight]:
    """`group` is expert parallel's. A forward that the user has replaced is left as it is."""
    fused = []
    for name, form in plan.experts.items():
        if form.router:
            fused += fuse_router(model.get_submodule(form.router), sinks, emulate=emulate)
        if "forward" not in vars(module := model.get_submodule(name)):
            each = form.count // group.size
            own = range(group.rank * each, (group.rank + 1) * each)
            adapters = {key: Adapter(model.get_submodule(path), sinks) for key, path in form.adapters.items()}
            experts = FusedExperts(module, form, sinks, own, adapters, emulate=emulate)
            fused += experts.weights.values()
            if group.size > 1:
                Dispatch(experts, group)
    return fused


def wrap_layers(model: nn.Module, plan: ModelPlan, recomputed: Collection[str] = ()) -> list[nn.Module]:
    """Returns the modules that an all-to-all parts from their block's compiled graph."""
    apart = []
    for name, form in plan.experts.items():
        module, layer = model.get_submodule(name), model.get_submodule(form.caller)
        # In the proof, one module stands for all of its kind.
        if form.dense_top_k and wrapper_of(module, FusedExperts) and not wrapper_of(module, DenseRouting):
            DenseRouting(module, form.count, form.dense_top_k)
        if (dispatch := wrapper_of(module, Dispatch)) is None:
            continue
        apart.append(module)
        # A part that is recomputed by itself must do the same work both times.
        whole = not any(part != form.caller and inside(part, form.caller) for part in recomputed)
        if form.shared and whole and form.caller not in plan.blocks:
            SharedExpert(model.get_submodule(form.shared), layer, dispatch)
            others = (child for child in layer.children() if module not in child.modules())
            apart += [child for child in others if next(child.parameters(), None) is not None]
    return apart
