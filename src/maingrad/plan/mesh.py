"""The place of each rank in the job, and which ranks work together."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from maingrad.errors import MaingradError
from maingrad.plan.spec import ParamSpec
from maingrad.strategy import Strategy

Partition = tuple[tuple[int, ...], ...]
"""All ranks of the job, divided into groups."""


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

    @classmethod
    def of(cls, strategy: Strategy, world_size: int) -> "Mesh":
        replica = strategy.tp * strategy.cp * strategy.pp
        if world_size % replica:
            raise MaingradError(
                f"tp={strategy.tp} x cp={strategy.cp} x pp={strategy.pp} needs a multiple of {replica} "
                f"ranks, but the job has {world_size}: start {replica} ranks, or lower these sizes"
            )
        return cls(strategy.pp, world_size // replica, strategy.cp, strategy.tp)

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    def place(self, rank: int) -> Place:
        rest, tp = divmod(rank, self.tp)
        rest, cp = divmod(rest, self.cp)
        return Place(*divmod(rest, self.dp), cp, tp)

    def along(self, *axes: str) -> Partition:
        """Groups of the ranks that differ only along these axes."""
        return self._partition(lambda place: place._replace(**dict.fromkeys(axes, 0)))

    def sharing(self, shards: int) -> Partition:
        """Groups of the ranks that share one set of shards: neighbours along dp x cp."""
        return self._partition(lambda place: (place.pp, place.tp, self._data_rank(place) // shards))

    def summing(self, spec: ParamSpec, shards: int) -> Partition:
        """Groups of the ranks that add their gradients for one shard of this parameter."""
        return self._same_shard(spec, shards, spec.sum_over)

    def holding(self, spec: ParamSpec, shards: int) -> Partition:
        """Groups of the ranks that hold the same shard of this parameter."""
        return self._same_shard(spec, shards, Place._fields)

    def stages(self, spec: ParamSpec) -> set[int]:
        return {chunk % self.pp for chunk in spec.chunks}

    def _same_shard(self, spec: ParamSpec, shards: int, axes: tuple[str, ...]) -> Partition:
        stages = self.stages(spec)
        copies = spec.split.copies if spec.split else self.tp
        return self._partition(
            lambda place: (
                -1 if "pp" in axes and place.pp in stages else place.pp,
                -1 if "dp" in axes else place.dp,
                -1 if "cp" in axes else place.cp,
                place.tp // copies if "tp" in axes else place.tp,
                self._data_rank(place) % shards,
            )
        )

    def _data_rank(self, place: Place) -> int:
        return place.dp * self.cp + place.cp

    def _partition(self, key: Callable[[Place], Hashable]) -> Partition:
        groups: dict[Hashable, list[int]] = {}
        for rank in range(self.size):
            groups.setdefault(key(self.place(rank)), []).append(rank)
        return tuple(map(tuple, groups.values()))


def group_of(partition: Partition, rank: int) -> tuple[int, ...]:
    return next(group for group in partition if rank in group)
