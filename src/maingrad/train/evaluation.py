"""Evaluates each sample once, and keeps track of the best step."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from typing import Any

from maingrad.comm.group import added
from maingrad.comm.world import World
from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.optim.results import EvalResult, mean_loss
from maingrad.train.arguments import TrainingArguments
from maingrad.train.callbacks import TrainerState
from maingrad.train.losses import Sums, TaskLoss
from maingrad.train.metrics import NOT_FINITE

# The exponential of anything larger overflows.
_LARGEST_LOSS = 700


def evaluate(
    engine: Engine, world: World, task: TaskLoss, sets: Mapping[str, Iterable[list[Any]]]
) -> dict[str, float]:
    """The metrics over all samples, then those of each set that has a name.

    A set has this replica's micro-batches, in as many lists as every other replica's.
    """
    found = {name: _run(engine, world, task, name, calls) for name, calls in sets.items()}
    every = [result for result, _ in found.values()]
    total = mean_loss(sum(one.loss * one.count for one in every), sum(float(one.count) for one in every))
    pooled = {"": (total, reduce(added, (sums for _, sums in found.values())))}
    return {
        full_name(name, metric): value
        for name, (result, sums) in (pooled | found).items()
        for metric, value in _metrics(task, result, sums).items()
    }


def full_name(dataset: str, metric: str) -> str:
    return "_".join(filter(None, ["eval", dataset, metric]))


def _run(
    engine: Engine, world: World, task: TaskLoss, name: str, calls: Iterable[list[Any]]
) -> tuple[EvalResult, Sums]:
    task.sums = {}
    try:
        result = engine._evaluate(task.prepare(calls))
    finally:
        sums, task.sums = task.take(), None
    if not result.count:
        raise MaingradError(f"the evaluation {name or 'data'} has no target: every label is ignored")
    return result, world.host.fold(sums, added)


def _metrics(task: TaskLoss, total: EvalResult, sums: Sums) -> dict[str, float]:
    metrics = {"loss": total.loss if math.isfinite(total.loss) else NOT_FINITE}
    if task.perplexity and math.isfinite(total.loss):
        metrics["perplexity"] = math.exp(min(total.loss, _LARGEST_LOSS))
    return metrics | task.means(sums) | {"count": total.count}


def criterion(arguments: TrainingArguments) -> tuple[str, bool]:
    """The metric that picks the best step, and whether greater is better."""
    name = "eval_" + arguments.metric_for_best_model.removeprefix("eval_")
    greater = arguments.greater_is_better
    return name, not name.endswith(("loss", "perplexity")) if greater is None else greater


def check_criterion(names: Collection[str], arguments: TrainingArguments) -> None:
    if criterion(arguments)[0] not in names:
        known = ", ".join(name.removeprefix("eval_") for name in names if not name.endswith("_count"))
        raise MaingradError(
            f"metric_for_best_model is {arguments.metric_for_best_model}, but there are: {known}"
        )


def track_best(state: TrainerState, metrics: Mapping[str, float], arguments: TrainingArguments) -> None:
    """Updates the best step so far, and sets `state.stopped_early` once the patience is exhausted."""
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
