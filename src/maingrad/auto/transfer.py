"""Moves a tensor from one mesh to another, and its gradient back."""

import itertools
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from maingrad.auto.mesh_groups import Ranks, mesh_groups
from maingrad.auto.placements import (
    Placements,
    addend,
    box_of,
    cut,
    local_part,
    own_box,
    settled,
    summed,
    upcast,
    with_partials,
    wrap,
)
from maingrad.comm.autograd import apply
from maingrad.comm.group import Work
from maingrad.compat import in_backward
from maingrad.errors import MaingradError
from maingrad.plan.spec import extent, index_of


@torch.compiler.disable  # type: ignore[untyped-decorator]
def move(tensor: torch.Tensor, mesh: DeviceMesh | None, placements: Placements = ()) -> Any:
    """Differentiable. A plain tensor is one that every rank has whole, and `mesh` None asks for one."""
    return apply(_Move, tensor, mesh, placements, torch.is_grad_enabled() and tensor.requires_grad)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, mesh: DeviceMesh | None, placements: Placements, returns: bool
    ) -> torch.Tensor:
        source = tensor.device_mesh if isinstance(tensor, DTensor) else None
        ctx.source, ctx.mesh, ctx.placements = source, mesh, settled(placements)
        ctx.device, ctx.weight = tensor.device, isinstance(tensor, torch.nn.Parameter)
        if source != mesh and (source is not None or returns):
            _announce(source or mesh_groups().everyone, mesh or mesh_groups().everyone, returns)
        if not isinstance(tensor, DTensor):
            assert mesh is not None
            return cut(tensor, mesh, placements)
        if mesh is None:
            return _received(tensor, mesh_groups().everyone, (Replicate(),)).clone()
        if mesh == source:
            return with_partials(local_part(tensor, ctx.placements), mesh, placements, tensor.shape)
        return with_partials(_received(tensor, mesh, ctx.placements), mesh, placements, tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _returned(ctx, gradient), None, None, None


def _returned(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
    """Any placements will do for a gradient. These follow from the call, so all ranks agree on them."""
    source, mesh, shape = ctx.source, ctx.mesh, gradient.shape
    if mesh is None:
        return cut(gradient, source, (Replicate(),) * source.ndim)
    if not isinstance(gradient, DTensor):  # autograd's zeros for an output that nothing used
        gradient = cut(gradient, mesh, ctx.placements)
    if source is None:
        # It may lead to a plain weight, and no sum of weight gradients is made in 16 bits.
        return _carried(upcast(gradient), mesh_groups().everyone, (Replicate(),)).to(ctx.device)
    if source == mesh:
        return gradient
    if source.shape != mesh.shape:
        whole = (Replicate(),) * source.ndim
        return wrap(_carried(upcast(gradient), source, whole), source, whole, shape)
    if not ctx.weight:
        return wrap(_carried(gradient, source, ctx.placements), source, ctx.placements, shape)
    part, pending = addend(gradient, ctx.placements), summed(ctx.placements)
    if part is None:
        lengths = extent(own_box(shape, mesh, pending))
        part = torch.zeros(lengths, dtype=torch.float32, device=mesh_groups().world.device)
    return wrap(_carried(wrap(part, mesh, pending, shape), source, pending), source, pending, shape)


def _received(tensor: DTensor, mesh: DeviceMesh, placements: Placements) -> torch.Tensor:
    crossings = mesh_groups().crossings
    if in_backward():
        if crossings is None:
            raise MaingradError(
                "a checkpointed function reshards from one mesh to another, which backward cannot repeat: "
                "reshard before the checkpoint, or recompute with Strategy(recompute=True)"
            )
        crossings.taken += 1
        return crossings.arrived[crossings.taken - 1].clone()
    local = _carried(tensor, mesh, placements)
    if crossings is not None:
        crossings.arrived.append(local.clone())
    return local


def _carried(tensor: DTensor, mesh: DeviceMesh, placements: Placements) -> torch.Tensor:
    """This rank's part on `mesh`. Meshes of one shape send shard to shard; others all-gather first."""
    source, shape, net = tensor.device_mesh, tensor.shape, mesh_groups()
    rank, device = net.world.rank, net.world.device
    paired = source.shape == mesh.shape
    held = local_part(tensor, placements if paired else (Replicate(),) * source.ndim)
    own = torch.empty(extent(own_box(shape, mesh, placements)), dtype=tensor.dtype, device=device)
    sends, receives = [], []
    places = itertools.product(*map(range, mesh.shape))
    for (sender, receiver), at in zip(_routes(source, mesh), places, strict=True):
        box = box_of(shape, mesh.shape, placements, at)
        if rank not in (sender, receiver) or 0 in extent(box):
            continue
        if rank != sender:
            receives.append(net.world.link(sender, receiver).receive(own, int(sender > receiver)))
            continue
        part = held if paired else held[index_of(box)]
        if rank == receiver:
            own.copy_(part)
        else:
            # The model may change its tensor in place while the send is still under way.
            part = part.clone(memory_format=torch.contiguous_format)
            sends.append(net.world.link(sender, receiver).send(part, int(receiver > sender)))
    Work(receives).wait()
    if net.flow is None:
        Work(sends).wait()
    else:
        net.flow.sends += sends
    return own


def _routes(source: DeviceMesh, mesh: DeviceMesh) -> list[tuple[int, int]]:
    """For each rank of `mesh` in order: who sends to it, and the rank."""
    senders, receivers = source.mesh.flatten().tolist(), mesh.mesh.flatten().tolist()
    if source.shape == mesh.shape:
        return list(zip(senders, receivers, strict=True))
    return [
        (rank if rank in senders else senders[at % len(senders)], rank) for at, rank in enumerate(receivers)
    ]


def _announce(source: DeviceMesh, mesh: DeviceMesh, returns: bool) -> None:
    """All ranks make the links now: in a pipeline, they reach backward in different orders."""
    net = mesh_groups()
    for sender, receiver in _routes(source, mesh) + (_routes(mesh, source) if returns else []):
        if sender != receiver:
            net.world.link(sender, receiver)
    if net.flow is not None:
        net.flow.edges.add((ranks_of(source), ranks_of(mesh)))


def ranks_of(mesh: DeviceMesh) -> Ranks:
    return frozenset(mesh.mesh.flatten().tolist())
