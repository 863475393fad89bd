"""The search over layouts: a rough estimate sorts them all, and the best are then estimated exactly."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from maingrad.errors import MaingradError
from maingrad.plan.schedule import Pipe
from maingrad.planner.estimate import ROUGH_MODEL_OPTIONS, Estimate, Estimator, as_flags
from maingrad.planner.hardware import GIB
from maingrad.planner.memory import Memory, Shape, state_memory, with_activations
from maingrad.planner.stage_costs import RoughModel, rough_idle
from maingrad.planner.timing import step_seconds
from maingrad.strategy import Strategy

ROWS = "per_device_train_batch_size"
SEARCHED = (
    *("tp", "sequence_parallel", "cp", "pp", "pp_schedule", "pp_chunks"),
    *("zero", "zero_group", "offload", "offload_weights"),
    *("recompute", "recompute_modules", "offload_activations", ROWS),
)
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

Settings = dict[str, Any]


class _Cause(IntEnum):
    """Why a layout was refused. If all are, the error with the lowest cause is the most informative."""

    MODEL = 0
    RANKS = 1
    TP = 2
    OPTIONS = 3


class Candidate(NamedTuple):
    settings: Settings
    memory: Memory
    seconds: float

    @property
    def family(self) -> tuple[int, ...]:
        """A list shows only the best of each."""
        return tuple(self.settings[name] for name in ("tp", "cp", "pp", "zero"))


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
        Strategy(**{name: fixed[name] for name in ("tp", "cp", "pp", "zero") if name in fixed})  # checks them
        self._estimator, self._fixed, self._near = estimator, dict(fixed), dict(near or {})
        self._limit = estimator.hardware.usable if limit is None else limit
        self._refusals: dict[_Cause, MaingradError] = {}
        self._smallest: Candidate | None = None
        self._savings = cache(self._recomputations)

    def best(self, count: int = SHORTLIST) -> list[Estimate]:
        """Best first. If none fits, it raises an error that says why."""
        found: dict[tuple[int, ...], tuple[int, Estimate]] = {}
        refused = set()
        for candidate in sorted(self._candidates(), key=lambda one: (self._changes(one), one.seconds)):
            settings = candidate.settings
            splits = tuple(settings[name] for name in ("tp", "sequence_parallel", "cp"))
            if candidate.family in found or splits in refused:
                continue
            try:
                self._estimator.check_sequence(_strategy(settings))
            except MaingradError as error:
                self._refusals.setdefault(_Cause.MODEL, error)
                refused.add(splits)
                continue
            estimate = self._estimate(settings)
            if estimate is not None and self._fits(estimate.memory):
                found[candidate.family] = self._changes(candidate), estimate
                if len(found) >= max(count, SHORTLIST):
                    break
        if not found:
            return [self._smallest_or_raise()]
        ranked = sorted(found.values(), key=lambda one: (one[0], one[1].seconds))
        return [estimate for _, estimate in ranked[:count]]

    def _estimate(self, settings: Settings) -> Estimate | None:
        try:
            return self._estimator.estimate(_strategy(settings), settings[ROWS])
        except MaingradError as error:
            self._refusals.setdefault(_Cause.MODEL, error)
            return None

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

    def _changes(self, candidate: Candidate) -> int:
        return sum(candidate.settings[name] != value for name, value in self._near.items())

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
                depth = self._estimator.rough_model(Strategy(**kept | {"tp": tp})).depth
            except MaingradError as error:
                self._refusals.setdefault(_Cause.TP, error)
                continue
            for cp, pp in product(
                self._values("cp", [n for n in sizes if n == 1 or length // n >= _SHORTEST_SLICE]),
                self._values("pp", [n for n in sizes if n <= depth]),
            ):
                # Sizes that the user has fixed are kept, so that the engine's own error refuses them.
                if world % (tp * cp * pp) and (cp, pp) != given:
                    continue
                for split, schedule in product(
                    self._values("sequence_parallel", [False, True][: 1 + (tp > 1)]),
                    self._schedules(pp, depth),
                ):
                    yield {"tp": tp, "sequence_parallel": split, "cp": cp, "pp": pp} | schedule

    def _schedules(self, pp: int, depth: int) -> Iterator[Settings]:
        names = list(dict.fromkeys(name for name, _ in (_SCHEDULES if pp > 1 else _SCHEDULES[:1])))
        for name in self._values("pp_schedule", names):
            usual = [chunks for one, chunks in _SCHEDULES if one == name and pp * chunks <= depth]
            least = [2] * ("pp_schedule" in self._fixed) if name == "interleaved" else [1]
            for chunks in self._values("pp_chunks", usual or least):
                yield {"pp_schedule": name, "pp_chunks": chunks}

    def _candidates(self) -> Iterator[Candidate]:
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
                self._refusals.setdefault(cause, error)
                continue
            pipe = Pipe.of(strategy)
            for run in runs:
                ends = rough_model.ends(run, pipe)
                states = [state_memory(stage, run.policy) for stage in ends]
                hopeless = max(state.total for state in states) > self._limit * _ROUGH_SLACK
                for saving, parts in savings[-1:] if hopeless else savings:
                    away = saving["offload_activations"]
                    shares = [{part: n * end.blocks for part, n in parts.items()} for end in ends]
                    stages = [
                        end._replace(recomputed=share, offloads=away)
                        for end, share in zip(ends, shares, strict=True)
                    ]
                    memories = (with_activations(*pair, run) for pair in zip(states, stages, strict=True))
                    memory = max(memories, key=lambda one: one.total)
                    chosen = settings | saving | {ROWS: run.rows}
                    if self._smallest is None or self._size(memory) < self._size(self._smallest.memory):
                        self._smallest = Candidate(chosen, memory, 0)
                    if self._fits(memory, 1 / _ROUGH_SLACK):
                        idle = rough_idle(pipe, run.micro_batches)
                        seconds = step_seconds(stages, run, idle, estimator.hardware, strategy.overlap)
                        yield Candidate(chosen, memory, seconds)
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


def _strategy(settings: Settings) -> Strategy:
    return Strategy(**{name: value for name, value in settings.items() if name != ROWS})
