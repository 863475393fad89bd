"""What a callback may read, ask for and be told."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from maingrad.train.trainer import Trainer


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

    def on_train_begin(self, trainer: "Trainer") -> None:
        """A checkpoint, if there is one, has been loaded."""

    def on_epoch_begin(self, trainer: "Trainer") -> None:
        """Not called again for an epoch that is resumed."""

    def on_step_begin(self, trainer: "Trainer") -> None:
        """`trainer.state.global_step` does not count this step yet."""

    def on_optimizer_begin(self, trainer: "Trainer") -> None:
        """The gradients are summed: see `trainer.engine.full_gradients()`.

        Overriding this costs some speed at ZeRO 0 and 1, where the reduction then waits for it.
        """

    def on_optimizer_end(self, trainer: "Trainer") -> None:
        """`trainer.last_step` has the loss and the norm, and says whether the update was skipped."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """Evaluation, logging and saving follow, as `trainer.control` says."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """The step took the epoch's last samples."""

    def on_evaluate(self, trainer: "Trainer", metrics: dict[str, float]) -> None:
        """Numbers that are added to `metrics`, on every rank, are logged, and can pick the best model."""

    def on_log(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """`metrics` is a line of metrics.jsonl."""

    def on_save(self, trainer: "Trainer", checkpoint: Path) -> None:
        """The checkpoint is whole. Saves run behind training, so this may be some steps later."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """The model has been exported. Not called if the run is interrupted or fails."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in checkpoints. Those of the first rank are saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Gets what `state_dict` gave, on every rank, before `on_train_begin`."""

    def close(self) -> None:
        """Called last, however the run ends."""
