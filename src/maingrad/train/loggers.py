"""The callbacks that arguments turn on: TensorBoard, Weights & Biases and the profiler."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from maingrad.errors import MaingradError
from maingrad.train.arguments import TrainingArguments
from maingrad.train.callbacks import AnyTrainer, Callback
from maingrad.train.metrics import is_not_finite
from maingrad.train.output import writing


def require_package(package: str, needed_by: str) -> None:
    if find_spec(package) is None:
        raise MaingradError(f"{needed_by} needs a package that is not installed: pip install {package}")


def _tagged(metrics: Mapping[str, float]) -> dict[str, float]:
    """Under the tags that Hugging Face's Trainer uses, so that its runs share a chart with these."""
    tagged = {}
    for name, value in metrics.items():
        group, _, rest = name.partition("_")
        tag = f"{group}/{rest}" if group in ("eval", "time") else f"train/{name}"
        tagged[tag] = float("nan") if is_not_finite(name, value) else value
    tagged.pop("train/weights_hash", None)  # it makes no curve, and a chart would round it
    return tagged


class TensorBoard(Callback):
    _writer: Any = None

    def on_train_begin(self, trainer: AnyTrainer) -> None:
        if trainer.is_main:
            from torch.utils.tensorboard import SummaryWriter

            # TensorBoard then hides the steps that a killed run logged after its last checkpoint.
            folder = os.path.join(trainer.args.output_dir, "tensorboard")
            self._writer = SummaryWriter(folder, purge_step=trainer.state.global_step + 1, flush_secs=10)

    def on_log(self, trainer: AnyTrainer, metrics: Mapping[str, float]) -> None:
        if self._writer is not None:
            for tag, value in _tagged(metrics).items():
                self._writer.add_scalar(tag, value, metrics["step"])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class WandB(Callback):
    """Logs to the run that the user has started, or starts one, which a resumed job continues."""

    def __init__(self) -> None:
        self._id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._run: Any = None
        self._ours = self._finished = False

    def on_train_begin(self, trainer: AnyTrainer) -> None:
        if not trainer.is_main:
            return
        wandb = import_module("wandb")
        self._ours = wandb.run is None
        try:
            self._run = wandb.run or wandb.init(
                project=os.environ.get("WANDB_PROJECT", "maingrad"),
                name=trainer.run_name,
                id=self._id,
                resume="allow",
                dir=trainer.args.output_dir,
                config=asdict(trainer.args) | asdict(trainer.strategy),
            )
        except wandb.Error as error:
            raise MaingradError(
                f"wandb could not start: {error}. Run `wandb login`, or set WANDB_MODE=offline"
            ) from error
        # wandb's own step cannot decrease, but a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="train/step")

    def on_log(self, trainer: AnyTrainer, metrics: Mapping[str, float]) -> None:
        if self._run is not None:
            self._run.log(_tagged(metrics))

    def on_train_end(self, trainer: AnyTrainer) -> None:
        self._finished = True

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._id = state["id"]

    def close(self) -> None:
        if self._run is not None and self._ours:
            self._run.finish(exit_code=int(not self._finished))


class Profiler(Callback):
    """Traces two steps, if it can after the first three, which compile and fill the caches."""

    _profile: Any = None

    def on_train_begin(self, trainer: AnyTrainer) -> None:
        state = trainer.state
        self._stop = min(state.global_step + 5, state.max_steps)
        self._start = max(state.global_step, self._stop - 2)
        self._folder, self._rank = trainer.args.output_dir, trainer.engine.rank

    def on_step_begin(self, trainer: AnyTrainer) -> None:
        if trainer.state.global_step == self._start:
            self._profile = torch.profiler.profile(acc_events=True)
            self._profile.start()

    def on_step_end(self, trainer: AnyTrainer) -> None:
        if trainer.state.global_step == self._stop:
            self.close()

    def close(self) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            with writing(self._folder):
                os.makedirs(folder := os.path.join(self._folder, "profile"), exist_ok=True)
                profile.export_chrome_trace(os.path.join(folder, f"rank-{self._rank}.json"))


def build_loggers(arguments: TrainingArguments) -> list[Callback]:
    for name in arguments.report_to:
        require_package(name, f"report_to={name}")
    loggers = {"tensorboard": TensorBoard, "wandb": WandB}
    kinds = [loggers[name] for name in dict.fromkeys(arguments.report_to)] + [Profiler] * arguments.profile
    return [kind() for kind in kinds]
