"""A run's checkpoints: what the trainer adds to the engine's state, and which to load, keep and delete."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from maingrad.comm.world import World
from maingrad.data import SampleOrder
from maingrad.errors import MaingradError
from maingrad.train.arguments import OptimizerOptions, ScheduleOptions
from maingrad.train.callbacks import Callback
from maingrad.train.job import Job
from maingrad.train.metrics import Meter, Sums

if TYPE_CHECKING:
    from maingrad.train.trainer import Trainer

# A resumed run follows its own values of these, and says so if they are not the checkpoint's.
_MAY_CHANGE = [
    *(option.name for group in (OptimizerOptions, ScheduleOptions) for option in fields(group)),
    *("max_steps", "num_train_epochs", "max_grad_norm", "dataloader_drop_last", "lora_alpha", "lora_dropout"),
]


class Progress:
    """What the trainer keeps in a checkpoint, as JSON. None of it depends on the layout."""

    def __init__(self, trainer: "Trainer", job: Job, order: SampleOrder, meter: Meter) -> None:
        self._trainer, self._job, self._order, self._meter = trainer, job, order, meter

    def state_dict(self) -> dict[str, Any]:
        callbacks = {name: callback.state_dict() for name, callback in self._callbacks().items()}
        try:
            json.dumps(callbacks)
        except (TypeError, ValueError) as error:
            raise MaingradError(f"a callback's state_dict must hold JSON values: {error}") from None
        return {
            "state": asdict(self._trainer.state),
            "order": self._order.state_dict(),
            "data": self._job.data.fingerprint,
            "unlogged": asdict(self._meter.sums),
            "callbacks": callbacks,
            "options": {name: getattr(self._trainer.args, name) for name in _MAY_CHANGE},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> list[str]:
        """Returns what differs from the run that saved it."""
        args, state = self._trainer.args, self._trainer.state
        batch = saved["state"]["global_batch_size"]
        if args.global_batch_size not in (None, batch):
            raise MaingradError(
                f"its steps have {batch} samples, not global_batch_size={args.global_batch_size}. "
                "Leave that out"
            )
        self._order.load_state_dict(saved["order"])
        if saved["data"] != self._job.data.fingerprint:
            raise MaingradError("it was trained on other samples. Resume with the same data and tokenizer")
        changes = [f"its {batch} samples a step are kept"] * (batch != state.global_batch_size)
        changes += [
            f"{name} was {value}"
            for name, value in saved["options"].items()
            if getattr(args, name, value) != value
        ]
        vars(state).update(saved["state"])
        self._order.global_batch_size = batch
        self._meter.sums = Sums(**saved["unlogged"])
        for name, callback in self._callbacks().items():
            if name in saved["callbacks"]:
                callback.load_state_dict(saved["callbacks"][name])
        return changes

    def _callbacks(self) -> dict[str, Callback]:
        """By class, and by place among those of their class, so that others may come and go."""
        seen: Counter[str] = Counter()
        named = {}
        for callback in self._trainer.callbacks:
            kind = type(callback).__name__
            seen[kind] += 1
            named[f"{kind} {seen[kind]}"] = callback
        return named


class Checkpoints:
    """Refuses whatever needs a checkpoint: the engine cannot save yet."""

    def __init__(self, trainer: "Trainer", world: World, say: Callable[[str], None]) -> None:
        self._folder = Path(trainer.args.output_dir)
        options = "save_steps save_total_limit resume_from_checkpoint load_best_model_at_end"
        trainer.args.require(options, False, "checkpoints, which are not available yet")

    def path(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def find(self) -> Path | None:
        return None

    def resume(self, checkpoint: Path, progress: Progress) -> str:
        raise MaingradError("checkpoints are not available yet")

    def save(self, progress: Progress) -> None:
        raise MaingradError("checkpoints are not available yet")

    def load_best(self) -> None:
        raise MaingradError("checkpoints are not available yet")

    def poll(self) -> None:
        pass

    finish = abandon = poll
