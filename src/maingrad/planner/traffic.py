"""The collectives of one rank in one step."""

from collections.abc import Iterator
from typing import NamedTuple

from maingrad.kernels.exact import LIMBS
from maingrad.parallel.tensor.partition import key_value_heads
from maingrad.planner.memory import RunShape, Stage

_FP32 = 4
# The loss, the count and the squared norm, in float64.
_LOSS_SUMS, _FP64 = 3, 8
_INT64 = 8


class Flow(NamedTuple):
    collective: str
    payload: float
    """The bytes of all calls' whole buffers, as `comm.group.Traffic` counts them."""
    calls: float
    ranks: int
    stride: int
    """The distance between neighbouring ranks of the group."""
    in_every_pass: bool = False
    """Whether all micro-batches' compute can hide a collective on state, and not only one's."""

    @property
    def sent(self) -> float:
        """The bytes that this rank puts on the wire, by ring algorithms."""
        if self.collective == "send":
            return self.payload
        return self.payload * (self.ranks - 1) / self.ranks * (2 if self.collective == "all_reduce" else 1)


def state_flows(stage: Stage, run: RunShape) -> list[Flow]:
    """The collectives on weights and gradients."""
    values = _LOSS_SUMS + run.shape.mixture.sums
    if run.policy.reproducible:
        values += (LIMBS - 1) * (_LOSS_SUMS + bool(run.shape.mixture.sums))
    flows = [Flow("all_reduce", values * _FP64, 1, run.mesh.size, 1)]
    for group in stage.groups:
        gathers, scatters = group.buckets * group.gathers, group.buckets * group.scatters
        sums, policy = group.buckets * (group.trainable and group.shard > 0), group.policy
        shards, stride = sharing = policy.shards, run.mesh.tp * group.ep
        folds, often = group.buckets * group.folds, policy.shard_gradients and not policy.reproducible
        flows += [
            Flow(
                "all_gather", gathers * group.size * group.itemsize, gathers, *sharing, policy.shard_weights
            ),
            Flow("reduce_scatter", scatters * group.size * _FP32, scatters, *sharing, often),
            Flow("all_to_all", folds * group.size * _FP32, folds, group.folding, stride, in_every_pass=True),
            Flow("all_reduce", sums * group.shard * _FP32, sums, group.holders, stride * shards),
        ]
    return [flow for flow in flows if flow.ranks > 1 and flow.calls]


def activation_flows(stage: Stage, run: RunShape) -> list[Flow]:
    """The collectives of tensor, sequence, context and pipeline parallel."""
    mesh, times = run.mesh, run.micro_batches
    sends = 2 * stage.chunks - stage.first - stage.last
    return [
        Flow(collective, times * calls * size, times * calls, ranks, stride)
        for ranks, stride, parts in (
            (mesh.tp, 1, _tensor(stage, run)),
            (mesh.cp, mesh.tp, _context(stage, run)),
            (
                mesh.pp,
                mesh.size // mesh.pp,
                [("send", sends, run.stream), ("send", bool(stage.carried), stage.carried)],
            ),
        )
        if ranks > 1
        for collective, calls, size in parts
        if calls
    ]


def expert_flows(stage: Stage, run: RunShape) -> list[Flow]:
    """Expert parallel's all-to-alls: of the counts, of the tokens with their routing, and of the results."""
    mixture, ep = run.shape.mixture, run.mesh.ep
    if ep == 1:
        return []
    backwards = run.micro_batches * stage.blocks * mixture.layers
    forwards = backwards + run.micro_batches * sum(n * p.mixture.layers for p, n in stage.recomputed.items())
    tokens = run.stream_tokens * (run.mesh.tp if run.sequence_parallel and mixture.split else 1)
    rows, row = (
        (forwards + backwards) * tokens * mixture.ranks_reached(ep),
        mixture.width * run.stream_itemsize,
    )
    return [
        Flow("all_to_all", size, calls, ep, run.mesh.tp)
        for size, calls in (
            (forwards * ep * 2 * _INT64, forwards),
            (rows * (row + 2 * mixture.chosen * _FP32), 2 * (forwards + backwards)),
            (rows * row, forwards + backwards),
        )
    ]


def all_flows(stage: Stage, run: RunShape) -> list[Flow]:
    return state_flows(stage, run) + activation_flows(stage, run) + expert_flows(stage, run)


_Calls = Iterator[tuple[str, float, float]]
"""For one micro-batch: a collective, how often it is called, and the bytes of one call."""


def _tensor(stage: Stage, run: RunShape) -> _Calls:
    """The partial outputs of a split GEMM are reduced in FP32."""
    shape, tp = run.shape, run.mesh.tp
    regions = shape.regions * stage.blocks
    recomputed = sum(n * part.regions for part, n in stage.recomputed.items())
    layers, width, chosen = stage.blocks * shape.mixture.split, shape.mixture.width, shape.mixture.chosen
    forwards = layers + sum(n * part.mixture.split for part, n in stage.recomputed.items())
    tokens, summed = run.tokens, "all_reduce"
    if run.sequence_parallel:
        tokens, summed = tp * run.stream_tokens, "reduce_scatter"
        elements = tokens * shape.hidden
        yield "all_gather", regions + recomputed + stage.first + stage.last, elements * run.stream_itemsize
        yield "all_gather", 2 * regions, elements * run.itemsize
        yield "all_gather", forwards + layers, tokens * width * run.stream_itemsize
        yield "all_gather", 2 * forwards, tokens * chosen * (_INT64 + run.itemsize) / 2  # the routing
    yield summed, 2 * regions + recomputed, tokens * shape.hidden * _FP32
    yield summed, 2 * layers, tokens * width * _FP32  # a recomputation stops before the experts' sum
    yield summed, layers, tokens * chosen * _FP32
    if shape.splits_vocabulary:
        chunks = stage.last * -(-run.tokens // shape.logit_rows)
        # Every chunk runs the code before the blocks, and with it the embedding's all-reduce.
        yield "all_reduce", stage.chunks, run.rows * run.length * shape.hidden * run.stream_itemsize
        yield "all_gather", chunks, run.tokens / (chunks or 1) * tp * 2 * _FP32
        yield "all_reduce", chunks, run.tokens / (chunks or 1) * shape.hidden * _FP32


def _context(stage: Stage, run: RunShape) -> _Calls:
    shape, cp = run.shape, run.mesh.cp
    head = run.tokens * shape.head_width
    forwards = stage.blocks + sum(n for part, n in stage.recomputed.items() if part.queries)
    passes = forwards + stage.blocks
    if run.gathers_keys:
        yield "all_gather", 2 * forwards, cp * shape.key_values * head * run.itemsize
        yield "reduce_scatter", 2 * stage.blocks, cp * shape.key_values * head * _FP32
        head = run.rows * shape.head_width * 2 * cp * -(-run.tokens // (run.rows * 2 * cp))  # in equal runs
        yield "all_to_all", passes, shape.queries * head * run.stream_itemsize
    else:
        key_values = cp * len(key_value_heads(shape.queries, shape.key_values, cp)[0])
        yield "all_to_all", passes, (shape.queries + 2 * key_values) * head * run.stream_itemsize
    yield "all_to_all", passes, shape.queries * head * run.itemsize
    for collective in ("all_gather", "reduce_scatter"):
        yield collective, stage.last, cp * run.tokens * shape.hidden * run.stream_itemsize
