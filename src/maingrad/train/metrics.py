"""Sums steps up into the records of metrics.jsonl."""

import math
from dataclasses import dataclass

# Strict JSON has no NaN, and no true loss or norm is negative.
NOT_FINITE = -1.0


@dataclass(frozen=True, kw_only=True)
class Step:
    """One step as the loop saw it."""

    number: int
    epoch: float
    loss: float
    grad_norm: float
    count: int
    skipped: bool
    learning_rate: float
    loss_scale: float
    seconds: float


class Meter:
    """Collects the steps since the last record."""

    def __init__(self, num_tokens: int = 0) -> None:
        self.num_tokens = num_tokens
        self._steps: list[Step] = []

    def add(self, step: Step) -> None:
        self.num_tokens += step.count
        self._steps.append(step)

    def record(self) -> dict[str, float]:
        """Sum up the steps since the last call. There must be one."""
        steps, self._steps = self._steps, []
        last = steps[-1]
        finite = [step for step in steps if math.isfinite(step.loss)]
        targets = sum(step.count for step in finite)
        norms = [step.grad_norm for step in steps if math.isfinite(step.grad_norm)]
        return {
            "step": last.number,
            "epoch": last.epoch,
            "loss": sum(step.loss * step.count for step in finite) / targets if targets else NOT_FINITE,
            "grad_norm": norms[-1] if norms else NOT_FINITE,
            "learning_rate": last.learning_rate,
            "num_tokens": self.num_tokens,
            "tokens_per_second": sum(step.count for step in steps) / sum(step.seconds for step in steps),
            "loss_scale": last.loss_scale,
            "skipped": sum(step.skipped for step in steps),
        }
