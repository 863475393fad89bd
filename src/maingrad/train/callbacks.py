"""Callbacks, and the state that they read and set."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

AnyTrainer = Any
"""A `maingrad.Trainer`. That class imports this module, so it cannot be named here."""


@dataclass
class TrainerState:
    """How far the run has come. It is the same on every rank, and is saved in checkpoints."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    global_batch_size: int = 0
    num_tokens: float = 0
    best_metric: float | None = None
    best_step: int | None = None
    evaluations_without_gain: int = 0
    stopped_early: bool = False

    def __post_init__(self) -> None:
        self.log_history: list[dict[str, float]] = []
        """The lines of metrics.jsonl. A resumed run reads the earlier ones from beside its checkpoint."""


@dataclass
class Control:
    """Set one on any rank, and all ranks do it after this step.

    In `on_evaluate` and `on_log` it is too late for the first two, which then apply to the next step.
    """

    should_log: bool = False
    should_evaluate: bool = False
    should_save: bool = False
    should_training_stop: bool = False


class Callback:
    """Override any of these. They run on every rank: `trainer.is_main` is true on one."""

    def on_train_begin(self, trainer: AnyTrainer) -> None:
        """A checkpoint, if there is one, has been loaded."""

    def on_epoch_begin(self, trainer: AnyTrainer) -> None:
        """Not called again for an epoch that is resumed."""

    def on_step_begin(self, trainer: AnyTrainer) -> None:
        """`trainer.state.global_step` does not count this step yet."""

    def on_optimizer_begin(self, trainer: AnyTrainer) -> None:
        """The gradients are summed: see `trainer.engine.full_gradients()`.

        Overriding this costs some speed at ZeRO 0 and 1, where the reduction then cannot overlap backward.
        """

    def on_optimizer_end(self, trainer: AnyTrainer) -> None:
        """`trainer.last_step` has the loss and the norm, and says whether the update was skipped."""

    def on_step_end(self, trainer: AnyTrainer) -> None:
        """Evaluation, logging and saving follow, as `trainer.control` says."""

    def on_epoch_end(self, trainer: AnyTrainer) -> None:
        """The step took the epoch's last samples."""

    def on_evaluate(self, trainer: AnyTrainer, metrics: dict[str, float]) -> None:
        """Numbers that are added to `metrics`, on every rank, are logged, and can pick the best model."""

    def on_log(self, trainer: AnyTrainer, metrics: Mapping[str, float]) -> None:
        """`metrics` is a line of metrics.jsonl."""

    def on_save(self, trainer: AnyTrainer, checkpoint: Path) -> None:
        """The checkpoint is complete. Saves run in the background, so this may be some steps later."""

    def on_train_end(self, trainer: AnyTrainer) -> None:
        """The model has been exported. Not called if the run is interrupted or fails."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in checkpoints. Rank 0's are saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Gets what `state_dict` gave, on every rank, before `on_train_begin`."""

    def close(self) -> None:
        """Called last, however the run ends."""


def overrides(callbacks: Iterable[Callback], *events: str) -> bool:
    """Whether any callback handles any of the events."""
    handlers = ((getattr(one, event), event) for one in callbacks for event in events)
    return any(getattr(own, "__func__", None) is not getattr(Callback, event) for own, event in handlers)
