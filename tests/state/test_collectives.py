"""Hangs and races, and what a step sends."""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import zoo
from ranks import on_ranks, run_ranks
from reference import REGRESSION, Case, assert_close
from spawns import each, on
from torch import nn
from zoo import Unruly, named

from maingrad import Engine, MaingradError, Strategy
from maingrad.comm.group import Group

STAGES = (0, 1, 2, 3)


@on_ranks(3)
def test_overlap_changes_no_bit():
    starts, delays = Group._starts, random.Random(dist.get_rank())

    def slowly(*arguments):
        time.sleep(delays.random() / 500)
        return starts(*arguments)

    Group._starts = slowly
    for stage in STAGES:
        weights = []
        for overlap in (True, False):
            case = replace(REGRESSION, model=partial(Unruly, "reversed"))
            engine = case.using(precision="bf16", zero=stage, overlap=overlap, bucket_mb=1e-4).engine()
            for step in range(2):
                engine.train_step(case.share(engine, step))
            weights.append(engine.full_parameters())
        assert_close(*weights, 0)


class Branching(nn.Module):
    """The size of a micro-batch chooses its layers; the last layer is never chosen."""

    def __init__(self):
        super().__init__()
        self.first, *layers, self.last = zoo.mlp(depth=4)
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        x = self.first(x)
        for index in {4: (0, 1), 2: (2,), 5: (1,), 3: (2, 1), 6: ()}[len(x)]:
            x = self.layers[index](x)
        return self.last(x)


def branches(step):
    # Layer 0 is used by one rank's first micro-batch, and in the second step not at all.
    return zoo.vector_batches(step, sizes=(2, 5, 3) if step == 1 else (4, 2, 5, 3, 6))


def sgd_with_momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def branching(world):
    case = replace(REGRESSION, model=Branching, batches=branches, steps=3)
    momentum = replace(case, optimizer=sgd_with_momentum)
    return on(world, *(c.using(zero=stage, bucket_mb=0.001) for stage in STAGES for c in (case, momentum)))


@each(*map(branching, (2, 3)))
def test_ranks_use_different_parameters(scenario):
    scenario.check()


ONE_BATCH = replace(REGRESSION, batches=partial(zoo.vector_batches, sizes=(3,)))


@each(on(3, *(ONE_BATCH.using(zero=stage, bucket_mb=0.001) for stage in STAGES)))
def test_a_replica_without_micro_batches(scenario):
    scenario.check()


@on_ranks(2)
def test_ranks_that_differ_are_named_and_weights_come_from_rank_0():
    rank = dist.get_rank()

    def start(model=None, lr=0.1, strategy=None):
        model = model or zoo.mlp()
        return Engine(model, torch.optim.SGD(model.parameters(), lr=lr), strategy, device="cpu")

    for arguments, message in [
        ({"model": zoo.mlp(width=12 + rank)}, r"0\.weight.*\[12, 6\].*rank 1.*0\.weight.*\[13, 6\]"),
        ({"strategy": Strategy(zero=rank)}, r"Strategy\.zero = 0.*rank 1.*Strategy\.zero = 1"),
        ({"lr": 0.1 * (1 + rank)}, r"lr = 0\.1.*rank 1.*lr = 0\.2"),
    ]:
        with pytest.raises(MaingradError, match=message):
            start(**arguments)

    model = zoo.mlp()
    model.register_buffer("table", torch.full((2,), rank))
    model[0].weight.data += rank
    assert_close(start(model, strategy=Strategy(zero=1)).full_parameters(), named(zoo.mlp()), 0)
    assert model.table.tolist() == [0, 0]


HASHED = """
import sys, torch, torch.distributed as dist, maingrad
from torch import nn
rank = int(sys.argv[2])
dist.init_process_group("gloo", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
results = []
for order in (sorted, set):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(9, 9) for _ in range(6)))
    optimizer = torch.optim.AdamW([model.get_parameter(name) for name in order(model.state_dict())])
    strategy = maingrad.Strategy(zero=3, bucket_mb=1e-4)
    engine = maingrad.Engine(model, optimizer, strategy, loss_fn=lambda y, _: (y.sum(), 1), device="cpu")
    engine.train_step([(torch.full((9,), rank + 1.0), None)])
    results.append([value.tolist() for value in engine.full_parameters().values()])
assert results[0] == results[1]
engine = maingrad.Engine(model := nn.Linear(999, 999), torch.optim.AdamW(model.parameters()),
                         maingrad.Strategy(zero=1), loss_fn=lambda y, _: (y.sum(), 1), device="cpu")
with torch.profiler.profile():  # which must survive messages that are still in flight when it stops
    engine.train_step([(torch.ones(999), None)])
engine.train_step([(torch.ones(999), None)])  # and leave while the weights are being gathered
"""


@pytest.mark.slow
def test_the_hash_seed_changes_nothing(tmp_path):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", HASHED, tmp_path / "store", str(rank)],
            env=os.environ
            | {"PYTHONHASHSEED": str(rank + 1), "OMP_NUM_THREADS": "1", "MALLOC_PERTURB_": "165"},
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def _traffic(stage, micro_batches):
    """Counts at torch's own door, apart from the engine's bookkeeping."""
    sent, calls, moments = Counter(), Counter(), []

    def counted(name):
        original = getattr(dist, name)

        def call(tensor, *arguments, **keywords):
            if tensor.dtype in (torch.float32, torch.bfloat16):
                sent[name, tensor.dtype] += tensor.nbytes
                calls[name] += 1
                moments.append((len(forwards), torch._C._current_graph_task_id() >= 0))
            return original(tensor, *arguments, **keywords)

        return call

    engine, forwards = Case().using(precision="bf16", zero=stage, bucket_mb=0.02).engine(), []
    engine.model.register_forward_pre_hook(lambda *_: forwards.append(1))
    originals = dist.all_reduce, dist.isend
    dist.all_reduce, dist.isend = counted("all_reduce"), counted("isend")
    engine.train_step(zoo.token_batches(0, lengths=(5,) * micro_batches))
    dist.all_reduce, dist.isend = originals
    buckets = engine._store.buckets
    return sent, calls, moments, len(buckets), sum(bucket.layout.size for bucket in buckets)


def _all_traffic():
    return {(stage, count): _traffic(stage, count) for stage in (0, 1) for count in (1, 4)}


def test_stages_0_and_1_communicate_once_behind_the_last_backward():
    parameters = sum(parameter.numel() for parameter in zoo.causal_lm().parameters())
    for (stage, count), (sent, calls, moments, buckets, size) in run_ranks(2, _all_traffic)[0].items():
        assert parameters <= size < 1.03 * parameters
        if stage == 0:
            assert (sent, calls) == ({("all_reduce", torch.float32): 4 * size}, {"all_reduce": buckets})
        else:  # each of two ranks sends half of 4 + 2 bytes for each parameter
            assert sent == {("isend", torch.float32): 2 * size, ("isend", torch.bfloat16): size}
            assert calls == {"isend": 2 * buckets}
        assert moments[:buckets] == [(count, True)] * buckets


def _whole_at_once(stage):
    model = zoo.causal_lm(num_hidden_layers=8)
    engine = Engine(model, zoo.adamw(model), Strategy(zero=stage, bucket_mb=0.04), device="cpu")
    buckets, weights, gradients = engine._store.buckets, [], []

    def look(*_):
        weights.append(
            len({b.layout.like.block for b in buckets if b.present and b.layout.transient} - {None})
        )
        gradients.append(sum(bucket.open is not None for bucket in buckets))

    for layer in model.model.layers:
        layer.mlp.register_forward_hook(look)
        layer.mlp.register_full_backward_hook(look)
    engine.train_step(zoo.token_batches(0))
    return max(weights), max(gradients), len(buckets), sum(bucket.open is not None for bucket in buckets)


def test_stages_2_and_3_hold_few_whole_buckets():
    for stage, blocks in ((2, 0), (3, 2)):
        weights, gradients, buckets, left = run_ranks(2, _whole_at_once, stage)[0]
        assert (weights, left) == (blocks, 0) and gradients <= 3 and buckets >= 8
