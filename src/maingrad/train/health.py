"""Whether a run's weights are still worth saving and exporting."""

import math

import torch

from maingrad.train.metrics import Step
from maingrad.train.state import RunState

# The square of anything larger overflows FP32.
_LARGEST_WEIGHT = 2.0**64


class Health:
    """A step's loss vouches for the weights before it. Those after the last step are only looked at."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self.bad_steps = 0
        """The last steps in a row that were not finite. An overflow that the loss scale mends is none."""
        self.vouches = False
        """Whether the last step had targets, and was finite."""
        self._overflowed_at_start = self._overflow()

    def add(self, step: Step) -> None:
        if step.count:
            bad = not math.isfinite(step.loss) or (step.skipped and step.loss_scale == 1)
            self.bad_steps = (self.bad_steps + 1) * bad
        self.vouches = bool(step.count) and not self.bad_steps

    def ruined(self) -> bool:
        """Collective."""
        return not self._overflowed_at_start and self._overflow()

    def _overflow(self) -> bool:
        extremes: list[torch.Tensor] = []
        for bucket in self._run.engine._store.buckets:
            if bucket.trainable and bucket.weight_shard.numel():
                bucket.await_weights()
                extremes += bucket.weight_shard.detach().aminmax()
        own = not all(abs(value.item()) < _LARGEST_WEIGHT for value in extremes)
        return bool(self._run.world.host.maximum(torch.tensor([int(own)], device="cpu")))
