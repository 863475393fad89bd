"""All-gathers each weight before the model uses it, and under ZeRO 3 frees it afterwards."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.comm.group import Group
from maingrad.compat import is_view, next_sequence_number, no_subclass_dispatch, tree_leaves
from maingrad.errors import MaingradError
from maingrad.plan.comm_order import Pass
from maingrad.state.backward_scan import BackwardGraph, Visit
from maingrad.state.bucket import Bucket
from maingrad.state.comm_scheduler import CommScheduler
from maingrad.state.guards import guarded_class
from maingrad.state.placed import PlacedParameter


class Weights:
    """A block's wrapper gathers its weights and prefetches the next's. A guard gathers for any other use."""

    def __init__(
        self,
        buckets: Sequence[Bucket],
        parameters: Sequence[nn.Parameter],
        placed: Sequence[PlacedParameter],
        comms: CommScheduler,
        block_members: Sequence[Iterable[int]],
        replicas: Group | None,
    ) -> None:
        """`block_members` lists the positions of the parameters within each block. `replicas` is Store's."""
        self._buckets, self._parameters, self._placed, self._comms = buckets, parameters, placed, comms
        self._replicas = replicas
        home = {slot.position: index for index, b in enumerate(buckets) for slot in b.layout.slots}
        self._needs = [sorted({home[at] for at in members if at in home}) for members in block_members]
        self._classes = [guarded_class(partial(self._materialize, index)) for index in range(len(buckets))]
        self._guarded: set[int] = set()
        self._cycling = {i for i, b in enumerate(buckets) if b.layout.transient} - set(comms.pinned)
        self._active: set[int] = set()
        self._ahead: set[int] = set()
        self._sticky: set[int] = set()
        """Buckets used outside their block. Nothing tells when backward needs them, so they stay."""
        self._visits: list[tuple[int, int, int]] = []
        self._order, self._updates = list(range(len(buckets))), 0
        self._turns: dict[int, int] = {}
        """For each bucket, when the first forward first used it."""

    def publish(self) -> None:
        """After the shards have changed: starts the gathers, in the order in which forward needs them."""
        self._visits.clear()
        self._sticky = set()
        self._updates += 1
        if self._updates == 2 and self._replicas is not None:  # the first forward with guards has been seen
            last = len(self._buckets)
            turns = torch.tensor([-self._turns.get(index, last) for index in range(last)], device="cpu")
            self._order.sort(key=(-self._replicas.maximum(turns)).tolist().__getitem__)
        for index in self._order:
            if self._buckets[index].trainable:
                self.publish_one(index)

    def publish_one(self, index: int) -> None:
        if _is_published(self._buckets[index]):
            self._comms.gather(self._buckets[index])
            self._guard(index)

    def expect_published(self) -> None:
        """As right after `publish`, with no new gather: a capture then records where each is needed."""
        for index, bucket in enumerate(self._buckets):
            if bucket.trainable and _is_published(bucket):
                bucket.expect_weights()
                self._guard(index)

    def keep_edits(self) -> None:
        for index, bucket in enumerate(self._buckets):
            if bucket.layout.transient and index not in self._guarded:
                bucket.keep_edits()

    def rest(self) -> None:
        """Frees all that was gathered. Every rank calls it at the same point."""
        self._active, self._ahead, self._comms.wanted = set(), set(), set()
        for index, bucket in enumerate(self._buckets):
            if bucket.layout.transient:
                self._guard(index)
                bucket.release()

    def await_all(self) -> None:
        for index, bucket in enumerate(self._buckets):
            if not bucket.layout.transient:
                self._use(index)

    def begin(self, graph: BackwardGraph | None) -> None:
        """At the start of a pass; a backward pass brings its graph."""
        if self._comms.kind.backward:
            # Saved tensors have no guard, and an evaluation since their forward may have freed these.
            self._hold(set(), set())
            for index in (*self._comms.pinned, *sorted(self._sticky)):
                self._fetch(index)
                self._use(index)
        elif self._placed:  # their compiled code would not trip the guards
            for index in self._comms.pinned:
                self._use(index)
        if not self._cycling:
            return
        if graph is not None:
            for node, block in graph.entries.items():
                node.register_prehook(partial(self.enter_backward, block))
            for node in graph.opaque:
                if node not in graph.entries:
                    node.register_prehook(partial(self.enter_backward, None))
        self._hold(set(), self._following(None))
        self._comms.pump()

    def end(self) -> None:
        if self._cycling:
            self._hold(set(), set())

    @contextmanager
    def block(self, block: int) -> Iterator[list[Any]]:
        """Around a block's forward, whose output goes into the list."""
        recomputing = self._comms.kind.backward
        # A checkpoint may span several blocks, and its backward needs them all.
        self._enter(block, keep=recomputing)
        first = next_sequence_number()
        outputs: list[Any] = []
        yield outputs
        if self._cycling and not recomputing:
            if torch.is_grad_enabled():
                self._visits.append((first, next_sequence_number(), block))
            for index in self._active:
                self._buckets[index].keep_edits()
            self._follow(block, outputs)
            self._hold(set(), self._ahead)

    @contextmanager
    def whole(self) -> Iterator[None]:
        """At the start of a forward pass: gathers every weight once, for many calls of the model."""
        sticky, self._sticky = self._sticky, self._sticky | self._cycling
        try:
            self._hold(set(), set())
            self._comms.drain()
            yield
        finally:
            self._sticky = sticky
            for index in self._cycling - sticky:
                self._guard(index)

    @property
    def cycles(self) -> bool:
        """Whether weights are gathered and freed block by block."""
        return bool(self._cycling)

    def visit_of(self, sequence_number: int) -> Visit:
        at = bisect_right(self._visits, sequence_number, key=lambda visit: visit[0]) - 1
        return (at, self._visits[at][2]) if at >= 0 and sequence_number < self._visits[at][1] else None

    def enter_backward(self, block: int | None, _: Any) -> None:
        if not self._comms.kind.backward:
            return
        if block is None:
            self._hold(set(), self._ahead)
        else:
            self._enter(block, keep=False)

    def _enter(self, block: int, *, keep: bool) -> None:
        needs = self._needs[block]
        if own := self._cycling.intersection(needs):
            self._hold(own | self._active if keep else own, self._following(block))
        for index in reversed(needs) if self._comms.kind.backward else needs:
            self._fetch(index)
        self._comms.pump()
        for index in needs:
            self._use(index)

    def _following(self, block: int | None) -> set[int]:
        """The buckets of the block that is next in the communication order."""
        owners = [
            (self._buckets[op.bucket].layout.like.block, op.bucket) for op in self._comms.order if op.gather
        ]
        order = list(dict.fromkeys(owner for owner, _ in owners))
        start = order.index(block) + 1 if block in order else 0
        return {index for owner, index in owners if owner in order[start : start + 1]}

    def _hold(self, active: set[int], ahead: set[int]) -> None:
        wanted = active | ahead | self._sticky
        for index in self._active - active - self._sticky:
            self._guard(index)
        for index in self._comms.wanted - wanted:
            self._buckets[index].release()
        self._active, self._ahead, self._comms.wanted = active, ahead, wanted

    @property
    def _may_gather(self) -> bool:
        """Outside a pass, only ranks that run one program are sure to ask for the same weight."""
        return self._comms.in_pass() or self._replicas is None

    def _fetch(self, index: int) -> None:
        bucket = self._buckets[index]
        if bucket.layout.transient and not self._may_gather:
            raise MaingradError(
                f"the weight {bucket.layout.like.name} is sharded over the ranks (zero 3), and whole only "
                "while the model is called as model(...) or by the engine. Read engine.full_parameters(), "
                "write with engine.export(folder), or name its module in Strategy(keep_whole=...)"
            )
        if not bucket.present:
            self._comms.fetch(index)

    def _materialize(self, index: int, _: object = None) -> None:
        if index in self._cycling and self._may_gather:
            self._sticky.add(index)
            self._comms.wanted.add(index)
        self._fetch(index)
        self._use(index)

    def _follow(self, block: int, outputs: list[Any]) -> None:
        """A block's output may be a view of its weights, or be differentiated before the forward is over."""
        with no_subclass_dispatch():
            tensors = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
            places = {tensor.untyped_storage().data_ptr() for tensor in tensors if is_view(tensor)}
            for node in {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}:
                node.register_prehook(partial(self._differentiate_early, block))
        self._sticky |= {index for index in self._active if self._buckets[index].weight.data_ptr() in places}

    def _differentiate_early(self, block: int, _: Any) -> None:
        if self._comms.kind is Pass.FORWARD:
            for index in self._needs[block]:
                self._materialize(index)

    def _use(self, index: int) -> None:
        if index in self._guarded:
            if self._comms.kind is Pass.FORWARD:
                self._turns.setdefault(index, len(self._turns))
            self._buckets[index].await_weights()
            self._guarded.remove(index)
            self._set_guards(index, guarded=False)

    def _guard(self, index: int) -> None:
        if index not in self._guarded:
            self._guarded.add(index)
            self._set_guards(index, guarded=True)

    def _set_guards(self, index: int, *, guarded: bool) -> None:
        for slot in self._buckets[index].layout.slots:
            self._parameters[slot.position].__class__ = self._classes[index] if guarded else nn.Parameter
            if self._placed:
                self._placed[slot.position].guard(partial(self._materialize, index) if guarded else None)


def _is_published(bucket: Bucket) -> bool:
    """Whether it stays whole, and is gathered after each update."""
    return not bucket.layout.transient and bucket.peers.sharing.size > 1
