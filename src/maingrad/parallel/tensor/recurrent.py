"""The heads of a linear attention or a state-space layer, whose projections are fused in a known order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from torch import nn

from maingrad.errors import MaingradError
from maingrad.parallel.tensor.splits import Parts, Sublayer

_DELTA_RULE = ("num_k_heads", "num_v_heads", "key_dim", "value_dim")
_STATE_SPACE = ("num_heads", "n_groups", "intermediate_size")

Segment = tuple[int, int]
"""A width, and the number of heads or groups that it consists of."""


@dataclass(frozen=True)
class Recurrence:
    heads: int
    groups: int
    """Of heads that share their keys, or their state's projections. Ranks may share one."""
    fused: Sequence[Sequence[Segment]]
    """The orders that a dimension may have, which its size tells apart."""
    counts: Mapping[str, int]
    """The attributes that a rank has a share of."""

    @classmethod
    def of(cls, module: Any) -> "Recurrence | None":
        def has(*names: str) -> bool:
            return all(type(getattr(module, name, None)) is int for name in ("conv_dim", *names))

        if has(*_DELTA_RULE):
            heads = module.num_k_heads
            mixed = [(module.key_dim, heads), (module.key_dim, heads), (module.value_dim, heads)]
            return cls(heads, heads, [mixed], {name: getattr(module, name) for name in _DELTA_RULE})
        if has(*_STATE_SPACE, "ssm_state_size"):
            heads, groups = module.num_heads, module.n_groups
            inner, state = (module.intermediate_size, heads), (groups * module.ssm_state_size, groups)
            fused = [[inner, state, state], [inner, inner, state, state, (heads, heads)]]
            return cls(heads, groups, fused, {name: getattr(module, name) for name in _STATE_SPACE})
        return None

    def check(self, name: str, ranks: int) -> None:
        if self.heads % ranks or (self.groups % ranks and ranks % self.groups):
            raise MaingradError(f"{ranks} ranks cannot share the {self.heads} heads of {name} evenly")

    def segments(self, size: int) -> Sequence[Segment]:
        return next(
            (one for one in self.fused if sum(width for width, _ in one) == size), [(size, self.heads)]
        )

    def needed(self, size: int, ranks: int) -> Parts:
        """What each rank needs of a dimension of this size."""
        segments = self.segments(size)
        starts = list(accumulate((width for width, _ in segments), initial=0))

        def span(start: int, width: int, count: int, rank: int) -> tuple[int, int]:
            first = start + rank * count // ranks * (width // count)
            return first, first + width // min(count, ranks)

        return tuple(
            tuple(span(start, *segment, rank) for start, segment in zip(starts, segments, strict=False))
            for rank in range(ranks)
        )

    def with_fewer_heads(self, sublayer: Sublayer, module: Any, ranks: int) -> Sublayer:
        channels = sum(stop - start for start, stop in self.needed(module.conv_dim, ranks)[0])
        attributes = {name: max(count // ranks, 1) for name, count in self.counts.items()}
        attributes["conv_dim"] = channels
        picked, across = dict(module.named_parameters(recurse=False)), []
        inner = self.counts.get("intermediate_size")
        for name, child in module.named_children():
            weight = dict(child.named_parameters(recurse=False)).get("weight")
            if isinstance(child, nn.Conv1d):
                attributes[f"{name}.groups"] = channels
            elif weight is None or inner is None or weight.shape != (inner,):
                continue
            elif inner // ranks % getattr(child, "group_size", inner):
                across.append(name)
                continue
            picked |= dict(child.named_parameters(name))
        picks = {name: self.needed(len(parameter), ranks) for name, parameter in picked.items()}
        return replace(sublayer, attributes=attributes, picks=picks, across_features=tuple(across))
