"""The trainer's saves as the engine's checkpoints and exports."""

import json
import os
import warnings
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer

from maingrad.checkpoint.disk import damage
from maingrad.checkpoint.export import export_configs
from maingrad.checkpoint.index import INDEX
from maingrad.checkpoint.state import open_engine_checkpoint
from maingrad.checkpoint.values import decode, encode, keep
from maingrad.engine import Engine
from maingrad.errors import CheckpointError, cannot
from maingrad.train.model import companion_files, save_companions, without_adapters
from maingrad.transforms.wrap import Method, Wrapper

# The format of the checkpoint's `extra`. docs/reference/attach.md describes it; later releases must read it.
_VERSION = 1
_KEY = "attach"
_STATE = "trainer_state.json"


class Saves:
    """The trainer still names, rotates and chooses the folders, and writes its own state into them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._view, self._checkpointing = trainer, trainer.accelerator.view, False
        self._saved = False
        Wrapper(trainer, self._save_checkpoint, "_save_checkpoint")
        ours: dict[str, Method] = {
            "save_model": self._save_model,
            "_save_optimizer_and_scheduler": lambda *_: None,
            "_save_rng_state": partial(self._by_replica, self._view.leads),
            "_load_rng_state": partial(self._by_replica, True),
            "_load_from_checkpoint": self._prepare_resume,
            "_load_optimizer_and_scheduler": self._resume,
            "_load_best_model": self._load_best,
        }
        _replace_stock_methods(trainer, ours)

    @property
    def _engine(self) -> Engine:
        engine: Engine = self._trainer.accelerator.start().engine
        return engine

    def _save_checkpoint(self, save: Method, /, *args: Any, **kwargs: Any) -> None:
        self._checkpointing, self._saved = not self._trainer.args.save_only_model, False
        try:
            save(*args, **kwargs)
        finally:
            self._checkpointing = False
        if not self._saved:
            raise CheckpointError(
                f"{type(self._trainer).__name__} wrote a checkpoint without the engine's state: its "
                "save_model must call super().save_model on every rank"
            )
        self._trainer.accelerator.wait_for_everyone()

    def _save_model(self, _: Method, /, output_dir: Any = None, _internal_call: bool = False) -> None:
        trainer, args, engine = self._trainer, self._trainer.args, self._engine
        folder, self._saved = Path(output_dir or args.output_dir), True
        try:
            engine._world.first(None)
        except RuntimeError as error:
            raise CheckpointError(
                f"cannot write {folder}: another rank has failed, or did not call save_model. Under attach "
                "every rank must call it, not only rank 0"
            ) from error
        if self._checkpointing:
            saved = {
                "version": _VERSION,
                "samples": self._samples() * args.gradient_accumulation_steps,
                "generated": getattr(args, "generation_batch_size", None),
                "scheduler": encode(trainer.lr_scheduler.state_dict(), "the scheduler", keep),
            }
            engine.save(folder, extra={_KEY: saved}, files=self._companions)
            return
        # The trainer aligns the configs' token ids with the tokenizer's, perhaps after the engine was built.
        engine._state.source.configs = export_configs(without_adapters(trainer.model))
        engine.export(folder)
        with engine._world.together(), cannot(f"write {folder}"):
            if args.should_save:
                save_companions(folder, engine.model, self._processor(), {})
                torch.save(args, folder / "training_args.bin")
        if args.push_to_hub and not _internal_call:
            trainer.push_to_hub(commit_message="Model save", revision=args.hub_revision)

    @cached_property
    def _companions(self) -> dict[str, bytes]:
        """For ``maingrad export``."""
        args = self._trainer.args
        with self._engine._world.together(), cannot(f"write {args.output_dir}"):
            if not args.should_save:
                return {}
            return companion_files(self._engine.model, self._processor(), {}, Path(args.output_dir))

    def _processor(self) -> Any:
        given = self._trainer.processing_class
        return getattr(self._trainer.data_collator, "tokenizer", None) if given is None else given

    def _by_replica(self, acts: bool, method: Method, /, folder: Any) -> None:
        if acts:
            with self._view.numbered(self._trainer.args, process_index=self._view.index):
                method(folder)

    def _samples(self) -> int:
        """In one micro-batch of every replica."""
        args = self._trainer.args
        return int(args.train_batch_size * (1 if args.accelerator_config.split_batches else self._view.count))

    def _prepare_resume(self, _: Method, /, folder: Any, model: Any = None) -> None:
        """The trainer finds its place in the data from the step, so a step must keep its samples."""
        args, (index, saved) = self._trainer.args, _read(folder)
        with damage(index):
            wanted = {"gradient_accumulation_steps": int(saved["samples"])}
            if saved["generated"] and hasattr(args, "generation_batch_size"):
                wanted["steps_per_generation"] = int(saved["generated"])
        if args.ignore_data_skip:
            return
        for name, samples in wanted.items():
            steps, rest = divmod(samples, self._samples())
            if rest or steps < 1:
                raise CheckpointError(
                    f"{folder} was trained in batches of {samples} samples, which is no multiple of the "
                    f"{self._samples()} that all replicas now take at once. Change "
                    "per_device_train_batch_size, or set ignore_data_skip=True to start the epoch again"
                )
            if steps != getattr(args, name) and args.should_log:
                warnings.warn(
                    f"{name} is now {steps}, to keep the {samples} samples of {folder}", stacklevel=1
                )
            setattr(args, name, steps)
        if "steps_per_generation" in wanted:
            args.generation_batch_size = wanted["steps_per_generation"]

    def _resume(self, _: Method, /, folder: Any) -> None:
        if folder is not None:
            saved, scheduler = self._engine.load(folder)[_KEY], self._trainer.lr_scheduler
            with damage(Path(folder, INDEX)):
                scheduler.load_state_dict(decode(saved["scheduler"], scheduler.state_dict()))

    def _load_best(self, _: Method, /) -> None:
        self._engine.load(self._trainer.state.best_model_checkpoint, weights_only=True)


def _replace_stock_methods(trainer: Any, arounds: Mapping[str, Method]) -> None:
    """In a class derived from Trainer: a subclass's own methods run, and reach these by ``super()``."""

    def replaced(name: str, around: Method) -> Method:
        return lambda self, *args, **kwargs: around(partial(getattr(Trainer, name), self), *args, **kwargs)

    kind = type(trainer)
    names = {"__module__": kind.__module__}
    seam = type("Trainer", (Trainer,), names | {name: replaced(name, one) for name, one in arounds.items()})
    trainer.__class__ = seam if kind is Trainer else type(kind.__name__, (kind, seam), names)


def _read(folder: Any) -> tuple[Path, Any]:
    if not os.path.isdir(folder):
        raise CheckpointError(f"cannot resume from {folder}: there is no such folder")
    index, extra = Path(folder, INDEX), None
    if index.exists() or any(Path(folder).glob("maingrad-*")):
        with damage(index):
            extra = decode(open_engine_checkpoint(folder).values["extra"])
    if not isinstance(extra, dict) or _KEY not in extra:
        raise CheckpointError(
            f"cannot resume from {folder}: no attached trainer saved it, or one with save_only_model. To "
            "start from its weights, load the model from it (after maingrad export, if it is maingrad's)"
        )
    with damage(index):
        if extra[_KEY]["version"] > _VERSION:
            raise CheckpointError(f"a later release of maingrad saved {folder}: upgrade")
    try:
        json.loads(Path(folder, _STATE).read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"cannot read {Path(folder, _STATE)} ({error}). If its save was cut short, resume from an "
            "earlier checkpoint"
        ) from None
    return index, extra[_KEY]
