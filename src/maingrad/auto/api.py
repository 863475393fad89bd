"""Turning a placed layer and a torch optimizer into 16-bit training with FP32 gradients."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from maingrad.auto.layers import Layer
from maingrad.auto.sharding import ShardingStage
from maingrad.auto.training import Training
from maingrad.errors import MaingradError
from maingrad.optim.groups import check_clipping
from maingrad.options import changed
from maingrad.state.whole import whole_gradients, whole_parameters
from maingrad.strategy import Strategy

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)

# Fields of Strategy that have no meaning here, since the placements are the layout.
_LAYOUT = ("tp", "sequence_parallel", "cp", "pp_chunks", "pp_cuts", "pp_shared", "zero_group")
BUILD_OPTIONS = (
    *("zero", "keep_whole", "offload", "offload_weights", "blocks"),
    *("recompute", "overlap", "bucket_mb", "max_skipped_steps"),
)
"""The fields of Strategy that `decorate` takes. They are fixed once the buckets are made."""


def decorate(
    layer: Layer,
    optimizer: Any = None,
    precision: Any = "bf16",
    *,
    amp_level: Any = "O2",
    keep_fp32: Sequence[str] = (),
    max_grad_norm: float | None = None,
    **options: Any,
) -> tuple[Layer, Any]:
    """Gives the layer 16-bit weights over FP32 masters, and FP32 gradients. It returns the same two objects.

    Args:
        max_grad_norm: clips the norm of the gradient over all meshes.
        options: these fields of `Strategy`: zero, keep_whole, offload, offload_weights, blocks, recompute,
            overlap, bucket_mb and max_skipped_steps.
    """
    if unknown := [name for name in options if name not in BUILD_OPTIONS]:
        raise MaingradError(f"decorate has no option {unknown[0]}: it takes {', '.join(BUILD_OPTIONS)}")
    training = Training.find(layer, optimizer)
    if training.layer is not None:
        raise MaingradError("this layer is already decorated")
    check_clipping(max_grad_norm)
    options = {"zero": training.stage.zero, **options}
    adopt(
        training,
        layer,
        optimizer,
        Strategy(precision=precision, amp_level=amp_level, keep_fp32=keep_fp32, **options),
    )
    training.max_grad_norm = max_grad_norm or training.max_grad_norm
    return layer, optimizer


def shard_optimizer(
    optimizer: Optimizer,
    shard_fn: ShardingStage | None = None,
    gradient_accumulation_steps: int = 1,
    *,
    max_grad_norm: float | None = None,
) -> Optimizer:
    """Makes the optimizer step all meshes as one, and returns it.

    Args:
        shard_fn: a `ShardingStage1`, 2 or 3. Without one, state is placed as its parameter is.
        gradient_accumulation_steps: `to_static` cuts each batch into so many micro-batches. A loop of your
            own promises so many backward calls a step, and the reduction overlaps the last.
    """
    if optimizer is None:
        raise MaingradError("optimizer must be a torch.optim.Optimizer, not None")
    training = Training.find(None, optimizer)
    training.check_open("shard_optimizer")
    if not isinstance(shard_fn, ShardingStage | None):
        raise MaingradError(
            f"shard_fn must be a ShardingStage1(...), ShardingStage2(...) or ShardingStage3(...), not "
            f"{shard_fn!r}: the state lies in flat buckets, which a function cannot place"
        )
    if type(gradient_accumulation_steps) is not int or gradient_accumulation_steps < 1:
        raise MaingradError(
            "gradient_accumulation_steps must be a whole number of at least 1, "
            f"not {gradient_accumulation_steps!r}"
        )
    check_clipping(max_grad_norm)
    strategy = _with_stage(training.strategy, shard_fn or training.stage)
    training.take_optimizer(optimizer)
    if shard_fn is not None:
        shard_fn.check([leaf.mesh for leaf in training.leaves if not leaf.plain])
    training.strategy, training.stage = strategy, shard_fn or training.stage
    training.accumulation = gradient_accumulation_steps
    training.max_grad_norm = max_grad_norm or training.max_grad_norm
    return optimizer


def full_parameters(layer: nn.Module) -> dict[str, torch.Tensor]:
    """The FP32 masters as whole CPU tensors on every rank, keyed as ``named_parameters()``."""
    training, names = _built(layer)
    return {names[name]: whole for name, whole in whole_parameters(training.store) if name in names}


def full_gradients(layer: nn.Module) -> dict[str, torch.Tensor]:
    """What ``.grad`` holds, as whole CPU tensors on every rank, at any stage of sharding; zeros if unused."""
    training, names = _built(layer)
    training.reclaim()
    gradients = {names[name]: whole for name, whole in whole_gradients(training.store) if name in names}
    training.gradients.expose()
    return gradients


def adopt(training: Training, layer: nn.Module, optimizer: Any, strategy: Strategy) -> None:
    """Attaches the layer, the optimizer and the strategy, as far as the Training lacks them."""
    if layer is None:
        raise MaingradError("layer must be a torch.nn.Module, not None")
    if odd := changed(strategy, *_LAYOUT):
        raise MaingradError(f"{odd[0]} has no effect here: the placements and meshes are the layout")
    if strategy.compact_masters:
        raise MaingradError("compact_masters=True needs the Engine: here the masters are FP32 tensors")
    if strategy.reproducible:
        raise MaingradError(
            "reproducible=True needs the Engine: here one batch is split over the ranks, so no micro-batch "
            "stays the same when their number changes"
        )
    if odd := changed(strategy, "recompute_modules", "offload_activations"):
        raise MaingradError(f"{odd[0]} needs the Engine: here use recompute, with blocks to say of what")
    strategy = _with_stage(strategy, training.stage)
    if optimizer is not None and training.optimizer is None:
        training.check_open("the optimizer")
    if optimizer is not None and not training.built:
        own = {id(parameter) for parameter in layer.parameters()}
        if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
            raise MaingradError(
                "the optimizer holds a tensor that is no parameter of the layer. Placing a parameter makes a "
                "new one: build the optimizer after shard_tensor and shard_layer"
            )
    if training.layer is None:
        training.check_open("decorate")
        training.take_layer(layer, strategy)
    training.strategy = strategy
    if optimizer is not None:
        training.take_optimizer(optimizer)


def _with_stage(strategy: Strategy, stage: ShardingStage) -> Strategy:
    if stage.zero and strategy.zero not in (0, stage.zero):
        raise MaingradError(f"zero={strategy.zero} contradicts {type(stage).__name__}: give one of them")
    return replace(strategy, zero=stage.zero or strategy.zero)


def _built(layer: nn.Module) -> tuple[Training, dict[str, str]]:
    training = Training.find(layer, None)
    if not training.leaves:
        raise MaingradError("this layer has not been through decorate, shard_optimizer or to_static")
    training.build()
    own = {id(parameter): name for name, parameter in layer.named_parameters()}
    return training, {
        leaf.name: own[id(leaf.parameter)] for leaf in training.leaves if id(leaf.parameter) in own
    }
