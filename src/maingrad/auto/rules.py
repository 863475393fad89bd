"""Functions that DTensor gets wrong or cannot differentiate, written in operations that it gets right."""

import math
from collections.abc import Callable
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard

from maingrad.auto.dropout import dropout
from maingrad.auto.placements import upcast
from maingrad.compat import legacy_get_string
from maingrad.errors import MaingradError

Function = Callable[..., Any]

_LOSS_ARGUMENTS = tuple(signature(F.cross_entropy).parameters)  # those of nll_loss are the first of them
_ELEMENT_LOSSES = (F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.binary_cross_entropy)


def on_placed(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls any function of torch on DTensors of one mesh."""
    if func is F.cross_entropy or func is F.nll_loss:
        return _class_loss(func, {**dict(zip(_LOSS_ARGUMENTS, args, strict=False)), **kwargs})
    if any(func is other for other in _ELEMENT_LOSSES):
        return _element_loss(func, args, kwargs)
    if func is F.binary_cross_entropy_with_logits:
        return _logit_loss(*args, **kwargs)
    if func is F.dropout:
        return dropout(*args, **kwargs)
    if func is F.group_norm:
        return _group_norm(*args, **kwargs)
    if func is F.prelu:
        return _prelu(*args, **kwargs)
    return func(*args, **kwargs)


def _takes_mean(given: dict[str, Any]) -> bool:
    """DTensor's mean averages the ranks' means, which is wrong where they have unequally many targets."""
    unset = all(given.get(key) is None for key in ("size_average", "reduce"))
    return unset and given.get("reduction", "mean") == "mean"


def _element_loss(func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # The others put their weights into a mean that they make themselves, by plain operations.
    weighted = func is F.binary_cross_entropy
    if not _takes_mean(kwargs) or len(args) > 2 + weighted or not (weighted or kwargs.get("weight") is None):
        return func(*args, **kwargs)
    losses = func(*args, **{**kwargs, "reduction": "none"})
    return losses.float().sum() / losses.numel()


def _class_loss(func: Function, given: dict[str, Any]) -> Any:
    if not _takes_mean(given) or given["target"].is_floating_point():
        return func(**given)
    losses = func(**{**given, "reduction": "none"})
    target, weight, ignored = given["target"], given.get("weight"), given.get("ignore_index", -100)
    counted = target != ignored
    if weight is not None:
        counted = F.embedding(target * counted, weight.float()[:, None]).squeeze(-1) * counted
    count = counted.sum().float()
    return losses.float().sum() / count.redistribute(placements=[Replicate()] * len(count.placements))


def _logit_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """In FP32, as under autocast. DTensor has no rule for it in torch 2.11."""
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    if target.shape != input.shape or reduction not in ("none", "sum", "mean"):
        raise MaingradError(
            f"binary_cross_entropy_with_logits needs targets of the shape {list(input.shape)} and a "
            f"reduction of none, sum or mean, not {list(target.shape)} and {reduction!r}"
        )
    logits, target = upcast(input), upcast(target)
    positive = target if pos_weight is None else target * pos_weight
    losses: torch.Tensor = positive * F.softplus(-logits) + (1 - target) * F.softplus(logits)
    losses = losses if weight is None else losses * weight
    if reduction == "none":
        return losses
    return losses.sum() / losses.numel() if reduction == "mean" else losses.sum()


def _group_norm(
    input: DTensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """It works in FP32 and rounds once, as torch's kernel does."""
    rows, channels = input.shape[:2]
    if channels % num_groups:
        raise MaingradError(f"group_norm cannot divide {channels} channels into {num_groups} groups")
    # DTensor cannot regroup a dimension that is split.
    by_rows = [one if one == Shard(0) else Replicate() for one in input.placements]
    in_fp32 = upcast(input.redistribute(placements=by_rows))
    groups = in_fp32.reshape(rows, num_groups, math.prod(input.shape[1:]) // num_groups)
    centred = groups - groups.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    result: torch.Tensor = (centred * (variance + eps).rsqrt()).reshape(input.shape)
    if weight is not None:
        result = result * _by_channel(weight, input)
    if bias is not None:
        result = result + _by_channel(bias, input)
    return result if input.is_cuda and torch.is_autocast_enabled("cuda") else result.to(input.dtype)


def _prelu(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    slope = weight.reshape(()) if weight.numel() == 1 else _by_channel(weight, input)
    return torch.where(input > 0, input, (input * slope).to(input.dtype))


def _by_channel(values: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    return values.reshape(input.shape[1], *[1] * (input.ndim - 2))
