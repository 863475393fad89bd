"""The layouts over NCCL ranks that share one GPU. Only there does the order of streams show.

In fp32 the reference is plain PyTorch on the CPU, and in 16 bits one process on the GPU.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import Case, assert_matches, record
from spawns import run_each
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


def _record(case):
    pytest.MonkeyPatch().setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    return record(case)


def check(world, cases):
    scenarios = {f"{number}: {case.strategy}": partial(_record, case) for number, case in enumerate(cases)}
    for case, ranks in zip(cases, run_each(world, scenarios, timeout=1200).values(), strict=True):
        assert_matches(case, ranks[0])


@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize(
    ("world", "layouts"),
    [(2, ZERO), (2, SPLIT), (2, SCHEDULES), (4, MIXES)],
    ids=["zero", "tp and cp", "schedules", "mixes"],
)
def test_in_fp32(world, layouts):
    check(world, [CASE.using(**layout) for layout in layouts])


@pytest.mark.usefixtures("host_kernels")
def test_in_16_bits_and_with_another_optimizer():
    cases = [
        CASE.using(precision="bf16", **layout) for layout in (ZERO[1], ZERO[-1], *SPLIT[1:], SCHEDULES[2])
    ]
    check(2, [*cases, replace(CASE, optimizer=muon_and_adamw, max_grad_norm=None).using(zero=2)])


def test_tritons_kernels_on_shards_and_a_split_vocabulary():
    case = replace(CASE, model=partial(zoo.causal_lm, num_hidden_layers=1), steps=1)
    check(2, [case.using(zero=2), case.using(tp=2)])


@pytest.mark.slow
@pytest.mark.usefixtures("host_kernels")
@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"compile": True}])
def test_every_layout_beside_replicas(options):
    layouts = [{"zero": stage, "offload": offload} for stage in range(4) for offload in (False, True)]
    layouts += [schedule | {"zero": stage} for stage, schedule in enumerate(SCHEDULES)]
    check(4, [CASE.using(**layout, **options) for layout in (*layouts, ZERO[-1], *SPLIT, *MIXES)])
