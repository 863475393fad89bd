"""What makes a step fast on a GPU, as far as it can be counted: waits, copies, alignment and overlap."""

import copy
import dataclasses
import pickle
import re
from functools import partial

import pytest
import torch
import zoo
from ranks import run_ranks
from reference import Case, assert_close, check, plain_gradients
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode

import maingrad
from maingrad.kernels import triton_support

pytestmark = pytest.mark.gpu

SMALL = Case({"precision": "bf16"}, partial(zoo.causal_lm, num_hidden_layers=1), device="cuda")
BATCHES = partial(zoo.token_batches, lengths=(8, 8))


def scheduled(device="cuda", **strategy):
    """An engine whose loss is NaN for labels that are."""
    model = zoo.mlp()
    optimizer = zoo.adamw(model)
    stages = [
        lr_scheduler.LinearLR(optimizer, 0.2, total_iters=3),
        lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, stages, [3])
    strategy = maingrad.Strategy(precision="fp32", compile=False, **strategy)
    engine = maingrad.Engine(
        model, optimizer, strategy, loss_fn=zoo.squared_error, scheduler=scheduler, device=device
    )
    return engine, optimizer, scheduler


def batches_of(step, *, broken=False):
    return [
        (inputs, labels * torch.nan if broken else labels) for inputs, labels in zoo.vector_batches(step)[:2]
    ]


def test_a_step_waits_only_for_the_step_before_it(simulated, host_kernels):
    engine, _, _ = scheduled()
    engine.train_step(batches_of(0))
    first_done = torch.cuda.current_stream().record_event()
    simulated.clear_counts()
    results = [engine.train_step(batches_of(step)) for step in (1, 2)]
    assert simulated.syncs.total() == 2 and first_done.query()
    assert results[0].count == 6 and simulated.syncs.total() == 2
    assert results[1].count == 6 and simulated.syncs.total() == 3


@pytest.mark.parametrize("use", [repr, vars, dataclasses.asdict, copy.copy, pickle.dumps, hash])
def test_an_unread_result_is_an_ordinary_one(use, host_kernels):
    unread, read = (scheduled()[0].train_step(batches_of(0)) for _ in range(2))
    assert not read.skipped
    assert use(unread) == use(read) and unread == read


@pytest.mark.parametrize("broken", [{1}, {2}, {0, 1, 4}])
def test_a_skip_that_nobody_reads_moves_no_schedule_and_no_step_count(broken, host_kernels):
    runs = [scheduled(device) for device in ("cuda", "cpu")]
    results = [
        [engine.train_step(batches_of(step, broken=step in broken)) for step in range(5)]
        for engine, *_ in runs
    ]
    ours, expected = ((optimizer.state_dict(), scheduler.state_dict()) for _, optimizer, scheduler in runs)
    assert ours[0]["param_groups"] == expected[0]["param_groups"] and ours[1] == expected[1]
    assert {float(state["step"]) for state in ours[0]["state"].values()} == {5 - len(broken)}
    assert_close(*(engine.full_parameters() for engine, *_ in runs), 1e-5)
    assert {step for step, result in enumerate(results[0]) if result.skipped} == broken


def test_a_rate_that_was_set_after_an_unread_skip_stays(host_kernels):
    engine, optimizer, _ = scheduled()
    rates = [group["lr"] for group in optimizer.param_groups]
    result = engine.train_step(batches_of(0, broken=True))
    optimizer.param_groups[0]["lr"] = 0.5
    assert result.skipped and [group["lr"] for group in optimizer.param_groups] == [0.5, rates[1]]


@pytest.mark.parametrize("patience", [1, 3])
def test_a_run_that_nobody_reads_still_stops_when_it_diverges(patience, host_kernels):
    engine, _, _ = scheduled(max_skipped_steps=patience)
    for step in range(patience - 1):
        engine.train_step(batches_of(step, broken=True))
    with pytest.raises(maingrad.DivergenceError, match=rf"{patience} steps in a row.*gradient of 4\.bias"):
        engine.train_step(batches_of(9, broken=True))


def _skip_that_one_rank_reads_at_once():
    engine, optimizer, _ = scheduled(zero=1)
    if engine.rank == 0:
        optimizer.register_step_post_hook(lambda *_: None)
    results = [engine.train_step(batches_of(step, broken=step == 1)) for step in range(3)]
    return [result.skipped for result in results], engine.full_parameters()


def test_ranks_keep_in_step_when_only_some_run_ahead_of_a_skip(host_kernels):
    (skipped, weights), (theirs, their_weights) = run_ranks(2, _skip_that_one_rank_reads_at_once)
    assert skipped == theirs == [False, True, False]
    assert_close(weights, their_weights, 0)


def test_the_padded_product_of_one_row_can_be_changed_in_place(host_kernels):
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(6, 100), torch.nn.ReLU(True), torch.nn.Linear(100, 3))

    batches = zoo.vector_batches(0, sizes=(1,))
    engine = dataclasses.replace(SMALL, model=model, loss_fn=zoo.squared_error).engine()
    engine.accumulate(batches)
    assert_close(engine.full_gradients(), plain_gradients(model(), batches, zoo.squared_error)[0], 3e-2)


class Products(TorchDispatchMode):
    """The operands of each GEMM that is large enough to matter."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and len(result) >= 8:
            self.operands += [t for t in (*args, result) if torch.is_tensor(t) and t.dim() == 2]
        return result


@pytest.mark.parametrize("loss_fn", [None, zoo.next_token_loss])
def test_no_gemm_of_a_head_with_an_odd_vocabulary_is_unaligned(loss_fn):
    case = dataclasses.replace(
        SMALL, model=partial(SMALL.model, "phi"), loss_fn=loss_fn
    )  # its head has a bias
    engine = case.engine()
    with Products() as products:
        engine.accumulate(BATCHES(0))
    assert any(zoo.VOCABULARY + 3 in operand.shape for operand in products.operands)
    for operand in products.operands:
        assert not (max(operand.stride()) % 8 or operand.shape[0] % 8 or operand.shape[1] % 8), operand.shape
    on_cpu = dataclasses.replace(case, device="cpu").engine()
    on_cpu.accumulate(BATCHES(0))
    assert_close(engine.full_gradients(), on_cpu.full_gradients(), 2e-2)
    assert_close(engine.full_gradients(), plain_gradients(case.model(), BATCHES(0))[0], 3e-2)


def test_offloaded_weights_are_uploaded_beside_the_compute_stream(host_kernels):
    engine, streams = SMALL.using(zero=3, offload=True, offload_weights=True).engine(), []
    shards = {bucket.weight_shard.data_ptr() for bucket in engine._store.buckets}

    class Uploads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.copy_.default and args[1].data_ptr() in shards:
                streams.append(torch.cuda.current_stream())
            return function(*args, **(kwargs or {}))

    with Uploads():
        engine.accumulate(BATCHES(0))
    assert len(streams) >= len(shards) and torch.cuda.current_stream() not in streams


@pytest.fixture
def without_a_c_compiler(monkeypatch):
    def run(*args, **kwargs):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr("triton.runtime.jit.JITFunction.run", run)
    triton_support.why_no_triton.cache_clear()
    yield
    triton_support.why_no_triton.cache_clear()


def test_without_triton_it_trains_on_the_kernels_of_torch_and_says_so_once(without_a_c_compiler):
    with pytest.warns(UserWarning, match="without Triton's kernels: Failed to find C compiler") as caught:
        check(1, dataclasses.replace(SMALL, batches=BATCHES).using(precision="fp32"))
    assert sum("Triton" in str(warning.message) for warning in caught) == 1
    assert "Triton loss, Triton AdamW (Failed to find C compiler" in SMALL.engine().describe()["not in use"]
    engine, _, _ = scheduled()
    before = engine.full_parameters()
    assert engine.train_step(batches_of(0, broken=True)).skipped
    assert_close(engine.full_parameters(), before, 0)


def test_between_the_projections_and_packed_attention_only_the_rotary_runs(
    simulated, host_kernels, monkeypatch
):
    monkeypatch.setattr(simulated.settings, "inductor", True)
    monkeypatch.setattr("torch._inductor.async_compile.AsyncCompile.triton", lambda *args, **kwargs: None)
    torch._dynamo.reset()
    positions = (torch.arange(8) % 5).expand(2, -1)
    SMALL.using(compile=True).engine().accumulate([BATCHES(0)[0] | {"position_ids": positions}])
    forward = simulated.inductor.sources[-2].partition("def call(")[2]
    between = forward.partition("maingrad.merged_product.default(")[2].partition("_varlen_attn.default(")[0]
    kernels = re.findall(r"(triton_\w+)\.run\(", between)
    assert len(kernels) == 2 and all("_neg_" in kernel for kernel in kernels)  # one for q, one for k
