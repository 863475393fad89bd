"""One layout's memory, traffic and time."""

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from torch import nn

from maingrad.optim.groups import Membership
from maingrad.options import changed
from maingrad.plan.mesh import Mesh
from maingrad.plan.policy import ShardPolicy
from maingrad.plan.schedule import Pipe, idle_fraction, timeline
from maingrad.planner.hardware import Hardware
from maingrad.planner.memory import Memory, RunShape, Stage, state_memory, with_activations
from maingrad.planner.stage_costs import RoughModel, exact_stage
from maingrad.planner.timing import step_seconds
from maingrad.planner.traffic import Flow, all_flows
from maingrad.runtime.engine_plan import EnginePlan, plan_engine
from maingrad.strategy import Strategy
from maingrad.transforms.compile import compiles
from maingrad.transforms.precision import Precision

ROUGH_MODEL_OPTIONS = ("tp", "tp_plan", "keep_fp32", "blocks")
"""The options that a `RoughModel` depends on."""


class Workload(NamedTuple):
    world_size: int
    length: int
    samples: int
    """In a step, over all replicas."""


@dataclass(frozen=True)
class Estimate:
    strategy: Strategy
    run: RunShape
    memory: Memory
    """Of the stage that needs most; `host` is the most of any."""
    flows: list[Flow]
    """Of the stage that sends most."""
    idle: float
    seconds: float

    @property
    def sent(self) -> int:
        return round(sum(flow.sent for flow in self.flows))

    @property
    def settings(self) -> dict[str, Any]:
        """The options that make this layout, by their flags' names."""
        chosen = {name: getattr(self.strategy, name) for name in changed(self.strategy, *vars(self.strategy))}
        return chosen | {"per_device_train_batch_size": self.run.rows}


def as_flags(settings: Mapping[str, Any]) -> str:
    words: list[Any] = []
    for name, value in settings.items():
        values = value if isinstance(value, tuple | list) else [] if value is True else [value]
        words += [f"--no_{name}"] if value is False else [f"--{name}", *values]
    return shlex.join(map(str, words))


def payloads(flows: list[Flow]) -> dict[str, int]:
    """Bytes by collective, as `comm.group.Traffic` counts them."""
    sums: Counter[str] = Counter()
    for flow in flows:
        sums[flow.collective] += round(flow.payload)
    return dict(sums)


class Estimator:
    """For one model, which may be on the meta device, and one workload. It caches what layouts share."""

    def __init__(
        self,
        model: nn.Module,
        groups: Mapping[str, Membership],
        precision: Precision,
        workload: Workload,
        hardware: Hardware,
    ) -> None:
        self.workload, self.hardware, self.precision = workload, hardware, precision
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        self._model, self._timeline = model, cache(timeline)
        self._plan = cache(
            lambda key: plan_engine(model, groups, key, workload.world_size, precision.weights)
        )
        self._rough_models: dict[int, RoughModel] = {}

    def rough_model(self, strategy: Strategy) -> RoughModel:
        if strategy.tp not in self._rough_models:
            plan = self._engine_plan(
                Strategy(**{name: getattr(strategy, name) for name in ROUGH_MODEL_OPTIONS})
            )
            self._rough_models[strategy.tp] = RoughModel(self._model, plan, self.precision.device)
        return self._rough_models[strategy.tp]

    def run(self, strategy: Strategy, rows: int) -> RunShape:
        mesh, precision = Mesh.of(strategy, self.workload.world_size), self.precision
        return RunShape(
            self.rough_model(strategy).shape,
            mesh,
            ShardPolicy.of(strategy, mesh.dp * mesh.cp),
            strategy.sequence_parallel,
            compiles(strategy, precision.device),
            precision.compute.itemsize,
            precision.weights.itemsize,
            self.workload.length,
            rows,
            -(-self.workload.samples // (rows * mesh.dp)),
        )

    def check_splits(self, strategy: Strategy) -> None:
        """Raises if the model refuses its tp, cp or ep. It is cheaper than `estimate`."""
        self._engine_plan(replace(strategy, pp=1, pp_schedule="1f1b", pp_chunks=1, pp_cuts=(), pp_shared=()))

    def stages(self, strategy: Strategy, run: RunShape, tp_rank: int = 0, peer: int = 0) -> list[Stage]:
        engine_plan = self._engine_plan(strategy).with_policy(strategy, run.policy)
        layouts, rows = engine_plan.layouts(tp_rank), self._timeline(Pipe.of(strategy), run.micro_batches)
        parts = self.rough_model(strategy).recomputed(strategy.recompute, strategy.recompute_modules)
        return [exact_stage(engine_plan, layouts, row, stage, peer, parts) for stage, row in enumerate(rows)]

    def estimate(self, strategy: Strategy, rows: int) -> Estimate:
        """Raises what the engine would, if it cannot run this layout."""
        run = self.run(strategy, rows)
        stages = self.stages(strategy, run)
        idle = idle_fraction(self._timeline(Pipe.of(strategy), run.micro_batches))
        memories = [with_activations(state_memory(stage), stage, run) for stage in stages]
        flows = (all_flows(stage, run) for stage in stages)
        return Estimate(
            strategy,
            run,
            max(memories, key=lambda one: one.total)._replace(host=max(one.host for one in memories)),
            max(flows, key=lambda own: sum(flow.sent for flow in own)),
            idle,
            step_seconds(stages, run, idle, self.hardware, strategy.overlap),
        )

    def _engine_plan(self, strategy: Strategy) -> EnginePlan:
        """Cached without the options that only the ShardPolicy reads, in which most layouts differ."""
        plain: dict[str, Any] = dict.fromkeys(("offload", "offload_weights", "recompute"), False)
        return self._plan(replace(strategy, zero=3, zero_group=None, **plain))
