"""What a step and an evaluation return, and how it gets from the device to the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class StepResult:
    loss: float
    """The mean over the step's targets on all ranks; NaN if there were none."""
    grad_norm: float
    """Of the mean gradient, before clipping."""
    count: float
    """The number of targets: an int, unless the counts were fractions."""
    skipped: bool
    """Whether nothing was updated, because a gradient was not finite or there were no targets."""
    aux_loss: float = 0.0
    """The balancing loss before its weight, as a mean over the targets; 0 if the engine adds none."""
    _imbalance: float = field(default=0.0, repr=False, compare=False)
    """The busiest expert's load over its layer's mean; 0 without experts."""


@dataclass(frozen=True)
class EvalResult:
    loss: float
    count: float


def mean_loss(loss: float, count: float) -> EvalResult:
    return EvalResult(loss / count if count else math.nan, int(count) if count.is_integer() else count)


class HostCopy:
    """An asynchronous copy to the host. Reading it does not wait for kernels that were launched later."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def values(self) -> list[float]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._values.tolist()


def lazy_result(read: Callable[[], StepResult]) -> StepResult:
    """A result that calls `read` when it is first used in any way, and then becomes a plain StepResult."""
    result = object.__new__(_LazyResult)
    object.__setattr__(result, "read", read)
    return result


class _LazyResult(StepResult):
    def __getattribute__(self, name: str) -> Any:
        fields = object.__getattribute__(self, "__dict__")
        fields.update(vars(fields["read"]()))
        del fields["read"]
        object.__setattr__(self, "__class__", StepResult)
        return getattr(self, name)
