"""Sequence and context parallel: the blocks hold a slice of each sequence, and the rest of the model all.

So the model's own code makes the positions and the masks, and its output is that of one process. Outside the
blocks, gradients are whole on every tensor-parallel rank, and partial on the context-parallel ranks.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.compat import tree_map_only
from maingrad.errors import MaingradError
from maingrad.parallel.context.plan import Stack
from maingrad.parallel.tensor.apply import SublayerCall
from maingrad.parallel.tensor.linear import ColumnInput
from maingrad.parallel.tensor.rng import TensorRng
from maingrad.transforms.rng import seed_with
from maingrad.transforms.wrap import Wrapper

KEYWORD = "maingrad_slices"
"""`Slices` are passed to each attention as this keyword, so that a recomputed forward gets its own."""

_PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_POSITIONS = {"position_ids": -1, "cache_position": -1, "position_embeddings": -2}

_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Slices:
    """How one micro-batch is sharded: by context parallel first, then again by sequence parallel."""

    context: Cut
    sequence: Cut
    position_ids: torch.Tensor | None = None
    """Of the whole sequence."""

    def split(self, hidden: torch.Tensor) -> torch.Tensor:
        _check_length(hidden, self.context.length)
        return self.sequence.split(self.context.split(hidden, partial=True), partial=False)

    def join(self, hidden: torch.Tensor) -> torch.Tensor:
        _check_length(hidden, self.sequence.size)
        return self.context.join(self.sequence.join(hidden, partial=False), partial=True)


class Slicer:
    """The groups and the current `Slices` of one model. A group of one rank shards nothing."""

    def __init__(self, context: Group, sequence: Group, rng: TensorRng) -> None:
        self.context, self.sequence, self.rng = context, sequence, rng
        self.paused = False
        """While the model generates with a cache, every rank runs whole sequences."""
        self.current: Slices | None = None
        """For the modules of a model that does not pass its keywords on."""

    def slices_in(self, kwargs: Mapping[str, Any], module: nn.Module) -> Slices | None:
        slices: Slices | None = kwargs.get(KEYWORD, self.current)
        if slices is None and not self.paused:
            raise MaingradError(
                f"under cp and sequence_parallel, {type(module).__name__} can run only within the model's "
                "forward. If the model checkpoints it, turn that off and use Strategy(recompute=True)"
            )
        return slices


class _OnSlices(Wrapper):
    """Reaches a forward's arguments by name, however they were passed. The first is the hidden state."""

    def __init__(self, module: nn.Module, slicer: Slicer) -> None:
        super().__init__(module)
        self._slicer = slicer
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        self._names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False)) | kwargs

    def _changed(self, args: tuple[Any, ...], kwargs: dict[str, Any], changes: dict[str, Any]) -> _Call:
        # A reentrant checkpoint follows only what is passed by position.
        first = [changes.pop(name, value) for name, value in zip(self._names, args, strict=False)]
        return (*first, *args[len(first) :]), kwargs | changes


class _Trunk(_OnSlices):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slicer = self._slicer
        slicer.current = self._slices(self._named(args, kwargs))
        slicer.paused = slicer.current is None
        try:
            return self.__wrapped__(*args, **kwargs, **({} if slicer.paused else {KEYWORD: slicer.current}))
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
            raise MaingradError(
                f"{option} would give only this rank's slice of the sequence: leave it out, or use tp, zero "
                "or pp instead of cp and sequence_parallel"
            )
        if given.get("input_ids") is not None:
            length = given["input_ids"].shape[-1]
        elif given.get("inputs_embeds") is not None:
            length = given["inputs_embeds"].shape[-2]
        else:
            raise MaingradError("cp and sequence_parallel need input_ids or inputs_embeds in the batch")
        context = Cut.evenly(self._slicer.context, -2, length)
        return Slices(context, Cut.evenly(self._slicer.sequence, -2, context.size))


class _BlockInput(_OnSlices):
    def __init__(self, module: nn.Module, slicer: Slicer, *, first: bool) -> None:
        super().__init__(module, slicer)
        self._first = first

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (slices := self._slicer.slices_in(kwargs, self.module)) is not None:
            hidden = self._named(args, kwargs)[self._names[0]]
            changes = {KEYWORD: slices, self._names[0]: slices.split(hidden) if self._first else hidden}
            args, kwargs = self._changed(args, kwargs, changes)
        return self.__wrapped__(*args, **kwargs)


class _Block(_OnSlices):
    outside_graph = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slicer, given = self._slicer, self._named(args, kwargs)
        if (slices := slicer.slices_in(kwargs, self.module)) is None:
            return self.__wrapped__(*args, **kwargs)
        _check_length(given[self._names[0]], slices.sequence.size)
        if slicer.rng.active():
            before = torch.default_generator.initial_seed()
            seed_with(slicer.rng.device, before, slicer.context.rank, slicer.sequence.rank)
        changes = {
            name: tree_map_only(torch.Tensor, partial(_positions, slices.context, dim), given[name])
            for name, dim in _POSITIONS.items()
            if name in given and slicer.context.size > 1
        }
        outer, slicer.current = slicer.current, replace(slices, position_ids=given.get("position_ids"))
        args, kwargs = self._changed(args, kwargs, changes | {KEYWORD: slicer.current})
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


class _Last(_OnSlices):
    outside_graph = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slices, result = kwargs.get(KEYWORD, self._slicer.current), self.__wrapped__(*args, **kwargs)
        if slices is None:
            return result
        return (slices.join(result[0]), *result[1:]) if isinstance(result, tuple) else slices.join(result)


class _Gathering(_OnSlices):
    """Sequence parallel: all-gathers a sublayer's input. Its row-parallel layer reduce-scatters."""

    def __init__(self, module: nn.Module, slicer: Slicer, scope: SublayerCall, *, attends: bool) -> None:
        super().__init__(module, slicer)
        self._scope, self._attends = scope, attends

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            args, kwargs = self._enter(args, kwargs)
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._scope.gathered = None

    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        slicer, part = self._slicer, self._named(args, kwargs)[self._names[0]]
        if slicer.paused:
            return args, kwargs
        # Only attention mixes positions, so elsewhere the padding can stay.
        slices = slicer.slices_in(kwargs, self.module) if self._attends else None
        group = slicer.sequence
        cut = Cut.evenly(group, -2, part.shape[-2] * group.size) if slices is None else slices.sequence
        if slicer.context.size == 1:
            kwargs.pop(KEYWORD, None)
        gathered = self._scope.gathered = ColumnInput(cut.join(part, partial=True), part, cut)
        return self._changed(args, kwargs, {self._names[0]: gathered.whole})


def _check_length(hidden: torch.Tensor, length: int) -> None:
    if hidden.dim() < 3 or hidden.shape[-2] != length:
        raise MaingradError(
            f"cp and sequence_parallel expected hidden states of shape (batch, {length}, features), but this "
            f"model has {list(hidden.shape)}: use tp, zero or pp instead"
        )


def slice_blocks(model: nn.Module, stack: Stack, scopes: Mapping[str, SublayerCall], slicer: Slicer) -> None:
    """Goes inside recomputation and the blocks' seeding. No block depends on another's having run here."""
    if slicer.sequence.size > 1:
        for name, scope in scopes.items():
            if name.startswith(tuple(f"{block}." for block in stack.blocks)):
                _Gathering(model.get_submodule(name), slicer, scope, attends=name in stack.attentions)
    for name in stack.blocks:
        _Block(model.get_submodule(name), slicer)
    _Last(model.get_submodule(stack.last), slicer)
    _Trunk(model.get_submodule(stack.trunk), slicer)


def cut_at_entry(model: nn.Module, stack: Stack, slicer: Slicer) -> None:
    """Goes outside recomputation, which would otherwise save the first block's whole input."""
    for name in stack.blocks:
        _BlockInput(model.get_submodule(name), slicer, first=name == stack.blocks[0])
