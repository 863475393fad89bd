"""The search over layouts: a rough estimate sorts them all, and the best are then estimated exactly."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cache, cached_property
from itertools import groupby, islice, product
from typing import Any, NamedTuple, TypeVar

from maingrad.errors import MaingradError
from maingrad.plan.schedule import Pipe
from maingrad.planner.estimate import ROUGH_MODEL_OPTIONS, Estimate, Estimator, as_flags
from maingrad.planner.hardware import GIB
from maingrad.planner.memory import Memory, Shape, state_memory, with_activations
from maingrad.planner.stage_costs import RoughModel, rough_idle
from maingrad.planner.timing import step_seconds
from maingrad.planner.traffic import all_flows
from maingrad.strategy import Strategy

ROWS = "per_device_train_batch_size"
SEARCHED = (
    *("tp", "sequence_parallel", "cp", "ep", "pp", "pp_schedule", "pp_chunks"),
    *("zero", "zero_group", "offload", "offload_weights"),
    *("recompute", "recompute_modules", "offload_activations", ROWS),
)
AXES = ("tp", "cp", "ep", "pp")
SHORTLIST = 10
"""At least this many layouts that fit are estimated exactly, since the rough order may be wrong."""

_SCHEDULES = (("1f1b", 1), ("zero_bubble", 1), ("interleaved", 2), ("interleaved", 4))
_SHORTEST_SLICE = 1024
# Beyond this many tokens, a larger micro-batch is no faster.
_FULL_MICRO_BATCH = 16384
# The rough memory can be off by this factor, so within it the next setting that saves memory is kept too.
_ROUGH_ERROR = 1.15
# It tends to be too low, so only layouts within this factor of the limit get an exact estimate.
_ROUGH_SLACK = 1.02
# The time is least sure of traffic. A layout that sends this share of another's may be this much slower.
_LESS_TRAFFIC, _A_TIE = 0.5, 1.05
_UNTRIED = {
    "tp": "no size up to --ranks_per_node divides the ranks",
    "cp": f"no size that divides the ranks leaves each {_SHORTEST_SLICE:,} tokens of the sequence",
    "ep": "no size divides both the experts and the ranks of dp x cp",
    "pp": "no size up to the number of blocks divides the ranks",
}

Settings = dict[str, Any]
_Layout = TypeVar("_Layout", "Candidate", Estimate)


class _Cause(IntEnum):
    """Why a layout was refused. If all are, the error with the lowest cause is the most informative."""

    MODEL = 0
    MEMORY = 1
    RANKS = 2
    TP = 3
    OPTIONS = 4


class Candidate(NamedTuple):
    settings: Settings
    memory: Memory
    seconds: float
    sent: float

    @property
    def family(self) -> tuple[int, ...]:
        """A list shows only the best of each."""
        return tuple(self.settings[name] for name in (*AXES, "zero"))


class Search:
    """`fixed` are the options that the user has set. `near` is a layout to change as little as possible."""

    def __init__(
        self,
        estimator: Estimator,
        fixed: Mapping[str, Any],
        *,
        limit: float | None = None,
        near: Mapping[str, Any] | None = None,
    ) -> None:
        Strategy(**{name: fixed[name] for name in (*AXES, "zero") if name in fixed})  # checks them
        self._estimator, self._fixed, self._near = estimator, dict(fixed), dict(near or {})
        self._limit = estimator.hardware.usable if limit is None else limit
        self._refusals: dict[_Cause, MaingradError] = {}
        self._obstacles: dict[str, tuple[int, _Cause, str]] = {}
        """For each axis, what stopped a layout with it."""
        self._smallest: Candidate | None = None
        self._savings = cache(self._recomputations)

    def best(self, count: int = SHORTLIST) -> list[Estimate]:
        """Best first. If none fits, it raises an error that says why."""
        found = list(islice(self._fitting(self._candidates), max(count, SHORTLIST)))
        if not found:
            return [self._smallest_or_raise()]
        return list(islice(_ranked(found, self._changes), count))

    def absent(self, listed: list[Estimate]) -> dict[str, str]:
        """Why none of these layouts has an axis, for each that the user has left to the search."""
        reasons, first = {}, listed[0]
        for axis in AXES:
            if axis in self._fixed or any(getattr(one.strategy, axis) > 1 for one in listed):
                continue
            if best := next(self._fitting(one for one in self._candidates if one.settings[axis] > 1), None):
                reasons[axis] = (
                    f"its best layout takes {best.seconds / first.seconds:.2f} x the first one's time, and "
                    f"sends {best.sent / GIB:,.1f} GiB: {as_flags(best.settings)}"
                )
            else:
                reasons[axis] = self._obstacles[axis][2] if axis in self._obstacles else _UNTRIED[axis]
        return reasons

    def _fitting(self, candidates: Iterable[Candidate]) -> Iterator[Estimate]:
        """The exact estimate of each family's best layout that fits."""
        found, refused = set(), set()
        for candidate in _ranked(candidates, self._changes):
            settings = candidate.settings
            splits = tuple(settings[name] for name in ("tp", "sequence_parallel", "cp", "ep"))
            if candidate.family in found or splits in refused:
                continue
            try:
                self._estimator.check_splits(_strategy(settings))
            except MaingradError as error:
                self._refuse(_Cause.MODEL, error, settings)
                refused.add(splits)
                continue
            estimate = self._estimate(settings)
            if estimate is not None and self._fits(estimate.memory):
                found.add(candidate.family)
                yield estimate

    def _estimate(self, settings: Settings) -> Estimate | None:
        try:
            return self._estimator.estimate(_strategy(settings), settings[ROWS])
        except MaingradError as error:
            self._refuse(_Cause.MODEL, error, settings)
            return None

    def _refuse(self, cause: _Cause, error: MaingradError, settings: Settings) -> None:
        self._refusals.setdefault(cause, error)
        self._note(cause, str(error), settings)

    def _note(self, cause: _Cause, reason: str, settings: Settings) -> None:
        """The layout with the fewest axes says most about each, and then the one that got furthest."""
        axes = [axis for axis in AXES if settings.get(axis, 1) > 1 and axis not in self._fixed]
        for axis in axes:
            if axis not in self._obstacles or (len(axes), cause) < self._obstacles[axis][:2]:
                self._obstacles[axis] = len(axes), cause, reason

    def _smallest_or_raise(self) -> Estimate:
        least = self._smallest and self._estimate(self._smallest.settings)
        if not least:
            raise self._refusals[min(self._refusals)]
        if self._fits(least.memory):
            return least
        world, hardware = self._estimator.workload.world_size, self._estimator.hardware
        host = f", and {least.memory.host / GIB:.3g} GiB of its host's {hardware.host_memory_gb:g}"
        raise MaingradError(
            f"no layout fits on {world} rank(s) with {self._limit / GIB:.3g} GiB to use on each. The "
            f"smallest, {as_flags(least.settings)}, needs {least.memory.total / GIB:.3g} GiB"
            f"{host * bool(least.memory.host)}. Use more ranks, a lower --max_length, or LoRA"
        )

    def _changes(self, layout: Candidate | Estimate) -> int:
        settings = (
            layout.settings if isinstance(layout, Candidate) else vars(layout.strategy) | layout.settings
        )
        return sum(settings[name] != value for name, value in self._near.items())

    def _fits(self, memory: Memory, margin: float = 1) -> bool:
        host = self._estimator.hardware.host_memory_gb * GIB
        return memory.total * margin <= self._limit and memory.host * margin <= host

    def _values(self, name: str, usual: list[Any]) -> list[Any]:
        if name in self._fixed:
            return [self._fixed[name]]
        return list(dict.fromkeys([*usual, self._near[name]])) if name in self._near else usual

    def _meshes(self) -> Iterator[Settings]:
        world, length, _ = self._estimator.workload
        sizes = [size for size in range(1, world + 1) if world % size == 0]
        kept = {name: self._fixed[name] for name in ROUGH_MODEL_OPTIONS if name in self._fixed}
        given = self._fixed.get("cp", 1), self._fixed.get("pp", 1)
        for tp in self._values("tp", [n for n in sizes if n <= self._estimator.hardware.ranks_per_node]):
            try:
                model = self._estimator.rough_model(Strategy(**kept | {"tp": tp}))
            except MaingradError as error:
                self._refuse(_Cause.TP, error, {"tp": tp})
                continue
            if not model.most_ep:
                self._obstacles["ep"] = 0, _Cause.MODEL, "the model has no stacked experts"
            for cp, pp in product(
                self._values("cp", [n for n in sizes if n == 1 or length // n >= _SHORTEST_SLICE]),
                self._values("pp", [n for n in sizes if n <= model.depth]),
            ):
                # Sizes that the user has fixed are kept, so that the engine's own error refuses them.
                if world % (tp * cp * pp) and (cp, pp) != given:
                    continue
                most = math.gcd(model.most_ep or 1, world // (tp * pp))
                for ep, split, schedule in product(
                    self._values("ep", [n for n in sizes if most % n == 0]),
                    self._values("sequence_parallel", [False, True][: 1 + (tp > 1)]),
                    self._schedules(pp, model.depth),
                ):
                    yield {"tp": tp, "sequence_parallel": split, "cp": cp, "ep": ep, "pp": pp} | schedule

    def _schedules(self, pp: int, depth: int) -> Iterator[Settings]:
        names = list(dict.fromkeys(name for name, _ in (_SCHEDULES if pp > 1 else _SCHEDULES[:1])))
        for name in self._values("pp_schedule", names):
            usual = [chunks for one, chunks in _SCHEDULES if one == name and pp * chunks <= depth]
            least = [2] * ("pp_schedule" in self._fixed) if name == "interleaved" else [1]
            for chunks in self._values("pp_chunks", usual or least):
                yield {"pp_schedule": name, "pp_chunks": chunks}

    @cached_property
    def _candidates(self) -> list[Candidate]:
        return list(self._rough_layouts())

    def _rough_layouts(self) -> Iterator[Candidate]:
        world, length, samples = self._estimator.workload
        for mesh in self._meshes():
            replicas = max(world // (mesh["tp"] * mesh["cp"] * mesh["pp"]), 1)
            peers, in_node = replicas * mesh["cp"], self._estimator.hardware.ranks_per_node // mesh["tp"]
            most = min(-(-samples // replicas), max(_FULL_MICRO_BATCH * mesh["cp"] // length, 1))
            sizes = self._values(ROWS, [2**power for power in range(most.bit_length())])
            for zero in self._values("zero", [0, 1, 2, 3] if peers > 1 else [0, 3]):
                by_node = zero > 1 and 1 < in_node < peers and peers % in_node == 0
                for group in self._values("zero_group", [None] + [in_node] * by_node):
                    base = {**self._fixed, **mesh, "zero": zero, "zero_group": group}
                    yield from self._with_memory_savings(base, sizes, peers)

    def _with_memory_savings(self, base: Settings, sizes: list[int], peers: int) -> Iterator[Candidate]:
        """Offload and recomputation only cost time, so each is tried only where less of it may not fit."""
        estimator, open_sizes = self._estimator, list(sizes)
        for offload, weights in product(
            self._values("offload", [False, True]), self._values("offload_weights", [False, True])
        ):
            idle_zero = peers == 1 and base["zero"] and not weights and "zero" not in self._fixed
            if not open_sizes or (idle_zero and not self._near):
                continue
            if weights and not (offload and base["zero"] == 3) and "offload_weights" not in self._fixed:
                continue
            settings = base | {"offload": offload, "offload_weights": weights}
            cause = _Cause.OPTIONS
            try:
                strategy, cause = _strategy(settings), _Cause.RANKS
                runs = [estimator.run(strategy, rows) for rows in open_sizes]
                savings = self._savings(rough_model := estimator.rough_model(strategy))
            except MaingradError as error:
                self._refuse(cause, error, settings)
                continue
            self._note(_Cause.MEMORY, "no layout with it fits in memory", settings)
            pipe = Pipe.of(strategy)
            for run in runs:
                ends = rough_model.ends(run, pipe)
                states = [state_memory(stage) for stage in ends]
                # The stages between the ends may have a block more than the first, and set the pace.
                before_last = rough_model.depth - sum(end.blocks for end in ends[1:])
                most = math.ceil(before_last / max(pipe.stages - 1, 1))
                hopeless = max(state.total for state in states) > self._limit * _ROUGH_SLACK
                for saving, parts in savings[-1:] if hopeless else savings:
                    away = saving["offload_activations"]
                    fullest, *stages = (
                        one._replace(recomputed={p: n * one.blocks for p, n in parts.items()}, offloads=away)
                        for one in (ends[0]._replace(blocks=most), *ends)
                    )
                    memories = (with_activations(*pair, run) for pair in zip(states, stages, strict=True))
                    memory = max(memories, key=lambda one: one.total)
                    chosen = settings | saving | {ROWS: run.rows}
                    if self._smallest is None or self._size(memory) < self._size(self._smallest.memory):
                        self._smallest = Candidate(chosen, memory, 0, 0)
                    if self._fits(memory, 1 / _ROUGH_SLACK):
                        idle = rough_idle(pipe, run.micro_batches)
                        stages[0] = fullest
                        seconds = step_seconds(stages, run, idle, estimator.hardware, strategy.overlap)
                        sent = max(sum(flow.sent for flow in all_flows(stage, run)) for stage in stages)
                        yield Candidate(chosen, memory, seconds, sent)
                    if self._fits(memory, _ROUGH_ERROR) and not self._near:
                        open_sizes = [rows for rows in open_sizes if rows != run.rows]
                        if not (away or saving["recompute_modules"]):  # else a later one may be faster
                            break

    def _recomputations(self, model: RoughModel) -> list[tuple[Settings, dict[Shape, float]]]:
        """The ways to keep fewer activations, the smallest last, each with what a mean block recomputes."""
        found = []
        for away, share, patterns in product(
            self._values("offload_activations", [False, True]),
            self._values("recompute", [False, 0.25, 0.5, True]),
            map(tuple, self._values("recompute_modules", [(), model.largest_part])),
        ):
            if not (share and patterns) or (share < 1 and "recompute_modules" in self._fixed | self._near):
                parts = Counter(part for _, part in model.recomputed(share, patterns))
                saving = {"offload_activations": away, "recompute": share, "recompute_modules": patterns}
                found.append((saving, {part: count / model.depth for part, count in parts.items()}))
        return found

    def _size(self, memory: Memory) -> tuple[float, int]:
        """As a share of what is available. Where host memory decides that, device memory breaks ties."""
        host = memory.host / (self._estimator.hardware.host_memory_gb * GIB)
        return max(memory.total / self._limit, host), memory.total


def _ranked(layouts: Iterable[_Layout], changes: Callable[[_Layout], int]) -> Iterator[_Layout]:
    """By the fewest changes, and then the fastest, after one that is nearly as fast and sends much less."""
    for _, equals in groupby(sorted(layouts, key=lambda one: (changes(one), one.seconds)), changes):
        left = list(equals)
        while left:
            best = 0
            for at in range(bisect_right(left, left[0].seconds * _A_TIE, key=lambda one: one.seconds)):
                best = at if left[at].sent < left[best].sent * _LESS_TRAFFIC else best
            yield left.pop(best)
            if best:
                yield left.pop(0)


def _strategy(settings: Settings) -> Strategy:
    return Strategy(**{name: value for name, value in settings.items() if name != ROWS})
