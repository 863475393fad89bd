"""The memory of one rank. State follows exactly from its buckets; activations are a model of a decoder."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maingrad.plan.mesh import Mesh
from maingrad.plan.policy import ShardPolicy

_FP32 = 4
_COMPACT_BITS = 17
# One bucket accumulates gradients while two more are being reduce-scattered.
_COLLECTORS = 3


class Mixture(NamedTuple):
    """The routed experts of a `Shape`. The router is taken to choose all of them equally often."""

    chosen: int = 0
    """For each token, of all `experts`."""
    experts: int = 1
    layers: float = 0
    """A mean block of a model with dense layers has less than one."""
    split: float = 0
    """The layers whose experts tp splits."""
    width: int = 0
    """Of the tokens that the experts take."""
    copies: int = 0
    """The rows of that width that a layer keeps of each token."""
    matrices: float = 0
    """The experts' part of the shape's."""
    shared: float = 0
    """The same for the shared experts."""
    sums: int = 0
    """The whole model's loads and its balancing loss, which are all-reduced with the loss."""

    @property
    def kept(self) -> float:
        return self.layers * self.copies * self.width

    def ranks_reached(self, ep: int) -> float:
        """How many of the ep ranks have at least one of a token's experts, on average."""
        elsewhere = math.comb(self.experts - self.experts // ep, self.chosen)
        return ep * (1 - elsewhere / math.comb(self.experts, self.chosen))


@dataclass(frozen=True)
class Shape:
    """A decoder as one tensor-parallel rank has it. Counts are of elements, and for one block."""

    hidden: int
    queries: int
    key_values: int
    """Heads, as is `queries`."""
    head_width: int
    matrices: int
    """The weights that a token is multiplied with."""
    gated: bool
    norms: int
    head_norms: bool
    """Whether queries and keys have norms of their own, as Qwen3's do."""
    regions: float
    """The parts that tp splits, each ending in an all-reduce."""
    vocabulary: int
    splits_vocabulary: bool
    logit_rows: int
    """The tokens whose logits exist at once."""
    keeps_scores: bool
    """Whether attention is the eager kind, which keeps length x length scores."""
    trained: float
    """The share of the weights."""
    mixture: Mixture


class BucketGroup(NamedTuple):
    """`buckets` buckets that are alike, with the sizes of one."""

    size: int
    shard: int
    moments: int
    itemsize: int
    trainable: bool
    transient: bool
    in_block: bool
    holders: int
    """The ranks of the job that hold this shard."""
    gathers: int
    scatters: int
    """Reduce-scatters per step, as `gathers` is all-gathers."""
    policy: ShardPolicy
    ep: int
    """1, unless they hold experts that ep splits."""
    buckets: int = 1
    folds: int = 0
    """Under `reproducible`, all-to-alls per step. A reduce-scatter then only moves the sums to the shards."""
    folding: int = 1
    """The ranks of those all-to-alls."""


class Stage(NamedTuple):
    """What a rank of one pipeline stage holds."""

    groups: Sequence[BucketGroup]
    blocks: float
    recomputed: Mapping[Shape, float]
    """How many blocks, and parts of blocks, of each shape."""
    chunks: int
    first: bool
    last: bool
    in_flight: float
    """The most micro-batches whose activations it keeps at once."""
    gathered: int
    """The bytes of the largest block's transient buckets."""
    deferred: float = 0
    """The most micro-batches that wait for their weight gradients at once."""
    offloads: bool = False
    """Whether the blocks' activations wait on the host."""
    carried: int = 0
    """Under `reproducible`, the bytes of shared weights' gradients that it sends back for a micro-batch."""
    aside: int = 0
    """The most bytes of gradients that wait outside the buckets: those, and a split backward's head's."""


class RunShape(NamedTuple):
    """What all stages of a layout share."""

    shape: Shape
    mesh: Mesh
    policy: ShardPolicy
    sequence_parallel: bool
    compiled: bool
    itemsize: int
    stream_itemsize: int
    """Of the residual stream, which is FP32 under autocast."""
    length: int
    rows: int
    micro_batches: int
    """Of the replica that has most."""

    @property
    def tokens(self) -> int:
        """Of a micro-batch, on one context-parallel rank."""
        return self.rows * -(-self.length // self.mesh.cp)

    @property
    def gathers_keys(self) -> bool:
        return self.shape.queries % self.mesh.cp != 0

    @property
    def stream_tokens(self) -> int:
        """Those between the blocks."""
        return self.rows * -(-self.tokens // self.rows // (self.mesh.tp if self.sequence_parallel else 1))

    @property
    def stream(self) -> int:
        """The bytes of a block's input."""
        return self.stream_tokens * self.shape.hidden * self.stream_itemsize


class Memory(NamedTuple):
    """Bytes at a rank's peak."""

    weights: int
    gradients: int
    optimizer: int
    """Masters and moments."""
    activations: int
    buffers: int
    """Gathered weights, gradients on their way into the shards, and the temporaries of backward."""
    host: int
    """What offload keeps off the device. It is no part of the total."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


def state_memory(stage: Stage) -> Memory:
    weights = gradients = optimizer = host = 0
    buffers = stage.aside + 2 * stage.gathered  # the block that runs, and the one that is prefetched
    collectors, arriving = [], []
    for group in stage.groups:
        policy = group.policy
        if not group.transient:
            weights += group.buckets * group.size * group.itemsize
        elif policy.offload_weights:
            host += group.buckets * group.shard * group.itemsize
        else:
            weights += group.buckets * group.shard * group.itemsize
        if group.transient and not group.in_block:
            buffers += group.buckets * group.size * group.itemsize
        if not group.trainable:
            continue
        gradients += group.buckets * (group.shard if policy.shard_gradients else group.size) * _FP32
        collectors += [group.size * _FP32] * min(group.buckets, _COLLECTORS) * policy.shard_gradients
        if policy.reproducible:
            gradients += group.buckets * group.scatters * (group.size // group.folding) * _FP32
            arriving += [group.size * _FP32] * min(group.buckets, _COLLECTORS) * (group.folding > 1)
        if policy.offload_state:
            host += group.buckets * (group.shard + group.moments) * _FP32
        else:
            masters = group.shard * _COMPACT_BITS // 8 if policy.compact_masters else group.shard * _FP32
            optimizer += group.buckets * (masters * (group.itemsize != _FP32) + group.moments * _FP32)
    waits = any(group.folding * group.policy.shards > 1 for group in stage.groups)  # for another rank
    buffers += sum(sorted(collectors)[-_COLLECTORS if waits else -1 :]) + sum(
        sorted(arriving)[1 - _COLLECTORS :]
    )
    return Memory(weights, gradients, optimizer, 0, buffers, host)


def block_activations(run: RunShape) -> int:
    """What one block keeps of one micro-batch for backward.

    Each matrix has `hidden` on one side, and a block keeps about one tensor as wide as its other side.
    Uncompiled, it also keeps its gate's result, and its norms' steps in FP32.
    """
    shape = run.shape
    inner = shape.matrices / shape.hidden
    if shape.gated and not run.compiled:
        inner += (inner - 2 * (shape.queries + shape.key_values) * shape.head_width) / 3
    inner += run.gathers_keys * (run.mesh.cp - 1) * 2 * shape.key_values * shape.head_width
    inner += shape.mixture.kept
    per_norm = run.itemsize + run.stream_itemsize + (0 if run.compiled else _FP32)
    scores = shape.keeps_scores * shape.queries * run.length * (_FP32 + run.itemsize % _FP32)
    normed = shape.head_norms * (shape.queries + shape.key_values) * shape.head_width
    inside = (inner + normed) * run.itemsize + scores + (shape.queries + normed * (not run.compiled)) * _FP32
    return int(run.tokens * inside + run.stream_tokens * shape.norms * shape.hidden * per_norm)


def stage_activations(stage: Stage, run: RunShape) -> float:
    """What the blocks keep of one micro-batch. A recomputed part's input counts as its norm's output."""
    spared = sum(n * block_activations(run._replace(shape=part)) for part, n in stage.recomputed.items())
    return stage.blocks * block_activations(run) - spared + stage.recomputed.get(run.shape, 0) * run.stream


def with_activations(state: Memory, stage: Stage, run: RunShape) -> Memory:
    shape, block, stream = run.shape, block_activations(run), run.stream
    usual = stage_activations(stage, run) / stage.blocks
    kept = stage.in_flight * stage.blocks * usual
    # Backward makes the gradients of a block's widest tensors before it frees any, about half a block's.
    again = max((block_activations(run._replace(shape=part)) for part in stage.recomputed), default=0)
    temporary, host = block / 2 + again, 0.0
    if stage.offloads:
        share = stage.recomputed.get(shape, 0) / stage.blocks
        larger = (usual - share * stream) / (1 - share) if share < 1 else usual
        # Backward has the running block's and the next's. In a pipeline, the latest block's stay too.
        temporary += stream if share else usual
        kept, host = larger * (1 + (stage.in_flight > 1)), kept - larger
    # Deferred weight-gradient GEMMs keep both of their operands, even if those were recomputed or offloaded.
    repeated = sum(n * part.matrices / shape.matrices for part, n in stage.recomputed.items())
    operands = (
        run.tokens * (shape.matrices / shape.hidden + 4 * shape.hidden + shape.mixture.kept) * run.itemsize
    )
    waiting = stage.deferred * (stage.blocks if stage.offloads else repeated)
    kept += max(waiting - 1, 0) * operands  # one is among the temporaries
    whole = run.rows * run.length * shape.hidden * run.itemsize
    if stage.last:
        kept += (final := 2 * stream + whole)  # freed before backward reaches the blocks
        chunks = min(run.tokens, 2 * shape.logit_rows)  # one is freed only once the next exists
        temporary = max(temporary - final, chunks * shape.vocabulary * run.itemsize + whole)
    buffers, host = state.buffers + int(temporary), state.host + int(host)
    return state._replace(activations=int(kept), buffers=buffers, host=host)
