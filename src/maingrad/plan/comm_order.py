"""The fixed order in which the buckets' collectives run during one pass over the model."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

from maingrad.plan.layout import BucketLayout
from maingrad.plan.policy import ShardPolicy


class Pass(IntEnum):
    """What a rank wants to run next. Where ranks want different things, the highest goes first."""

    NOTHING = 0
    LAST_BACKWARD = 1
    """The backward after which no more gradients come in this step."""
    LAST_WEIGHT_GRADIENTS = 2
    BACKWARD = 3
    WEIGHT_GRADIENTS = 4
    """The second half of a split backward."""
    INPUT_GRADIENTS = 5
    """The first half of a split backward."""
    FORWARD = 6
    ONE_GATHER = 7
    """An all-gather that is not in the communication order."""

    @property
    def last(self) -> bool:
        return self in (Pass.LAST_BACKWARD, Pass.LAST_WEIGHT_GRADIENTS)

    @property
    def backward(self) -> bool:
        return Pass.NOTHING < self < Pass.FORWARD

    @property
    def catches_up(self) -> bool:
        """Whether it only computes the weight gradients that an earlier pass deferred."""
        return self in (Pass.WEIGHT_GRADIENTS, Pass.LAST_WEIGHT_GRADIENTS)

    @property
    def ordinary(self) -> "Pass":
        """The same pass without the final reduction, for when other ranks have more micro-batches."""
        return Pass(self + 2) if self.last else self


class Op(NamedTuple):
    bucket: int
    gather: bool
    """Gather its weights, or else reduce its gradients."""


def comm_order(buckets: Sequence[BucketLayout], policy: ShardPolicy, kind: Pass, chunk: int) -> list[Op]:
    """The collectives of one pass over one pipeline chunk. `buckets` are a rank's own, in forward order."""
    own = [index for index, bucket in enumerate(buckets) if chunk in bucket.like.chunks]
    gathered = [index for index in own if buckets[index].transient and buckets[index].like.block is not None]
    if kind is Pass.FORWARD:
        return [Op(index, gather=True) for index in gathered]

    def reduces_now(bucket: BucketLayout) -> bool:
        # A bucket that several chunks use has no last backward of its own: the step flushes it.
        final = kind.last and len(bucket.like.chunks) == 1
        sharded = policy.of_spec(bucket.like).shard_gradients
        if policy.reproducible and chunk > bucket.like.chunks[0]:  # it is carried to the first that uses it
            return False
        return bucket.like.trainable and kind is not Pass.INPUT_GRADIENTS and (sharded or final)

    if kind.catches_up:
        gathered = []
    waiting = [index for index in own if reduces_now(buckets[index])]
    order = []
    for _, block in groupby(reversed(gathered), key=lambda index: buckets[index].like.block):
        indices = list(block)
        order += [Op(index, gather=True) for index in indices]
        # These gathers are a prefetch: they start while the block above still makes its gradients.
        while waiting and waiting[-1] > indices[0]:
            order.append(Op(waiting.pop(), gather=False))
    return order + [Op(index, gather=False) for index in reversed(waiting)]


def flush_order(buckets: Sequence[BucketLayout]) -> list[int]:
    """The order in which a step finishes the buckets. It matches a last backward's, which a rank may lack."""
    return sorted(range(len(buckets)), key=lambda index: (len(buckets[index].like.chunks) > 1, -index))
