"""Placing tensors on meshes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from maingrad.auto.leaf import Leaf, materialize
from maingrad.auto.mesh import ProcessMesh
from maingrad.auto.mixing import marked
from maingrad.auto.placements import Placements, checked, cut, local_part, settled, with_partials
from maingrad.auto.transfer import move
from maingrad.errors import MaingradError

Mesh = ProcessMesh | DeviceMesh


def shard_tensor(
    tensor: Any, mesh: Mesh, placements: Sequence[Placement], dtype: torch.dtype | None = None
) -> Any:
    """Places a whole tensor, which every rank of the job passes, on a mesh. It returns a DTensor.

    A parameter gives a new parameter, with the values that the mesh's first rank passed. Of any other tensor
    each rank keeps its own part, and nothing is sent.
    """
    if not isinstance(tensor, torch.Tensor):
        tensor = _as_tensor(tensor)
    if isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
        return _new_leaf(tensor, mesh, placements, dtype)
    return reshard(tensor if dtype is None else tensor.to(dtype), mesh, placements)


def reshard(tensor: torch.Tensor, mesh: Mesh, placements: Sequence[Placement]) -> Any:
    """The same values under other placements, or on another mesh. Gradients flow back.

    Every rank of the job calls it, in the same order, whether the meshes have that rank or not.
    """
    if not isinstance(tensor, torch.Tensor):
        raise MaingradError(f"reshard takes a tensor, not a {type(tensor).__name__}")
    target = ProcessMesh.of(mesh).device_mesh
    wanted = checked(placements, target, tensor.ndim)
    if (
        isinstance(tensor, DTensor)
        and tensor.device_mesh == target
        and wanted == settled(wanted)
        # A weight's gradient must pass as it is: redistribute would sum and round it in every backward.
        and not isinstance(tensor, nn.Parameter)
    ):
        result = tensor.redistribute(target, wanted)
        return result if torch.compiler.is_compiling() else marked(result)
    return _moved(tensor, target, wanted)


def unshard_dtensor(tensor: torch.Tensor) -> torch.Tensor:
    """The whole tensor as a plain one, on every rank of the job. All ranks call it. Gradients flow back."""
    whole: torch.Tensor = _moved(tensor, None, ()) if isinstance(tensor, DTensor) else tensor
    return whole


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _moved(tensor: torch.Tensor, mesh: DeviceMesh | None, placements: Placements) -> Any:
    materialize(tensor)
    return marked(move(tensor, mesh, placements))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _new_leaf(tensor: torch.Tensor, mesh: Mesh, placements: Any, dtype: torch.dtype | None) -> Any:
    target = ProcessMesh.of(mesh).device_mesh
    wanted, data = checked(placements, target, tensor.ndim), tensor.detach().to(dtype or tensor.dtype)
    if Leaf.of(tensor) is not None:
        raise MaingradError(
            "this parameter is already being trained: place it before decorate and shard_optimizer, or use "
            "reshard for a differentiable copy"
        )
    if tensor.is_meta:
        raise MaingradError("a tensor on the meta device has no values to place: build it on the CPU")
    if isinstance(data, DTensor):
        placed = move(data, target, wanted)
    elif not isinstance(tensor, nn.Parameter):
        placed = cut(data, target, wanted)
    else:
        copies = distribute_tensor(data.clone(), target, [Replicate()] * target.ndim)
        placed = with_partials(local_part(copies, settled(wanted)).clone(), target, wanted, data.shape)
    if isinstance(tensor, nn.Parameter):
        return marked(nn.Parameter(placed, tensor.requires_grad))
    return marked(placed.requires_grad_())


def _as_tensor(value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise MaingradError(
            f"shard_tensor takes a tensor or an array, not a {type(value).__name__}"
        ) from None
