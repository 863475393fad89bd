"""Tensor parallel: gives each split layer the collectives that make it act as the whole one."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Collective, Cut, summed
from maingrad.comm.group import Group
from maingrad.errors import MaingradError
from maingrad.kernels.split_linear import Gathered, Part, columns, rows
from maingrad.parallel.fuse import Fused, FusedEmbedding, FusedLinear
from maingrad.parallel.rng import draw_alike, draw_apart
from maingrad.parallel.split_plan import Layer, SplitPlan
from maingrad.parallel.wrap import Wrapper, passing_through, uncompiled


class Scope(Wrapper):
    """What the split layers of one region share during a call of it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.together: list[Column] = []
        self.gathered: Gathered | None = None
        """The region's input, while sequence parallel runs it. Gradients within it are then partial."""
        self._gathered_version = 0
        self._waiting: list[Column] = []
        self._ready: dict[Column, tuple[torch.Tensor, int, torch.Tensor]] = {}

    @passing_through
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._waiting = list(self.together)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self._waiting, self._ready = [], {}

    def take(self, gathered: Gathered) -> None:
        self.gathered, self._gathered_version = gathered, _version(gathered.whole)

    def output(self, column: "Column", input: torch.Tensor) -> torch.Tensor:
        """The first column to be called works for those to come, which check that the input is the same."""
        given, version, result = self._ready.pop(column, (None, 0, input))
        group = self._waiting if column in self._waiting else [column]
        self._waiting = [other for other in self._waiting if other is not column]
        if given is input and version == _version(input):
            return result
        # Backward gathers the slices again, and would miss what was done to the whole in place.
        if self.gathered is not None and (
            input is not self.gathered.whole or _version(input) != self._gathered_version
        ):
            local: torch.Tensor = column.__wrapped__(input)
            return local
        widen = column.fused.widens()
        results = columns(self.gathered or input, [c.part() for c in group], column.group, widen=widen)
        self._ready |= {c: (input, _version(input), value) for c, value in zip(group, results, strict=True)}
        return self._ready.pop(column)[2]


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class _SplitLinear(Wrapper):
    def __init__(self, fused: FusedLinear, layer: Layer, scope: Scope, group: Group) -> None:
        super().__init__(fused.module)
        self.fused, self.group, self._scope = fused, group, scope
        self._features = Cut(group, -1, layer.sizes, sum(layer.sizes)) if layer.whole_outside else None

    def part(self) -> Part:
        weight = self.fused.module.weight
        return Part(weight, self.fused.module.bias, self.fused.sink_of(weight), self.fused.transposed)


class Column(_SplitLinear):
    def __init__(
        self, fused: FusedLinear, layer: Layer, scope: Scope, group: Group, device: torch.device
    ) -> None:
        super().__init__(fused, layer, scope, group)
        self._borrowing = None
        if (borrowing := layer.borrowing) is not None:
            sizes = tuple(size - borrowing.kept for size in layer.sizes)
            wanted = torch.tensor(borrowing.columns[group.rank], device=device)
            self._borrowing = borrowing.kept, Cut(group, -1, sizes, sum(sizes)), wanted

    @uncompiled
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        result = self._scope.output(self, input)
        if self._borrowing is not None:
            kept, shared, wanted = self._borrowing
            borrowed = shared.join(result[..., kept:], partial=True).index_select(-1, wanted)
            return torch.cat([result[..., :kept], borrowed], -1)
        if self._features is not None:
            return self._features.join(result, partial=self._scope.gathered is not None)
        return result


class Row(_SplitLinear):
    @uncompiled
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        gathered = self._scope.gathered
        if self._features is not None:
            input = self._features.split(input, partial=gathered is not None)
        cut = None if gathered is None else gathered.cut
        return rows(input, self.part(), self.group, cut, widen=self.fused.widens())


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


class _Draws(Wrapper):
    """Dropout takes the same mask on all ranks where they hold the same values, and else one for each."""

    def __init__(
        self, module: nn.Module, layer: Layer, rank: int, device: torch.device, active: Callable[[], bool]
    ) -> None:
        super().__init__(module)
        self._rank, self._device, self._active = rank, device, active
        self._splits = layer.kind == "column"
        self._has_dropout = next(module.children(), None) is not None

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._active():
            return self.__wrapped__(*args, **kwargs)
        if self._splits and self._has_dropout:
            draw_alike(self._device, self._rank)
        result = self.__wrapped__(*args, **kwargs)
        (draw_apart if self._splits else draw_alike)(self._device, self._rank)
        return result


def refuse_direct_use(partial: Mapping[int, str], loss: torch.Tensor) -> None:
    """`partial` names, by id, the parameters of which a rank has a part, or a part of the gradient."""
    seen: set[Any] = set()
    nodes: list[Any] = [loss.grad_fn] if partial else []
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or issubclass(getattr(node, "_forward_cls", object), Collective):
            continue
        seen.add(node)
        if name := partial.get(id(getattr(node, "variable", None))):
            raise MaingradError(
                f"the loss uses {name} directly, but tp divides it, or its work, among the ranks. Call its "
                "module instead; for a penalty on weights, use the optimizer's weight_decay"
            )
        nodes += [child for child, _ in node.next_functions]


def split_layers(
    model: nn.Module,
    plan: SplitPlan,
    fused: Mapping[str, Fused],
    group: Group,
    device: torch.device,
    active: Callable[[], bool],
) -> dict[str, Scope]:
    """Returns the scope of each region. `active` says whether the engine has seeded the generators."""
    scopes = {}
    for name, region in plan.regions.items():
        module = model.get_submodule(name)
        vars(module).update(region.attributes)
        scope = scopes[name] = Scope(module)
        for member in region.layers:
            layer, inner = plan.layers[member], fused[member]
            assert isinstance(inner, FusedLinear)
            if layer.kind == "row":
                Row(inner, layer, scope, group)
                continue
            column = Column(inner, layer, scope, group, device)
            scope.together += [column] * (member in region.together)
    owners = {}
    for name, layer in plan.layers.items():
        if isinstance(table := fused[name], FusedEmbedding):
            vars(table)["look_up"] = _SplitLookUp(table, layer, group)
        elif not layer.whole_outside:
            owners[layer.owner] = layer
    for name, layer in owners.items():
        _Draws(model.get_submodule(name), layer, group.rank, device, active)
    return scopes
