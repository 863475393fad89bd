"""Aggregates steps into the records of metrics.jsonl."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

# Strict JSON has no NaN, and no true loss or norm is negative.
NOT_FINITE = -1.0


def is_not_finite(name: str, value: float) -> bool:
    return value == NOT_FINITE and re.fullmatch(r"loss|grad_norm|eval_(.+_)?loss", name) is not None


@dataclass(frozen=True, kw_only=True)
class Step:
    loss: float
    grad_norm: float
    count: float
    skipped: bool
    learning_rate: float
    loss_scale: float
    seconds: float
    aux_loss: float = 0.0
    expert_imbalance: float = 0.0
    tokens: float | None = None
    """The target tokens, if `count` is of pairs or answers."""

    @property
    def targets(self) -> float:
        return self.count if self.tokens is None else self.tokens


@dataclass
class Sums:
    """The part of a record that must survive a resume."""

    loss: float = 0.0
    targets: float = 0
    grad_norm: float = NOT_FINITE
    skipped: int = 0
    aux_loss: float = 0.0
    expert_imbalance: float = 0.0


class Meter:
    """Collects the steps since the last record."""

    def __init__(self) -> None:
        self.sums = Sums()
        self.scores: dict[str | None, float] = {}
        """The sums of the objective's own metrics, over all ranks."""
        self._steps: list[Step] = []
        self._phases: dict[str, float] = defaultdict(float)

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self._steps)

    def add(self, step: Step) -> None:
        self._steps.append(step)
        self.sums.skipped += step.skipped
        if math.isfinite(step.loss):
            self.sums.loss += step.loss * step.count
            self.sums.aux_loss += step.aux_loss * step.count if math.isfinite(step.aux_loss) else 0.0
            self.sums.targets += step.count
        self.sums.expert_imbalance = max(self.sums.expert_imbalance, step.expert_imbalance)
        if math.isfinite(step.grad_norm):
            self.sums.grad_norm = step.grad_norm

    def add_times(self, phases: Mapping[str, float]) -> None:
        for phase, seconds in phases.items():
            self._phases[phase] += seconds

    def record(self) -> dict[str, float]:
        """Aggregates the steps since the last call, of which there must be at least one."""
        steps, sums = self._steps, self.sums
        record = {
            "loss": sums.loss / sums.targets if sums.targets else NOT_FINITE,
            **({"aux_loss": sums.aux_loss / sums.targets} if sums.aux_loss else {}),
            **({"expert_imbalance": sums.expert_imbalance} if sums.expert_imbalance else {}),
            "grad_norm": sums.grad_norm,
            "learning_rate": steps[-1].learning_rate,
            "loss_scale": steps[-1].loss_scale,
            "skipped": sums.skipped,
            "tokens_per_second": sum(step.targets for step in steps) / self.seconds,
            "step_seconds": self.seconds / len(steps),
            **{f"time_{phase}": seconds / len(steps) for phase, seconds in self._phases.items()},
        }
        self.sums, self._steps, self._phases = Sums(), [], defaultdict(float)
        return record
