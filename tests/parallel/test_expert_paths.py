"""A mixture of experts on one rank takes the fast paths: one graph, no wait for the GPU, and replay."""

import re
from dataclasses import replace

import pytest
import torch
from mixtures import NAMED, moe
from reference import check
from torch._dynamo.utils import counters

QUICK = [pytest.param(name, marks=[pytest.mark.slow] * (name in ("mixtral", "qwen3_moe"))) for name in NAMED]


def even(family):
    # gpt-oss would else have two kinds of block.
    kinds = {"layer_types": ["full_attention"] * 2} if family == "gpt_oss" else {}
    return moe(family, lengths=(8, 8, 8, 8), **kinds)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    counters.clear()


def assert_one_graph():
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})


@pytest.mark.slow
@pytest.mark.filterwarnings("error:maingrad runs without")
@pytest.mark.parametrize("family", NAMED)
def test_inductor_compiles_the_blocks_to_one_graph(family):
    check(1, even(family).using(compile=True))
    assert_one_graph()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:maingrad runs without")
@pytest.mark.parametrize("family", QUICK)
def test_one_graph_serves_all_blocks_and_is_replayed(family, host_kernels, monkeypatch):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(graph), replay(graph)))
    check(1, replace(even(family), device="cuda").using(compile=True))
    assert_one_graph()
    assert len(replayed) == 2 + 2 * 4  # two checks, then every micro-batch


@pytest.mark.gpu
@pytest.mark.parametrize("family", NAMED)
def test_the_host_does_not_wait_within_a_step(family, simulated, host_kernels):
    case = replace(even(family), device="cuda").using(precision="bf16")
    engine = case.engine()
    assert not engine.train_step(case.batches(0)).skipped
    simulated.clear_counts()
    engine.train_step(case.batches(1))
    assert not simulated.syncs
    # In 2 blocks and 4 micro-batches: for each of two weights a forward, and both gradients.
    assert simulated.launches["_grouped_mm"] + simulated.launches["triton _multiply"] == 2 * 4 * 4
    assert simulated.launches["triton _write_outers"] == 2 * 4 * (4 if family == "gpt_oss" else 2)
    assert "GEMMs, grouped GEMMs, Triton grouped GEMMs" in engine.describe()["fast paths"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.filterwarnings("error:maingrad runs without")
@pytest.mark.parametrize("family", NAMED)
def test_inductor_builds_the_block_for_an_h100(family, simulated, host_kernels, monkeypatch):
    monkeypatch.setattr(simulated.settings, "inductor", True)
    simulated.inductor.sources.clear()
    case = replace(even(family), device="cuda").using(precision="bf16", compile=True)
    case.engine().train_step(case.batches(0)[:1])
    forward, backward = simulated.inductor.sources
    assert "grouped_product" in forward and "add_grouped_outers" in backward


def test_the_table_names_the_grouped_gemms():
    rows = moe().engine().describe()
    assert "grouped GEMMs" in rows["fast paths"].split(", ")
    assert "Triton grouped GEMMs, " in rows["not in use"]


@pytest.mark.parametrize(("family", "kind"), [("dbrx", "DbrxExperts"), ("jetmoe", "JetMoeParallelExperts")])
def test_the_table_says_that_experts_of_an_unknown_form_are_rounded(family, kind):
    rows = moe(family).engine().describe()
    assert re.search(
        rf"grouped GEMMs for {kind}[^;]*its form is unknown, so autograd rounds", rows["not in use"]
    )
    assert "grouped" not in rows["fast paths"]


def test_the_table_says_that_a_patched_forward_is_left_alone():
    def patched():
        model = moe().model()
        experts = model.model.layers[1].mlp.experts
        experts.forward = experts.forward
        return model

    assert "forward was replaced" in replace(moe(), model=patched).engine().describe()["not in use"]
