"""Launches the buckets' collectives in the one order that every rank keeps."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from maingrad.comm.group import Group, Work
from maingrad.plan.comm_order import Op, Pass, comm_order, flush_order
from maingrad.plan.policy import ShardPolicy
from maingrad.state.bucket import Bucket

# Each holds a whole bucket of gradients where the policy shards them.
_SCATTERS_IN_FLIGHT = 2
_ARGUMENTS = 2**32


class CommScheduler:
    """A pass over the model has a fixed tape of collectives. Ranks may reach an op at different moments, or
    have no use for it, but each launches the whole tape in order.

    Where passes other than the last communicate, ranks meet on the host before each and agree on it. A rank
    that wanted something else serves that tape with zeros and asks again. So replicas may differ in their
    number of micro-batches, and in the branches that they take.
    """

    def __init__(
        self, buckets: Sequence[Bucket], policy: ShardPolicy, peers: Group, *, overlap: bool
    ) -> None:
        self.kind = Pass.NOTHING
        """The pass that this rank is running for itself."""
        self.wanted: set[int] = set()
        """Transient buckets to gather as soon as the tape allows, and to keep."""
        self.ready: Callable[[int], bool] = lambda index: False
        """Whether a bucket has all of this pass's gradients."""
        self.reducing: Callable[[], AbstractContextManager[None]] = nullcontext
        """Around the reductions that a pass starts, and waits for."""
        self.order: list[Op] = []
        self.pinned = [i for i, b in enumerate(buckets) if b.layout.transient and b.layout.like.block is None]
        """Transient buckets outside the blocks. They are gathered at a step's first pass, and stay."""
        self._buckets, self._policy, self._peers, self._overlap = buckets, policy, peers, overlap
        self._meets = policy.shard_gradients or policy.shard_weights
        self._orders: dict[tuple[Pass, int], list[Op]] = {}
        self._remaining: deque[Op] = deque()
        self._final = False
        self._scatters: deque[Work] = deque()

    @property
    def overlaps(self) -> bool:
        """Whether a reduction runs behind the last backward."""
        return self._overlap and bool(self._order(Pass.LAST_BACKWARD, 0))

    def begin(self, kind: Pass, chunk: int = 0) -> None:
        communicates = self._policy.shard_weights or self._order(kind, chunk)
        self._load(self._meet(kind, chunk) if communicates else kind, chunk)
        self.kind = kind

    def pump(self) -> None:
        """Launches the ops at the head of the tape that are due."""
        while self._remaining:
            index, gather = self._remaining[0]
            if not (index in self.wanted if gather else self.ready(index)):
                return
            self._launch(self._remaining.popleft())

    def fetch(self, index: int) -> None:
        """Gathers a wanted bucket now, whatever stands before it."""
        op = Op(index, gather=True)
        if op in self._remaining:
            while not self._buckets[index].present:
                self._launch(self._remaining.popleft())
        else:
            self._drain()
            self._meet(Pass.ONE_GATHER, index)
            self._launch(op)

    def finish(self) -> None:
        self._drain()
        self.abandon()

    def abandon(self) -> None:
        self.kind = Pass.NOTHING
        self._remaining.clear()

    def settle(self) -> None:
        """Serves the other ranks until none wants another pass."""
        self._meet(Pass.NOTHING, 0)

    def seal(self) -> None:
        """Starts the step's sums that no last backward has started."""
        for index in flush_order([bucket.layout for bucket in self._buckets]):
            bucket = self._buckets[index]
            if bucket.trainable and not bucket.sealed:
                self._queue(bucket, bucket.seal())

    def reduce(self, bucket: Bucket) -> None:
        # A bucket that several chunks use has no last backward of its own.
        self._queue(bucket, bucket.reduce(final=self._final and len(bucket.layout.like.chunks) == 1))

    def await_gradients(self) -> None:
        while self._scatters:
            self._scatters.popleft().wait()
        for bucket in self._buckets:
            bucket.await_sum()

    def gather(self, bucket: Bucket) -> None:
        bucket.gather()
        if not self._overlap:
            bucket.await_weights()

    def _order(self, kind: Pass, chunk: int) -> list[Op]:
        if (kind, chunk) not in self._orders:
            order = comm_order([bucket.layout for bucket in self._buckets], self._policy, kind, chunk)
            self._orders[kind, chunk] = [op for op in order if op.gather or self._has_peers(op.bucket)]
        return self._orders[kind, chunk]

    def _has_peers(self, index: int) -> bool:
        peers = self._buckets[index].peers
        return peers.sharing.size * peers.summing.size > 1

    def _meet(self, kind: Pass, argument: int) -> Pass:
        while self._meets:
            wish = int(self._peers.maximum(torch.tensor([kind * _ARGUMENTS + argument], device="cpu")))
            agreed, other = Pass(wish // _ARGUMENTS), wish % _ARGUMENTS
            if other == argument and agreed in (kind, kind.ordinary):
                return agreed
            if agreed is Pass.ONE_GATHER:
                self._launch(Op(other, gather=True))
            else:
                self._load(agreed, other)
                self._drain()
        return kind

    def _load(self, kind: Pass, chunk: int) -> None:
        for index in self.pinned:
            if not self._buckets[index].present:
                self.gather(self._buckets[index])
        self.order = self._order(kind, chunk)
        self._remaining, self._final = deque(self.order), kind.last

    def _drain(self) -> None:
        while self._remaining:
            self._launch(self._remaining.popleft())

    def _launch(self, op: Op) -> None:
        bucket = self._buckets[op.bucket]
        if not op.gather:
            with self.reducing():
                self.reduce(bucket)
            return
        self.gather(bucket)
        if op.bucket not in self.wanted:
            bucket.release()

    def _queue(self, bucket: Bucket, scatter: Work) -> None:
        self._scatters.append(scatter)
        limit = _SCATTERS_IN_FLIGHT if self._overlap and bucket.peers.sharing.size > 1 else 0
        while len(self._scatters) > limit:
            self._scatters.popleft().wait()
        if not self._overlap:
            bucket.await_sum()
