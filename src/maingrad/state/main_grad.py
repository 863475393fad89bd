"""MainGrad: the FP32 gradient of one parameter, within its bucket."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from maingrad.compat import accumulates_gradients, version_of
from maingrad.errors import MaingradError
from maingrad.kernels.sink import Sink, Writer
from maingrad.plan.comm_order import Pass
from maingrad.plan.layout import Slot
from maingrad.state.bucket import Bucket
from maingrad.state.comm_scheduler import CommScheduler
from maingrad.state.guards import LazyGradient, ShardedGradient

Deferred = deque[list[tuple["MainGrad", Callable[[], None]]]]
"""For each split backward whose second half has not run, its weight-gradient writes."""


class MainGrad(Sink):
    """Fused kernels write here themselves, and the collector adds what autograd yields."""

    def __init__(
        self, index: int, bucket: Bucket, slot: Slot, parameter: Any, comms: CommScheduler, deferred: Deferred
    ) -> None:
        super().__init__()
        self.index, self.bucket, self.slot, self.parameter = index, bucket, slot, parameter
        self.used = False
        """Whether it got a gradient on this rank in this step."""
        self.never_deferred = False
        """Whether a split backward writes here at once, because the operands are too large to keep."""
        self.exposed: torch.Tensor | None = None
        """What `expose` put into ``.grad``."""
        self.reproducible = comms.policy.reproducible
        self.aside: dict[int, torch.Tensor] | None = None
        """If set, this pass's writes go into a tensor in there, by position, and not into the bucket."""
        self._comms, self._deferred, self._shape = comms, deferred, parameter.shape
        self._view = None if bucket.grad is None else self.within(bucket.grad)
        parameter.grad = None
        parameter.__getstate__ = dict(vars(parameter)).copy  # a pickle would take the whole bucket along
        if self._view is None:
            parameter.main_grad = ShardedGradient.like(parameter)
        else:
            parameter.main_grad = LazyGradient.of(self._view, partial(bucket.expose, slot))

    @property
    def open(self) -> bool:
        # The last is false within torch.autograd.grad, which a model may call in its own backward.
        return self._comms.kind.backward and not self.hooked and accumulates_gradients()

    @property
    def stale(self) -> bool:
        return self.slot.position in self.bucket.stale

    def write(self, add: Writer, overwrite: Writer | None = None, following: Sequence[Any] = ()) -> None:
        if self._defers:
            self._deferred[-1].append((self, partial(self._write, add, overwrite, following)))
            self.used = True
        else:
            self._write(add, overwrite, following)

    def add(self, gradient: torch.Tensor) -> None:
        gradient = gradient.detach()
        # A vector that came early would make a sharded bucket allocate its whole gradient early.
        write = self.write if gradient.dim() <= 1 or self.reproducible else self._write
        copy = (lambda target: target.copy_(gradient)) if gradient.layout is torch.strided else None
        write(lambda target: target.add_(gradient), copy)

    def clear(self) -> None:
        self.used = False
        self.bucket.clear(self.slot)

    def precedes(self, other: Sink) -> bool:
        return (
            isinstance(other, MainGrad)
            and not self.reproducible
            and other.bucket is self.bucket
            and other.slot.offset == self.slot.stop
        )

    def keep(self, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(operand.clone() for operand in operands) if self._defers else operands

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.slot.offset : self.slot.stop].view(self._shape)

    def expose(self) -> None:
        """Sets ``.grad`` while the user's code runs. `reclaim` then finds what that code did to it."""
        if not self.used and not self.bucket.reduced:  # after a reduction it may hold other ranks' gradients
            return
        if self._view is None or self.bucket.scattered:
            self.exposed = ShardedGradient.like(self.parameter)
        else:
            self.exposed = self._view.data  # with a version counter of its own
        self.parameter.grad = self.exposed

    def reclaim(self) -> None:
        exposed, given, self.exposed = self.exposed, self.parameter.grad, None
        self.parameter.grad = None
        if (
            (self.reproducible or isinstance(exposed, ShardedGradient))
            and given is not exposed
            and given is not None
        ):
            raise MaingradError(
                f"the gradient of {self.slot.spec.name} is sharded over the ranks, so it cannot be replaced. "
                "Change it in a hook from parameter.register_hook(...)"
            )
        if exposed is None:
            if given is not None:
                self.add(given)
        elif given is None or getattr(exposed, "cleared", False):
            self.clear()
        elif given is not exposed:
            self.used |= bool(exposed.copy_(given.to_dense()).any())
        elif version_of(exposed):
            self.used = bool(exposed.any())

    def forget(self) -> None:
        self.used, self.exposed, self.parameter.grad = False, None, None

    @property
    def _defers(self) -> bool:
        at_once = self.aside is not None if self.reproducible else self.never_deferred
        return self._comms.kind is Pass.INPUT_GRADIENTS and not at_once

    def _write(self, add: Writer, overwrite: Writer | None, following: Sequence["MainGrad"] = ()) -> None:
        bucket, slots = self.bucket, [sink.slot for sink in (self, *following)]
        for sink in (self, *following):
            sink.used = True
        if self.aside is not None:
            if first := self.slot.position not in self.aside:
                self.aside[self.slot.position] = bucket.grad_shard.new_zeros(self._shape)
            (overwrite or add if first else add)(self.aside[self.slot.position])
            return
        whole = bucket.collector()
        target = self._view if self._view is not None and whole is bucket.grad else self.within(whole)
        if overwrite is not None and all(sink.stale for sink in (self, *following)):
            overwrite(target)
            bucket.overwritten(slots)
        else:
            bucket.clear_stale(slots)
            add(target)
