"""Takes every gradient into its bucket, and says when a bucket has them all."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.comm.group import Group
from maingrad.compat import (
    accumulates_gradients,
    gradient_hooks,
    no_subclass_dispatch,
    post_accumulate_hooks,
    version_of,
)
from maingrad.errors import MaingradError
from maingrad.kernels.sink import Sink, Writer
from maingrad.plan.comm_order import Pass
from maingrad.plan.layout import Slot
from maingrad.state.backward_scan import Survey
from maingrad.state.bucket import Bucket
from maingrad.state.comm_scheduler import CommScheduler
from maingrad.state.guards import LazyGradient, ShardedGradient


class MainGrad(Sink):
    """The FP32 gradient of one parameter. Fused kernels write here, and a hook adds what autograd yields."""

    def __init__(self, owner: "Gradients", index: int, bucket: Bucket, slot: Slot, parameter: Any) -> None:
        super().__init__()
        self.index, self.bucket, self.slot, self.parameter = index, bucket, slot, parameter
        self.used = False
        """Whether it got a gradient on this rank in this step."""
        self.prompt = False
        """Whether a split backward writes here at once, because the operands are too large to keep."""
        self._owner, self._shape = owner, parameter.shape
        self._view = None if bucket.grad is None else self.within(bucket.grad)
        self._lent: torch.Tensor | None = None
        parameter.grad = None
        # Autograd then adds the uses of a tied weight in FP32.
        parameter.grad_dtype = torch.float32
        parameter.__getstate__ = dict(vars(parameter)).copy  # a pickle would take the whole bucket along
        if self._view is None:
            parameter.main_grad = ShardedGradient.like(parameter)
        else:
            parameter.main_grad = LazyGradient.of(self._view, partial(bucket.expose, slot))
        self._hook = self._add_hook()

    @property
    def open(self) -> bool:
        # The last is false within torch.autograd.grad, which a model may call in its own backward.
        return self._owner.collecting and not self.hooked and accumulates_gradients()

    def write(self, add: Writer, overwrite: Writer | None = None, following: Sequence[Any] = ()) -> None:
        if self._puts_off:
            self._owner.put_off[-1].append((self, partial(self._write, add, overwrite, following)))
            self.used = True
        else:
            self._write(add, overwrite, following)

    def _write(self, add: Writer, overwrite: Writer | None, following: Sequence["MainGrad"] = ()) -> None:
        bucket, slots = self.bucket, [sink.slot for sink in (self, *following)]
        for sink in (self, *following):
            sink.used = True
        whole = bucket.collector()
        target = self._view if self._view is not None and whole is bucket.grad else self.within(whole)
        if overwrite is not None and all(sink.stale for sink in (self, *following)):
            overwrite(target)
            bucket.overwritten(slots)
        else:
            bucket.clear_stale(slots)
            add(target)

    @property
    def stale(self) -> bool:
        return self.slot.position in self.bucket.stale

    @property
    def _puts_off(self) -> bool:
        return self._owner.splitting and not self.prompt

    def precedes(self, other: Sink) -> bool:
        return (
            isinstance(other, MainGrad)
            and other.bucket is self.bucket
            and other.slot.offset == self.slot.stop
        )

    def keep(self, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(operand.clone() for operand in operands) if self._puts_off else operands

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[self.slot.offset : self.slot.stop].view(self._shape)

    def _add_hook(self) -> Any:
        # Weakly: the garbage collector cannot see a cycle through this kind of hook, and would free nothing.
        arrive = weakref.WeakMethod(self._arrive)

        def hook(parameter: torch.Tensor) -> None:
            if (method := arrive()) is not None:
                method(parameter)

        return self.parameter.register_post_accumulate_grad_hook(hook)

    def find_hooks(self) -> None:
        hooks = post_accumulate_hooks(self.parameter)
        self.hooked = bool(gradient_hooks(self.parameter)) or len(hooks) > 1
        if len(hooks) > 1 and next(reversed(hooks)) != self._hook.id:
            # Ours takes the gradient away, so the user's must come first.
            self._hook.remove()
            self._hook = self._add_hook()

    def lend(self) -> None:
        """Shows the gradient as ``.grad`` while the user's code runs, so that what it does there is seen."""
        bucket = self.bucket
        if not self.used and not bucket.reduced:  # after a reduction it may hold other ranks' gradients
            return
        whole = not bucket.late and not (bucket.sealed and bucket.peers.sharing.size > 1)
        # `.data` has a version counter of its own.
        self._lent = (
            self._view.data if self._view is not None and whole else ShardedGradient.like(self.parameter)
        )
        self.parameter.grad = self._lent

    def reclaim(self) -> None:
        lent, given, self._lent = self._lent, self.parameter.grad, None
        self.parameter.grad = None
        if isinstance(lent, ShardedGradient) and given is not lent and given is not None:
            raise MaingradError(
                f"the gradient of {self.slot.spec.name} is sharded over the ranks, so it cannot be replaced. "
                "Change it in a hook from parameter.register_hook(...)"
            )
        if lent is None:
            if given is not None:
                self._add(given)
        elif given is None or getattr(lent, "cleared", False):
            self._clear()
        elif given is not lent:
            self.used |= bool(lent.copy_(given.to_dense()).any())
        elif version_of(lent):
            self.used = bool(lent.any())

    def forget(self) -> None:
        self.used, self._lent, self.parameter.grad = False, None, None

    def _clear(self) -> None:
        self.used = False
        _, (start, stop) = self.slot.within(self.bucket.span)
        self.bucket.grad_shard[start:stop].zero_()
        if self.bucket.open is not None:
            self.within(self.bucket.open).zero_()

    def _add(self, gradient: torch.Tensor) -> None:
        gradient = gradient.detach()
        # A vector that came early would make a sharded bucket allocate its whole gradient early.
        write = self.write if gradient.dim() <= 1 else self._write
        copy = (lambda target: target.copy_(gradient)) if gradient.layout is torch.strided else None
        write(lambda target: target.add_(gradient), copy)

    def _arrive(self, parameter: torch.Tensor) -> None:
        with no_subclass_dispatch():
            gradient, parameter.grad = parameter.grad, self._lent
        if not self._owner.collecting:
            raise MaingradError(
                f"{self.slot.spec.name} got a gradient from a plain backward(), which knows neither the loss "
                "scale nor the number of targets: call engine.backward(loss_sum, count)"
            )
        if gradient is not None:
            self._add(gradient)
        self._owner.arrived(self)


class Gradients:
    def __init__(
        self, buckets: Sequence[Bucket], parameters: Sequence[nn.Parameter], comms: CommScheduler
    ) -> None:
        self._buckets, self._comms, self._count = buckets, comms, len(parameters)
        self.sinks = {
            slot.position: MainGrad(self, index, bucket, slot, parameters[slot.position])
            for index, bucket in enumerate(buckets)
            if bucket.trainable
            for slot in bucket.layout.slots
        }
        """By the parameter's position."""
        self.put_off: deque[list[tuple[MainGrad, Callable[[], None]]]] = deque()
        """The writes of each split backward whose second half has not run."""
        self._expected: set[MainGrad] = set()
        self._missing: Counter[int] = Counter()
        comms.ready = lambda index: not self._missing[index]

    @property
    def collecting(self) -> bool:
        return self._comms.kind.backward

    @property
    def splitting(self) -> bool:
        return self._comms.kind is Pass.INPUT_GRADIENTS

    @property
    def any_used(self) -> bool:
        return any(sink.used for sink in self.sinks.values())

    def expect(self, graph: Survey) -> None:
        """A bucket need not wait for a parameter that is not in the graph."""
        sinks = self.sinks.values()
        self._expected = {sink for sink in sinks if graph.opaque or id(sink.parameter) in graph.leaves}
        self._missing = Counter(sink.index for sink in self._expected)

    def arrived(self, sink: MainGrad) -> None:
        if sink in self._expected:
            self._expected.remove(sink)
            self._missing[sink.index] -= 1
            if not self._missing[sink.index]:
                self._comms.pump()

    def catch_up(self) -> None:
        """The second half of the oldest split backward. Each bucket is reduced behind its last write."""
        writes = deque(self.put_off.popleft())
        self._missing = Counter(sink.index for sink, _ in writes)
        while writes:
            sink, write = writes.popleft()
            with torch.no_grad():
                write()
            self._missing[sink.index] -= 1
            if not self._missing[sink.index]:
                self._comms.pump()

    def find_hooks(self) -> None:
        self._each(MainGrad.find_hooks)

    def lend(self) -> None:
        self._comms.await_gradients()
        self._each(MainGrad.lend)

    def reclaim(self) -> None:
        self._each(MainGrad.reclaim)

    def finish(self, everyone: Group) -> list[bool]:
        """Completes the sums. Returns, by position, whether any rank used the parameter."""
        self._comms.seal()
        flags = [[False] * self._count, [False] * self._count]
        for position, sink in self.sinks.items():
            flags[0][position], flags[1][position] = sink.used, sink.bucket.late
        agreed = everyone.maximum(torch.tensor(flags, dtype=torch.uint8, device="cpu"))
        flags = agreed.bool().tolist()
        used, late = flags
        for bucket in self._buckets:
            if any(late[slot.position] for slot in bucket.layout.slots):
                self._comms.reduce(bucket)
        self._comms.await_gradients()
        return used

    def reset(self) -> None:
        self._comms.await_gradients()
        self.put_off.clear()
        self._each(MainGrad.forget)
        for bucket in self._buckets:
            bucket.reset()

    def clear_stale(self) -> None:
        """For code that reads the buckets' buffers by itself."""
        for bucket in self._buckets:
            bucket.clear_stale()
            bucket.clear_stale_shard()

    def _each(self, action: Callable[[MainGrad], None]) -> None:
        with no_subclass_dispatch():
            for sink in self.sinks.values():
                action(sink)
