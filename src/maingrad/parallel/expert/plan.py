"""Plans expert parallel: each rank holds a run of every layer's experts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from maingrad.errors import MaingradError
from maingrad.optim.groups import Membership
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan
from maingrad.plan.spec import ParamSpec


def plan_expert_parallel(
    model: nn.Module,
    plan: ModelPlan,
    mesh: Mesh,
    specs: Sequence[ParamSpec],
    groups: Mapping[str, Membership],
) -> list[ParamSpec]:
    """The specs, which tensor parallel has split already."""
    ep = mesh.ep
    if ep == 1:
        return list(specs)
    if not plan.experts:
        raise MaingradError(
            f"ep={ep} finds no experts in {type(model).__name__} that are stacked as transformers stacks "
            "them, in gate_up_proj and down_proj: use zero 3 instead of ep"
        )
    for name, experts in plan.experts.items():
        if experts.count % ep:
            most = math.gcd(mesh.dp * mesh.cp, *(one.count for one in plan.experts.values()))
            raise MaingradError(
                f"ep={ep} does not divide the {experts.count} experts of {name}: use ep={most}"
            )
        if "forward" in vars(model.get_submodule(name)):
            raise MaingradError(
                f"the forward of {name} was replaced, and ep cannot tell what it computes: remove the "
                "patch, or use zero 3 instead of ep"
            )
    stacked = {f"{name}.{key}".lstrip(".") for name, one in plan.experts.items() for key in one.parameters}
    return [_split(spec, mesh, groups.get(spec.name)) if spec.name in stacked else spec for spec in specs]


def _split(spec: ParamSpec, mesh: Mesh, membership: Membership | None) -> ParamSpec:
    if membership is not None and membership.indivisible and not membership.by_matrix:
        raise MaingradError(
            f"{spec.name} is split by ep, but its optimizer may need all experts at once. Use Muon or an "
            "elementwise optimizer of torch.optim such as AdamW, or use zero instead of ep"
        )
    each = spec.shape[0] // mesh.ep
    boxes = tuple(
        tuple(((first, first + each), *box[1:]) for box in spec.boxes_of(tp_rank))
        for first in range(0, spec.shape[0], each)
        for tp_rank in range(mesh.tp)
    )
    return replace(spec, boxes=boxes, ep=mesh.ep)
