"""A run's checkpoints: what the trainer adds to the engine's state, and which to load, keep and delete."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from maingrad.checkpoint import Checkpoint, list_checkpoints, newest_checkpoint, prune_checkpoints
from maingrad.checkpoint.adapters import plain_name
from maingrad.checkpoint.disk import damage
from maingrad.checkpoint.index import INDEX
from maingrad.data.mixture import MixedOrder
from maingrad.errors import DamagedCheckpointError, MaingradError, listed
from maingrad.hf.model_info import config_of
from maingrad.hf.towers import frozen_towers
from maingrad.plan.model import inside_any
from maingrad.runtime.reproducible import bits_depend_on, other_bits
from maingrad.train.arguments import OptimizerOptions, ScheduleOptions, TrainingArguments
from maingrad.train.callbacks import Callback, TrainerState
from maingrad.train.datasets import Data
from maingrad.train.evaluation import criterion
from maingrad.train.metrics import Sums
from maingrad.train.mixing import restore_sources, saved_sources
from maingrad.train.model import companion_files
from maingrad.train.objective_options import ObjectiveOptions
from maingrad.train.output import read_history, read_run, refuse_foreign, writing
from maingrad.train.state import RunState, on_main

T = TypeVar("T")

# The format of the trainer's state. docs/reference/checkpoints.md describes it; later releases must read it.
# Versions 2 and 3 add `sources`. A run that never had a mixture or a stream writes version 1.
_VERSION = 3
# A resumed run follows its own values of these, and says so if they are not the checkpoint's.
_MAY_CHANGE = [
    *(
        option.name
        for group in (OptimizerOptions, ScheduleOptions, ObjectiveOptions)
        for option in fields(group)
    ),
    *("max_steps", "num_train_epochs", "max_grad_norm", "dataloader_drop_last", "lora_alpha", "lora_dropout"),
    *("router_aux_loss_coef", "router_bias_update_rate"),
]


def _bits(run: RunState) -> dict[str, str]:
    engine = run.engine
    if not engine.strategy.reproducible:
        return {"reproducible": "False"}
    found = bits_depend_on(engine.strategy, engine._precision.name, engine.device)
    return found | {"per_device_train_batch_size": str(run.micro_batch)}


def _trainer_state(run: RunState, data: Data, sources: Any) -> dict[str, Any]:
    """What the trainer keeps in a checkpoint, as JSON. Any layout can resume from it."""
    callbacks = {name: callback.state_dict() for name, callback in _by_name(run.host.callbacks).items()}
    try:
        json.dumps(callbacks)
    except (TypeError, ValueError) as error:
        raise MaingradError(f"a callback's state_dict must hold JSON values: {error}") from None
    metric, greater = criterion(run.args)
    return {
        **({"version": 1} if sources is None else {"version": _VERSION, "sources": sources}),
        "best_by": {"metric": metric, "greater_is_better": greater},
        "state": asdict(run.progress),
        "order": run.order.state_dict(),
        "data": data.fingerprint,
        "held_out": data.held_out,
        "unlogged": asdict(run.meter.sums),
        "scores": run.meter.scores if math.isfinite(sum(run.meter.scores.values())) else {},
        "frozen": run.frozen_digest(),
        "callbacks": callbacks,
        "options": {name: getattr(run.args, name) for name in _MAY_CHANGE},
        "bits": _bits(run),
    }


def _restore(run: RunState, data: Data, saved: Mapping[str, Any], index: Path) -> list[str]:
    """Loads `_trainer_state`, as read from `index`. Returns what differs from the run that saved it."""
    args, state = run.args, run.progress
    with damage(index):
        if saved["version"] > _VERSION:
            raise MaingradError(
                f"its trainer state has version {saved['version']}, and this release reads up to "
                f"{_VERSION}. Upgrade maingrad"
            )
        unlogged = {"aux_loss": 0.0, "expert_imbalance": 0.0} | saved["unlogged"]  # older runs lack these
        reached, sums = _typed(TrainerState, saved["state"]), _typed(Sums, unlogged)
        order = {name: saved["order"][name] for name in run.order.state_dict()}
        best_by = saved["best_by"]["metric"], saved["best_by"]["greater_is_better"]
        fingerprint, options, callbacks = saved["data"], dict(saved["options"]), dict(saved["callbacks"])
        held_out = dict(saved.get("held_out", {}))
        frozen, bits = dict(saved.get("frozen", {})), dict(saved.get("bits", {}))
        scores = {name: float(value) for name, value in saved.get("scores", {}).items()}
        options = {name: tuple(old) if isinstance(old, list) else old for name, old in options.items()}
        batch, position = reached.global_batch_size, order["position"]
        if batch < 1 or type(position) is not int or min(position, reached.global_step) < 0:
            raise ValueError(f"step {reached.global_step} of {batch} samples, at sample {position!r}")
    if (objective := options.get("objective", "sft")) != args.objective:
        raise MaingradError(
            f"its objective is {objective}, not {args.objective}. To begin another stage from its weights, "
            "use `maingrad export` and --model"
        )
    names = "ref_model_name_or_path", "teacher_model_name_or_path"
    named_anew = any(getattr(args, name) not in (None, options.get(name)) for name in names)
    # The model with its adapters off has no digest.
    now = run.frozen_digest()
    same = bool(now) == bool(frozen) and all(frozen.get(dtype, one) == one for dtype, one in now.items())
    if not same and not named_anew:
        was = "".join(f" ({options[name]})" for name in names if options.get(name))
        raise MaingradError(
            f"its reference or teacher{was} had other weights. Resume with the --model that the run began "
            "with and the same --ref_model or --teacher_model, or name another one with that flag"
        )
    if args.global_batch_size not in (None, batch):
        raise MaingradError(
            f"its steps have {batch} samples, not global_batch_size={args.global_batch_size}. Leave that out"
        )
    changes = [f"its {batch} samples a step are kept"] * (batch != state.global_batch_size)
    run.order.global_batch_size = batch
    mixture = isinstance(run.order, MixedOrder)
    moved = {source for source, count in data.held_out.items() if held_out.get(source, count) != count}
    changed = bool(moved) or (fingerprint, order["size"]) != (data.fingerprint, run.order.size)
    with damage(index):
        new, replaced, own = restore_sources(run.order, data.fingerprint, saved, moved, changed=changed)
    if changed:
        counts = f"{order['size']} then, {run.order.size} now"
        if mixture or saved.get("sources"):
            counts = f"new or changed: {listed(new)}" if new else "other sources or weights"
        if replaced and args.eval_fraction:
            counts += "; what eval_fraction now holds out may have been trained on"
        if not args.allow_changed_data:
            raise MaingradError(
                f"it was trained on other samples ({counts}). Resume with the same data, options, tokenizer "
                "and release of maingrad, or go on with these samples: add --allow_changed_data"
            )
        # Where a run on these samples would be, so that the epochs still end with the steps.
        epochs, steps = divmod(reached.global_step, run.order.steps_per_epoch)
        position = epochs * run.order.size + steps * batch if own is None else own
        order |= {"size": run.order.size, "position": position}
        kept = mixture or own is not None
        effect = "only unchanged sources keep their places" if kept else "this epoch may repeat or miss some"
        changes.append(f"the samples have changed ({counts}), so {effect}")
    run.order.load_state_dict(order)
    changes += [f"{name} was {old}" for name, old in options.items() if getattr(args, name, old) != old]
    if other := other_bits(bits, _bits(run)):
        changes.append(f"{', '.join(other)}, so the bits are not those of an unbroken run")
    vars(state).update(vars(reached))
    if best_by != criterion(args) and (state.best_step is not None or state.evaluations_without_gain):
        way = "highest" if best_by[1] else "lowest"
        changes.append(f"its best step was that of the {way} {best_by[0]}, so the search starts anew")
        state.best_step, state.best_metric, state.evaluations_without_gain = None, None, 0
    # A run that a callback stopped may continue; one whose patience is still exhausted may not.
    state.stopped_early = state.evaluations_without_gain >= (args.early_stopping_patience or math.inf)
    run.meter.sums, run.meter.scores = sums, scores
    for name, callback in _by_name(run.host.callbacks).items():
        if name in callbacks:
            callback.load_state_dict(callbacks[name])
    return changes


def _by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    """Keyed by class and by position within that class, so that a resumed run may add or drop others."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        named[f"{kind} {seen[kind]}"] = callback
    return named


def _typed(kind: type[T], saved: Mapping[str, Any]) -> T:
    """Builds the dataclass from JSON values. Its errors are those that `damage` reports."""
    hints = get_type_hints(kind)
    for name, hint in hints.items():
        value = saved[name]
        if not isinstance(value, hint) and not (type(value) is int and isinstance(0.0, hint)):
            raise TypeError(f"its {name} is {value!r}")
    return kind(**{name: saved[name] for name in hints})


def find_checkpoints(args: TrainingArguments) -> list[Path]:
    """The checkpoints that the run may resume from, the first choice first."""
    asked, folder = args.resume_from_checkpoint, Path(args.output_dir)
    if asked is None or asked == "auto":
        return list_checkpoints(folder)[::-1] if asked and newest_checkpoint(folder) else []
    path = Path(asked)
    refuse_foreign(path)
    if inside := list_checkpoints(path):
        raise MaingradError(f"{path} is no checkpoint, but holds some: name one, such as {inside[-1]}")
    Checkpoint(path)
    own = list_checkpoints(folder)
    if own and not own[-1].samefile(path):
        raise MaingradError(
            f"output_dir {folder} holds {own[-1].name}, which a run from {path} would overwrite. "
            "Resume from that one, or name a new output_dir"
        )
    run = read_run(folder)
    if not own and run is not None and run.get("options", {}).get("resume_from_checkpoint") != asked:
        raise MaingradError(f"output_dir {folder} holds another run. Name a new one")
    return [path]


def saved_kind(args: TrainingArguments, model: Any) -> tuple[bool, bool]:
    """Whether the run to resume has a multimodal model's text class alone, and whether it trains towers."""
    towers = frozen_towers(model)
    for path in find_checkpoints(args) if towers else ():
        with suppress(MaingradError), damage(path / INDEX):  # The load reports it.
            saved = Checkpoint(path).values
            trained = (plain_name(name) for group in saved["groups"] for name in group["parameters"])
            text_class = json.loads(saved["model"]["config"])["model_type"] == config_of(model).model_type
            return text_class, any(inside_any(name, towers) for name in trained)
    return False, False


class Checkpoints:
    """The `checkpoint-STEP` folders of one run. The methods are collective; rank 0 lists and deletes."""

    def __init__(self, run: RunState, data: Data, processor: Mapping[str, bytes]) -> None:
        self._run, self._data, self._processor = run, data, processor
        self._folder = self._resumed_in = Path(run.args.output_dir)
        # The newest checkpoint, then the best one as of its step. The others wait to be pruned.
        self._kept: list[Path] = []
        self._pending = False
        self.unproven = False
        """Whether no step has yet shown that the newest checkpoint's weights are sound."""
        self.proven: Path | None = None

    def path(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step}"

    def any_saved(self) -> bool:
        """Whether the run's folder holds a checkpoint, or soon will."""
        return on_main(self._run.world, lambda: bool(self._pending or list_checkpoints(self._folder)))

    def resume(self, choices: list[Path]) -> str:
        """Loads the first that is not damaged. Returns which, and what differs from the run that saved it."""
        run, state, notes = self._run, self._run.progress, []
        run.frozen_digest()
        for path in choices:
            try:
                extra = run.engine.load(path)
                break
            except DamagedCheckpointError as error:
                if path == choices[-1]:
                    raise
                notes.append(f"passed over a newer one ({error})")
        with run.world.together():
            if not isinstance(extra, Mapping) or "trainer" not in extra:
                raise MaingradError(f"{path} was saved by an Engine alone, and has no place in the data")
            try:
                notes += _restore(run, self._data, extra["trainer"], path / INDEX)
            except MaingradError as error:
                raise MaingradError(f"cannot resume from {path}: {error}") from None
        self._resumed_in = path.parent
        state.log_history = on_main(run.world, lambda: read_history(path.parent, state.global_step))
        self._keep(path)
        if run.args.load_best_model_at_end and state.best_step is not None and self._best() is None:
            notes.append(f"the best step, {state.best_step}, has no checkpoint, so the search starts anew")
            state.best_step = state.best_metric = None
        return "; ".join([f"{path}, after step {state.global_step}", *notes])

    def save(self, path: Path | None = None) -> None:
        """Returns once the state is copied to the host. The write overlaps the next steps."""
        self.finish()
        run = self._run
        run.gather_scores()
        run.frozen_digest()
        sources = saved_sources(run)
        with run.world.together():
            extra = {"trainer": _trainer_state(run, self._data, sources)}
            files = self._companions if run.world.rank == 0 else {}
        path = path or self.path(run.progress.global_step)
        run.engine.save(path, wait=False, extra=extra, files=files)
        self._pending = True
        self._keep(path)

    def _keep(self, path: Path) -> None:
        best = self._run.progress.best_step if self._run.args.load_best_model_at_end else None
        self._kept, self.unproven = [path, *([] if best is None else [self.path(best)])], True

    def prove(self) -> None:
        """The newest checkpoint is sound, so that it may replace older ones as soon as it is complete."""
        if self.unproven:
            self.unproven = False
            self._prune_if_due()

    def finish(self, *, wait: bool = True) -> None:
        """Raises if the last save failed."""
        if self._pending and self._run.engine.finish_save(wait=wait):
            self._pending = False
            self._prune_if_due()
            self._run.notify("on_save", self._kept[0])

    def _prune_if_due(self) -> None:
        if not self._pending and not self.unproven:
            self.proven = self._kept[0]
            self.prune(self._run.args.save_total_limit)

    def prune(self, limit: int | None = None) -> None:
        """Without a limit, it deletes only what killed saves have left."""
        on_main(self._run.world, lambda: prune_checkpoints(self._folder, limit, protect=self._kept))

    def load_best(self) -> None:
        state = self._run.progress
        if state.best_step != state.global_step:
            self._run.engine.load(self._best() or self.path(state.best_step or 0), weights_only=True)

    def _best(self) -> Path | None:
        name = self.path(self._run.progress.best_step or 0).name
        paths = (folder / name for folder in (self._folder, self._resumed_in))
        return on_main(self._run.world, lambda: next(filter(Path.is_dir, paths), None))

    @cached_property
    def _companions(self) -> dict[str, bytes]:
        """With these, `maingrad export` needs only the checkpoint."""
        with writing(self._folder):
            return companion_files(
                self._run.engine.model, self._run.host.tokenizer, self._processor, self._folder
            )
