"""Modules that mix positions by code of their own, and so must see the whole sequence."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.hf.model_info import is_attention, lineage
from maingrad.parallel.context.masks import Tiles, is_compact
from maingrad.parallel.context.plan import HeadShares, Stack
from maingrad.parallel.context.slices import KEYWORD, POSITIONS, OnSlices, Slicer, Slices, with_first
from maingrad.parallel.tensor.apply import across_features, picking
from maingrad.parallel.tensor.splits import Layer, indices
from maingrad.transforms.wrap import Call, Method, Overlay, Wrapper, shadowed, uncompiled


class _SeesWhole(OnSlices):
    def _whole(
        self, args: Any, kwargs: dict[str, Any], slices: Slices, join: Method, *, context: bool
    ) -> Call:
        """Joins the arguments that have the hidden state's tokens, and with `context` the positions."""
        given = self._named(args, kwargs)
        hidden = given[self._names[0]]
        tokens = hidden.shape[:2] if slices.streams_last and hidden.dim() == 4 else hidden.shape[-3:-1]
        changes = {}
        for name, value in given.items():
            shared = name in POSITIONS or any(value is one for one in slices.shared)
            if value is hidden or (_is_per_token(value, tokens) and not shared):
                changes[name] = join(value)
        if context:
            changes |= {name: whole for name, whole in slices.positions.items() if name in given}
            kwargs = {name: value for name, value in kwargs.items() if name != KEYWORD}
        return self._changed(args, kwargs, changes)

    def _with_dense_masks(self, args: Any, kwargs: dict[str, Any]) -> Call:
        given, changes = self._named(args, kwargs), {}
        for name, mask in given.items():
            if is_compact(mask):
                everything, additive = slice(0, mask.shape[2]), self._slicer.is_eager()
                changes[name] = Tiles(mask, given[self._names[0]], causal=True, additive=additive).dense(
                    everything, everything
                )
        return self._changed(args, kwargs, changes)


class Gathered(_SeesWhole):
    """Every rank runs the module on the gathered sequence, and keeps its own slice of the result.

    Within it, all is as under tp alone. The sequence may stay sharded over the cp ranks.
    """

    def __init__(self, module: nn.Module, slicer: Slicer, name: str, stack: Stack) -> None:
        super().__init__(module, slicer)
        context = stack.gathered[name]
        # In a block that is gathered from the tp ranks, only the cp ranks' slices are left to gather.
        sequence = stack.gathered.keys().isdisjoint(lineage(name)[1:])
        self._groups = slicer.context if context else Group(), slicer.sequence if sequence else Group()
        self._name = name
        self._context = context or slicer.context.size == 1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slicer, part = self._slicer, self._named(args, kwargs)[self._names[0]]
        context, sequence = self._groups
        if (slices := slicer.slices_in(kwargs, self.module)) is not None:
            # If the rows are flattened, the module cannot tell positions, and the padding can stay.
            middle = len(part) * sequence.size if part.dim() == 2 else slices.context.size
            length = middle * context.size if part.dim() == 2 or context.size == 1 else slices.context.length
            cuts = Slices(
                Cut.evenly(context, -2, length), Cut.evenly(sequence, -2, middle), slices.streams_last
            )
            args, kwargs = self._whole(args, kwargs, slices, cuts.join, context=self._context)
            if sequence.size > 1:
                slicer.reseed(slices, self._name, shared=True)
        if self._context:
            args, kwargs = self._with_dense_masks(args, kwargs)
        result = self.__wrapped__(*args, **kwargs)
        if slices is None:
            return result
        if sequence.size > 1:
            slicer.reseed(slices, self._name, shared=False)
        result = with_first(partial(_own_slice, cuts), result)
        if not isinstance(result, tuple):
            return result
        tokens = (len(part), cuts.context.length)
        rest = (cuts.split(one) if _is_per_token(one, tokens) else one for one in result[1:])
        return result[0], *rest


def _is_per_token(value: Any, tokens: Sequence[int]) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.shape[:-1] == tokens


def _own_slice(cuts: Slices, whole: torch.Tensor) -> torch.Tensor:
    """Some modules return their rows flattened."""
    rows = whole.view(-1, cuts.context.length, whole.shape[-1]) if whole.dim() == 2 else whole
    return cuts.split(rows).flatten(0, 1) if whole.dim() == 2 else cuts.split(rows)


class ByHeads(_SeesWhole):
    """Each cp rank runs the module on the whole sequence of some of its heads.

    Its linear layers keep their whole weights, and work on slices. All-to-alls lead from the column layers to
    the heads, and from the heads to the row layer.
    """

    def __init__(
        self, module: nn.Module, slicer: Slicer, name: str, shares: HeadShares, tp_rank: int
    ) -> None:
        super().__init__(module, slicer)
        (fine, coarse), group, device = shares, slicer.context, slicer.rng.device
        self._sublayer = fine.sublayers[name]
        self._cut: Cut | None = None
        """While the module runs on its share of the heads."""
        tp_rank = 0 if coarse is None else tp_rank
        peers = range(tp_rank * group.size, (tp_rank + 1) * group.size)

        def places(wanted: list[int], held: list[int] | None) -> torch.Tensor:
            at = None if held is None else {index: place for place, index in enumerate(held)}
            return torch.tensor(wanted if at is None else [at[index] for index in wanted], device=device)

        self._rows = {
            key: places(indices(parts[peers[group.rank]]), None)
            for key, parts in self._sublayer.picks.items()
        }
        for key, split in fine.splits.items():
            if key.rpartition(".")[0] not in fine.layers:
                held = None if coarse is None else indices(coarse.splits[key].parts[tp_rank])
                self._rows[key.removeprefix(f"{name}.")] = places(
                    indices(split.parts[peers[group.rank]]), held
                )
        for owner, (key, layer) in {layer.owner: (key, layer) for key, layer in fine.layers.items()}.items():
            around: Method = self._row
            if layer.kind == "column":
                wanted = [index for peer in peers for index in _outputs(layer, peer)]
                held = None if coarse is None else _outputs(coarse.layers[key], tp_rank)
                around = partial(self._column, places(wanted, held))
            Wrapper(module.get_submodule(owner.removeprefix(f"{name}.")), around)
        for key in self._sublayer.across_features:
            Wrapper(module.get_submodule(key), self._norm)

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slices, values = (
            self._slicer.slices_in(kwargs, self.module),
            dict[str, Any](self._sublayer.attributes),
        )
        if slices is not None:
            args, kwargs = self._whole(args, kwargs, slices, slices.context.replicate, context=True)
        if not is_attention(self.module):
            args, kwargs = self._with_dense_masks(args, kwargs)
        if slices is None:
            return self.__wrapped__(*args, **kwargs)
        if self._sublayer.settings:
            values["config"] = Overlay(self.module.config, self._sublayer.settings)
        try:
            self._cut = slices.context
            with shadowed(self.module, values), picking(self.module, self._rows):
                return self.__wrapped__(*args, **kwargs)
        finally:
            self._cut = None

    def _column(self, wanted: torch.Tensor, forward: Method, input: torch.Tensor) -> Any:
        if (cut := self._cut) is None:
            return forward(input)
        return cut.to_features(forward(cut.split(input, partial=True)).index_select(-1, wanted))

    def _row(self, forward: Method, input: torch.Tensor) -> Any:
        return forward(input if self._cut is None else self._cut.from_features(input))

    def _norm(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._cut is None:
            return forward(*args, **kwargs)
        return across_features(self._cut.group, forward, *args, **kwargs)


def _outputs(layer: Layer, rank: int) -> list[int]:
    return indices((layer.needed or layer.split.parts)[rank])
