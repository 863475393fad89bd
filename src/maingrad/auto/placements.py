"""The arithmetic of placements: which box of a tensor a rank holds, and its term of a gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from maingrad.compat import local_tensor, new_dtensor
from maingrad.errors import MaingradError
from maingrad.plan.spec import Box, extent, index_of

Placements = tuple[Placement, ...]


def checked(placements: Any, mesh: DeviceMesh, ndim: int) -> Placements:
    """One for each dimension of the mesh: those that are left out are Replicate."""
    if not isinstance(placements, list | tuple) or not all(isinstance(p, Placement) for p in placements):
        raise MaingradError(
            f"placements must be a list of Shard(dim), Replicate() or Partial(), not {placements!r}"
        )
    if len(placements) > mesh.ndim:
        raise MaingradError(
            f"too many placements: {len(placements)} for a mesh of {mesh.ndim} dimensions. Give one for each "
            "dimension of the mesh, not of the tensor"
        )
    found: list[Placement] = []
    for placement in placements:
        if isinstance(placement, Shard):
            if not -ndim <= placement.dim < ndim:
                raise MaingradError(f"Shard({placement.dim}) does not fit a tensor of {ndim} dimensions")
            placement = Shard(placement.dim % ndim)
        found.append(placement)
    return (*found, *[Replicate()] * (mesh.ndim - len(found)))


def settled(placements: Sequence[Placement]) -> Placements:
    """With Replicate for each Partial."""
    return tuple(placement if type(placement) is Shard else Replicate() for placement in placements)


def box_of(
    shape: Sequence[int], sizes: Sequence[int], placements: Sequence[Placement], at: Sequence[int] | None
) -> Box:
    """The rectangle of the rank at this coordinate of a mesh, cut as ``torch.chunk`` does."""
    if at is None:
        return tuple((0, 0) for _ in shape)
    box = [(0, length) for length in shape]
    for placement, size, index in zip(placements, sizes, at, strict=True):
        if isinstance(placement, Shard):
            start, stop = box[placement.dim]
            chunk = -(-(stop - start) // size)
            box[placement.dim] = min(start + index * chunk, stop), min(start + (index + 1) * chunk, stop)
    return tuple(box)


def own_box(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> Box:
    return box_of(shape, mesh.shape, placements, mesh.get_coordinate())


def wrap(local: torch.Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Any) -> DTensor:
    """A contiguous DTensor around this rank's part, unseen by autograd."""
    if mesh.get_coordinate() is None:
        local = local.new_zeros((0,) if len(shape) else ())
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return new_dtensor(local.contiguous(), mesh, tuple(placements), shape, strides)


def local_part(tensor: Any, placements: Sequence[Placement] | None = None) -> torch.Tensor:
    """This rank's part under these placements, unseen by autograd."""
    if placements is not None and tuple(placements) != tensor.placements:
        tensor = tensor.detach().redistribute(placements=placements)
    return local_tensor(tensor).detach()


def cut(whole: torch.Tensor, mesh: DeviceMesh, placements: Placements) -> DTensor:
    """From a tensor that all ranks have, with no communication."""
    part = whole.detach()[index_of(own_box(whole.shape, mesh, placements))]
    return with_partials(part.to(mesh.device_type, copy=True), mesh, placements, whole.shape)


def with_partials(local: torch.Tensor, mesh: DeviceMesh, placements: Placements, shape: Any) -> DTensor:
    """`local` is the part under the settled placements. Along a Partial axis, the first rank holds it all."""
    at = mesh.get_coordinate() or [0] * mesh.ndim
    if any(placement == Partial() and index for placement, index in zip(placements, at, strict=True)):
        local = torch.zeros_like(local)
    return wrap(local, mesh, placements, shape)


def addend(gradient: DTensor, placements: Placements) -> torch.Tensor | None:
    """What this rank adds, in FP32, so that the sum along a weight's Replicate axes is its gradient.

    A Partial is not reduced, a Replicate counts on the first rank only, and a Shard is padded with zeros.
    So nothing is sent, unless the gradient is laid out otherwise along an axis that splits the weight.
    """
    mesh = gradient.device_mesh
    at = mesh.get_coordinate()
    if at is None:
        return None
    split = [placement.dim for placement in placements if isinstance(placement, Shard)]

    def target(own: Placement, given: Placement) -> Placement:
        free = given in (Partial(), Partial("avg")) or (type(given) is Shard and given.dim not in split)
        return given if own.is_replicate() and free else own

    targets = tuple(map(target, placements, gradient.placements))
    local = local_part(gradient.float(), targets)
    for placement, index, size in zip(targets, at, mesh.shape, strict=True):
        if placement.is_replicate() and index:
            return None
        if placement == Partial("avg"):
            local = local / size
    box, own = own_box(gradient.shape, mesh, targets), own_box(gradient.shape, mesh, placements)
    if box == own:
        return local
    padded = local.new_zeros(extent(own))
    padded[index_of(box, own)] = local
    return padded


def upcast(tensor: torch.Tensor) -> Any:
    """In FP32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def summed(placements: Sequence[Placement]) -> Placements:
    """Partial for each Replicate: the placements of a weight's gradient before its all-reduce."""
    return tuple(Partial() if placement.is_replicate() else placement for placement in placements)
