"""The seconds of a step. It is a model for ranking layouts, and no measurement."""

import math
from collections.abc import Sequence

from maingrad.planner.hardware import Hardware
from maingrad.planner.memory import RunShape, Stage
from maingrad.planner.traffic import Flow, activation_flows, state_flows

# A pass reads each 16-bit weight twice, and reads and writes its FP32 gradient.
_BYTES_PER_WEIGHT = 12
# The update reads and writes the gradient, the master and two moments, and writes the weight.
_BYTES_PER_UPDATE = 34
# A collective that runs behind compute still takes this share of its time from it.
_CONTENTION = 0.15
# The first gather of a pass and its last reduction have nothing to hide behind.
_COVER = 0.8
# A stage's tensors wait for a note that goes by the hosts.
_HOPS_OF_A_MESSAGE = 10


def step_seconds(
    stages: Sequence[Stage], run: RunShape, idle: float, hardware: Hardware, overlap: bool
) -> float:
    in_every_pass = {"all_gather": run.policy.shard_weights, "reduce_scatter": run.policy.shard_gradients}
    busy = once = 0.0
    for stage in stages:
        compute = _compute(stage, run, hardware)
        waits = sum(_seconds(flow, hardware) for flow in activation_flows(stage, run))
        each = last = 0.0
        for flow in state_flows(stage, run):
            if in_every_pass.get(flow.collective):
                each += _seconds(flow, hardware)
            else:
                last += _seconds(flow, hardware)
        if run.policy.offload_weights:
            fetched = sum(pile.buckets * pile.gathers * pile.shard * pile.itemsize for pile in stage.piles)
            each += fetched / (hardware.host_gb_per_s * 1e9)
        busy = max(
            busy, compute * run.micro_batches + waits + _exposed(each, compute * run.micro_batches * overlap)
        )
        speed = hardware.host_gb_per_s if run.policy.offload_state else hardware.memory_gb_per_s
        updated = sum(pile.buckets * pile.shard for pile in stage.piles if pile.trainable)
        once = max(once, _exposed(last, compute * overlap) + updated * _BYTES_PER_UPDATE / (speed * 1e9))
    return busy / (1 - idle) + once


def _compute(stage: Stage, run: RunShape, hardware: Hardware) -> float:
    """Of one micro-batch."""
    shape = run.shape
    weights = stage.blocks * shape.matrices + stage.last * shape.vocabulary * shape.hidden
    attention = shape.queries * shape.head_width * run.length  # causal, so half of two products
    flops = (4 + 2 * shape.trained) * weights + 6 * attention * stage.blocks
    flops += 2 * (shape.matrices + attention) * stage.recomputed
    return run.tokens * flops / (hardware.tflops * 1e12) + weights * _BYTES_PER_WEIGHT / (
        hardware.memory_gb_per_s * 1e9
    )


def _exposed(seconds: float, cover: float) -> float:
    return seconds - (1 - _CONTENTION) * min(seconds, _COVER * cover)


def _seconds(flow: Flow, hardware: Hardware) -> float:
    speed = hardware.node_gb_per_s
    if flow.ranks * flow.stride > hardware.ranks_per_node:
        # Rings leave a node by the network cards of all the ranks that the group has there.
        ring = flow.collective not in ("send", "all_to_all")
        cards = max(hardware.ranks_per_node // flow.stride, 1) if ring else 1
        speed = min(speed, cards * hardware.network_gb_per_s)
    hops = _HOPS_OF_A_MESSAGE if flow.collective == "send" else math.log2(flow.ranks)
    return flow.sent / (speed * 1e9) + flow.calls * hops * hardware.latency_us * 1e-6
