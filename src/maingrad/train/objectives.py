"""The loss of a run's objective, with the frozen model that it needs."""

from collections.abc import Iterable, Iterator
from typing import Any

from maingrad.engine import taught
from maingrad.errors import MaingradError
from maingrad.hf.model_info import turn_off_dropout
from maingrad.loss.distill import Distillation
from maingrad.train.arguments import TrainingArguments
from maingrad.train.losses import TaskLoss, next_token
from maingrad.train.model_setup import ModelSetup
from maingrad.train.preferences import PreferenceLoss
from maingrad.train.reference import Reference


class DistillationLoss(TaskLoss):
    def __init__(self, arguments: TrainingArguments, teacher: Reference) -> None:
        super().__init__(next_token, None, causal=True)
        self.token_loss_fn = Distillation(arguments.effective_beta, arguments.temperature)
        self._teacher = teacher

    def prepare(self, calls: Iterable[list[Any]]) -> Iterator[list[Any]]:
        return (taught(self._teacher.engine, call) for call in calls)


def choose_objective(
    arguments: TrainingArguments, setup: ModelSetup, usual: TaskLoss
) -> tuple[TaskLoss, Reference | None]:
    """`usual` is the loss of `sft`. Call it once the model has its adapters."""
    if not arguments.drops_out:
        turn_off_dropout(setup.model, configs=False)
    if arguments.objective == "sft":
        return usual, None
    if not usual.predicts_tokens or usual.compute_metrics is not None:
        raise MaingradError(
            f"objective={arguments.objective} is a loss of a causal language model, with metrics of its own: "
            "leave loss_fn and compute_metrics out. For another loss, give an Engine a token_loss_fn"
        )
    reference = Reference(arguments, setup)
    return objective_loss(arguments, reference), reference


def objective_loss(arguments: TrainingArguments, reference: Reference) -> TaskLoss:
    return (PreferenceLoss if arguments.ranks_answers else DistillationLoss)(arguments, reference)


def describe_objective(arguments: TrainingArguments, reference: Reference | None) -> dict[str, str]:
    if reference is None:
        return {}
    losses = [f"{weight:g} x " * (weight != 1) + name for name, weight in arguments.weighted_losses()]
    form = (
        f"loss {' + '.join(losses)}" if arguments.ranks_answers else f"temperature {arguments.temperature:g}"
    )
    row = f"{arguments.objective}, beta {arguments.effective_beta:g}, {form}"
    return {
        "objective": row + ", no dropout" * (not arguments.drops_out),
        reference.role: reference.description,
    }
