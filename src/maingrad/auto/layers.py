"""Placing a whole layer on a mesh."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from maingrad.auto.mesh import ProcessMesh
from maingrad.auto.mixing import Mixing, bare, marked
from maingrad.auto.tensors import Mesh, shard_tensor
from maingrad.compat import own_buffers, own_parameters, tree_map_only
from maingrad.errors import MaingradError, check_type
from maingrad.transforms.wrap import Wrapper

Layer = TypeVar("Layer", bound=nn.Module)
Convert = Callable[[Any, ProcessMesh], Any]


def shard_layer(
    layer: Layer,
    mesh: Mesh,
    shard_fn: Callable[[str, nn.Module, ProcessMesh], object] | None = None,
    input_fn: Convert | None = None,
    output_fn: Convert | None = None,
) -> Layer:
    """Places the layer's parameters and buffers, and returns it. Build the optimizer afterwards.

    Args:
        shard_fn: ``shard_fn(name, sublayer, mesh)`` is called for the layer and each of its sublayers, and
            replaces parameters with ``shard_tensor``'s. What it leaves plain is replicated on `mesh`.
        input_fn: ``input_fn(inputs, mesh)`` returns what replaces the tuple of positional inputs.
        output_fn: ``output_fn(outputs, mesh)`` returns what replaces the outputs.
    """
    check_type("layer", layer, nn.Module, "a torch.nn.Module")
    mesh = ProcessMesh.of(mesh)
    for name, function in (("shard_fn", shard_fn), ("input_fn", input_fn), ("output_fn", output_fn)):
        check_type(name, function, Callable | None, "a function")
    homes: dict[torch.Tensor, list[tuple[str, dict[str, Any], str]]] = {}
    for path, module in layer.named_modules():
        for table in (own_parameters(module), own_buffers(module)):
            for key, tensor in table.items():
                if tensor is not None:
                    homes.setdefault(tensor, []).append((f"{path}.{key}".lstrip("."), table, key))
    if shard_fn is not None:
        for path, module in list(layer.named_modules()):
            shard_fn(path, module, mesh)
    for places in homes.values():
        _place_once(places, mesh)

    if input_fn is not None:
        layer.register_forward_pre_hook(lambda _, inputs: _as_inputs(input_fn(inputs, mesh)))
    if output_fn is not None:
        layer.register_forward_hook(lambda _, inputs, outputs: output_fn(outputs, mesh))
    for module in layer.modules():
        Scope.on(module)
    return layer


def _place_once(places: list[tuple[str, dict[str, Any], str]], mesh: ProcessMesh) -> None:
    """A tensor that several modules shared stays one tensor."""
    present = [(name, table, key) for name, table, key in places if table.get(key) is not None]
    placed = [(name, table[key]) for name, table, key in present if isinstance(table[key], DTensor)]
    for name, other in placed[1:]:
        if (other.device_mesh, other.placements) != (placed[0][1].device_mesh, placed[0][1].placements):
            raise MaingradError(
                f"{placed[0][0]} and {name} are tied, but shard_fn placed them differently: place the weight "
                "once, and reshard it in forward where it is needed elsewhere"
            )
    if present:
        tensor = placed[0][1] if placed else shard_tensor(present[0][1][present[0][2]], mesh, [])
        for _, table, key in present:
            table[key] = tensor


def _as_inputs(inputs: Any) -> Any:
    return tuple(inputs) if isinstance(inputs, list) else inputs


class Scope(Wrapper):
    """Every module has one, so that the rules hold when a part is called by itself, or recomputed."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.owner: Any = None
        """The Training that the module belongs to."""
        self.is_root = False

    @classmethod
    def on(cls, module: nn.Module) -> "Scope":
        forward = vars(module).get("forward")
        while isinstance(forward, Wrapper) and not isinstance(forward, cls):
            forward = forward.__wrapped__
        return forward if isinstance(forward, cls) else cls(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.owner is not None and not self.owner.running:
            return self.owner.enter(self, args, kwargs, traced=torch.compiler.is_compiling())
        if self.owner is not None or torch.compiler.is_compiling() or Mixing.active():
            return self.__wrapped__(*args, **kwargs)
        return call_within(Mixing(), self.__wrapped__, args, kwargs)


def call_within(
    context: AbstractContextManager[Any], function: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    args, kwargs = tree_map_only(DTensor, bare, (args, kwargs))
    with context:
        result = function(*args, **kwargs)
    return marked(result)
