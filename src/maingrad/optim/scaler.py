"""Dynamic loss scaling for fp16, and the count of consecutive skipped steps for every precision."""

from dataclasses import dataclass

from maingrad.strategy import Strategy

# The loss scale multiplies an FP32 gradient, and one this large has long stopped being useful.
_CEILING = 2.0**64


@dataclass
class LossScaler:
    """Without fp16 the scale stays 1, which is also its floor."""

    scale: float = 1.0
    floor: float = 1.0
    growth_interval: int | None = None
    hysteresis: int = 1
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    good_steps: int = 0
    overflows: int = 0
    hopeless_steps: int = 0
    """Consecutive steps skipped with the scale already at its floor. Checkpoints store it by this name."""

    @classmethod
    def of(cls, strategy: Strategy, *, dynamic: bool) -> "LossScaler":
        if not dynamic:
            return cls()
        return cls(
            float(strategy.initial_loss_scale),
            float(strategy.min_loss_scale),
            strategy.loss_scale_growth_interval,
            strategy.loss_scale_hysteresis,
        )

    def update(self, *, overflow: bool) -> None:
        if overflow:
            self.hopeless_steps += self.scale <= self.floor
            self.good_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= self.hysteresis:
                self.scale, self.overflows = max(self.scale * self.backoff_factor, self.floor), 0
        else:
            self.good_steps, self.overflows, self.hopeless_steps = self.good_steps + 1, 0, 0
            if self.growth_interval is not None and self.good_steps >= self.growth_interval:
                self.scale, self.good_steps = min(self.scale * self.growth_factor, _CEILING), 0
