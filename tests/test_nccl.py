"""The layouts over real NCCL ranks that share one GPU. Only there does the order of streams show."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import zoo
from ranks import run_ranks
from reference import Case, assert_matches, record
from test_layouts import muon_and_adamw

pytestmark = pytest.mark.gpu

CASE = Case(model=partial(zoo.causal_lm, tie_word_embeddings=True), device="cuda:0").using(bucket_mb=0.01)
LAYOUTS = [
    *({"zero": stage, "offload": offload} for stage in range(4) for offload in (False, True)),
    {"zero": 3, "zero_group": 2, "recompute": True, "offload": True, "offload_weights": True},
    {"tp": 2, "sequence_parallel": True, "zero": 1},
    {"cp": 2, "zero": 3},
    {"pp": 2, "zero": 2},
    {"pp": 2, "tp": 2, "pp_schedule": "zero_bubble"},
]


def _on_one_gpu(cases):
    # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    return [record(case) for case in cases]


@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"compile": True}])
def test_layouts(options, monkeypatch):
    cases = [CASE.using(**layout, **options) for layout in LAYOUTS]
    cases.append(replace(CASE, optimizer=muon_and_adamw, max_grad_norm=None).using(zero=2, **options))
    recorded = run_ranks(4, _on_one_gpu, cases, timeout=540)[0]
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        for case, records in zip(cases, recorded, strict=True):
            assert_matches(case, records)
    finally:
        torch.use_deterministic_algorithms(False)
