"""Layout: from specs to buckets, offsets and each rank's shard."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from maingrad.plan.policy import ShardPolicy
from maingrad.plan.spec import ParamSpec, Span

ALIGNMENT = 64
"""Parameters and shards start on multiples of this many elements: 128 bytes in 16 bits, as GEMMs like."""

_PER_MIB = 2**20 // 4


@dataclass(frozen=True)
class Slot:
    """The place of one parameter in its bucket."""

    spec: ParamSpec
    position: int
    """The parameter's index in the model's declared order."""
    offset: int
    numel: int

    @property
    def stop(self) -> int:
        return self.offset + self.numel

    def within(self, shard: Span) -> tuple[Span, Span]:
        """What a shard holds of this slot: as a range of the parameter, and as a range of the shard."""
        start, stop = max(self.offset, shard[0]), min(self.stop, shard[1])
        if start >= stop:
            return (0, 0), (0, 0)
        return (start - self.offset, stop - self.offset), (start - shard[0], stop - shard[0])


@dataclass(frozen=True)
class BucketLayout:
    """A flat buffer of parameters that agree in dtype, in pipeline chunks and in their groups of ranks."""

    slots: tuple[Slot, ...]
    bounds: Sequence[int]
    """Shard r is ``bounds[r]:bounds[r + 1]``. Even shards are a `range`, which is small on any number."""
    transient: bool
    """Whether the whole 16-bit weights exist only while they are in use."""

    @property
    def size(self) -> int:
        return self.bounds[-1]

    @property
    def like(self) -> ParamSpec:
        """The first spec, for the fields that all parameters of the bucket agree on."""
        return self.slots[0].spec

    @property
    def position(self) -> int:
        """Forward needs the buckets in this order, and backward completes them in the reverse."""
        return min(slot.position for slot in self.slots)

    @property
    def folds_in_place(self) -> bool:
        """Whether an even split over the folding ranks gives each a piece of its own shard."""
        ranks = self.like.ranks
        return ranks.shards == 1 or (isinstance(self.bounds, range) and ranks.shards == len(ranks.folding[0]))

    def shard(self, rank: int) -> Span:
        return self.bounds[rank], self.bounds[rank + 1]


def plan_layout(
    specs: Sequence[ParamSpec], policy: ShardPolicy, *, rank: int = 0, bucket_mb: float | None = None
) -> list[BucketLayout]:
    """The buckets for this rank's parts of the parameters, in forward order, with those of other stages."""
    limit = bucket_mb * _PER_MIB if bucket_mb else _default_limit(specs)
    kinds: dict[tuple[Hashable, ...], list[Slot]] = defaultdict(list)
    stretch = 0
    for position, spec in enumerate(specs):
        # What lies before the blocks and what lies after them are in use at different times.
        stretch += position > 0 and spec.block != specs[position - 1].block
        transient = policy.of_spec(spec).shard_weights and not spec.resident
        unit = (stretch if spec.block is None else -1, spec.block) if transient else None
        whole = spec.indivisible and spec.ranks.shards > 1
        kind = (unit, whole, spec.dtype, spec.trainable, spec.chunks, spec.ranks)
        kinds[kind].append(Slot(spec, position, 0, spec.local_numel(rank)))

    loads: dict[tuple[int, int], list[int]] = {}
    buckets = []
    for (place, *_), members in kinds.items():
        like = members[0].spec
        shards = like.ranks.shards
        units = list(_units(members, 2 * limit))
        for run in fill((sum(slot.numel for slot in unit) for unit in units), limit):
            slots = [slot for unit in units[run] for slot in unit]
            if like.indivisible and shards > 1:
                load = loads.setdefault((like.chunks[0], shards), [0] * shards)
                placed, bounds = _place_with_owners(slots, load)
            else:
                placed, bounds = _place_evenly(slots, shards)
            buckets.append(BucketLayout(placed, bounds, transient=place is not None))
    return sorted(buckets, key=lambda bucket: bucket.position)


def aligned(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


def fill(sizes: Iterable[int], limit: float) -> Iterator[slice]:
    """Cuts a list of items into runs of at most `limit` in all. A larger item is a run by itself."""
    start = stop = total = 0
    for size in sizes:
        if start < stop and total + size > limit:
            yield slice(start, stop)
            start, total = stop, 0
        stop, total = stop + 1, total + size
    yield slice(start, stop)


def _default_limit(specs: Sequence[ParamSpec]) -> float:
    """Enough buckets to overlap with backward, each large enough to amortise a collective's latency."""
    total = sum(spec.local_numel(0) for spec in specs)
    return min(max(total / 16, _PER_MIB), 256 * _PER_MIB)


def _units(slots: list[Slot], most: float) -> Iterator[list[Slot]]:
    """Sibling layers stay in one bucket where they can: projections that lie side by side are one GEMM."""

    def family(slot: Slot) -> Hashable:
        return slot.position if slot.spec.block is None else slot.spec.name.rsplit(".", 2)[0]

    def fits(members: list[Slot]) -> bool:
        return sum(slot.numel for slot in members) <= most

    for _, members in groupby(slots, key=family):
        siblings = list(members)
        if fits(siblings):
            yield siblings
            continue
        # Of a family that is too large, at least those that can share an input.
        for _, alike in groupby(siblings, key=lambda slot: slot.spec.shape[1:]):
            run = list(alike)
            yield from [run] if fits(run) else ([slot] for slot in run)


def _pack(slots: list[Slot], start: int) -> tuple[list[Slot], int]:
    # Neighbours with one parameter group are updated by one kernel, and no bias lies between two matrices.
    placed = []
    for slot in sorted(
        slots, key=lambda slot: (slot.spec.group or 0, len(slot.spec.shape) < 2, slot.position)
    ):
        placed.append(Slot(slot.spec, slot.position, start, slot.numel))
        start += aligned(slot.numel)
    return placed, start


def _place_evenly(slots: list[Slot], shards: int) -> tuple[tuple[Slot, ...], Sequence[int]]:
    placed, size = _pack(slots, 0)
    shard = aligned(size, ALIGNMENT * shards) // shards
    return tuple(placed), range(0, shard * shards + 1, shard) if shard else (0,) * (shards + 1)


def _place_with_owners(slots: list[Slot], load: list[int]) -> tuple[tuple[Slot, ...], Sequence[int]]:
    """Gives each parameter whole to the rank that owns least so far, largest first."""
    owned: list[list[Slot]] = [[] for _ in load]
    for slot in sorted(slots, key=lambda slot: -slot.numel):
        owner = load.index(min(load))
        owned[owner].append(slot)
        load[owner] += slot.numel
    bounds = tuple(accumulate((sum(aligned(slot.numel) for slot in own) for own in owned), initial=0))
    placed = [slot for own, start in zip(owned, bounds, strict=False) if own for slot in _pack(own, start)[0]]
    return tuple(placed), bounds
