"""The seconds of a step. It is a model for ranking layouts, and no measurement."""

import math
from collections.abc import Sequence

from maingrad.planner.hardware import Hardware
from maingrad.planner.memory import RunShape, Stage, stage_activations
from maingrad.planner.traffic import Flow, activation_flows, expert_flows, state_flows

# A pass reads each 16-bit weight twice, and reads and writes its FP32 gradient.
_BYTES_PER_WEIGHT = 12
# The update reads and writes the gradient, the master and two moments, and writes the weight.
_BYTES_PER_UPDATE = 34
# A collective that overlaps compute still slows it by this share of the collective's time.
_CONTENTION = 0.15
# The first gather of a pass and its last reduction overlap nothing.
_OVERLAPPED = 0.8
# A send between stages first waits for its metadata, which goes through the hosts, as ep's counts do.
_HOPS_OF_A_MESSAGE = 10
# A grouped GEMM pads each expert's tokens to tiles of 128: by half a tile, on average.
_PADDED_ROWS = 64
# How often a pass reads or writes a token for each of its experts, to sort, multiply and sum the rows. It is
# fitted to NeMo Automodel's published 12,040 tokens/s a GPU for Qwen3-30B-A3B on 8 H100s.
_ROW_MOVES = 4


def step_seconds(
    stages: Sequence[Stage], run: RunShape, idle: float, hardware: Hardware, overlap: bool
) -> float:
    busy = once = 0.0
    for stage in stages:
        compute = _compute(stage, run, hardware)
        if stage.offloads:  # a pass takes as long as its copies, and forward is a third of the compute
            copies = stage_activations(stage, run) / (hardware.host_link_gb_per_s * 1e9)
            compute = max(compute / 3, copies) + max(compute * 2 / 3, copies) + _CONTENTION * copies
        waits = sum(_seconds(flow, hardware) for flow in activation_flows(stage, run))
        waits += _expert_waits(stage, run, hardware)
        per_pass = per_step = 0.0
        for flow in state_flows(stage, run):
            if flow.in_every_pass:
                per_pass += _seconds(flow, hardware)
            else:
                per_step += _seconds(flow, hardware)
        if run.policy.offload_weights:
            fetched = sum(one.buckets * one.gathers * one.shard * one.itemsize for one in stage.groups)
            per_pass += fetched / (hardware.host_gb_per_s * 1e9)
        computing = compute * run.micro_batches
        busy = max(busy, computing + waits + _exposed(per_pass, computing * overlap))
        speed = hardware.host_gb_per_s if run.policy.offload_state else hardware.memory_gb_per_s
        if run.policy.offload_state and run.policy.reproducible:  # the state visits the device
            speed = hardware.host_link_gb_per_s
        updated = sum(group.buckets * group.shard for group in stage.groups if group.trainable)
        once = max(once, _exposed(per_step, compute * overlap) + updated * _BYTES_PER_UPDATE / (speed * 1e9))
    return busy / (1 - idle) + once


def _compute(stage: Stage, run: RunShape, hardware: Hardware) -> float:
    """Of one micro-batch."""
    shape = run.shape
    weights = stage.blocks * shape.matrices + stage.last * shape.vocabulary * shape.hidden
    attention = shape.queries * shape.head_width * run.length  # causal, so half of two GEMMs
    flops = (4 + 2 * shape.trained) * weights + 6 * attention * stage.blocks
    for part, count in stage.recomputed.items():
        flops += 2 * (part.matrices + attention * bool(part.queries)) * count
    reading = weights * _BYTES_PER_WEIGHT / (hardware.memory_gb_per_s * 1e9)
    return run.tokens * flops / (hardware.tflops * 1e12) + reading + _expert_overhead(stage, run, hardware)


def _expert_overhead(stage: Stage, run: RunShape, hardware: Hardware) -> float:
    """What routed experts cost a micro-batch beyond dense layers of the same FLOPs."""
    if not (mixture := run.shape.mixture).chosen:
        return 0
    # A rank has 1/ep of the experts, and each of them gets this share of the tokens of ep ranks.
    share = mixture.chosen / mixture.experts * run.mesh.ep
    products = (2 + run.shape.trained) * stage.blocks * mixture.matrices
    passes = 3 * stage.blocks * mixture.layers
    for part, count in stage.recomputed.items():
        products, passes = products + count * part.mixture.matrices, passes + count * part.mixture.layers
    padding = 2 * products * _PADDED_ROWS / share
    weights = stage.blocks * mixture.matrices * (1 / share - 1) * _BYTES_PER_WEIGHT
    rows = passes * _ROW_MOVES * run.tokens * mixture.chosen * mixture.width * run.itemsize
    return padding / (hardware.tflops * 1e12) + (weights + rows) / (hardware.memory_gb_per_s * 1e9)


def _expert_waits(stage: Stage, run: RunShape, hardware: Hardware) -> float:
    """Of a step. The host waits for the counts, and only shared experts run behind the dispatch."""
    if not (flows := expert_flows(stage, run)):
        return 0
    counts, dispatch, combine = (_seconds(flow, hardware) for flow in flows)
    host = flows[0].calls * _HOPS_OF_A_MESSAGE * hardware.latency_us * 1e-6
    flops = (4 + 2 * run.shape.trained) * stage.blocks * run.shape.mixture.shared * run.tokens
    return host + counts + _exposed(dispatch, run.micro_batches * flops / (hardware.tflops * 1e12)) + combine


def _exposed(seconds: float, compute: float) -> float:
    return seconds - (1 - _CONTENTION) * min(seconds, _OVERLAPPED * compute)


def _seconds(flow: Flow, hardware: Hardware) -> float:
    speed = hardware.node_gb_per_s
    if flow.ranks * flow.stride > hardware.ranks_per_node:
        # Rings leave a node by the network cards of all the ranks that the group has there. Of an
        # all-to-all, only the parts for other nodes take the rank's card.
        here = max(hardware.ranks_per_node // flow.stride, 1)
        gains = {"send": 1, "all_to_all": (flow.ranks - 1) / max(flow.ranks - here, 1)}
        speed = min(speed, gains.get(flow.collective, here) * hardware.network_gb_per_s)
    hops = _HOPS_OF_A_MESSAGE if flow.collective == "send" else math.log2(flow.ranks)
    return flow.sent / (speed * 1e9) + flow.calls * hops * hardware.latency_us * 1e-6
