"""A GradScaler whose decisions hold for all meshes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from maingrad.auto.training import Training
from maingrad.compat import GROWTH_TRACKER, tree_map_only
from maingrad.errors import MaingradError, check_type
from maingrad.optim.results import StepResult
from maingrad.optim.scaler import LossScaler
from maingrad.strategy import Strategy

_FIELDS = {key: key for key in ("scale", "growth_factor", "backoff_factor", "growth_interval")}
_FIELDS |= {GROWTH_TRACKER: "good_steps"}
"""By the key of a GradScaler's state dict, the field of LossScaler."""


def shard_scaler(scaler: Any) -> "ShardedScaler":
    """A scaler with the settings and the methods of this ``torch.amp.GradScaler``."""
    if isinstance(scaler, ShardedScaler):
        return scaler
    check_type("scaler", scaler, torch.amp.GradScaler, "a torch.amp.GradScaler")
    sharded = ShardedScaler(enabled=scaler.is_enabled())
    sharded.load_state_dict(scaler.state_dict())
    return sharded


class ShardedScaler:
    """Every rank calls every method, whether it has a part of the loss or not."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled, self._state = enabled, LossScaler()
        self._unscaled: set[Training] = set()
        self._skipped: dict[Training, bool] = {}

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._state.scale

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        return tree_map_only(torch.Tensor, lambda loss: loss.float() * self._state.scale, outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Only for looking at the gradients: `step` and ``max_grad_norm`` need none."""
        training = self._training(optimizer)
        if training in self._unscaled or training in self._skipped:
            raise MaingradError("unscale_() comes at most once, and before step(), between two update()s")
        training.reclaim()
        training.store.gradients.clear_stale()
        for bucket in training.store.buckets:
            for gradient in (
                (bucket.grad_shard, bucket.open) if bucket.grad is None else {bucket.grad, bucket.open}
            ):
                if gradient is not None:
                    gradient /= self._state.scale
        training.gradients.expose()
        self._unscaled.add(training)

    def step(self, optimizer: torch.optim.Optimizer) -> StepResult:
        """Updates, or skips on every mesh if a gradient on any is not finite."""
        training, state = self._training(optimizer), self._state
        if training in self._skipped:
            raise MaingradError("step() was already called for this optimizer: call update() first")
        scale = 1.0 if training in self._unscaled else state.scale
        # The step gets a copy: the scale changes in `update`, once for all optimizers.
        result = training.step(replace(state, scale=scale, floor=state.floor * scale / state.scale))
        self._skipped[training] = result.skipped
        return replace(result, loss=torch.nan)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if new_scale is None and not self._skipped:
            raise MaingradError("update() needs a step() before it")
        if new_scale is None:
            self._state.update(overflow=any(self._skipped.values()))
        elif self._enabled:
            self._state.scale = float(new_scale)
        self._unscaled.clear()
        self._skipped.clear()

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self._state, name) for key, name in _FIELDS.items()} if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        if missing := [key for key in _FIELDS if key not in state_dict]:
            raise MaingradError(f"this is not the state of an enabled scaler: it lacks {missing[0]}")
        state = self._state = LossScaler(**{name: state_dict[key] for key, name in _FIELDS.items()})
        state.scale, state.floor = float(state.scale), min(Strategy.min_loss_scale, state.scale)

    @staticmethod
    def _training(optimizer: torch.optim.Optimizer) -> Training:
        training = Training.find(None, optimizer)
        if training.optimizer is not optimizer or optimizer is None:
            raise MaingradError("the optimizer must have been through decorate or shard_optimizer")
        training.build()
        return training
