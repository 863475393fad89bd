"""Tells the buckets of the passes that a plain PyTorch loop makes, and shows it their gradients."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.distributed.tensor import DTensor

from maingrad.auto.leaf import Leaf
from maingrad.auto.mixing import DistTensor, marked
from maingrad.auto.placements import summed, wrap
from maingrad.compat import (
    after_backward,
    in_backward,
    no_subclass_dispatch,
    post_accumulate_hooks,
    tree_leaves,
    will_execute,
)
from maingrad.errors import MaingradError
from maingrad.plan.comm_order import Pass
from maingrad.state.guards import ShardedGradient, guarded_class
from maingrad.state.store import Store


class Passes:
    """Nothing announces ``loss.backward()``: its first hook begins the pass, and a callback ends it."""

    def __init__(self, leaves: Sequence[Leaf], store: Store) -> None:
        self.backwards = 0
        """Since the last step."""
        self.last: int | None = None
        """The number of the backward behind which the step's reduction may run."""
        self._leaves, self._store, self._driven = leaves, store, False
        self._trained = [leaf for leaf, spec in zip(leaves, store.specs, strict=True) if spec.trainable]
        self._used: set[Leaf] = set()
        self._shown: dict[Leaf, torch.Tensor] = {}
        self._views: dict[Leaf, torch.Tensor] = {}
        self._open: ExitStack | None = None
        self._expected: dict[int, int] = {}
        """By the id of a tensor that will get a gradient, its bucket."""
        self._missing: Counter[int] = Counter()
        self._hooks: dict[Leaf, Any] = {}
        self._guarded_class = guarded_class(_materialize)
        store.comms.ready = lambda index: not self._missing[index]
        for leaf in self._trained:
            self._hook(leaf)
        store.weights.watch = self._guard
        for position, (bucket, _) in store.homes.items():
            self._guard(position, bucket.layout.transient)
        for leaf in self._trained:
            leaf.parameter.main_grad = self._gradient(leaf)  # type: ignore[attr-defined]

    @contextmanager
    def forward(self) -> Iterator[None]:
        self.close()
        with self._store.running(Pass.FORWARD):
            for index in self._store.comms.pinned:  # compiled code would not trip their guards
                self._materialize(self._store.buckets[index].layout.position)
            yield

    @contextmanager
    def driven(self, last: int | None) -> Iterator[None]:
        """Around passes between which none of the user's code runs, so that it need be shown nothing."""
        before, self.last, self._driven = self.last, last, True
        try:
            yield
        finally:
            self.last, self._driven = before, False

    def watch(self, outputs: Any) -> None:
        """So that the pass begins before the first kernel wants to write a gradient."""
        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(self._begin)

    @contextmanager
    def block(self, block: int) -> Iterator[list[Any]]:
        """Around a block's forward. Backward gathers its weights when it first asks for what was saved."""
        weights = self._store.weights

        def unpack(saved: torch.Tensor) -> torch.Tensor:
            self._begin()
            weights.enter_backward(block, None)
            return saved

        with weights.block(block) as outputs, saved_tensors_hooks(torch.Tensor.detach, unpack):
            yield outputs

    def close(self) -> None:
        """Ends a backward that failed half-way."""
        if self._open is not None and not in_backward():
            stack, self._open = self._open, None
            stack.__exit__(InterruptedError, InterruptedError(), None)

    def reclaim(self) -> None:
        """Takes in what the user's code did to ``.grad``."""
        changed = []
        with no_subclass_dispatch():
            for leaf in self._trained:
                shown, given = self._shown.pop(leaf, None), leaf.parameter.grad
                leaf.parameter.grad = None
                if given is not shown or getattr(shown, "cleared", False):
                    changed.append((leaf, None if given is shown else given))
        if any(given is not None and self._is_sharded(leaf) for leaf, given in changed if leaf in self._used):
            raise MaingradError("this gradient is sharded over the ranks, so it cannot be replaced")
        # A new gradient may be a view of the old one.
        parts = [None if given is None else leaf.addend(given.clone()) for leaf, given in changed]
        if self._used and self._used <= {leaf for leaf, _ in changed}:
            self.clear()
        for (leaf, given), part in zip(changed, parts, strict=True):
            if leaf in self._used and leaf.sink is not None:
                self._store.comms.await_gradients()
                leaf.sink.used = True
                with no_subclass_dispatch():
                    leaf.sink.lend()
                    leaf.local.grad = None
                    leaf.sink.reclaim()
            self._used.discard(leaf)
            if given is not None:
                self._add(leaf, part)

    def show(self) -> None:
        self._store.comms.await_gradients()
        with no_subclass_dispatch():
            for leaf in self._used:
                parameter: Any = leaf.parameter
                parameter.grad = parameter.main_grad = self._shown[leaf] = self._gradient(leaf)

    def clear(self) -> None:
        self._store.gradients.reset()
        self._store.gradients.clear_stale()
        with no_subclass_dispatch():
            for leaf in self._trained:
                leaf.parameter.grad = None
        self._used.clear()
        self._shown.clear()
        self.backwards = 0

    def _hook(self, leaf: Leaf) -> None:
        parameter, wanted = leaf.parameter, leaf.parameter.requires_grad
        parameter.requires_grad_()
        parameter.grad_dtype = torch.float32
        with no_subclass_dispatch():
            leaf.local.grad_dtype = torch.float32
            for tensor in (parameter, leaf.local):
                tensor.register_hook(self._begin)
            leaf.local.register_post_accumulate_grad_hook(partial(self._arrived, leaf))
        self._hooks[leaf] = parameter.register_post_accumulate_grad_hook(partial(self._take, leaf))
        parameter.requires_grad_(wanted)
        leaf.own_hooks = 2

    def _begin(self, _: Any = None) -> None:
        if self._open is not None or not in_backward():
            return
        self.reclaim()
        self._expected.clear()
        with no_subclass_dispatch(), torch.enable_grad():
            reached = [leaf for leaf in self._trained if self._expect(leaf)]
        self._missing = Counter(self._expected.values())
        self.backwards += bool(reached)
        kind = Pass.LAST_BACKWARD if reached and self.backwards == self.last else Pass.BACKWARD
        self._open = ExitStack()
        self._open.enter_context(self._store.running(kind))
        after_backward(self._end)

    def _expect(self, leaf: Leaf) -> bool:
        tensors = [tensor for tensor in (leaf.parameter, leaf.local) if _will_get_gradient(tensor)]
        if leaf.sink is not None:
            self._expected.update({id(tensor): leaf.sink.index for tensor in tensors})
            # Under ``torch.autograd.grad`` the kernels must leave the bucket alone.
            leaf.sink.hooked = id(leaf.local) not in self._expected
        hooks: Any = post_accumulate_hooks(leaf.parameter)
        if next(reversed(hooks)) != self._hooks[leaf].id:
            hooks.move_to_end(self._hooks[leaf].id)  # ours takes the gradient away
        return bool(tensors)

    def _end(self) -> None:
        stack, self._open = self._open, None
        if stack is not None:
            stack.close()
            if not self._driven:
                self.show()

    def _take(self, leaf: Leaf, parameter: torch.Tensor) -> None:
        with no_subclass_dispatch():
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None:
                self._add(leaf, leaf.addend(gradient))
        self._arrived(leaf, parameter)

    def _add(self, leaf: Leaf, part: torch.Tensor | None) -> None:
        self._used.add(leaf)
        if leaf.sink is not None and part is not None:
            leaf.sink.write(lambda target: target.add_(part.detach()))

    def _arrived(self, leaf: Leaf, tensor: torch.Tensor) -> None:
        self._used.add(leaf)
        if (index := self._expected.pop(id(tensor), None)) is not None:
            self._missing[index] -= 1
            if not self._missing[index]:
                self._store.comms.pump()

    def _is_sharded(self, leaf: Leaf) -> bool:
        bucket = None if leaf.sink is None else leaf.sink.bucket
        return bucket is not None and (bucket.grad is None or bucket.sealed)

    def _gradient(self, leaf: Leaf) -> torch.Tensor:
        """This rank's addend, as a view of the bucket. No rank has one of a gradient that is sharded."""
        sink, placements = leaf.sink, summed(leaf.placements)
        if sink is None:
            local = leaf.local.new_zeros(0, dtype=torch.float32)
        elif (
            (bucket := sink.bucket).grad is None
            or bucket.late
            or (bucket.sealed and bucket.peers.sharing.size > 1)
        ):
            return ShardedGradient.like(leaf.parameter)
        elif bucket.sealed:
            return self._placed(leaf, sink.within(bucket.grad), leaf.placements)
        else:
            local = sink.within(bucket.grad)
        if leaf not in self._views:
            self._views[leaf] = self._placed(leaf, local, placements)
        return self._views[leaf]

    @staticmethod
    def _placed(leaf: Leaf, local: torch.Tensor, placements: Any) -> torch.Tensor:
        if leaf.plain and leaf.device_mesh.size() == 1:
            return local.data
        placed: torch.Tensor = marked(wrap(local.data, leaf.device_mesh, placements, leaf.parameter.shape))
        return placed

    def _guard(self, position: int, guarded: bool) -> None:
        leaf = self._leaves[position]
        leaf.materialize = partial(self._materialize, position) if guarded else None
        if not guarded:
            leaf.parameter.__class__ = leaf.usual_class
        else:
            leaf.parameter.__class__ = self._guarded_class if leaf.plain else _Absent

    def _materialize(self, position: int) -> None:
        """Outside a pass too: the ranks run one program, so all that share the weight ask for it."""
        comms, local = self._store.comms, self._leaves[position].local
        if self._leaves[position].materialize is None:
            return
        kind = comms.kind
        if kind is Pass.NOTHING:
            comms.kind = Pass.FORWARD
        comms.wanted.add(index := self._store.buckets.index(self._store.homes[position][0]))
        try:
            type(local).materialize(local)  # type: ignore[attr-defined]
        finally:
            comms.kind = kind
            if index in comms.pinned:  # the next block would release it
                comms.wanted.discard(index)


class _Absent(DistTensor):
    """The class of a placed weight while it is sharded away."""

    __slots__ = ()

    def to_local(self, **options: Any) -> torch.Tensor:
        _materialize(self)
        return self.to_local(**options)

    def redistribute(self, *args: Any, **options: Any) -> DTensor:
        _materialize(self)
        return self.redistribute(*args, **options)


def _materialize(parameter: torch.Tensor) -> None:
    if (leaf := Leaf.of(parameter)) is not None and leaf.materialize is not None:
        leaf.materialize()


def _will_get_gradient(tensor: torch.Tensor) -> bool:
    try:
        return tensor.requires_grad and will_execute(get_gradient_edge(tensor).node)
    except RuntimeError:  # ``torch.autograd.grad`` is asked for it, and will return it
        return False
