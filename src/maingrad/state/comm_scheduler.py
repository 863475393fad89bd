"""Launches the buckets' collectives in the one order that every rank keeps."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence

import torch

from maingrad.comm.group import Group, Work
from maingrad.comm.phases import Phases
from maingrad.errors import MaingradError
from maingrad.plan.comm_order import Op, Pass, comm_order, flush_order
from maingrad.plan.policy import ShardPolicy
from maingrad.state.bucket import Bucket

# From ZeRO 2 on, each reduce-scatter in flight keeps a whole bucket of gradients allocated.
_SCATTERS_IN_FLIGHT = 2
_ARGUMENTS = 2**32
_OUT_OF_STEP = (
    "under ep, replicas need each other's experts, so all must call the model, backward and accumulate "
    "equally often. Where their numbers of micro-batches differ, give the whole list to engine.train_step "
    "or engine.accumulate; to generate, pass synced_gpus=True"
)


class CommScheduler:
    """Each pass over the model has a fixed order of collectives. Ranks may reach one at different moments, or
    have no use for it, but every rank launches them all, in that order.

    Where passes other than the last communicate, ranks agree on each pass beforehand, on the host. A rank
    that wanted another joins that pass's collectives with zero gradients, and asks again. So replicas may
    differ in their number of micro-batches, and in the branches that they take.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        policy: ShardPolicy,
        peers: Group,
        phases: Phases,
        *,
        overlap: bool,
        lockstep: bool = False,
    ) -> None:
        """`peers` are the ranks that must agree on each pass. In `lockstep` each must want it itself."""
        self.kind = Pass.NOTHING
        """The pass that this rank is running for itself."""
        self.wanted: set[int] = set()
        """Transient buckets to gather as soon as the order allows, and to keep."""
        self._missing: Counter[int] = Counter()
        self._phases = phases
        self.order: list[Op] = []
        self.pinned = [i for i, b in enumerate(buckets) if b.layout.transient and b.layout.like.block is None]
        """Transient buckets outside the blocks. They are gathered at a step's first pass, and stay."""
        self._buckets, self.policy, self._peers, self._overlap = buckets, policy, peers, overlap
        self._lockstep = lockstep
        self._meets = policy.shard_gradients or policy.shard_weights or lockstep
        self._orders: dict[tuple[Pass, int], list[Op]] = {}
        self._remaining: deque[Op] = deque()
        self._final = False
        self._scatters: deque[Work] = deque()

    @property
    def overlaps(self) -> bool:
        """Whether a reduction overlaps the last backward."""
        return self._overlap and bool(self._order(Pass.LAST_BACKWARD, 0))

    def in_pass(self) -> bool:
        return self.kind is not Pass.NOTHING

    def begin(self, kind: Pass, chunk: int = 0) -> None:
        communicates = self.policy.shard_weights or self._lockstep or self._order(kind, chunk)
        self._load(self._meet(kind, chunk) if communicates else kind, chunk)
        self.kind = kind

    def expect(self, gradients: Iterable[int]) -> None:
        """The bucket of each gradient that this pass will bring. A bucket is reduced once it has them all."""
        self._missing = Counter(gradients)

    def arrived(self, index: int) -> None:
        self._missing[index] -= 1
        if not self._missing[index]:
            self.pump()

    def pump(self) -> None:
        """Launches the next collectives of the order, as far as they are due."""
        while self._remaining:
            index, gather = self._remaining[0]
            if not (index in self.wanted if gather else not self._missing[index]):
                return
            self._launch(self._remaining.popleft())

    def fetch(self, index: int) -> None:
        """Gathers a wanted bucket now, after whatever comes before it in the order."""
        op = Op(index, gather=True)
        if op in self._remaining:
            while not self._buckets[index].present:
                self._launch(self._remaining.popleft())
        else:
            self.drain()
            self._meet(Pass.ONE_GATHER, index)
            self._launch(op)

    def abandon(self) -> None:
        self.kind = Pass.NOTHING
        self._remaining.clear()

    def settle(self) -> None:
        """Joins the other ranks' collectives until none wants another pass."""
        self._meet(Pass.NOTHING, 0)

    def align(self) -> None:
        """In lockstep, raises unless every replica is about to run a list of micro-batches."""
        if self._lockstep:
            self._meet(Pass.NOTHING, 1)

    def seal(self) -> None:
        """Starts the step's reductions that no last backward has started."""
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
            order = comm_order([bucket.layout for bucket in self._buckets], self.policy, kind, chunk)
            self._orders[kind, chunk] = [op for op in order if op.gather or self._reduces(op.bucket)]
        return self._orders[kind, chunk]

    def _reduces(self, index: int) -> bool:
        peers = self._buckets[index].peers
        return peers.sharing.size * peers.summing.size > 1 or self.policy.reproducible

    def _meet(self, kind: Pass, argument: int) -> Pass:
        while self._meets:
            ordinary = kind.ordinary * _ARGUMENTS + argument
            wishes = torch.tensor([kind * _ARGUMENTS + argument, ordinary, -ordinary], device="cpu")
            wish, highest, negated = self._peers.maximum(wishes).tolist()
            if self._lockstep and highest != -negated:
                raise MaingradError(_OUT_OF_STEP)
            agreed, other = Pass(wish // _ARGUMENTS), wish % _ARGUMENTS
            if other == argument and agreed in (kind, kind.ordinary):
                return agreed
            if agreed is Pass.ONE_GATHER:
                self._launch(Op(other, gather=True))
            else:
                self._load(agreed, other)
                self.drain()
        return kind

    def _load(self, kind: Pass, chunk: int) -> None:
        for index in self.pinned:
            if not self._buckets[index].present:
                self.gather(self._buckets[index])
        self.order = self._order(kind, chunk)
        self._remaining, self._final = deque(self.order), kind.last

    def drain(self) -> None:
        while self._remaining:
            self._launch(self._remaining.popleft())

    def _launch(self, op: Op) -> None:
        bucket = self._buckets[op.bucket]
        if not op.gather:
            with self._phases("reduction"):
                self.reduce(bucket)
            return
        self.gather(bucket)
        if op.bucket not in self.wanted and op.bucket not in self.pinned:
            bucket.release()

    def _queue(self, bucket: Bucket, scatter: Work) -> None:
        self._scatters.append(scatter)
        limit = _SCATTERS_IN_FLIGHT if self._overlap and bucket.reducing_ranks > 1 else 0
        while len(self._scatters) > limit:
            self._scatters.popleft().wait()
        if not self._overlap:
            bucket.await_sum()
