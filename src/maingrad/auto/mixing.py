"""What is added to DTensor's rules: plain tensors count as replicated, and meshes must agree.

Linear layers and embeddings are sent to the fused kernels from here.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from maingrad.auto import fused
from maingrad.auto.leaf import Leaf, materialize
from maingrad.auto.mesh import ProcessMesh
from maingrad.auto.placements import local_part, wrap
from maingrad.auto.rules import Function, on_placed
from maingrad.auto.transfer import move
from maingrad.compat import (
    function_modes,
    is_view,
    never_compile_alone,
    no_subclass_dispatch,
    no_torch_function,
    shallow_copy_check,
    tree_map_only,
)
from maingrad.errors import MaingradError
from maingrad.kernels.linear import Reference, product_dtype
from maingrad.kernels.matmul import HALF_TYPES
from maingrad.state.guards import WITHOUT_VALUES

# These take a second tensor without computing with its values.
_UNMIXED = (torch.Tensor.to, torch.Tensor.type_as, shallow_copy_check)
_MATMULS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.__matmul__)
_NO_OPERATIONS = WITHOUT_VALUES | {
    *(torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad),
    torch.Tensor.data.__set__,  # type: ignore[attr-defined]
}


class Mixing(TorchFunctionMode):
    """Applies these rules within a layer's forward. The compiler can trace it."""

    @never_compile_alone
    def __torch_function__(
        self, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return _mixed(func, args, kwargs or {})
        return _traceable(_eagerly(func, args, kwargs or {}))

    @staticmethod
    def active() -> bool:
        return any(isinstance(mode, Mixing) for mode in function_modes())


class DistTensor(DTensor):
    """A DTensor that brings the same rules to code outside the layer, such as the loss."""

    __slots__ = ()

    @classmethod
    @never_compile_alone
    def __torch_function__(
        cls, func: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.backward:
            # A checkpoint's second forward runs in there, and needs the rules that its first had.
            return func(bare(args[0]), *args[1:], **(kwargs or {}))
        return _marked(_eagerly(func, args, kwargs or {}), args)

    @property
    def process_mesh(self) -> ProcessMesh:
        return ProcessMesh.of(self.device_mesh)

    def item(self) -> Any:
        """A Partial is all-reduced first, so all ranks of the mesh call it. The other ranks get NaN."""
        if self.device_mesh.get_coordinate() is None:
            return torch.nan
        return local_part(self, (Replicate(),) * len(self.placements)).item()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        local = local_part(self.detach()).clone()
        copy: Any = wrap(local, self.device_mesh, self.placements, self.shape).requires_grad_(
            self.requires_grad
        )
        if isinstance(self, torch.nn.Parameter):
            copy = torch.nn.Parameter(copy, self.requires_grad)
        return memo.setdefault(id(self), _marked(copy))

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else str(self)


class GuardedDistTensor(DistTensor):
    """The class of a placed weight while ZeRO 3 has freed it. Its first use gathers it."""

    __slots__ = ()

    def to_local(self, **options: Any) -> torch.Tensor:
        materialize(self)
        return self.to_local(**options)

    def redistribute(self, *args: Any, **options: Any) -> DTensor:
        materialize(self)
        return self.redistribute(*args, **options)


def marked(value: Any) -> Any:
    """Makes DistTensors of the new DTensors in any nest of containers, except within a layer's forward."""
    return value if Mixing.active() else tree_map_only(DTensor, _marked, value)


def bare(tensor: DTensor) -> Any:
    """As a DTensor of torch's own class."""
    if type(tensor) is DTensor or isinstance(tensor, torch.nn.Parameter):
        return tensor
    with no_subclass_dispatch():
        return _traceable(tensor.view_as(tensor))


def _traceable(result: Any) -> Any:
    """The compiler cannot take in a view on a mesh that lacks this rank. It is empty, so a copy is free."""
    if type(result) in (list, tuple):
        return type(result)(map(_traceable, result))
    elsewhere = type(result) is DTensor and result.device_mesh.get_coordinate() is None
    with no_torch_function():
        return result.clone() if elsewhere and is_view(result) else result


def _marked(result: Any, given: tuple[Any, ...] = ()) -> Any:
    for value in result if isinstance(result, list | tuple) else (result,):
        if type(value) is DTensor and not any(value is other for other in given):
            value.__class__ = DistTensor
    return result


def _eagerly(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func in _NO_OPERATIONS:
        with no_subclass_dispatch():
            return func(*args, **kwargs)
    ours = False
    for tensor in _tensors(args, kwargs):
        ours |= isinstance(tensor, DistTensor)
        if (leaf := Leaf.of(tensor)) is not None:
            if leaf.materialize is not None:
                leaf.materialize()
            leaf.find_hooks()
    if not ours:
        return _mixed(func, args, kwargs)
    with no_subclass_dispatch():
        return _mixed(func, args, kwargs)


def _mixed(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = list(_tensors(args, kwargs))
    if not tensors or any(func is other for other in _UNMIXED):
        return func(*args, **kwargs)
    placed = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    for other in placed[1:]:
        if other.device_mesh != placed[0].device_mesh:
            _refuse(getattr(func, "__name__", "an operation"), placed[0], other)
    like = placed[0] if placed else None
    if func is F.linear:
        return _linear(like, *args, **kwargs)
    if func is F.embedding:
        return _embedding(like, *args, **kwargs)
    if (
        torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and getattr(func, "__name__", "") != "__get__"
    ):
        args = tuple(_one_use(value, like) for value in args)
        kwargs = {key: _one_use(value, like) for key, value in kwargs.items()}
    if like is None:
        return func(*args, **kwargs)
    if len(placed) < len(tensors):
        args = tuple(_lifted(value, like) for value in args)
        kwargs = {key: _lifted(value, like) for key, value in kwargs.items()}
    is_product = any(func is other for other in _MATMULS) and len(args) == 2 and not kwargs
    if is_product and _splits_in_16_bits(args[1]):
        return _linear(like, args[0], args[1].t())
    return on_placed(func, args, kwargs)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for value in (*args, *kwargs.values()):
        for item in value if isinstance(value, list | tuple) else (value,):
            if isinstance(item, torch.Tensor):
                yield item


def _lifted(value: Any, like: DTensor | None) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_lifted(item, like) for item in value])
    if like is None or not isinstance(value, torch.Tensor) or isinstance(value, DTensor):
        return value
    mesh, whole = like.device_mesh, (Replicate(),) * len(like.placements)
    if not (value.requires_grad and torch.is_grad_enabled()):
        return DTensor.from_local(value.detach(), mesh, whole)
    leaf = Leaf.of(value)
    return move(value, mesh, whole) if leaf is None or not leaf.fuses else _one_use(value, like)


def _one_use(value: Any, like: DTensor | None) -> Any:
    leaf = Leaf.of(value) if isinstance(value, torch.Tensor) else None
    if leaf is None or not leaf.fuses or not value.requires_grad:
        return value
    like = like if leaf.plain else value.detach()
    return fused.one_use(leaf.local, _reference(leaf, value), like, _splits(leaf, like), tuple(value.shape))


def _linear(
    like: DTensor | None, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> Any:
    leaf, extra = Leaf.of(weight), Leaf.of(bias)
    input = _lifted(input, like)
    if leaf is not None and leaf.fuses and weight.ndim == 2:
        splits, emulate = _splits(leaf, like), leaf.emulate
        part, reference = _local(leaf, weight), _reference(leaf, weight)
    elif splits := _splits_in_16_bits(weight):
        part, reference, emulate = weight, None, not weight.is_cuda
    else:
        return F.linear(input, _lifted(weight, like), _lifted(bias, like))
    if input.shape[-1] != weight.shape[1]:
        name = "a linear layer" if leaf is None else leaf.name
        raise MaingradError(f"{name} takes {weight.shape[1]} features, and got {input.shape[-1]}")
    own_bias, bias_reference = None, None
    with_rows = tuple(0 if split == 0 else -1 for split in splits)
    if bias is not None and extra is not None and extra.fuses and _splits(extra, like) == with_rows:
        own_bias, bias_reference, bias = _local(extra, bias), _reference(extra, bias), None
    result = fused.linear(input, part, own_bias, reference, bias_reference, splits, weight.shape[0], emulate)
    return result if bias is None else result + _lifted(bias, like).to(result.dtype)


def _splits_in_16_bits(weight: torch.Tensor) -> tuple[int, ...]:
    """Empty, unless DTensor's own product with this matrix would make a sum over ranks in 16 bits."""
    if not isinstance(weight, DTensor) or weight.ndim != 2 or product_dtype(weight) not in HALF_TYPES:
        return ()
    if not all(one in (Shard(0), Shard(1), Replicate()) for one in weight.placements):
        return ()
    splits = tuple(one.dim if isinstance(one, Shard) else -1 for one in weight.placements)
    divided = any(split >= 0 and weight.device_mesh.size(axis) > 1 for axis, split in enumerate(splits))
    return splits if divided else ()


def _embedding(
    like: DTensor | None,
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    leaf, ids = Leaf.of(weight), _lifted(input, like)
    if leaf is None or not leaf.fuses or max_norm is not None or scale_grad_by_freq:
        return F.embedding(
            ids, _lifted(weight, like), padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
        )
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    whole = weight.shape[0], weight.shape[1]
    return fused.embedding(
        ids, _local(leaf, weight), _reference(leaf, weight), _splits(leaf, like), whole, padding
    )


def _splits(leaf: Leaf, like: DTensor | None) -> tuple[int, ...]:
    return (-1,) * len(like.placements) if leaf.plain and like is not None else leaf.splits


def _local(leaf: Leaf, parameter: torch.Tensor) -> torch.Tensor:
    return leaf.local if parameter.requires_grad else leaf.local.detach()


def _reference(leaf: Leaf, parameter: torch.Tensor) -> Reference:
    if leaf.sink is None or not parameter.requires_grad:
        return None
    return leaf.sink.handle if torch.compiler.is_compiling() else leaf.sink


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse(operation: str, one: DTensor, other: DTensor) -> None:
    raise MaingradError(
        f"{operation} got tensors on different meshes, {ProcessMesh.of(one.device_mesh)} and "
        f"{ProcessMesh.of(other.device_mesh)}: bring them to one with reshard(tensor, mesh, placements)"
    )
