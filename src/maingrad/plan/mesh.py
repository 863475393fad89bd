"""The place of each rank in the job, and which ranks work together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from maingrad.errors import MaingradError
from maingrad.plan.spec import ParamSpec, Partition, RankGroups
from maingrad.strategy import Strategy


class Place(NamedTuple):
    pp: int
    dp: int
    cp: int
    tp: int


@dataclass(frozen=True)
class Mesh:
    """Axis sizes, outermost first: tp is innermost, so that its traffic stays within a node."""

    pp: int = 1
    dp: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1
    """It has no ranks of its own: this many neighbours along dp x cp share a layer's experts."""

    @classmethod
    def of(cls, strategy: Strategy, world_size: int) -> "Mesh":
        replica = strategy.tp * strategy.cp * strategy.pp
        if world_size % replica:
            raise MaingradError(
                f"tp={strategy.tp} x cp={strategy.cp} x pp={strategy.pp} needs a multiple of {replica} "
                f"ranks, but the job has {world_size}: start {replica} ranks, or lower these sizes"
            )
        dp = world_size // replica
        if dp * strategy.cp % strategy.ep:
            needed = replica * math.lcm(strategy.cp, strategy.ep) // strategy.cp
            raise MaingradError(
                f"ep={strategy.ep} does not divide the {dp * strategy.cp} rank(s) of dp x cp: start a "
                f"multiple of {needed} ranks, or use ep={math.gcd(strategy.ep, dp * strategy.cp)}"
            )
        return cls(strategy.pp, dp, strategy.cp, strategy.tp, strategy.ep)

    @property
    def lockstep(self) -> bool:
        """Whether replicas need each other's experts, and so must run the same passes."""
        return self.cp % self.ep > 0

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    def place(self, rank: int) -> Place:
        rest, tp = divmod(rank, self.tp)
        rest, cp = divmod(rest, self.cp)
        return Place(*divmod(rest, self.dp), cp, tp)

    def along(self, *axes: str) -> Partition:
        """Groups of the ranks that differ only along these axes."""
        ranks = np.arange(self.size).reshape(self.pp, self.dp, self.cp, self.tp)
        return groups_along(ranks, [Place._fields.index(axis) for axis in axes])

    def expert_groups(self) -> Partition:
        return groups_along(np.arange(self.size).reshape(-1, self.ep, self.tp), [1])

    def stages(self, spec: ParamSpec) -> set[int]:
        return {chunk % self.pp for chunk in spec.chunks}

    def with_ranks(self, specs: Sequence[ParamSpec], shards: int) -> list[ParamSpec]:
        """Gives each spec its groups of ranks. ZeRO shards over `shards` neighbours along dp x cp."""

        @cache
        def groups(stages: tuple[int, ...], ep: int, parts: int, partial: bool) -> RankGroups:
            # Axes: stage, ZeRO group, shard, part under ep, part under tp, and copy of that part.
            shape = self.pp, -1, shards // math.gcd(shards, ep), ep, parts, self.tp // parts
            ranks = np.arange(self.size).reshape(shape)[list(stages)]
            repeating = frozenset([] if partial else ranks[..., 1:].flatten().tolist())
            folding = groups_along(ranks, [1, 2, 5] if partial else [1, 2])
            return RankGroups(groups_along(ranks, [2]), groups_along(ranks, [0, 1, 5]), repeating, folding)

        return [
            replace(
                spec, ranks=groups(tuple(sorted(self.stages(spec))), spec.ep, spec.tp_parts, spec.partial)
            )
            for spec in specs
        ]


def groups_along(ranks: np.ndarray[Any, Any], axes: Sequence[int]) -> Partition:
    """Groups of the ranks that differ only along these axes of the array."""
    last = np.moveaxis(ranks, list(axes), list(range(-len(axes), 0)))
    size = math.prod(ranks.shape[axis] for axis in axes)
    return tuple(tuple(sorted(group)) for group in last.reshape(-1, size).tolist())
