"""Ulysses attention: an all-to-all turns a slice of all heads into the whole sequence of some heads.

The model's own attention function then runs with the model's own mask, so padding, packed documents, windows
and soft-capping need no code here.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from maingrad.comm.autograd import Cut, all_to_all
from maingrad.hf.registry import register
from maingrad.parallel.context.apply import KEYWORD, Slicer
from maingrad.parallel.context.plan import Stack
from maingrad.parallel.tensor.partition import key_value_heads
from maingrad.transforms.wrap import Overlay

_NAME = "maingrad_context"


def attend_across(model: nn.Module, stack: Stack, slicer: Slicer) -> None:
    from transformers import AttentionInterface

    register(AttentionInterface, _NAME, _attend, slicer)
    for attention in map(model.get_submodule, stack.attentions):
        names = inspect.unwrap(type(attention).forward).__globals__
        functions = names["ALL_ATTENTION_FUNCTIONS"], names.get("eager_attention_forward")
        changes = {"_attn_implementation": _NAME, "slicer": slicer, "own_functions": functions}
        vars(attention)["config"] = Overlay(attention.config, changes)


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    config, slices = module.config._original, module.config.slicer.slices_in(kwargs, module)
    registered, eager = module.config.own_functions
    attend = registered.get_interface(config._attn_implementation, eager)
    if slices is None:
        return attend(Overlay(module, {"config": config}), query, key, value, *args, **kwargs)
    kwargs.pop(KEYWORD, None)
    if "position_ids" in kwargs:
        kwargs["position_ids"] = slices.position_ids
    query, key, value = _by_heads(slices.context, query, key, value)
    seen = Overlay(module, {"config": config, "num_key_value_groups": query.shape[1] // key.shape[1]})
    output, _ = attend(seen, query, key, value, *args, **kwargs)
    return _by_positions(slices.context, output), None


def _by_heads(cut: Cut, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    """From (batch, heads, slice, width) to (batch, own heads, length, width), in one collective."""
    ranks = cut.group.size
    if key.shape[1] % ranks:
        needed = [head for own in key_value_heads(query.shape[1], key.shape[1], ranks) for head in own]
        key, value = (torch.stack([tensor[:, head] for head in needed], 1) for tensor in (key, value))
    tensors = (query, key, value)
    # Not the method `unflatten`, which breaks the graph under a TorchFunctionMode.
    # With positions first, the received buffer is the whole sequence in order, without a copy.
    sent = [torch.unflatten(tensor, 1, (ranks, -1)).permute(1, 3, 0, 2, 4).flatten(3) for tensor in tensors]
    arrived = all_to_all(cut.group, torch.cat(sent, -1)).flatten(0, 1)[: cut.length]
    parts = arrived.split([part.shape[-1] for part in sent], -1)
    return [
        torch.unflatten(part, -1, (-1, tensor.shape[-1])).permute(1, 2, 0, 3).to(tensor.dtype)
        for part, tensor in zip(parts, tensors, strict=True)
    ]


def _by_positions(cut: Cut, output: torch.Tensor) -> torch.Tensor:
    """From (batch, length, own heads, width) to (batch, slice, heads, width)."""
    if padding := sum(cut.sizes) - cut.length:
        output = F.pad(output, (0, 0, 0, 0, 0, padding))
    arrived = all_to_all(cut.group, torch.unflatten(output, 1, (cut.group.size, -1)).transpose(0, 1))
    return arrived.permute(1, 2, 0, 3, 4).flatten(2, 3).contiguous()
