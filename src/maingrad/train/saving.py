"""A run's checkpoints: what the trainer adds to the engine's state, and which to load, keep and delete."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

from maingrad.checkpoint import Checkpoint, list_checkpoints, newest_checkpoint, prune_checkpoints
from maingrad.checkpoint.index import INDEX, damage
from maingrad.comm.world import World
from maingrad.data import SampleOrder
from maingrad.errors import DamagedCheckpointError, MaingradError
from maingrad.train.arguments import OptimizerOptions, ScheduleOptions
from maingrad.train.callbacks import Callback, TrainerState
from maingrad.train.evaluation import criterion
from maingrad.train.job import Job
from maingrad.train.metrics import Meter, Sums
from maingrad.train.model import companion_files
from maingrad.train.output import read_run, refuse_foreign, writing

if TYPE_CHECKING:
    from maingrad.train.trainer import Trainer

T = TypeVar("T")

# Of what `Progress` saves. docs/reference/checkpoints.md describes it, and every later release must read it.
_VERSION = 1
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
        metric, greater = criterion(self._trainer.args)
        return {
            "version": _VERSION,
            "best_by": {"metric": metric, "greater_is_better": greater},
            "state": asdict(self._trainer.state),
            "order": self._order.state_dict(),
            "data": self._job.data.fingerprint,
            "unlogged": asdict(self._meter.sums),
            "callbacks": callbacks,
            "options": {name: getattr(self._trainer.args, name) for name in _MAY_CHANGE},
        }

    def load_state_dict(self, saved: Mapping[str, Any], index: Path) -> list[str]:
        """Returns what differs from the run that saved it, in `index`."""
        args, state = self._trainer.args, self._trainer.state
        with damage(index):
            if saved["version"] > _VERSION:
                raise MaingradError(
                    f"its trainer state has version {saved['version']}, and this release reads up to "
                    f"{_VERSION}. Upgrade maingrad"
                )
            reached, sums = _typed(TrainerState, saved["state"]), _typed(Sums, saved["unlogged"])
            order = {name: saved["order"][name] for name in self._order.state_dict()}
            best_by = saved["best_by"]["metric"], saved["best_by"]["greater_is_better"]
            data, options, callbacks = saved["data"], dict(saved["options"]), dict(saved["callbacks"])
            batch, position = reached.global_batch_size, order["position"]
            if batch < 1 or type(position) is not int or min(position, reached.global_step) < 0:
                raise ValueError(f"step {reached.global_step} of {batch} samples, at sample {position!r}")
        if args.global_batch_size not in (None, batch):
            raise MaingradError(
                f"its steps have {batch} samples, not global_batch_size={args.global_batch_size}. "
                "Leave that out"
            )
        self._order.load_state_dict(order)
        if data != self._job.data.fingerprint:
            raise MaingradError("it was trained on other samples. Resume with the same data and tokenizer")
        changes = [f"its {batch} samples a step are kept"] * (batch != state.global_batch_size)
        changes += [
            f"{name} was {value}" for name, value in options.items() if getattr(args, name, value) != value
        ]
        vars(state).update(vars(reached))
        if best_by != criterion(args) and (state.best_step is not None or state.evaluations_without_gain):
            way = "highest" if best_by[1] else "lowest"
            changes.append(f"its best step was that of the {way} {best_by[0]}, so the search starts anew")
            state.best_step, state.best_metric, state.evaluations_without_gain = None, None, 0
        # A run that a callback stopped may go on; one whose patience is still used up may not.
        state.stopped_early = state.evaluations_without_gain >= (args.early_stopping_patience or math.inf)
        self._order.global_batch_size = batch
        self._meter.sums = sums
        for name, callback in self._callbacks().items():
            if name in callbacks:
                callback.load_state_dict(callbacks[name])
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


def _typed(kind: type[T], saved: Mapping[str, Any]) -> T:
    """The dataclass of these values. It raises what `damage` takes."""
    hints = get_type_hints(kind)
    for name, hint in hints.items():
        value = saved[name]
        if not isinstance(value, hint) and not (type(value) is int and isinstance(0.0, hint)):
            raise TypeError(f"its {name} is {value!r}")
    return kind(**{name: saved[name] for name in hints})


class Checkpoints:
    """The `checkpoint-STEP` folders of one run. All ranks call these methods; the first looks at the disk."""

    def __init__(self, trainer: "Trainer", world: World) -> None:
        self._trainer, self._world, self._args = trainer, world, trainer.args
        self._folder = Path(self._args.output_dir)
        self._resumed_in = self._folder
        # The checkpoint that is being written, then the best one as of its step: neither may be deleted.
        self._pending: list[Path] = []

    def path(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def find(self) -> list[Path]:
        """The checkpoints that the run may go on from, the first choice first."""
        asked, found = self._args.resume_from_checkpoint, []
        with self._world.together():
            if self._trainer.is_main and asked == "auto" and newest_checkpoint(self._folder):
                found = list_checkpoints(self._folder)[::-1]
            elif self._trainer.is_main and asked not in (None, "auto"):
                found = [self._named(str(asked))]
        choices: list[Path] = self._world.first(found)
        return choices

    def any_saved(self) -> bool:
        """Whether the run's folder holds a checkpoint, or soon will."""
        with self._world.together():
            held = self._trainer.is_main and bool(self._pending or list_checkpoints(self._folder))
        return bool(self._world.first(held))

    def _named(self, asked: str) -> Path:
        path = Path(asked)
        refuse_foreign(path)
        if inside := list_checkpoints(path):
            raise MaingradError(f"{path} is no checkpoint, but holds some: name one, such as {inside[-1]}")
        Checkpoint(path)
        own = list_checkpoints(self._folder)
        if own and not own[-1].samefile(path):
            raise MaingradError(
                f"output_dir {self._folder} holds {own[-1].name}, which a run from {path} would overwrite. "
                "Resume from that one, or name a new output_dir"
            )
        run = read_run(self._folder)
        if not own and run is not None and run.get("options", {}).get("resume_from_checkpoint") != asked:
            raise MaingradError(f"output_dir {self._folder} holds another run. Name a new one")
        return path

    def resume(self, choices: list[Path], progress: Progress) -> str:
        """Loads the first that is not damaged, and says which and what differs from its run."""
        notes = []
        for path in choices:
            try:
                extra = self._trainer.engine.load(path)
                break
            except DamagedCheckpointError as error:
                if path == choices[-1]:
                    raise
                notes.append(f"passed over a newer one ({error})")
        with self._world.together():
            if not isinstance(extra, Mapping) or "trainer" not in extra:
                raise MaingradError(f"{path} was saved by an Engine alone, and has no place in the data")
            try:
                notes += progress.load_state_dict(extra["trainer"], path / INDEX)
            except MaingradError as error:
                raise MaingradError(f"cannot resume from {path}: {error}") from None
        self._resumed_in, state = path.parent, self._trainer.state
        if self._args.load_best_model_at_end and state.best_step is not None and self._best() is None:
            notes.append(f"the best step, {state.best_step}, has no checkpoint, so the search starts anew")
            state.best_step = state.best_metric = None
        return "; ".join([f"{path}, after step {state.global_step}", *notes])

    def save(self, progress: Progress) -> None:
        """Returns once the state is copied. The writing goes on behind the next steps."""
        self.finish()
        state = self._trainer.state
        with self._world.together():
            extra, files = {"trainer": progress.state_dict()}, self._companions
        path = self.path(state.global_step)
        self._trainer.engine.save(path, wait=False, extra=extra, files=files)
        self._pending = [path]
        if self._args.load_best_model_at_end and state.best_step is not None:
            self._pending.append(self.path(state.best_step))

    def finish(self, *, wait: bool = True) -> None:
        """Raises if the last save has failed. Once it is whole, the oldest checkpoints go."""
        if not self._pending or not self._trainer.engine.finish_save(wait=wait):
            return
        kept, self._pending = self._pending, []
        self.prune(kept)
        for callback in self._trainer.callbacks:
            callback.on_save(self._trainer, kept[0])

    def prune(self, kept: list[Path]) -> None:
        with self._world.together():
            if self._trainer.is_main:
                prune_checkpoints(self._folder, self._args.save_total_limit if kept else None, protect=kept)

    def load_best(self) -> None:
        state = self._trainer.state
        if state.best_step != state.global_step:
            best = self._best() or self.path(state.best_step or 0)
            self._trainer.engine.load(best, weights_only=True)

    def _best(self) -> Path | None:
        name = self.path(self._trainer.state.best_step or 0).name
        paths = (folder / name for folder in (self._folder, self._resumed_in))
        best: Path | None = self._world.first(next(filter(Path.is_dir, paths), None))
        return best

    @cached_property
    def _companions(self) -> dict[str, bytes]:
        """The tokenizer's files and the like, which `maingrad export` then needs no other source for."""
        if not self._trainer.is_main:
            return {}
        with writing(self._folder):
            return companion_files(self._trainer.model, self._trainer.tokenizer)
