"""Linear layers and embeddings on DTensors, through the kernels that write the weight gradient in FP32.

`splits` has, for each axis of the mesh, the dimension of the weight that it splits, or -1. The compiler's
front end takes each function here as one node: only its back end knows how a gradient will be placed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from maingrad.auto.mesh_groups import mesh_groups
from maingrad.auto.placements import Placements, addend, local_part, own_box, settled, summed, wrap
from maingrad.comm.autograd import apply
from maingrad.kernels.linear import Reference, add_whole_op, look_up, product_dtype, project, project_terms
from maingrad.kernels.matmul import HALF_TYPES
from maingrad.plan.spec import extent


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def linear(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    reference: Reference,
    bias_reference: Reference,
    splits: Sequence[int],
    features: int,
    emulate: bool,
) -> Any:
    """`weight` and `bias` are this rank's parts, and `features` is the whole weight's number of rows.

    A weight that is in no bucket comes as a DTensor, and its gradient goes through autograd.
    """
    if isinstance(weight, DTensor):
        weight = apply(_ToLocal, weight, summed(weight.placements), None)
    leaves = [weight] if bias is None else [weight, bias]
    if bias is not None and isinstance(bias_reference, torch.Tensor):
        bias = apply(_Use, bias.float(), bias_reference, None, True)
    if not isinstance(inputs, DTensor):
        if mesh_groups().world.rank == 0:
            return project(inputs, weight, bias, reference, False, emulate)
        return apply(_Tie, project(inputs, weight.detach(), _detached(bias), None, False, emulate), *leaves)

    mesh, last = inputs.device_mesh, inputs.ndim - 1
    columns = Shard(last)
    # By what an axis does to the weight: the placements of the input, its gradient and the output.
    rules = {0: (Replicate(), Partial(), columns), 1: (columns, columns, Partial())}
    rows = [Replicate() if placement == columns else placement for placement in settled(inputs.placements)]
    wanted, returned, made = zip(
        *(rules.get(split, (kept,) * 3) for split, kept in zip(splits, rows, strict=True)), strict=True
    )
    shape = (*inputs.shape[:-1], features)
    dtype = product_dtype(weight)
    sums_input, sums_output = (_rounded_after(placements, mesh, dtype) for placements in (returned, made))
    placed = inputs if inputs.placements == wanted else inputs.redistribute(mesh, wanted)
    local = apply(_ToLocal, placed, returned, sums_input)
    at = mesh.get_coordinate()
    if at is None or not weight.numel():
        lengths = extent(own_box(shape, mesh, made))
        # By a matmul, because the compiler moves a collective of constants from forward to backward.
        zeros = (
            local.new_zeros(lengths) if at is None else local @ local.new_zeros(local.shape[-1], lengths[-1])
        )
        zeros = zeros.to(torch.float32 if sums_output else dtype)
        return apply(_ToDTensor, apply(_Tie, zeros, local, *leaves), inputs, made, shape, sums_output)
    if not _first(made, at, Partial()):
        bias = None
    if not _first(made, at, Replicate()):
        weight, bias, reference = weight.detach(), _detached(bias), None
    if sums_input or sums_output:
        result = project_terms(
            local, weight, bias, reference, emulate=emulate, wide_output=sums_output is not None
        )
    else:
        result = project(local, weight, bias, reference, False, emulate)
    if weight is not leaves[0] or (bias is None and len(leaves) > 1):
        result = apply(_Tie, result, *leaves)
    return apply(_ToDTensor, result, inputs, made, shape, sums_output)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def embedding(
    ids: torch.Tensor,
    weight: torch.Tensor,
    reference: Reference,
    splits: Sequence[int],
    whole: Sequence[int],
    padding: int,
) -> Any:
    """`whole` is the whole weight's shape; `padding` is -1 if there is none."""
    if not isinstance(ids, DTensor):
        if mesh_groups().world.rank == 0:
            return look_up(ids, weight, reference, padding)
        return apply(_Tie, look_up(ids, weight.detach(), None, padding), weight)

    mesh, shape = ids.device_mesh, (*ids.shape, whole[1])
    wanted = [
        kept if split < 0 else Replicate()
        for split, kept in zip(splits, settled(ids.placements), strict=True)
    ]
    rules = {0: Partial(), 1: Shard(ids.ndim)}
    made = tuple(rules.get(split, kept) for split, kept in zip(splits, wanted, strict=True))
    local, at = local_part(ids, wanted), mesh.get_coordinate()
    # The all-reduce is exact, but on a Partial each rank would round its term of whatever is added to it.
    sums = _rounded_after(made, mesh, weight.dtype)
    if at is None or not weight.numel():
        zeros = weight.new_zeros(extent(own_box(shape, mesh, made)))
        if at is not None:
            zeros = zeros.masked_fill(local[..., None] < 0, 0)  # no mere constant, as in `linear`
        return apply(_ToDTensor, apply(_Tie, zeros, weight), ids, made, shape, sums)
    foreign = None
    if 0 in splits:
        (start, stop), _ = own_box(whole, mesh, _placements(splits))
        # An id outside the whole table is left as it is, for the look-up to refuse.
        foreign = ((local < start) | (local >= stop)) & (local >= 0) & (local < whole[0])
        local, padding = (local - start).masked_fill(foreign, 0), max(padding - start, -1)
    if _first(made, at, Replicate()):
        result = look_up(local, weight, reference, padding)
    else:
        result = apply(_Tie, look_up(local, weight.detach(), None, padding), weight)
    if foreign is not None:
        result = result.masked_fill(foreign[..., None], 0)
    return apply(_ToDTensor, result, ids, made, shape, sums)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def one_use(
    weight: torch.Tensor,
    reference: Reference,
    like: DTensor | None,
    splits: Sequence[int],
    shape: Sequence[int],
) -> Any:
    """This rank's part as a tensor on the mesh of `like`. The gradient of this use is added by itself."""
    layout = None if like is None else (like.device_mesh, _placements(splits), tuple(shape))
    return apply(_Use, weight, reference, layout, mesh_groups().world.rank == 0)


def _placements(splits: Sequence[int]) -> Placements:
    return tuple(Replicate() if dim < 0 else Shard(dim) for dim in splits)


def _first(placements: Placements, at: Sequence[int], kind: Placement) -> bool:
    """Whether this rank is the first along every axis that has this placement."""
    return not any(index for placement, index in zip(placements, at, strict=True) if placement == kind)


def _detached(bias: torch.Tensor | None) -> torch.Tensor | None:
    return None if bias is None else bias.detach()


def _rounded_after(placements: Placements, mesh: DeviceMesh, dtype: torch.dtype) -> torch.dtype | None:
    """The 16-bit dtype, if a Partial spans several ranks. It is all-reduced in FP32 at once, then rounded."""
    pending = any(one == Partial() and size > 1 for one, size in zip(placements, mesh.shape, strict=True))
    return dtype if pending and dtype in HALF_TYPES else None


def _wrap_sum(
    local: torch.Tensor, mesh: DeviceMesh, placements: Placements, shape: Any, dtype: torch.dtype | None
) -> DTensor:
    """All-reduces, and rounds to `dtype`. Without one, the result stays Partial."""
    if dtype is None:
        return wrap(local, mesh, placements, shape)
    if mesh.get_coordinate() is not None:
        local = local_part(wrap(local, mesh, placements, shape), settled(placements))
    return wrap(local.to(dtype), mesh, settled(placements), shape)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, returned: Placements, sums: torch.dtype | None) -> torch.Tensor:
        ctx.layout = tensor.device_mesh, returned, tensor.shape, sums
        # Autograd gives a gradient the dtype of its tensor.
        return local_part(tensor) if sums is None else local_part(tensor).float()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _wrap_sum(gradient, *ctx.layout), None, None


class _ToDTensor(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        local: torch.Tensor,
        like: DTensor,
        placements: Placements,
        shape: Any,
        sums: torch.dtype | None,
    ) -> DTensor:
        ctx.placements, ctx.shape = settled(placements), local.shape
        return _wrap_sum(local.detach(), like.device_mesh, placements, shape, sums)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not isinstance(gradient, DTensor) or gradient.device_mesh.get_coordinate() is None:
            return torch.zeros(ctx.shape, dtype=gradient.dtype, device=gradient.device), *[None] * 4
        return local_part(gradient, ctx.placements), *[None] * 4


class _Tie(torch.autograd.Function):
    """Backward reaches the same nodes on a rank that adds nothing, so all ranks communicate alike."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        ctx.others = len(others)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient, *[None] * ctx.others


class _Use(torch.autograd.Function):
    """A compiled graph would sum a weight's gradients in 16 bits. This adds each to the FP32 bucket."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, reference: Reference, layout: Any, counts: bool) -> Any:
        ctx.layout, ctx.counts = layout, counts
        ctx.save_for_backward(reference if isinstance(reference, torch.Tensor) else None)
        return weight.clone() if layout is None else wrap(weight.detach(), *layout)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (handle,) = ctx.saved_tensors
        part = gradient if ctx.layout is None and ctx.counts else None
        if ctx.layout is not None and isinstance(gradient, DTensor):
            part = addend(gradient, ctx.layout[1])
        if handle is None or part is None:
            return part, None, None, None
        return None, add_whole_op(handle, part), None, None
