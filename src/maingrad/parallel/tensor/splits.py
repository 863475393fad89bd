"""SplitPlan: how tensor parallel divides a model, in terms that know no model family."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.errors import MaingradError
from maingrad.plan.spec import Box, ParamSpec, Span, whole_box

Parts = tuple[tuple[Span, ...], ...]
"""For each rank, some spans of one dimension, which it concatenates."""


def indices(spans: Iterable[Span]) -> list[int]:
    return [index for span in spans for index in range(*span)]


@dataclass(frozen=True)
class Split:
    """How tensor parallel cuts a parameter: rank r holds the spans ``parts[r]`` of `dim`, concatenated.

    Ranks may hold the same part (a replicated key-value head). They are then neighbours, and equally many
    hold each part.
    """

    dim: int
    parts: Parts

    @property
    def copies(self) -> int:
        """How many ranks hold each part."""
        return len(self.parts) // len(set(self.parts))

    def boxes(self, shape: tuple[int, ...]) -> tuple[tuple[Box, ...], ...]:
        before, after = whole_box(shape[: self.dim]), whole_box(shape[self.dim + 1 :])
        return tuple(tuple((*before, span, *after) for span in part) for part in self.parts)


@dataclass(frozen=True)
class Layer:
    """A linear layer or an embedding with a split weight."""

    kind: str
    """``"column"`` splits the outputs, ``"row"`` the inputs, and ``"embedding"`` the vocabulary."""
    split: Split
    owner: str
    """The module that the plan named: the layer itself, or the adapter that it is a part of."""
    whole_outside: bool = False
    """Whether a column's output is gathered, or a row's input is whole and must be sharded first."""
    needed: Parts = ()
    """The outputs that each rank needs, where some, such as a key-value head, are on other ranks."""

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in part) for part in self.split.parts)


@dataclass(frozen=True)
class Sublayer:
    """The module that calls some split layers: an attention, a recurrence or a feed-forward network."""

    layers: tuple[str, ...]
    siblings: tuple[str, ...] = ()
    """Column-parallel layers that are expected to get the same input."""
    attributes: Mapping[str, int] = field(default_factory=dict)
    """Counts of heads and features, as they are on one rank."""
    settings: Mapping[str, int] = field(default_factory=dict)
    """The same for the module's ``config``."""
    picks: Mapping[str, Parts] = field(default_factory=dict)
    """Small replicated parameters, of which each rank uses some rows. Named from the module down."""
    across_features: tuple[str, ...] = ()
    """Norms that need all features of a token. The ranks trade features for tokens around them."""
    latent: bool = False
    """Whether replicated layers feed its heads, so that all its gradients are partial, and not only some."""


@dataclass(frozen=True)
class SplitPlan:
    layers: Mapping[str, Layer] = field(default_factory=dict)
    sublayers: Mapping[str, Sublayer] = field(default_factory=dict)
    splits: Mapping[str, Split] = field(default_factory=dict)
    """By the name of the parameter."""
    summed: frozenset[str] = frozenset()
    """Replicated parameters whose gradients are summed over tp."""
    experts: tuple[str, ...] = ()
    """Modules with the stacked weights of all experts, each of which is split along its inner width."""
    styled: tuple[str, ...] = ()
    """The modules that `tp_plan` names."""

    @classmethod
    def union(cls, plans: Sequence["SplitPlan"]) -> "SplitPlan":
        return cls(
            {name: layer for plan in plans for name, layer in plan.layers.items()},
            {name: sublayer for plan in plans for name, sublayer in plan.sublayers.items()},
            {name: split for plan in plans for name, split in plan.splits.items()},
            frozenset(name for plan in plans for name in plan.summed),
            tuple(name for plan in plans for name in plan.experts),
            tuple(name for plan in plans for name in plan.styled),
        )

    def rows_of(self, head: str | None, group: Group) -> Cut | None:
        """How the head's vocabulary is sharded."""
        layer = self.layers.get(head or "")
        return None if layer is None else Cut(group, 0, layer.sizes, sum(layer.sizes))

    def apply_to(self, spec: ParamSpec) -> ParamSpec:
        names = (spec.name, *spec.aliases)
        ways = {(self.splits.get(name), self._is_summed(name)) for name in names}
        if len(ways) > 1:
            raise MaingradError(
                f"{' and '.join(names)} are one parameter, which tensor parallel would treat in different "
                "ways: give their modules matching styles in tp_plan, or untie them"
            )
        split, summed = ways.pop()
        if split is None:
            return replace(spec, partial=summed)
        if spec.indivisible:
            raise MaingradError(
                f"{spec.name} is split by tp, but its optimizer may need the whole matrix. Use an "
                "elementwise optimizer of torch.optim such as AdamW, or use zero, cp or pp instead of tp"
            )
        return replace(spec, boxes=split.boxes(spec.shape), dim=split.dim, partial=summed)

    def _is_summed(self, name: str) -> bool:
        return self.splits[name].copies > 1 if name in self.splits else name in self.summed
