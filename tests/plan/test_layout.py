"""Properties of the pure planning functions."""

import math
from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from maingrad.plan.comm_order import Pass, comm_order, flush_order
from maingrad.plan.layout import ALIGNMENT, plan_layout
from maingrad.plan.mesh import Mesh
from maingrad.plan.policy import ShardPolicy
from maingrad.plan.regions import regions
from maingrad.plan.spec import ParamSpec
from maingrad.strategy import Strategy
from maingrad.transforms.recompute import recomputed_blocks

seeded = settings(derandomize=True, max_examples=60, deadline=None)
shapes = st.lists(st.integers(1, 12), max_size=3).map(tuple)


@st.composite
def jobs(draw):
    drawn = draw(
        st.lists(st.tuples(shapes, st.none() | st.integers(0, 2), st.booleans()), min_size=1, max_size=20)
    )
    specs = [
        ParamSpec(
            f"{at // 4}.{at}.w",
            shape,
            group=group,
            indivisible=whole,
            block=at // 4 or None,
            resident=len(shape) < 2,
        )
        for at, (shape, group, whole) in enumerate(drawn)
    ]
    policy = ShardPolicy.of(Strategy(zero=draw(st.integers(0, 3))), draw(st.integers(1, 5)))
    specs = Mesh(dp=policy.shards).with_ranks(specs, policy.shards)
    return specs, policy, plan_layout(specs, policy, bucket_mb=draw(st.sampled_from([None, 1e-5, 2e-3])))


@seeded
@given(jobs())
def test_every_element_has_one_aligned_place_and_one_owner(job):
    specs, policy, buckets = job
    assert sorted(slot.position for bucket in buckets for slot in bucket.slots) == list(range(len(specs)))
    for bucket in buckets:
        assert all(one.stop <= two.offset for one, two in pairwise(bucket.slots))
        assert not any(at % ALIGNMENT for at in (*bucket.bounds, *(slot.offset for slot in bucket.slots)))
        for slot in bucket.slots:
            spans = [slot.within(bucket.shard(rank))[0] for rank in range(policy.shards)]
            held = [stop - start for start, stop in spans if stop > start]
            assert sum(held) == math.prod(slot.spec.shape)
            assert len(held) == 1 or not slot.spec.indivisible


def test_gate_and_up_stay_side_by_side_in_an_mlp_that_is_too_large_for_one_bucket():
    shapes = {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)}
    specs = [ParamSpec(f"0.mlp.{name}.weight", shape, block=0) for name, shape in shapes.items()]
    (gate, up), (down,) = (bucket.slots for bucket in plan_layout(specs, ShardPolicy(), bucket_mb=256))
    assert gate.stop == up.offset and down.position == 2


@seeded
@given(jobs())
def test_a_last_backward_reduces_each_bucket_once_in_the_order_of_a_flush(job):
    _, policy, buckets = job
    order = comm_order(buckets, policy, Pass.LAST_BACKWARD, 0)
    assert [op.bucket for op in order if not op.gather] == [
        i for i in flush_order(buckets) if buckets[i].like.trainable
    ]
    assert [op for op in order if op.gather] == comm_order(buckets, policy, Pass.FORWARD, 0)[::-1]
    assert comm_order(buckets, policy, Pass.BACKWARD, 0) == (order if policy.shard_gradients else [])


@seeded
@given(
    st.lists(st.tuples(st.integers(20, 60), st.integers(20, 60)), min_size=1, max_size=40), st.integers(2, 5)
)
def test_owners_of_whole_matrices_differ_by_at_most_one_matrix(matrices, ranks):
    specs = [ParamSpec(str(at), shape, indivisible=True) for at, shape in enumerate(matrices)]
    loads = [0] * ranks
    for bucket in plan_layout(Mesh(dp=ranks).with_ranks(specs, ranks), ShardPolicy(ranks), bucket_mb=0.02):
        for rank in range(ranks):
            loads[rank] += sum(slot.within(bucket.shard(rank))[0][1] for slot in bucket.slots)
    assert max(loads) - min(loads) <= max(map(math.prod, matrices))


@seeded
@given(shapes, st.data())
def test_regions_are_the_flat_range(shape, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, whole.numel())] * 2)))
    flat = torch.full((stop - start,), -1)
    for region in regions(ParamSpec("w", shape), 0, (start, stop)):
        region.view(flat).copy_(whole[region.index])
    assert flat.tolist() == list(range(start, stop))


@seeded
@given(st.integers(1, 99), st.integers(0, 100))
def test_a_fraction_of_the_blocks_is_recomputed(blocks, percent):
    chosen = recomputed_blocks(blocks, percent / 100)
    assert chosen <= set(range(blocks)) and len(chosen) == -(-blocks * percent // 100)
