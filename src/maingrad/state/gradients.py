"""The gradient collector: takes every gradient into its bucket, and says when a bucket has them all."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from maingrad.comm.group import Group
from maingrad.compat import gradient_hooks, no_subclass_dispatch, post_accumulate_hooks, will_execute
from maingrad.errors import MaingradError
from maingrad.plan.comm_order import Pass
from maingrad.plan.spec import ParamSpec
from maingrad.state.backward_scan import BackwardGraph, scan_backward
from maingrad.state.bucket import Bucket
from maingrad.state.comm_scheduler import CommScheduler
from maingrad.state.main_grad import Deferred, MainGrad
from maingrad.state.placed import PlacedParameter


class GradientSource:
    """A leaf tensor, and the post-accumulate hook that moves its ``.grad`` into the bucket."""

    def __init__(self, tensor: Any, position: int, arrive: Callable[["GradientSource"], None]) -> None:
        self.tensor, self.position = tensor, position
        self.own_hooks = 1
        # Weakly: the garbage collector cannot see a cycle through this kind of hook, and would free nothing.
        method, source = weakref.WeakMethod(arrive), weakref.ref(self)

        def hook(_: torch.Tensor) -> None:
            if (alive := method()) is not None:
                alive(source())  # type: ignore[arg-type]

        with _hookable(tensor):
            tensor.grad_dtype = torch.float32  # autograd then adds the uses of a tied weight in FP32
            self.hook = tensor.register_post_accumulate_grad_hook(hook)

    def has_user_hooks(self) -> bool:
        """It also moves our hook behind theirs, which must still see the gradient."""
        hooks = post_accumulate_hooks(self.tensor)
        if next(reversed(hooks)) != self.hook.id:
            # Autograd reads this OrderedDict as a plain dict, which `move_to_end` leaves as it is.
            hooks[self.hook.id] = hooks.pop(self.hook.id)
        return len(hooks) + len(gradient_hooks(self.tensor) or ()) > self.own_hooks

    def will_get_gradient(self) -> bool:
        """In the backward that is running."""
        try:
            return self.tensor.requires_grad and will_execute(get_gradient_edge(self.tensor).node)
        except RuntimeError:  # ``torch.autograd.grad`` is asked for it, and will return it
            return False


class Gradients:
    """For the executor's backward passes, and for a plain ``loss.backward()`` through `PlainBackward`."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        specs: Sequence[ParamSpec],
        parameters: Sequence[nn.Parameter],
        placed: Sequence[PlacedParameter],
        comms: CommScheduler,
    ) -> None:
        self._buckets, self._specs, self._placed, self._comms = buckets, specs, placed, comms
        self.deferred: Deferred = deque()
        self.sinks = {
            slot.position: MainGrad(index, bucket, slot, parameters[slot.position], comms, self.deferred)
            for index, bucket in enumerate(buckets)
            if bucket.trainable
            for slot in bucket.layout.slots
        }
        """By the parameter's position."""
        self.reached: set[int] = set()
        """The positions that a backward has reached, even with nothing to add here. `reset` keeps them."""
        self.carried: dict[int, torch.Tensor] = {}
        """By position, the micro-batch's gradients from later pipeline chunks: see `one_micro_batch`."""
        # With placed parameters every rank runs the whole model, so backward also reaches those it lacks.
        positions = [at for at, spec in enumerate(specs) if spec.trainable and (placed or at in self.sinks)]
        with no_subclass_dispatch():
            self._local = {at: GradientSource(parameters[at], at, self._arrive) for at in positions}
            self.placed_sources = {
                at: GradientSource(placed[at].parameter, at, self._arrive) for at in positions if placed
            }
        self._sources = [*self._local.values(), *self.placed_sources.values()]
        self._expected: set[GradientSource] = set()
        self._used_anywhere: list[bool] = []

    @property
    def collecting(self) -> bool:
        return self._comms.kind.backward

    @property
    def any_used(self) -> bool:
        return any(sink.used for sink in self.sinks.values())

    def call_first(self, hook: Callable[[Any], None]) -> None:
        """Has autograd call `hook` before it accumulates any gradient."""
        with no_subclass_dispatch():
            for source in self._sources:
                with _hookable(source.tensor):
                    source.tensor.register_hook(hook)
                source.own_hooks += 1

    def close(self) -> None:
        for source in self._sources:
            source.hook.remove()

    def expect(self, graph: BackwardGraph) -> None:
        """A bucket's reduction need not wait for a parameter that is not in the graph."""
        self._expect(one for one in self._sources if graph.opaque or id(one.tensor) in graph.leaves)

    def expect_from_autograd(self) -> bool:
        """As `expect`, from within a backward. Returns whether it reaches any parameter."""
        with no_subclass_dispatch(), torch.enable_grad():
            reached = [source for source in self._sources if source.will_get_gradient()]
        self._expect(reached)
        self.find_hooks()
        return bool(reached)

    def catch_up(self) -> None:
        """The second half of the oldest split backward. Each bucket is reduced after its last write."""
        writes = deque(self.deferred.popleft())
        self._comms.expect(sink.index for sink, _ in writes)
        while writes:
            sink, write = writes.popleft()
            with torch.no_grad():
                write()
            self._comms.arrived(sink.index)

    @contextmanager
    def one_micro_batch(self, chunk: int, roots: Sequence[torch.Tensor]) -> Iterator[None]:
        """Under `reproducible`, around a backward: a bucket must hold this micro-batch's whole term, alone.

        A gradient that several chunks share is `carried` down the pipeline, and reduced by the first of them.
        A split backward sets aside what it cannot defer, since the bucket still awaits an earlier term.
        """
        carried, self.carried = self.carried, {}
        splits = self._comms.kind is Pass.INPUT_GRADIENTS
        sinks = {at: sink for at, sink in self.sinks.items() if chunk in sink.slot.spec.chunks}
        ending = {at: sink for at, sink in sinks.items() if chunk == sink.slot.spec.chunks[0]}
        uses = scan_backward(roots, None).leaves if carried.keys() & sinks.keys() else {}
        for at, sink in sinks.items():
            if at in carried and uses.get(id(sink.parameter), 0) > 1:
                raise MaingradError(
                    f"reproducible=True cannot keep {sink.slot.spec.name}, which a pipeline chunk uses more "
                    "than once and a later chunk uses too: its gradient would be summed in another order "
                    "than without a pipeline. Use pp=1"
                )
            sink.aside = carried if at not in ending or (splits and sink.never_deferred) else None
            if sink.aside is None and at in carried:
                sink.add(carried.pop(at))
        try:
            yield
        finally:
            for sink in sinks.values():
                sink.aside = None
        for at in ending.keys() & carried.keys():
            ending[at].add(carried.pop(at))

    def refuse_late(self) -> None:
        for bucket in (bucket for bucket in self._buckets if bucket.late):
            name = next(slot.spec.name for slot in bucket.layout.slots if slot.position not in bucket.stale)
            raise MaingradError(
                f"reproducible=True cannot keep the gradient of {name}, of which a part came after its "
                "reduction. That happens to a weight that reentrant checkpoints share (use recompute), and "
                "at zero 3 to blocks that run twice or out of their order (use zero 2)"
            )

    def find_hooks(self) -> None:
        with no_subclass_dispatch():
            for position, sink in self.sinks.items():
                sink.hooked = self._local[position].has_user_hooks()
            for source in self.placed_sources.values():
                source.has_user_hooks()

    def expose(self) -> None:
        self._comms.await_gradients()
        self._each(MainGrad.expose)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Around a forward: torch.compile cannot trace a 16-bit parameter that has an FP32 ``.grad``."""
        sinks = () if self._placed else self.sinks.values()
        held = [(sink.parameter, sink.parameter.grad) for sink in sinks if sink.exposed is not None]
        for parameter, _ in held:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in held:
                parameter.grad = gradient

    def reclaim(self) -> None:
        self._each(MainGrad.reclaim)

    def finish(self, everyone: Group) -> list[bool]:
        """Completes the sums. Returns, by position, whether any rank used the parameter."""
        self._comms.seal()
        flags = [[False] * len(self._specs), [False] * len(self._specs)]
        for position, sink in self.sinks.items():
            flags[0][position], flags[1][position] = sink.used, sink.bucket.late
        agreed = everyone.maximum(torch.tensor(flags, dtype=torch.uint8, device="cpu"))
        flags = agreed.bool().tolist()
        self._used_anywhere, late = flags
        for bucket in self._buckets:
            if any(late[slot.position] for slot in bucket.layout.slots):
                self._comms.reduce(bucket)
        self._comms.await_gradients()
        return self._used_anywhere

    def reset(self) -> None:
        self._comms.await_gradients()
        self.deferred.clear()
        self._each(MainGrad.forget)
        for bucket in self._buckets:
            bucket.reset()

    def carry_over(self, divisor: float | torch.Tensor) -> None:
        """Right after a step: its gradients, divided, stay for the next step to add to, as in PyTorch."""
        for bucket in self._buckets:
            if bucket.trainable:
                bucket.carry_over(divisor)
        for position, sink in self.sinks.items():
            sink.used = self._used_anywhere[position]

    def clear_stale(self) -> None:
        """For code that reads the buckets' buffers by itself."""
        for bucket in self._buckets:
            bucket.clear_stale()
            bucket.clear_stale_shard()

    def _expect(self, sources: Iterable[GradientSource]) -> None:
        self._expected = {source for source in sources if source.position in self.sinks}
        self._comms.expect(self.sinks[source.position].index for source in self._expected)

    def _arrive(self, source: GradientSource) -> None:
        position, tensor, sink = source.position, source.tensor, self.sinks.get(source.position)
        is_local = source is self._local[position]
        with no_subclass_dispatch():
            gradient, tensor.grad = tensor.grad, sink.exposed if is_local and sink is not None else None
            if not self.collecting:
                raise MaingradError(
                    f"{self._specs[position].name} got a gradient from a plain backward(), which knows "
                    "neither the loss scale nor the number of targets: call engine.backward(loss_sum, count)"
                )
            if gradient is not None and not is_local:
                gradient = self._placed[position].addend(gradient)
        self.reached.add(position)
        if sink is not None and gradient is not None:
            sink.add(gradient)
        if sink is not None and source in self._expected:
            self._expected.remove(source)
            self._comms.arrived(sink.index)

    def _each(self, action: Callable[[MainGrad], None]) -> None:
        with no_subclass_dispatch():
            for sink in self.sinks.values():
                action(sink)


@contextmanager
def _hookable(tensor: torch.Tensor) -> Iterator[None]:
    """A tensor takes hooks only while it requires a gradient, and the user may have frozen it for now."""
    wanted = tensor.requires_grad
    tensor.requires_grad_()
    yield
    tensor.requires_grad_(wanted)
