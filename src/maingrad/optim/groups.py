"""Validates the user's optimizers and schedulers, and finds each parameter's group, before any change."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn, optim

from maingrad.errors import MaingradError
from maingrad.optim.adamw import FusedAdamW

_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.ASGD),
)
_REFUSED = {
    optim.LBFGS: "it evaluates the model many times within a step",
    optim.SparseAdam: "master gradients are dense: use torch.optim.Adam",
}


class Membership(NamedTuple):
    group: int
    """Numbered across all optimizers."""
    indivisible: bool
    """Whether the optimizer needs the whole tensor: one that we do not know may use rows or norms."""
    fused: bool
    """Whether the fused AdamW updates it."""
    by_matrix: bool = False
    """Whether each matrix of a stack is updated by itself, as in Muon."""


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def check_optimizers(optimizers: Sequence[Any]) -> None:
    if not optimizers or not all(isinstance(optimizer, optim.Optimizer) for optimizer in optimizers):
        raise MaingradError("optimizer must be a torch.optim.Optimizer, or a list of them")


def check_clipping(norm: object) -> None:
    if norm is not None and not (isinstance(norm, int | float) and 0 < norm <= math.inf):
        raise MaingradError(f"max_grad_norm must be a positive number or None, not {norm!r}")


def memberships(
    optimizers: Sequence[optim.Optimizer], named: dict[str, nn.Parameter]
) -> dict[str, Membership]:
    """The group of each parameter that is trained."""
    names = {id(parameter): name for name, parameter in named.items()}
    found: dict[str, Membership] = {}
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    for number, (optimizer, group) in enumerate(groups):
        kind = type(optimizer)
        for refused, reason in _REFUSED.items():
            if issubclass(kind, refused):
                raise MaingradError(f"{kind.__name__} cannot be used: {reason}")
        if group.get("differentiable"):
            raise MaingradError("an optimizer with differentiable=True cannot be used: masters have no graph")
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise MaingradError(
                    f"{kind.__name__} holds a tensor of shape {list(parameter.shape)} that is no parameter "
                    "of the model. Build the optimizer from this model's parameters, anew for each Engine"
                )
            if (name := names[id(parameter)]) in found:
                raise MaingradError(f"{name} is given to the optimizers twice: list each parameter once")
            if kind is optim.Muon and parameter.dim() not in (2, 3):
                raise MaingradError(f"Muon updates matrices and stacks of them: give {name} to AdamW")
            fused = FusedAdamW.fits(optimizer)
            found[name] = Membership(number, kind not in _ELEMENTWISE, fused, by_matrix=kind is optim.Muon)
    found = {name: membership for name, membership in found.items() if named[name].requires_grad}
    if not found:
        raise MaingradError("nothing to train: every parameter of the optimizer has requires_grad=False")
    if left := [name for name, parameter in named.items() if parameter.requires_grad and name not in found]:
        more = f" and {len(left) - 1} more parameters are" if len(left) > 1 else " is"
        warnings.warn(f"{left[0]}{more} in no optimizer, and will be frozen", stacklevel=3)
    return found


def check_schedulers(schedulers: Sequence[Any], optimizers: Sequence[optim.Optimizer]) -> None:
    for scheduler in schedulers:
        if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            raise MaingradError(
                "ReduceLROnPlateau needs a metric: leave scheduler= out, and call its step(metric) yourself"
            )
        if not callable(getattr(scheduler, "step", None)):
            raise MaingradError(
                f"scheduler must have a step() method, which {type(scheduler).__name__} lacks"
            )
        if not any(getattr(scheduler, "optimizer", optimizer) is optimizer for optimizer in optimizers):
            raise MaingradError("the scheduler belongs to an optimizer that the Engine was not given")
