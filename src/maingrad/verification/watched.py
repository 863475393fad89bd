"""Reads an engine's gradients as its optimizer gets them."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from maingrad.comm.world import World
from maingrad.engine import Engine
from maingrad.hf.model_info import copy_of
from maingrad.optim.results import StepResult
from maingrad.options import AnyPath
from maingrad.state.whole import whole_gradients
from maingrad.train.objectives import objective_loss
from maingrad.train.reference import Reference
from maingrad.verification.plain import Outcome, Tensors


@dataclass(frozen=True)
class Observation:
    result: StepResult
    scale: float
    sums: Tensors
    """The reduced gradients as the optimizer found them: times the count and the loss scale."""
    unreduced: Tensors | None
    """The mean gradient, added up from the ranks' buffers before the step reduced them."""

    def outcome(self) -> Outcome:
        divisor = (self.result.count or 1) * self.scale
        means = {name: value / divisor for name, value in self.sums.items()}
        return Outcome(self.result.loss, self.result.count, means, aux_loss=self.result.aux_loss)


def observe_step(engine: Engine, batches: Sequence[Any], *, overlapped: bool) -> Observation:
    """Runs one step, and reads the gradients between their reduction and the optimizer's update.

    With `overlapped` it calls `train_step`, and otherwise `accumulate` and `step`.
    """
    stepper, scale, unreduced = engine._stepper, engine.loss_scale, None
    usual = stepper.before_update
    sums: Tensors = {}

    def read_gradients() -> None:
        usual()
        sums.update(whole_gradients(engine._store))

    stepper.before_update = read_gradients
    try:
        if overlapped:
            result = engine.train_step(batches)
        else:
            engine.accumulate(batches)
            unreduced, result = engine.full_gradients(), engine.step()
    finally:
        stepper.before_update = usual
    return Observation(result, scale, sums, unreduced)


class ObservedEngine(Engine):
    def __init__(self, *args: Any, reference: Reference | None = None, **settings: Any) -> None:
        """With a `reference`, of which it starts a copy, its loss is that of the run's objective."""
        own = copy.copy(reference)
        self._task = None if own is None else objective_loss(own.arguments, own)
        super().__init__(*args, token_loss_fn=self._task.token_loss_fn if self._task else None, **settings)
        if own is not None:
            own.model = None if own.model is None else copy_of(own.model)
            own.start(self, self._world)

    def prepared(self, batches: Sequence[Any]) -> Sequence[Any]:
        return batches if self._task is None else next(self._task.prepare([list(batches)]))

    @property
    def world(self) -> World:
        return self._world

    @property
    def weights(self) -> AnyPath | None:
        """A name on the Hub is at the commit that the engine has read."""
        return self._weights

    def observe(self, batches: Sequence[Any], *, overlapped: bool = True) -> Observation:
        """One step. After an overflow in fp16 it is tried again, until the loss scale can fall no further."""
        batches = self.prepared(batches)
        while True:
            seen = observe_step(self, batches, overlapped=overlapped)
            if not (seen.result.skipped and seen.result.count and seen.scale > self._stepper.scaler.floor):
                return seen

    def paths(self) -> tuple[list[str], list[str]]:
        """The trained parameters whose gradient a fused kernel writes, and those that autograd yields."""
        store, layers = self._store, self._paths.layers
        direct = {id(layer.weight) for layer in layers if layer.sink and not layer.sink.hooked}
        own = {spec.name for spec, p in zip(store.specs, store.parameters, strict=True) if id(p) in direct}
        fused = set().union(*self._world.host.exchange(own))
        names = [spec.name for spec in store.specs if spec.trainable]
        return [name for name in names if name in fused], [name for name in names if name not in fused]


class SingleProcessEngine(ObservedEngine):
    """Runs in this process only, even if it is a rank of a job."""

    def _join(self, device: Any, timeout: float | None) -> World:
        return World(torch.device(device), None, alone=True)

    def rounded(self, weights: Tensors) -> Tensors:
        """As the model holds them."""
        return {spec.name: weights[spec.name].to(spec.dtype) for spec in self._store.specs}

    def run(self, weights: Tensors, batches: Sequence[Any], scale: float) -> Outcome:
        for position, spec in enumerate(self._store.specs):
            self._store.write(position, weights[spec.name].__getitem__)
        self._stepper.scaler.scale = scale
        return self.observe(batches).outcome()
