"""Points an optimizer at this rank's pieces of the masters."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from maingrad.errors import MaingradError
from maingrad.plan.regions import regions
from maingrad.plan.spec import ParamSpec, Span
from maingrad.state.bucket import Bucket
from maingrad.state.guards import guarded_class
from maingrad.state.store import Store


@dataclass(frozen=True, eq=False)
class Piece:
    """The part of one parameter that this rank updates."""

    position: int
    spec: ParamSpec
    bucket: Bucket
    span: Span
    """As a flat range of the rank's parameter."""
    where: slice
    """In the bucket's shard."""
    group: int
    """Among its own optimizer's groups."""
    master: torch.Tensor
    """What the optimizer holds: in the parameter's shape if it is the whole, and else flat."""


def point_at_masters(optimizer: torch.optim.Optimizer, store: Store) -> list[Piece]:
    """Groups keep their length and order: a parameter of which this rank has nothing becomes empty."""
    positions = {id(parameter): position for position, parameter in enumerate(store.parameters)}
    pieces = []
    for number, group in enumerate(optimizer.param_groups):
        for at, parameter in enumerate(group["params"]):
            piece = _piece(store, positions[id(parameter)], number)
            state = optimizer.state.pop(parameter, None)
            group["params"][at] = torch.zeros(0, device="cpu") if piece is None else piece.master
            if piece is None:
                continue
            pieces.append(piece)
            if state:
                optimizer.state[piece.master] = {
                    key: _carried(key, value, piece, group, store.world.rank) for key, value in state.items()
                }
    return sorted(pieces, key=lambda piece: (piece.bucket.layout.position, piece.where.start))


def _piece(store: Store, position: int, group: int) -> Piece | None:
    if position not in store.homes or not store.specs[position].trainable:
        return None
    bucket, slot = store.homes[position]
    span, (start, stop) = slot.within(bucket.span)
    if start == stop:
        return None
    where = slice(start, stop)
    shape = slot.spec.local_shape(store.world.rank) if stop - start == slot.numel else (stop - start,)
    if bucket.masters.compact:
        # NaN, for the few uses that no guard sees.
        master = bucket.grad_shard.new_full((), torch.nan).expand(shape).data
        guard = guarded_class(partial(_expand_masters, bucket, where))
        master.__class__ = type("Master", (guard,), {"__repr__": lambda _: f"<compact master {list(shape)}>"})
    else:
        master = bucket.masters.values(where).view(shape).data
    return Piece(position, slot.spec, bucket, span, where, group, master)


def _expand_masters(bucket: Bucket, where: slice, master: torch.Tensor) -> None:
    """Compact masters are no tensor. Whoever uses the optimizer's stand-in for one gets a real one."""
    if bucket.masters.compact:
        warnings.warn(
            "maingrad runs without compact masters: a tensor of the optimizer's param_groups was used, so "
            "they now take 4 bytes for each parameter, not 2",
            stacklevel=1,
        )
        bucket.await_weights()
        bucket.masters.store_as_fp32(bucket.weight.device)
    master.__class__ = torch.Tensor
    master.data = bucket.masters.values(where).view(master.shape)


def _carried(key: str, value: Any, piece: Piece, group: dict[str, Any], rank: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    master = piece.master
    if value.is_meta:
        if key != "sum" or "initial_accumulator_value" not in group:
            raise MaingradError(f"the optimizer's {key} for {piece.spec.name} is on the meta device")
        return torch.full_like(master, group["initial_accumulator_value"])
    dtype = torch.float32 if value.is_floating_point() else value.dtype
    whole = piece.spec.indivisible and not piece.spec.boxes
    if key == "step" or value.shape != piece.spec.shape or whole:
        on_host = value.dim() == 0 and value.is_cpu and not (group.get("fused") or group.get("capturable"))
        return value.to("cpu" if on_host else master.device, dtype)
    part = torch.empty(master.numel(), dtype=dtype, device=master.device)
    for region in regions(piece.spec, rank, piece.span):
        region.view(part).copy_(value[region.index])
    return part.view(master.shape)
