"""The whole state of an engine, to and from a checkpoint or an export."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint import parameters
from maingrad.checkpoint.base import NamedBase
from maingrad.checkpoint.buffers import Buffers
from maingrad.checkpoint.disk import damage
from maingrad.checkpoint.frozen import FrozenWeights
from maingrad.checkpoint.index import DTYPES, Part
from maingrad.checkpoint.optimizers import Optimizers
from maingrad.checkpoint.parameters import check_parameters
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.saver import Contents, Saver
from maingrad.checkpoint.source import ExportInfo
from maingrad.checkpoint.values import decode, encode
from maingrad.errors import CheckpointError, MaingradError
from maingrad.loading.files import is_inner_path
from maingrad.options import AnyPath
from maingrad.plan.mesh import Mesh
from maingrad.runtime.executor import Executor
from maingrad.runtime.pipeline_runner import OneStage
from maingrad.state.module_buffers import persistent_buffers
from maingrad.state.whole import whole_parameters

FILES = "file/"
_SCALER = ("scale", "good_steps", "overflows", "hopeless_steps")


@dataclass(eq=False)
class EngineState:
    """All ranks call its methods together."""

    model: nn.Module
    source: ExportInfo
    executor: Executor
    pipeline: OneStage
    mesh: Mesh
    weights: AnyPath | None = None
    """The pinned name from which the engine has read the weights, if it has."""

    def __post_init__(self) -> None:
        self._store, self._stepper = self.executor.store, self.executor.stepper
        self._world, self._saver = self._store.world, Saver(self._store.world)
        self._optimizers = Optimizers(self._stepper)
        self._buffers = Buffers(self.model, self._world, self.mesh, self.pipeline.stage_of)
        self._frozen = FrozenWeights(self.model, self.source, self._store, self.weights)
        self._stepper.before_update = self._saver.await_lent

    def finish_save(self, *, wait: bool) -> bool:
        if not self._saver.pending:
            return True
        self._store.comms.settle()
        return self._saver.finish(wait=wait)

    def save(self, directory: AnyPath, extra: Any, files: Mapping[str, bytes] | None, *, wait: bool) -> None:
        self._store.comms.settle()
        self._saver.finish()
        self.pipeline.share_buffers()
        differing = self._buffers.differing()
        for bucket in self._store.buckets:
            bucket.adopt_edits()
        base = self._frozen.describe(directory)

        def contents() -> Contents:
            if self._store.gradients.any_used:
                raise CheckpointError(
                    f"cannot save {directory} between accumulate and step: a checkpoint holds no gradients, "
                    "so those batches would be lost. Save after the step"
                )
            shares = parameters.shares(self._store)
            stored = {at: one for at, one in shares.items() if not base or one.spec.name not in base.digests}
            parts = list(parameters.saved(self._store, stored))
            values = self._replicated_values(extra, base) if self._world.rank == 0 else {}
            for more, described in (self._optimizers.saved(shares), self._buffers.saved(differing)):
                parts, values = parts + more, values | described
            return [*parts, *(_file_parts(files or {}) if self._world.rank == 0 else ())], values

        self._saver.save(directory, contents, wait=wait)

    def load(self, directory: AnyPath, *, weights_only: bool) -> Any:
        store, world = self._store, self._world
        store.comms.settle()
        self._saver.finish()
        with world.together():
            checkpoint = open_engine_checkpoint(directory, world.rank, world.size)
            with damage(checkpoint.index_path):
                self.source.check_same_kind(checkpoint)
                check_parameters(checkpoint, {spec.name: spec.shape for spec in store.specs})
                self.source.check_same_config(checkpoint)
                loads = [self._buffers.prepare(checkpoint)]
                if not weights_only:
                    loads += [self._optimizers.prepare(checkpoint), self._prepare_progress(checkpoint)]
                dtypes, extra = source_dtypes(checkpoint), decode(checkpoint.values["extra"])
            base = NamedBase.of(checkpoint)
            parameters.verify(store, checkpoint)
        if world.difference(checkpoint.identity):
            raise CheckpointError(
                f"the ranks see different checkpoints at {directory}: all must load the same"
            )
        if base is not None:
            for bucket in store.buckets:
                bucket.adopt_edits()
            loads.append(self._frozen.prepare(checkpoint, base, dtypes))

        # Validation is complete, and nothing has been changed yet.
        self._stepper.discard()
        store.weights.rest()
        with world.together():
            try:
                parameters.load(store, checkpoint)
                for load in loads:
                    load()
            except MaingradError as error:
                raise CheckpointError(
                    f"{error}, after the load had begun: load again before training"
                ) from error
        if not parameters.rounds(store):
            self.source.dtypes = dtypes
        store.publish_all()
        self.executor.restart()
        return extra

    def export(self, directory: AnyPath, dtype: torch.dtype | None, *, merge_adapters: bool) -> None:
        self.source.check(dtype, merge_adapters=merge_adapters)
        tensors, failure = self.whole_parameters(), None
        try:
            if self._world.rank == 0:
                self._frozen.check_export(directory, saving=self._saver.pending)
                buffers = persistent_buffers(self.model)
                self.source.write(directory, tensors, buffers, dtype, merge_adapters=merge_adapters)
        except MaingradError as error:
            failure = error
        for _ in tensors:  # every rank joins every gather, even if the writing failed
            pass
        with self._world.together():
            if failure is not None:
                raise failure

    def whole_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        self._store.comms.settle()
        self._saver.await_lent()  # gathering copies the user's edits into the masters
        return whole_parameters(self._store)

    def _replicated_values(self, extra: Any, base: NamedBase | None) -> dict[str, Any]:
        scaler = self._stepper.scaler
        engine = {
            "maingrad": version("maingrad"),
            "step": self._stepper.steps,
            "seed": self.executor.seed,
            "replicas": self.mesh.dp,
            "scaler": {"dynamic": scaler.growth_interval is not None}
            | {k: getattr(scaler, k) for k in _SCALER},
        }
        return {
            "engine": engine,
            "model": self.source.describe(self._store.specs),
            **({"base": base.describe()} if base else {}),
            "extra": encode(extra, "extra"),
            **self._optimizers.settings(),
        }

    def _prepare_progress(self, checkpoint: Checkpoint) -> Callable[[], None]:
        saved, scaler = checkpoint.values["engine"], self._stepper.scaler
        step, seed = int(saved["step"]), int(saved["seed"])
        # A run that changes to fp16 has to find its scale, and one that leaves it needs none.
        same = saved["scaler"]["dynamic"] == (scaler.growth_interval is not None)
        scaling = {key: saved["scaler"][key] for key in _SCALER if same}

        def load() -> None:
            self._stepper.steps, self.executor.seed = step, seed
            vars(scaler).update(scaling)
            scaler.scale = max(scaler.scale, scaler.floor)

        return load


def open_engine_checkpoint(directory: AnyPath, rank: int = 0, ranks: int = 1) -> Checkpoint:
    checkpoint = Checkpoint(directory, rank=rank, ranks=ranks)
    if "engine" not in checkpoint.values:
        raise CheckpointError(f"{checkpoint.index_path} holds a state dict, and was not saved by an Engine")
    return checkpoint


def source_dtypes(checkpoint: Checkpoint) -> dict[str, torch.dtype]:
    """By parameter, in the model's order."""
    return {one["name"]: DTYPES[one["dtype"]] for one in checkpoint.values["model"]["parameters"]}


def _file_parts(files: Mapping[str, bytes]) -> Iterator[Part]:
    for name, content in files.items():
        if not is_inner_path(name) or not isinstance(content, bytes):
            raise CheckpointError(
                f"files must map relative paths within the export to bytes, unlike {name!r}"
            )
        data = torch.frombuffer(bytearray(content) or bytearray(1), dtype=torch.uint8)[: len(content)]
        yield Part.whole(FILES + name, data)
