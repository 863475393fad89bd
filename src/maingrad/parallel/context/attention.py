"""Attention across the cp ranks, in the place of the function that the model gets from transformers.

Where cp divides the heads, an all-to-all turns a slice of all heads into the whole sequence of some heads
(Ulysses). Elsewhere the keys and values are all-gathered, and the queries are dealt out so that all ranks
have the same causal work. The model's own attention function does the arithmetic, so sinks and soft-capping
need no code here.
"""

import inspect
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from maingrad.comm.autograd import Cut, all_to_all
from maingrad.hf.model_info import is_attention
from maingrad.hf.registry import register
from maingrad.kernels import attention
from maingrad.kernels.attention import Documents
from maingrad.parallel.context.masks import Tiles, is_compact
from maingrad.parallel.context.plan import Stack
from maingrad.parallel.context.slices import KEYWORD, Slicer
from maingrad.parallel.tensor.partition import key_value_heads
from maingrad.transforms.wrap import Method, Overlay, uncompiled

_NAME = "maingrad_context"


def attend_across(model: nn.Module, stack: Stack, slicer: Slicer) -> None:
    from transformers import AttentionInterface

    register(AttentionInterface, _NAME, _attend, slicer)
    for name in (*stack.across, *stack.by_heads):
        if is_attention(module := model.get_submodule(name)):
            names = inspect.unwrap(type(module).forward).__globals__
            own = module.config, names["ALL_ATTENTION_FUNCTIONS"], names.get("eager_attention_forward")
            changes = {
                "_attn_implementation": _NAME,
                "slicer": slicer,
                "across": name in stack.across,
                "own": own,
            }
            vars(module)["config"] = Overlay(module.config, changes)


@dataclass
class _Kernel:
    """The model's own attention function, with all its arguments but the queries, keys and values."""

    attend: Method
    module: Any
    mask: Any
    kwargs: dict[str, Any]
    tile: int

    def whole(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        by_documents = isinstance(self.mask, Documents) and query.shape[2] > self.tile
        if is_compact(self.mask) or (by_documents and not attention.fits_varlen(query, value, self.kwargs)):
            return self.parts([(0, query)], key, value)[0], None
        return self.attend(self.module, query, key, value, self.mask, **self.kwargs)

    @uncompiled
    def parts(self, queries: list[tuple[int, torch.Tensor]], key: torch.Tensor, value: torch.Tensor) -> Any:
        """For runs of queries, each with its first position."""
        implementation, mask = self.module.config._attn_implementation, self.mask
        causal = self.kwargs.get("is_causal") is not False and getattr(self.module, "is_causal", True)
        causal &= implementation != "eager"
        if mask is None and causal:
            mask = attention.whole_rows(key.shape[0], key.shape[2], key.device)
        if isinstance(mask, Documents) and attention.fits_varlen(queries[0][1], value, self.kwargs):
            scale = self.kwargs.get("scaling")
            return [attention.varlen_part(query, key, value, mask, scale, start) for start, query in queries]
        tiles = Tiles(self.mask, value, causal=causal, additive=implementation == "eager")
        results = []
        for start, query in queries:
            runs = zip(count(start, self.tile), query.split(self.tile, 2))
            results.append(torch.cat([self._tile(tiles, *run, key, value) for run in runs], 1))
        return results

    def _tile(
        self, tiles: Tiles, start: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> Any:
        """Recomputed in backward: the tiles' masks and scores would add up to length x length."""
        queries = slice(start, start + query.shape[2])
        keys = tiles.keys(queries)

        def run(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
            mask = tiles.dense(queries, keys)
            return self.attend(self.module, query, key[:, :, keys], value[:, :, keys], mask, **self.kwargs)[0]

        return checkpoint(run, query, key, value, use_reentrant=False)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> Any:
    slicer, (config, registered, eager) = module.config.slicer, module.config.own
    slices = slicer.slices_in(kwargs, module) if module.config.across else None
    kwargs.pop(KEYWORD, None)
    seen: Any = Overlay(module, {"config": config})
    attend = registered.get_interface(config._attn_implementation, eager)
    kernel = _Kernel(attend, seen, attention_mask, kwargs, slicer.tile)
    if slices is None:
        return kernel.whole(query, key, value)
    if "position_ids" in kwargs:
        kwargs["position_ids"] = slices.positions.get("position_ids")
    cut, heads = slices.context, query.shape[1]
    if heads % cut.group.size:
        return _gathering_keys(cut, kernel, query, key, value), None
    query, key, value = _by_heads(cut, query, key, value)
    seen.num_key_value_groups = query.shape[1] // key.shape[1]
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.shape == (heads,):  # such as sinks, which may be passed as a keyword too
            own = parameter.narrow(0, cut.group.rank * query.shape[1], query.shape[1])
            setattr(seen, name, own)
            kwargs |= {keyword: own for keyword, value in kwargs.items() if value is parameter}
    return _by_positions(cut, kernel.whole(query, key, value)[0]), None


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


def dealt_runs(cut: Cut) -> list[tuple[int, int]]:
    """The start and the number of the queries that this rank answers, from each rank's slice in turn.

    A slice is cut into 2 x ranks runs, and rank r gets the r-th from its start and the r-th from its end.
    """
    ranks, rank = cut.group.size, cut.group.rank
    run = -(-cut.size // (2 * ranks))
    offsets = rank * run, (2 * ranks - 1 - rank) * run
    starts = ((source * cut.size + offset, offset) for source in range(ranks) for offset in offsets)
    return [(start, max(min(run, cut.size - offset, cut.length - start), 0)) for start, offset in starts]


@uncompiled
def _gathering_keys(
    cut: Cut, kernel: _Kernel, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> Any:
    ranks, run = cut.group.size, -(-cut.size // (2 * cut.group.size))
    key, value = cut.replicate(key), cut.replicate(value)
    early, late = F.pad(query, (0, 0, 0, 2 * ranks * run - cut.size)).split(run * ranks, 2)
    sent = [half.unflatten(2, (ranks, run)).movedim(2, 0) for half in (early, late)]
    arrived = all_to_all(cut.group, torch.stack([sent[0], sent[1].flip(0)], 1)).flatten(0, 1)
    # A run of padding alone answers one query all the same, so that every rank's backward communicates.
    runs = [(start, size) if size else (0, 1) for start, size in dealt_runs(cut)]
    queries = [(start, part[:, :, :size]) for (start, size), part in zip(runs, arrived, strict=True)]
    outputs = [F.pad(one, (0, 0, 0, 0, 0, run - one.shape[1])) for one in kernel.parts(queries, key, value)]
    early, late = all_to_all(cut.group, torch.stack(outputs).unflatten(0, (ranks, 2))).unbind(1)
    return torch.cat([early, late.flip(0)]).transpose(0, 1).flatten(1, 2)[:, : cut.size].contiguous()
