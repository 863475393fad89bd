"""Sequence and context parallel: the blocks hold a slice of each sequence, and the rest of the model all.

So the model's own code makes the positions and the masks, and its output is that of one process. Outside the
blocks, gradients are whole on every tensor-parallel rank, and partial on the context-parallel ranks.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.compat import tree_map_only
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_transformers_model, lineage
from maingrad.parallel.context.attention import attend_across
from maingrad.parallel.context.masks import CompactMasks
from maingrad.parallel.context.mixers import ByHeads, Gathered
from maingrad.parallel.context.plan import Stack
from maingrad.parallel.context.slices import (
    KEYWORD,
    POSITIONS,
    OnSlices,
    Slicer,
    Slices,
    with_first,
)
from maingrad.parallel.tensor.apply import PartialGradients, SublayerCall
from maingrad.plan.model import inside

_PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class _Trunk(OnSlices):
    def __init__(self, module: nn.Module, slicer: Slicer, *, streams_last: bool) -> None:
        super().__init__(module, slicer)
        self._streams_last = streams_last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slicer = self._slicer
        slicer.current = self._slices(self._named(args, kwargs))
        slicer.paused = slicer.current is None
        passes = self._takes_keywords and not slicer.paused
        try:
            return self.__wrapped__(*args, **kwargs, **({KEYWORD: slicer.current} if passes else {}))
        finally:
            slicer.paused, slicer.current = False, None

    def _slices(self, given: Mapping[str, Any]) -> Slices | None:
        def asked(option: str) -> bool:
            value = given.get(option)
            return bool(getattr(self.module.config, option, False) if value is None else value)

        if any(hasattr(value, "get_seq_length") for value in given.values()) or asked("use_cache"):
            if not torch.is_grad_enabled():
                return None
            raise MaingradError("cp and sequence_parallel cannot train with a cache: pass use_cache=False")
        if option := next(filter(asked, _PER_TOKEN_OUTPUTS), None):
            balancing = ". For the balancing loss, give the Engine router_aux_loss_coef" * (
                "router" in option
            )
            raise MaingradError(
                f"{option} would give only this rank's slice of the sequence: leave it out, or use tp, zero "
                f"or pp instead of cp and sequence_parallel{balancing}"
            )
        if given.get("input_ids") is not None:
            length = given["input_ids"].shape[-1]
        elif given.get("inputs_embeds") is not None:
            length = given["inputs_embeds"].shape[-2]
        else:
            raise MaingradError("cp and sequence_parallel need input_ids or inputs_embeds in the batch")
        context = Cut.evenly(self._slicer.context, -2, length)
        return Slices(context, Cut.evenly(self._slicer.sequence, -2, context.size), self._streams_last)


class _BlockInput(OnSlices):
    def __init__(self, module: nn.Module, slicer: Slicer, *, first: bool) -> None:
        super().__init__(module, slicer)
        self._first = first

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (slices := self._slicer.slices_in(kwargs, self.module)) is not None:
            hidden = self._named(args, kwargs)[self._names[0]]
            changes = {KEYWORD: slices, self._names[0]: slices.split(hidden) if self._first else hidden}
            args, kwargs = self._changed(args, kwargs, changes)
        return self.__wrapped__(*args, **kwargs)


class _Block(OnSlices):
    outside_graph = True

    def __init__(
        self, module: nn.Module, slicer: Slicer, inputs: Mapping[str, bool], *, attends_across: bool
    ) -> None:
        super().__init__(module, slicer)
        self._sliced, self._attends_across = [self._names[0], *inputs], attends_across
        self._to_slice = [name for name, from_a_block in inputs.items() if not from_a_block]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slicer, given = self._slicer, self._named(args, kwargs)
        if (slices := slicer.slices_in(kwargs, self.module)) is None:
            return self.__wrapped__(*args, **kwargs)
        slices.cuts(given[self._names[0]], slices.sequence.size)
        whole = {name: given[name] for name in POSITIONS if name in given and self._attends_across}
        changes = {
            name: tree_map_only(torch.Tensor, partial(_positions, slices.context, POSITIONS[name]), value)
            for name, value in whole.items()
        }
        changes |= {name: slices.split(given[name]) for name in self._to_slice if given.get(name) is not None}
        shared = [v for name, v in given.items() if torch.is_tensor(v) and name not in self._sliced]
        slices = replace(slices, positions=whole, shared=shared, seed=torch.default_generator.initial_seed())
        slicer.reseed(slices, shared=False)
        kwargs.pop(KEYWORD, None)
        args, kwargs = self._changed(
            args, kwargs, changes | ({KEYWORD: slices} if self._takes_keywords else {})
        )
        outer, slicer.current = slicer.current, slices
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            slicer.current = outer


def _positions(context: Cut, dim: int, whole: torch.Tensor) -> torch.Tensor:
    cut = replace(context, dim=dim)
    if whole.shape[dim] != cut.length:
        raise MaingradError(f"cp finds no {cut.length} positions in a tensor of shape {list(whole.shape)}")
    # All blocks keep these for backward: views share one tensor, where copies would add up.
    own = cut.unpadded(whole)
    return own if own.shape[dim] == cut.size else cut.split(whole, partial=True)


class _Last(OnSlices):
    outside_graph = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slices, result = kwargs.get(KEYWORD, self._slicer.current), self.__wrapped__(*args, **kwargs)
        return result if slices is None else with_first(slices.join, result)


class _Gathering(PartialGradients):
    """Sequence parallel: all-gathers a sublayer's input. Its row-parallel layer reduce-scatters."""

    def __init__(self, module: nn.Module, slicer: Slicer, scope: SublayerCall, *, mixes: bool) -> None:
        super().__init__(module, scope, slicer.sequence)
        self._slicer, self._mixes = slicer, mixes

    def _cut(self, part: torch.Tensor, kwargs: dict[str, Any]) -> Cut | None:
        slicer = self._slicer
        if slicer.paused:
            return None
        # Where positions are not mixed, the padding can stay.
        slices = slicer.slices_in(kwargs, self.module) if self._mixes else None
        if slicer.context.size == 1:
            kwargs.pop(KEYWORD, None)
        if slices is None:
            return Cut.evenly(slicer.sequence, -2, part.shape[-2] * slicer.sequence.size)
        return slices.sequence


def slice_blocks(
    model: nn.Module, stack: Stack, scopes: Mapping[str, SublayerCall], slicer: Slicer, tp_rank: int
) -> None:
    """Goes inside recomputation and the blocks' seeding. No block depends on another's having run here."""
    if slicer.context.size > 1:
        attend_across(model, stack, slicer)
    for name, shares in stack.by_heads.items():
        ByHeads(model.get_submodule(name), slicer, name, shares, tp_rank)
    for name, scope in scopes.items():
        if stack.is_sliced(name):
            mixes = any(inside(mixer, name) for mixer in stack.mixers)
            _Gathering(model.get_submodule(name), slicer, scope, mixes=mixes)
    for name in stack.gathered:
        Gathered(model.get_submodule(name), slicer, name, stack)
    for name in stack.blocks:
        across = any(inside(attention, name) for attention in stack.across)
        _Block(model.get_submodule(name), slicer, stack.inputs, attends_across=across)
    _Last(model.get_submodule(stack.last), slicer)
    _Trunk(model.get_submodule(stack.trunk), slicer, streams_last=stack.streams_last)
    if stack.compact_masks:
        *makers, core = (
            path for path in lineage(stack.trunk) if is_transformers_model(model.get_submodule(path))
        )
        below = [path.removeprefix(core).lstrip(".") for path in (*makers, core)]
        CompactMasks(model.get_submodule(core), below, slicer.tile)


def cut_at_entry(model: nn.Module, stack: Stack | None, slicer: Slicer) -> None:
    """Goes outside recomputation, which would otherwise save the first block's whole input."""
    if stack is None:
        return
    for name in stack.blocks:
        _BlockInput(model.get_submodule(name), slicer, first=name == stack.blocks[0])
