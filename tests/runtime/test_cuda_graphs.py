"""CUDA graphs give what the plain path gives, or are not used."""

from dataclasses import replace
from functools import partial
from operator import attrgetter

import pytest
import routers
import torch
import zoo
from mixtures import moe
from ranks import run_ranks
from reference import Case, assert_close, check

from maingrad import MaingradError

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:maingrad runs without")]

EVEN = partial(zoo.token_batches, lengths=(8, 8, 8, 8))
SMALL = partial(zoo.causal_lm, num_hidden_layers=2)
GPT2 = partial(SMALL, "gpt2", resid_pdrop=0.1, embd_pdrop=0.1, attn_pdrop=0.1)
CHECKS = 2
"""The replays with which a new graph proves itself."""


def case(model=SMALL, batches=EVEN, loss_fn=None, **strategy):
    return Case({"compile": True} | strategy, model, batches, loss_fn, device="cuda")


@pytest.fixture
def uncompiled(host_kernels):
    """Graphs are still captured. Tracing is what takes the time."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture
def replays(monkeypatch):
    return count_replays(monkeypatch.setattr)


def count_replays(set_attribute):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    set_attribute(torch.cuda.CUDAGraph, "replay", lambda graph: (replayed.append(graph), replay(graph))[1])
    return replayed


def assert_same_training(case, steps=3):
    """As an engine without graphs. Each step starts from the same weights, so that no error piles up."""
    ours, plain = case.engine(), case.engine()
    plain._runner.graphs = None
    for step in range(steps):
        for engine in (ours, plain):
            engine.accumulate(case.share(engine, step))
        assert_close(ours.full_gradients(), plain.full_gradients(), 1e-6)
        found, expected = (attrgetter("loss", "aux_loss", "_imbalance")(one.step()) for one in (ours, plain))
        assert found == pytest.approx(expected, rel=1e-6)
        plain.model.load_state_dict(ours.model.state_dict())
    return ours


@pytest.mark.parametrize(
    "options", [{}, {"recompute": True}, {"recompute_modules": ["*.mlp"]}, {"offload": True}]
)
def test_compiled_and_captured(options, host_kernels, replays):
    torch._dynamo.reset()
    check(1, case(**options))
    assert len(replays) == CHECKS + 2 * 4
    assert_same_training(case(precision="bf16", **options), steps=1)


def test_blocks_that_inductor_cannot_build_are_still_captured(host_kernels, replays, monkeypatch):
    def broken(*_):
        raise RuntimeError("no C compiler")

    torch._dynamo.reset()
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: broken)
    with pytest.warns(UserWarning, match="without torch.compile: no C compiler"):
        engine = assert_same_training(case(precision="bf16", recompute=True), steps=2)
    assert "no C compiler" in engine.describe()["not in use"]
    assert len(replays) == CHECKS + 2 * 4


def test_graphs_take_the_frequent_shape_and_follow_the_loss_scale(uncompiled, replays):
    batches = partial(zoo.token_batches, lengths=(5, 8, 8, 8, 8))
    assert_same_training(
        case(SMALL, batches, precision="fp16", initial_loss_scale=4, loss_scale_growth_interval=1)
    )
    assert len(replays) == CHECKS + 3 * 4


def even_with(step, **more):
    return [batch | more for batch in EVEN(step)]


def test_a_switch_in_the_batch_is_part_of_its_shape(uncompiled, replays):
    assert_same_training(case(batches=partial(even_with, use_cache=False)), steps=1)
    assert len(replays) == CHECKS + 4


@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"recompute_modules": ["*.attn", "*.mlp"]}])
def test_a_replay_has_the_dropout_masks_of_a_plain_run(options, uncompiled, replays):
    engine = assert_same_training(case(GPT2, **options), steps=2)
    assert len(replays) == CHECKS + 2 * 4
    before = torch.cuda.get_rng_state()
    engine.train_step(EVEN(2))
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_changed_dropout_rate_is_followed_and_a_restless_one_is_named(uncompiled):
    one_block = partial(GPT2, num_hidden_layers=1)
    ours, plain = (case(one_block).engine() for _ in range(2))
    plain._runner.graphs = None
    with pytest.warns(UserWarning, match="without CUDA graphs: .*keep changing"):
        for step, rate in enumerate((0.5, 0, 0.1, 0.2, 0.3)):
            ours.model.transformer.drop.p = plain.model.transformer.drop.p = rate
            losses = [engine.train_step(EVEN(step)[:2]).loss for engine in (ours, plain)]
            assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_dropout_in_compiled_blocks_is_replayed(host_kernels, replays):
    torch._dynamo.reset()
    assert_same_training(case(GPT2, precision="bf16"), steps=1)
    assert len(replays) == CHECKS + 4


def test_the_configs_balancing_loss_is_replayed(uncompiled, replays):
    assert_same_training(case(partial(SMALL, "mixtral"), precision="bf16"), steps=2)
    assert len(replays) == CHECKS + 2 * 4


@pytest.mark.parametrize("options", [{}, pytest.param({"recompute": True}, marks=pytest.mark.slow)])
def test_compiled_routers_are_balanced_in_a_replay(options, host_kernels, replays):
    torch._dynamo.reset()
    balancing = {"router_aux_loss_coef": 0.5, "router_bias_update_rate": 2**-7}
    mixture = replace(case(moe("deepseek_v3").model, **options), balancing=balancing)
    still = replace(mixture, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0))
    engine, plain = assert_same_training(still, steps=3), mixture.model()  # two moves could cancel
    assert len(replays) == CHECKS + 3 * 4
    for step in range(3):
        routers.move_biases(plain, EVEN(step), 2**-7)
    found = {name: bias.cpu() for name, bias in routers.biases(engine.model).items()}
    assert all(bias.any() for bias in found.values())
    assert_close(found, routers.biases(plain), 0)


def _sharded(overlap):
    torch.compiler.set_stance("force_eager")
    replays = count_replays(setattr)
    ours, plain = (case(zero=1, overlap=overlap, bucket_mb=0.01).engine() for _ in range(2))
    plain._runner.graphs = None
    for step in range(3):
        batches = case().share(ours, step)
        assert ours.train_step(batches).loss == pytest.approx(plain.train_step(batches).loss, rel=1e-4)
    return len(replays)


def _with_and_without_overlap():
    return [_sharded(True), _sharded(False)]


def test_the_backward_that_hides_the_reduction_is_not_replayed(simulated, host_kernels):
    assert run_ranks(2, _with_and_without_overlap) == [[CHECKS + 2, CHECKS + 6]] * 2


def _waits_around_the_first_replay():
    torch.compiler.set_stance("force_eager")
    engine, log = case(zero=1, bucket_mb=0.01).engine(), []
    wait, replay = torch.cuda.Event.wait, torch.cuda.CUDAGraph.replay
    torch.cuda.Event.wait = lambda *args: (log.append("wait"), wait(*args))
    torch.cuda.CUDAGraph.replay = lambda graph: (log.append("replay"), replay(graph), log.append(graph))
    engine.train_step(EVEN(0))
    log.clear()
    engine.accumulate(EVEN(1)[:1])
    graph = next(entry for entry in log if not isinstance(entry, str))
    return log[0], [len(reads) for _, reads, _ in graph._stretches], len(engine._store.buckets)


def test_a_replay_waits_for_each_gather_only_where_it_needs_the_weights(simulated, host_kernels):
    first, between_waits, buckets = run_ranks(2, _waits_around_the_first_replay)[0]
    assert first == "replay" and len(between_waits) == 1 + buckets
    assert sum(map(bool, between_waits[1:])) >= 4  # the embedding, two blocks and the head


def _with_own_checkpointing():
    model = GPT2()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def _with(change):
    model = SMALL()
    norm, forward = model.model.norm, model.model.norm.forward
    norm.register_buffer("calls", torch.zeros(()))
    norm.forward = lambda hidden: (change(norm), forward(hidden))[1]
    return model


@pytest.mark.parametrize(
    ("refused", "reason"),
    [
        (case(_with_own_checkpointing), "use recompute"),
        (case(partial(_with, lambda norm: torch.rand(()))), "random numbers on the host"),
        (
            case(partial(_with, lambda norm: setattr(norm, "calls", norm.calls + 1))),
            "changes the model's buffers",
        ),
        (case(partial(_with, lambda norm: norm.calls.item())), "waits for the GPU"),
        (case(loss_fn=zoo.next_token_loss), "loss_fn"),
        (case(batches=partial(even_with, num_items_in_batch=7)), "a batch holds more"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_graph_would_get_wrong_is_not_captured(refused, reason, uncompiled, replays):
    with pytest.warns(UserWarning) as caught:
        engine = assert_same_training(refused, steps=1)
    lines = [str(warning.message) for warning in caught]
    assert any("without CUDA graphs" in line and reason in line for line in lines) and not replays
    assert "batch" in reason or reason in engine.describe()["not in use"]


def test_a_graph_that_does_not_repeat_a_plain_run_is_dropped(uncompiled, monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    with pytest.warns(UserWarning, match="without CUDA graphs: .*did not repeat the loss"):
        assert_same_training(case(), steps=1)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_full_backward_pre_hook"])
def test_a_hook_or_a_bad_label_is_not_replayed_over(register, uncompiled, replays):
    engine, seen = case().engine(), []
    engine.train_step(EVEN(0))
    batch = EVEN(1)[0]
    with pytest.raises(MaingradError, match="a label is 101"):
        engine.train_step([batch | {"labels": torch.full_like(batch["labels"], 101)}])
    getattr(engine.model.model.norm, register)(lambda *_: seen.append(1))
    with pytest.warns(UserWarning, match="would not call the hooks"):
        engine.train_step(EVEN(1))
    assert (len(replays), len(seen)) == (CHECKS + 4, 4)


def test_an_overflow_within_a_graph_skips_the_step_and_leaves_nothing_behind(uncompiled, replays):
    engine = case(precision="fp16", initial_loss_scale=4).engine()
    assert not engine.train_step(EVEN(0)).skipped
    before, scaler = engine.full_parameters(), engine._stepper.scaler
    scaler.scale = 2.0**30
    assert engine.train_step(EVEN(1)).skipped
    assert_close(engine.full_parameters(), before, 0)
    scaler.scale = 4.0
    assert not engine.train_step(EVEN(1)).skipped and len(replays) == CHECKS + 3 * 4
