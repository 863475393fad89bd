"""Applies tensor parallel: wraps each sharded layer in the collectives that make it act as the whole one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, takewhile
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Collective, Cut, apply
from maingrad.comm.group import Group
from maingrad.comm.opaque import in_graph
from maingrad.compat import tree_map_only, version_of
from maingrad.parallel.tensor.experts import SplitExperts
from maingrad.parallel.tensor.linear import ColumnInput, column_parallel, row_parallel
from maingrad.parallel.tensor.recurrent import Recurrence
from maingrad.parallel.tensor.rng import TensorRng
from maingrad.parallel.tensor.splits import Layer, SplitPlan, indices
from maingrad.parallel.tensor.styles import parent_of
from maingrad.transforms.fuse import Fused, FusedEmbedding, FusedLinear
from maingrad.transforms.wrap import ByName, Method, Overlay, Wrapper, shadowed, uncompiled


class SublayerCall(Wrapper):
    """The state that the sharded layers of one attention or MLP share during its forward."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.siblings: list[FusedLinear] = []
        """Column-parallel layers that are expected to get the same input, such as q, k and v."""
        self.gathered: ColumnInput | None = None
        """The all-gathered input, under sequence parallel. Gradients within the sublayer are then partial."""
        self.traced = False
        """Whether this call is within one graph. An in-place write would go unnoticed across a break."""
        self._gathered_version = 0
        self._waiting: list[int] = []
        self._ready: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile cannot resume within a `try`: it traces all of this function, or none of it.
        try:
            self.traced = torch.compiler.is_compiling()
            self._waiting, self._ready = list(range(len(self.siblings))), {}
            if self.gathered is not None:
                self._gathered_version = self._version(self.gathered.whole)
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._waiting, self._ready, self.traced = [], {}, False

    def output(self, column: "Column", input: torch.Tensor) -> torch.Tensor:
        """The first sibling to be called computes for all. The others check that their input is the same."""
        version, waiting = self._version(input), self._waiting
        self._waiting = [place for place in waiting if place != column.place]
        if column.place in self._ready:
            given, then, result = self._ready.pop(column.place)
            if given is input and then == version:
                return result
        source = self.gathered
        if source is None:
            source = ColumnInput(input, input, Cut(column.group))
        elif input is not source.whole or version != self._gathered_version:
            # Backward all-gathers the slices again, and would miss what was done to the gathered tensor.
            return column.fused(input)
        if column.place not in waiting:
            return column_parallel(source, [column.fused])[0]
        results = column_parallel(source, [self.siblings[place] for place in waiting])
        for place, result in zip(waiting, results, strict=True):
            self._ready[place] = input, version, result
        return self._ready.pop(column.place)[2]

    def _version(self, tensor: torch.Tensor) -> int:
        return _version_as_length(tensor).shape[0] if self.traced else _version(tensor)


@uncompiled
def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


@in_graph
def _version_as_length(tensor: torch.Tensor) -> torch.Tensor:
    """Version counters advance under torch.compile too, but traced Python can read only shapes."""
    return tensor.new_empty(0 if tensor.is_inference() else version_of(tensor))


class _ParallelLinear(Wrapper):
    def __init__(self, fused: FusedLinear, layer: Layer, scope: SublayerCall, group: Group) -> None:
        super().__init__(fused.module)
        self.fused, self.group, self._scope = fused, group, scope
        self._features = Cut(group, -1, layer.sizes, sum(layer.sizes)) if layer.whole_outside else None

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self._output(input) if self._scope.traced else self._uncompiled(input)

    @uncompiled
    def _uncompiled(self, input: torch.Tensor) -> torch.Tensor:
        return self._output(input)

    def _output(self, input: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class Column(_ParallelLinear):
    def __init__(self, fused: FusedLinear, layer: Layer, scope: SublayerCall, group: Group) -> None:
        super().__init__(fused, layer, scope, group)
        self.place = -1
        """Its index among the scope's `siblings`, if it is one."""
        self._shared = None
        if layer.needed:
            # Each rank keeps the leading spans that are its own. The rest is all-gathered, and picked from.
            parts = layer.split.parts
            pairs = zip(zip(*parts, strict=True), zip(*layer.needed, strict=True), strict=False)
            own = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
            kept, rest = len(indices(parts[0][:own])), [indices(part[own:]) for part in parts]
            place = {row: at for at, row in enumerate(chain(*rest))}
            wanted = [place[row] for row in indices(layer.needed[group.rank][own:])]
            cut = Cut(group, -1, tuple(map(len, rest)), len(place))
            self._shared = kept, cut, torch.tensor(wanted, device=fused.weight.device)

    def _output(self, input: torch.Tensor) -> torch.Tensor:
        result = self._scope.output(self, input)
        if self._shared is not None:
            kept, cut, wanted = self._shared
            key_values = cut.join(result[..., kept:], partial=True).index_select(-1, wanted)
            return torch.cat([result[..., :kept], key_values], -1)
        if self._features is not None:
            return self._features.join(result, partial=self._scope.gathered is not None)
        return result


class Row(_ParallelLinear):
    def _output(self, input: torch.Tensor) -> torch.Tensor:
        gathered = self._scope.gathered
        if self._features is not None:
            input = self._features.split(input, partial=gathered is not None)
        return row_parallel(input, self.fused, Cut(self.group) if gathered is None else gathered.cut)


class PartialGradients(ByName):
    """Makes all gradients within a sublayer partial, and sums that of its input."""

    def __init__(self, module: nn.Module, scope: SublayerCall, group: Group) -> None:
        super().__init__(module)
        self._scope, self._group = scope, group

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            part = self._named(args, kwargs)[self._names[0]]
            if (cut := self._cut(part, kwargs)) is not None:
                gathered = self._scope.gathered = ColumnInput(cut.replicate(part), part, cut)
                args, kwargs = self._changed(args, kwargs, {self._names[0]: gathered.whole})
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._scope.gathered = None

    def _cut(self, part: torch.Tensor, kwargs: dict[str, Any]) -> Cut | None:
        return Cut(self._group)


@contextmanager
def picking(module: nn.Module, rows: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Within the body, each of these parameters is some of its rows, unless a finer split has seen to it."""
    # In training mode, a fused kernel would read the output layer's weight itself.
    values: dict[str, Any] = {"training": False} if Recurrence.of(module) else {}
    for name, wanted in rows.items():
        path, _, key = name.rpartition(".")
        if key not in vars(owner := module.get_submodule(path)):
            values[name] = getattr(owner, key).index_select(0, wanted)
    with shadowed(module, values):
        yield


@uncompiled
def _with_picks(module: nn.Module, rows: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    with picking(module, rows):
        return forward(*args, **kwargs)


def across_features(group: Group, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a norm on all features of this rank's share of the tokens."""
    cut = Cut.evenly(group, -2, args[0].shape[-2])
    args, kwargs = tree_map_only(torch.Tensor, cut.from_features, (args, kwargs))
    return cut.to_features(forward(*args, **kwargs))


class _VocabularyParallel:
    """Each rank looks up the tokens in its shard of the vocabulary, and the results are all-reduced."""

    def __init__(self, fused: FusedEmbedding, layer: Layer, group: Group) -> None:
        self._look_up, self._group = fused.look_up, group
        ((self._first, self._stop),) = layer.split.parts[group.rank]
        self._vocabulary = sum(layer.sizes)

    @uncompiled
    def __call__(self, ids: torch.Tensor, padding: int | None) -> Any:
        first, stop = self._first, self._stop
        # An id that no rank has stays out of range, and so fails as it would in one process.
        foreign = ((ids >= 0) & (ids < first)) | ((ids >= stop) & (ids < self._vocabulary))
        own_padding = padding - first if padding is not None and first <= padding < stop else None
        found = self._look_up((ids - first).masked_fill_(foreign, 0), own_padding)
        return apply(_AllReduce, found.masked_fill(foreign[..., None], 0), self._group)


class _AllReduce(Collective):
    """In place, and so not for compiled code."""

    @staticmethod
    def forward(ctx: Any, terms: torch.Tensor, group: Group) -> torch.Tensor:
        # Detached, because autograd would forbid in-place writes to an input that is returned as it is.
        return Cut(group).reduce(terms.detach())

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream, None


class _SwitchesRng(Wrapper):
    """Dropout uses the same mask on all ranks for replicated activations, and its own for sharded ones."""

    def __init__(self, module: nn.Module, layer: Layer, scope: SublayerCall, rng: TensorRng) -> None:
        super().__init__(module)
        self._scope, self._rng = scope, rng
        self._shards = layer.kind == "column"
        self._has_dropout = next(module.children(), None) is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        switch = self._rng.mark if self._scope.traced else self._rng.switch
        if self._shards and self._has_dropout:
            switch(False)
        result = self.__wrapped__(*args, **kwargs)
        switch(self._shards)
        return result


def split_layers(
    model: nn.Module,
    plan: SplitPlan,
    fused: Mapping[str, Fused],
    group: Group,
    rng: TensorRng,
    sliced: Callable[[str], bool],
) -> dict[str, SublayerCall]:
    """Returns each sublayer's scope. Where a module is `sliced`, each rank has its own tokens and RNG."""
    scopes, owners = {}, {}
    for name, sublayer in plan.sublayers.items():
        module = model.get_submodule(name)
        for key, value in sublayer.attributes.items():
            vars(module.get_submodule(parent_of(key)))[key.rpartition(".")[2]] = value
        if sublayer.settings:
            vars(module)["config"] = Overlay(module.config, sublayer.settings)
        scope = scopes[name] = SublayerCall(module)
        if sublayer.picks:
            own = {key: indices(parts[group.rank]) for key, parts in sublayer.picks.items()}
            rows = {key: torch.tensor(wanted, device=rng.device) for key, wanted in own.items()}
            Wrapper(module, partial(_with_picks, module, rows))
        for key in sublayer.across_features:
            Wrapper(module.get_submodule(key), partial(across_features, group))
        if sublayer.latent and not sliced(name):
            PartialGradients(module, scope, group)
        for member in sublayer.layers:
            layer, inner = plan.layers[member], fused[member]
            assert isinstance(inner, FusedLinear)
            if not layer.whole_outside and not sliced(name):
                owners[layer.owner] = layer, scope
            if layer.kind == "row":
                Row(inner, layer, scope, group)
                continue
            column = Column(inner, layer, scope, group)
            if member in sublayer.siblings:
                column.place = len(scope.siblings)
                scope.siblings.append(inner)
    for name, layer in plan.layers.items():
        if isinstance(table := fused[name], FusedEmbedding):
            vars(table)["look_up"] = _VocabularyParallel(table, layer, group)
    for name, (layer, scope) in owners.items():
        _SwitchesRng(model.get_submodule(name), layer, scope, rng)
    for name in plan.experts:
        SplitExperts(model.get_submodule(name), group, sliced=sliced(name))
    return scopes
