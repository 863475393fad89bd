"""Tensor parallel: gives each split layer the collectives that make it act as the whole one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Collective, Cut, summed
from maingrad.comm.group import Group
from maingrad.comm.opaque import handle_of
from maingrad.compat import FUNCTION_OF_NODE, version_of
from maingrad.errors import MaingradError
from maingrad.parallel.tensor.linear import Gathered, LinearShard, columns, rows
from maingrad.parallel.tensor.rng import Streams
from maingrad.parallel.tensor.splits import Layer, SplitPlan
from maingrad.plan.model import inside
from maingrad.transforms.fuse import Fused, FusedEmbedding, FusedLinear
from maingrad.transforms.wrap import Wrapper, uncompiled


class SublayerCall(Wrapper):
    """What the split layers of one region share during a call of it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.together: list[Column] = []
        self.gathered: Gathered | None = None
        """The region's input, while sequence parallel runs it. Gradients within it are then partial."""
        self.traced = False
        """Whether this call is within one graph. Across a graph break, a change in place would not show."""
        self._gathered_version = 0
        self._waiting: list[int] = []
        self._ready: dict[int, tuple[torch.Tensor, int, torch.Tensor]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile cannot resume within a `try`: it traces all of this function, or none of it.
        try:
            self.traced = torch.compiler.is_compiling()
            self._waiting, self._ready = list(range(len(self.together))), {}
            if self.gathered is not None:
                self._gathered_version = self._version(self.gathered.whole)
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._waiting, self._ready, self.traced = [], {}, False

    def output(self, column: "Column", input: torch.Tensor) -> torch.Tensor:
        """The first column to be called works for those to come, which check that the input is the same."""
        version, waiting = self._version(input), self._waiting
        self._waiting = [place for place in waiting if place != column.place]
        if column.place in self._ready:
            given, then, result = self._ready.pop(column.place)
            if given is input and then == version:
                return result
        gathered = self.gathered
        # Backward gathers the slices again, and would miss what was done to the whole in place.
        if gathered is not None and (input is not gathered.whole or version != self._gathered_version):
            local: torch.Tensor = column.__wrapped__(input)
            return local
        source, emulate = input if gathered is None else gathered, column.fused.emulates()
        if column.place not in waiting:
            return columns(source, [column.part()], column.group, emulate=emulate)[0]
        results = columns(source, [self.together[at].part() for at in waiting], column.group, emulate=emulate)
        for place, result in zip(waiting, results, strict=True):
            self._ready[place] = input, version, result
        return self._ready.pop(column.place)[2]

    def _version(self, tensor: torch.Tensor) -> int:
        return _version_as_length(tensor).shape[0] if self.traced else _version(tensor)


@uncompiled
def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _version_as_length(tensor: torch.Tensor) -> torch.Tensor:
    """While it traces, torch.compile counts changes in place too, but lets Python read only shapes."""
    return tensor.new_empty(0 if tensor.is_inference() else version_of(tensor))


class _SplitLinear(Wrapper):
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

    def part(self) -> LinearShard:
        weight = self.fused.module.weight
        return LinearShard(weight, self.fused.module.bias, self.fused.sink_of(weight), self.fused.transposed)


class Column(_SplitLinear):
    def __init__(
        self, fused: FusedLinear, layer: Layer, scope: SublayerCall, group: Group, device: torch.device
    ) -> None:
        super().__init__(fused, layer, scope, group)
        self.place = -1
        """Among the scope's columns that run together, if it is one."""
        self._borrowing = None
        if (borrowing := layer.borrowing) is not None:
            sizes = tuple(size - borrowing.kept for size in layer.sizes)
            wanted = torch.tensor(borrowing.columns[group.rank], device=device)
            self._borrowing = borrowing.kept, Cut(group, -1, sizes, sum(sizes)), wanted

    def _output(self, input: torch.Tensor) -> torch.Tensor:
        result = self._scope.output(self, input)
        if self._borrowing is not None:
            kept, shared, wanted = self._borrowing
            borrowed = shared.join(result[..., kept:], partial=True).index_select(-1, wanted)
            return torch.cat([result[..., :kept], borrowed], -1)
        if self._features is not None:
            return self._features.join(result, partial=self._scope.gathered is not None)
        return result


class Row(_SplitLinear):
    def _output(self, input: torch.Tensor) -> torch.Tensor:
        gathered = self._scope.gathered
        if self._features is not None:
            input = self._features.split(input, partial=gathered is not None)
        cut = None if gathered is None else gathered.cut
        return rows(input, self.part(), self.group, cut, emulate=self.fused.emulates())


class _SplitLookUp:
    """Each rank looks up the tokens that it has, and the ranks add their rows."""

    def __init__(self, fused: FusedEmbedding, layer: Layer, group: Group) -> None:
        self._look_up, self._group = fused.look_up, group
        ((self._first, self._stop),) = layer.split.parts[group.rank]
        self._vocabulary = sum(layer.sizes)

    @uncompiled
    def __call__(self, ids: torch.Tensor, padding: int | None) -> torch.Tensor:
        first, stop = self._first, self._stop
        # An id that no rank has stays out of range, and so fails as it would in one process.
        foreign = ((ids >= 0) & (ids < first)) | ((ids >= stop) & (ids < self._vocabulary))
        own_padding = padding - first if padding is not None and first <= padding < stop else None
        found = self._look_up((ids - first).masked_fill_(foreign, 0), own_padding)
        return summed(self._group, found.masked_fill(foreign[..., None], 0))


class _SwitchesRng(Wrapper):
    """Dropout takes the same mask on all ranks where they hold the same values, and else one for each."""

    def __init__(self, module: nn.Module, layer: Layer, scope: SublayerCall, streams: Streams) -> None:
        super().__init__(module)
        self._scope, self._streams = scope, streams
        self._splits = layer.kind == "column"
        self._has_dropout = next(module.children(), None) is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        switch = self._streams.mark if self._scope.traced else self._streams.switch
        if self._splits and self._has_dropout:
            switch(False)
        result = self.__wrapped__(*args, **kwargs)
        switch(self._splits)
        return result


def refuse_direct_use(partial: Mapping[int, str], loss: torch.Tensor, group: Group) -> None:
    """`partial` names, by id, the parameters of which a rank has a part, or a part of the gradient."""
    seen: set[Any] = set()
    nodes: list[Any] = [loss.grad_fn] if partial else []
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or issubclass(getattr(node, FUNCTION_OF_NODE, object), Collective):
            continue
        seen.add(node)
        if name := partial.get(id(getattr(node, "variable", None))):
            raise MaingradError(
                f"the loss uses {name} directly, but tp divides it, or its work, among the ranks. Call its "
                "module instead; for a penalty on weights, use the optimizer's weight_decay"
            )
        children = [child for child, _ in node.next_functions]
        # A compiled block that has the group's handle has its collectives within.
        if not any(getattr(child, "variable", None) is handle_of(group) for child in children):
            nodes += children


def split_layers(
    model: nn.Module,
    plan: SplitPlan,
    fused: Mapping[str, Fused],
    group: Group,
    streams: Streams,
    sliced: Sequence[str],
) -> dict[str, SublayerCall]:
    """Returns the scope of each region. In the modules `sliced`, all ranks draw apart anyway."""
    scopes, owners = {}, {}
    for name, region in plan.regions.items():
        module = model.get_submodule(name)
        vars(module).update(region.attributes)
        scope = scopes[name] = SublayerCall(module)
        for member in region.layers:
            layer, inner = plan.layers[member], fused[member]
            assert isinstance(inner, FusedLinear)
            if not layer.whole_outside and not any(inside(name, block) for block in sliced):
                owners[layer.owner] = layer, scope
            if layer.kind == "row":
                Row(inner, layer, scope, group)
                continue
            column = Column(inner, layer, scope, group, streams.device)
            if member in region.together:
                column.place = len(scope.together)
                scope.together.append(column)
    for name, layer in plan.layers.items():
        if isinstance(table := fused[name], FusedEmbedding):
            vars(table)["look_up"] = _SplitLookUp(table, layer, group)
    for name, (layer, scope) in owners.items():
        _SwitchesRng(model.get_submodule(name), layer, scope, streams)
    return scopes
