"""Evaluates each sample once, and keeps track of the best step."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from maingrad.comm.world import World
from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.train.arguments import TrainingArguments
from maingrad.train.callbacks import TrainerState
from maingrad.train.losses import TaskLoss
from maingrad.train.metrics import NOT_FINITE

# The exponential of anything larger is no float.
_LARGEST_LOSS = 700


def evaluate(
    engine: Engine, world: World, objective: TaskLoss, calls: Iterable[list[Any]]
) -> dict[str, float]:
    """`calls` has this replica's micro-batches, in as many lists as every other replica's."""
    scorer, total, count = objective.scorer, 0.0, 0.0
    sums: dict[str | None, float] = {}
    if scorer is not None:
        scorer.sums = sums
    try:
        for micro_batches in calls:
            result = engine.evaluate(micro_batches)
            if result.count:
                total, count = total + result.loss * result.count, count + result.count
    finally:
        if scorer is not None:
            scorer.sums = None
    if not count:
        raise MaingradError("the evaluation data has no target: every label is ignored")
    loss = total / count
    metrics = {"loss": loss if math.isfinite(loss) else NOT_FINITE}
    if objective.perplexity and math.isfinite(loss):
        metrics["perplexity"] = math.exp(min(loss, _LARGEST_LOSS))
    if scorer is not None:
        metrics |= scorer.means(world.host.fold(sums, _added))
    return {
        f"eval_{name}": value
        for name, value in (metrics | {"count": int(count) if count % 1 == 0 else count}).items()
    }


def _added(one: dict[str | None, float], other: dict[str | None, float]) -> dict[str | None, float]:
    return {name: one.get(name, 0.0) + other.get(name, 0.0) for name in one | other}


def foreseen_metrics(objective: TaskLoss) -> list[str] | None:
    """The names that `evaluate` will give, where that is known beforehand."""
    more = [] if objective.scorer is None else objective.scorer.names
    if more is None:
        return None
    return [f"eval_{name}" for name in ["loss", *["perplexity"] * objective.perplexity, *more, "count"]]


def criterion(arguments: TrainingArguments) -> tuple[str, bool]:
    """The metric that picks the best step, and whether greater is better."""
    name, greater = (
        "eval_" + arguments.metric_for_best_model.removeprefix("eval_"),
        arguments.greater_is_better,
    )
    return name, not name.endswith(("loss", "perplexity")) if greater is None else greater


def check_criterion(names: Collection[str], arguments: TrainingArguments) -> None:
    if criterion(arguments)[0] not in names:
        known = ", ".join(name.removeprefix("eval_") for name in names if name != "eval_count")
        raise MaingradError(
            f"metric_for_best_model is {arguments.metric_for_best_model}, but there are: {known}"
        )


def track_best(state: TrainerState, metrics: Mapping[str, float], arguments: TrainingArguments) -> None:
    """Updates the best step so far, and says in `state` whether patience has run out."""
    name, greater = criterion(arguments)
    diverged = metrics["eval_loss"] == NOT_FINITE
    if not diverged:
        check_criterion(metrics, arguments)
    value = math.nan if diverged else metrics[name]
    gain = math.inf if state.best_metric is None else (value - state.best_metric) * (1 if greater else -1)
    if not math.isfinite(value):
        gain = -math.inf
    if gain > 0:
        state.best_metric, state.best_step = value, state.global_step
    enough = gain > arguments.early_stopping_threshold
    state.evaluations_without_gain = 0 if enough else state.evaluations_without_gain + 1
    if state.evaluations_without_gain >= (arguments.early_stopping_patience or math.inf):
        state.stopped_early = True
