"""The layouts over NCCL ranks that share one GPU. Only there does the order of streams show.

In fp32 the reference is plain PyTorch on the CPU, and in 16 bits one process on the GPU.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import Case, assert_matches, record_all
from spawns import each, on
from zoo import muon_and_adamw

pytestmark = pytest.mark.gpu

CASE = Case(
    {"bucket_mb": 0.01},
    partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=4),
    partial(zoo.token_batches, lengths=(9, 5, 12)),
    device="cuda:0",
)
ZERO = [
    *({"zero": stage, "offload": stage == 2} for stage in range(4)),
    {"zero": 3, "recompute": True, "offload": True, "offload_weights": True},
]
SPLIT = [{"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"cp": 2}]
SCHEDULES = [{"pp": 2, "pp_schedule": name} for name in ("1f1b", "gpipe", "zero_bubble")]
SCHEDULES.append({"pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2})
MIXES = [
    {"zero": 3, "zero_group": 2},
    {"tp": 2, "sequence_parallel": True, "zero": 1, "offload": True},
    {"cp": 2, "zero": 3},
    {"pp": 2, "zero": 2},
    {"pp": 2, "tp": 2, "pp_schedule": "zero_bubble"},
]


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def _record_all(cases):
    pytest.MonkeyPatch().setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    return record_all(cases)


def over_nccl(world, layouts, *more, case=CASE):
    return on(world, *(case.using(**layout) for layout in layouts), *more, run_all=_record_all, timeout=1200)


def check(scenario):
    assert_matches(scenario.case, scenario.result()[0])


@pytest.mark.usefixtures("host_kernels")
@each(over_nccl(2, ZERO), over_nccl(2, SPLIT), over_nccl(2, SCHEDULES), over_nccl(4, MIXES))
def test_in_fp32(scenario):
    check(scenario)


MUON = replace(CASE, optimizer=muon_and_adamw, max_grad_norm=None).using(zero=2)


@pytest.mark.usefixtures("host_kernels")
@each(over_nccl(2, [ZERO[1], ZERO[-1], *SPLIT[1:], SCHEDULES[2]], MUON, case=CASE.using(precision="bf16")))
def test_in_16_bits_and_with_another_optimizer(scenario):
    check(scenario)


ONE_BLOCK = replace(CASE, model=partial(zoo.causal_lm, num_hidden_layers=1), steps=1)


@each(over_nccl(2, [{"zero": 2}, {"tp": 2}], case=ONE_BLOCK))
def test_tritons_kernels_on_shards_and_a_split_vocabulary(scenario):
    check(scenario)


def beside_replicas(options):
    layouts = [{"zero": stage, "offload": offload} for stage in range(4) for offload in (False, True)]
    layouts += [schedule | {"zero": stage} for stage, schedule in enumerate(SCHEDULES)]
    return over_nccl(4, [*layouts, ZERO[-1], *SPLIT, *MIXES], case=CASE.using(**options))


@pytest.mark.slow
@pytest.mark.usefixtures("host_kernels")
@each(*map(beside_replicas, ({}, {"precision": "bf16"}, {"compile": True})))
def test_every_layout_beside_replicas(scenario):
    check(scenario)
