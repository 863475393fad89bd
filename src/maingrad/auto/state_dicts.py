"""State dicts that remember what they stand for, so that a checkpoint can reach the masters behind them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from maingrad.auto.leaf import Leaf
from maingrad.auto.placements import local_part
from maingrad.auto.tensors import unshard_dtensor
from maingrad.compat import LOAD_METHOD, SAVE_METHOD, own_parameters
from maingrad.errors import MaingradError
from maingrad.plan.spec import index_of
from maingrad.transforms.wrap import Method, Wrapper


class OptimizerState:
    """The one item of ``optimizer.state_dict()``. Each rank has only flat pieces of the state itself."""

    def __init__(self, training: Any) -> None:
        """`training` is the optimizer's `Training`."""
        self.training = training

    def as_dict(self) -> dict[str, Any]:
        return {"optimizer": self}

    def accept(self, state_dict: Mapping[str, Any]) -> None:
        """``load_state_dict(state_dict, folder)`` has already loaded its own in place."""
        given = state_dict.get("optimizer")
        if not isinstance(given, OptimizerState) or given.training is not self.training:
            raise MaingradError(
                "this optimizer's state is spread over the ranks: load a torch state dict before decorate "
                "and shard_optimizer, or use maingrad.auto.load_state_dict(optimizer.state_dict(), folder)"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        raise MaingradError(
            "this optimizer's state is spread over the ranks: write it with maingrad.auto.save_state_dict"
        )


def leaf_behind(value: Any) -> Leaf | None:
    return Leaf.of(value) or getattr(value, "_maingrad_image_of", None)


def guard_state_dict(layer: nn.Module) -> None:
    for module in layer.modules():
        if own_parameters(module):
            Wrapper(module, _save, SAVE_METHOD)
            Wrapper(module, partial(_load, module), LOAD_METHOD)


def _save(save: Method, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    own: dict[str, Any] = {}
    save(own, prefix, True)
    for key, value in own.items():
        leaf = Leaf.of(value)
        # A weight that ZeRO 3 has freed is given as it is: reading it all-gathers it.
        if isinstance(value, torch.Tensor) and not keep_vars and (leaf is None or leaf.materialize is None):
            value = value.detach()
            vars(value).update({} if leaf is None else {"_maingrad_image_of": leaf})
        destination[key] = value


def _load(module: nn.Module, load: Method, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
    """Loads into the FP32 masters, so the module's own load finds nothing left to change."""
    state = dict(state)
    for key, parameter in own_parameters(module).items():
        leaf, value = Leaf.of(parameter), state.get(prefix + key)
        if leaf is None or not isinstance(value, torch.Tensor) or value.shape != leaf.parameter.shape:
            continue
        if metadata.get("assign_to_params_buffers"):
            raise MaingradError("load_state_dict(assign=True) would replace parameters that are in buckets")
        if leaf_behind(value) is not leaf:
            _set_master(leaf, value)
        state[prefix + key] = parameter
    load(state, prefix, metadata, *rest)
    for leaf in map(Leaf.of, own_parameters(module).values()):
        if leaf is not None and leaf.owner.built:
            leaf.owner.store.weights.rest()


def _set_master(leaf: Leaf, value: torch.Tensor) -> None:
    training = leaf.owner
    training.build()
    store, rank = training.store, training.store.world.rank
    if isinstance(value, DTensor) and value.device_mesh == leaf.device_mesh:
        local = local_part(value.detach(), leaf.placements)
    else:
        local = unshard_dtensor(value.detach())[index_of(leaf.box(rank))]
    if (position := training.leaves.index(leaf)) in store.homes:
        store.write(position, partial(leaf.read, local.clone()))
        store.weights.rest()
        store.weights.publish_one(store.buckets.index(store.homes[position][0]))
        store.weights.await_all()
