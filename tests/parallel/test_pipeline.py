"""Pipeline parallel against the reference, alone and with every other option."""

import gc
import math
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
import zoo
from ranks import run_ranks
from reference import REGRESSION, Case, assert_close, assert_ranks_match, check, plain_gradients
from spawns import each, on, recordings, run_each
from torch import nn

import maingrad

pytestmark = pytest.mark.xdist_group("pipeline")

TIED = Case(model=partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=4)).using(
    pp=2, bucket_mb=0.01
)
GPIPE, ZERO_BUBBLE = {"pp_schedule": "gpipe"}, {"pp_schedule": "zero_bubble"}
INTERLEAVED = {"pp_schedule": "interleaved", "pp_chunks": 2}
SCHEDULES = {"1f1b": {}, "gpipe": GPIPE, "interleaved": INTERLEAVED, "zero bubble": ZERO_BUBBLE}
FP16 = {"precision": "fp16", "initial_loss_scale": 16.0}


def with_lengths(case, *lengths):
    return replace(case, batches=partial(zoo.token_batches, lengths=lengths))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def shrinking(step):
    """The lengths change, and the last micro-batch has fewer rows."""
    return zoo.token_batches(step, (5, 17)) + zoo.token_batches(step + 9, (9,), rows=1)


SHRINKING = replace(TIED, batches=shrinking)
TWO_RANKS = {name: SHRINKING.using(**schedule) for name, schedule in SCHEDULES.items()} | {
    "fp16 with recomputation": SHRINKING.using(**FP16, **ZERO_BUBBLE, recompute=True),
    "O1 with offload": SHRINKING.using(**INTERLEAVED, precision="bf16", amp_level="O1", offload=True),
    "keep_fp32 and given cuts": SHRINKING.using(precision="bf16", keep_fp32=["*RMSNorm"], pp_cuts=[1]),
    "blocking sends": SHRINKING.using(**INTERLEAVED, precision="bf16", overlap=False),
    "offloaded weights": SHRINKING.using(**ZERO_BUBBLE, zero=3, offload=True, offload_weights=True),
}

DEEP = replace(TIED, model=partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=7)).using(pp=3)
FEW, MANY = with_lengths(DEEP, 6, 4), with_lengths(DEEP, 3, 5, 4, 6)
THREE_RANKS = {
    "fewer micro-batches than stages, 1f1b": FEW,
    "fewer micro-batches than stages, interleaved": FEW.using(**INTERLEAVED),
    "fewer micro-batches than stages, zero bubble": FEW.using(**ZERO_BUBBLE),
    "blocking sends": MANY.using(**INTERLEAVED, overlap=False),
    "zero bubble in bf16": MANY.using(**ZERO_BUBBLE, precision="bf16"),
    "an MLP": REGRESSION.using(pp=3, **GPIPE),
}

# The two replicas get 2 and 1 micro-batches, or 1 and none.
UNEVEN, ONE = with_lengths(TIED, 6, 9, 4), with_lengths(TIED, 6)
GPT2 = partial(zoo.causal_lm, "gpt2", num_hidden_layers=4, resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)
DROPOUT = with_lengths(Case({"pp": 2}, GPT2, random=True), 6, 9, 4)
SPLIT, SP = with_lengths(TIED, 8, 5, 12), {"tp": 2, "sequence_parallel": True}
FOUR_RANKS = {
    "data parallel": UNEVEN.using(**GPIPE),
    "zero 1 with an idle replica": ONE.using(zero=1, **INTERLEAVED),
    "zero 1 with offload in fp16": UNEVEN.using(zero=1, offload=True, **ZERO_BUBBLE, **FP16),
    "zero 2 without overlap": UNEVEN.using(zero=2, overlap=False, precision="bf16"),
    "zero 2 with zero bubble": UNEVEN.using(zero=2, **ZERO_BUBBLE),
    "zero 2 with a shared embedding": UNEVEN.using(zero=2, pp_shared=["*.embed_tokens"], **INTERLEAVED),
    "zero 3 with an idle replica": ONE.using(zero=3),
    "zero 3 with recomputation": UNEVEN.using(zero=3, recompute=True, precision="bf16", **ZERO_BUBBLE),
    "zero 3 with offload": UNEVEN.using(zero=3, offload=True, recompute=0.5, **INTERLEAVED),
    "dropout": DROPOUT.using(**INTERLEAVED),
    "dropout with recomputation": DROPOUT.using(recompute=True, zero=3, **ZERO_BUBBLE),
    "tp": SPLIT.using(tp=2, **ZERO_BUBBLE),
    "sp": SPLIT.using(**SP, **INTERLEAVED),
    "sp with recomputation in bf16": SPLIT.using(**SP, recompute=True, precision="bf16", **ZERO_BUBBLE),
    "cp with zero 3": SPLIT.using(cp=2, zero=3, **INTERLEAVED),
}
HELD_OUT = replace(TIED, optimizer=sgd)
EVALUATED = {"two replicas": {"zero": 3, **INTERLEAVED}, "four stages": {"pp": 4, **ZERO_BUBBLE}}
OVERFLOWS = {"fp16": FP16 | ZERO_BUBBLE, "bf16": {"precision": "bf16"}}
LIVE_INPUTS = {"1f1b": [2, 1], "gpipe": [5, 5], "zero bubble": [2, 2]}
"""The most micro-batches whose activations the first and the last stage hold, of five."""


@pytest.fixture(scope="module")
def on_two_ranks():
    return run_each(2, recordings(TWO_RANKS))


@pytest.fixture(scope="module")
def on_three_ranks():
    return run_each(3, recordings(THREE_RANKS))


@pytest.fixture(scope="module")
def on_four_ranks():
    return run_each(
        4,
        recordings(FOUR_RANKS)
        | {name: partial(losses, HELD_OUT.using(**options)) for name, options in EVALUATED.items()}
        | {name: partial(overflow, options) for name, options in OVERFLOWS.items()}
        | {name: partial(inner_workings, SCHEDULES[name]) for name in LIVE_INPUTS},
    )


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_stages_match_the_reference(name, on_two_ranks):
    assert_ranks_match(TWO_RANKS[name], on_two_ranks[name])


@pytest.mark.parametrize("name", THREE_RANKS)
def test_three_stages_match_the_reference(name, on_three_ranks):
    assert_ranks_match(THREE_RANKS[name], on_three_ranks[name])


@pytest.mark.parametrize("name", FOUR_RANKS)
@pytest.mark.slow
def test_two_stages_with_another_axis_match_the_reference(name, on_four_ranks):
    assert_ranks_match(FOUR_RANKS[name], on_four_ranks[name])


EVERY_AXIS = replace(with_lengths(TIED, 8, 5, 12), steps=1).using(tp=2, cp=2, bucket_mb=None)
EVERYTHING = EVERY_AXIS.using(sequence_parallel=True, zero=3, precision="bf16", **ZERO_BUBBLE)


@each(on(16, EVERY_AXIS.using(zero=1), EVERYTHING, timeout=400))
def test_every_axis_at_once(scenario):
    scenario.check()


def test_split_backward_of_compiled_blocks():
    """Compiled code reuses the memory of a product's operands, which must outlive it here."""
    case = replace(REGRESSION, model=linear_blocks, batches=partial(zoo.vector_batches, sizes=(4, 4, 4)))
    check(2, replace(case, steps=1).using(pp=2, compile=True, **ZERO_BUBBLE), timeout=600)


def linear_blocks():
    torch.manual_seed(0)
    blocks = [[nn.Linear(6, 6, bias=False) for _ in range(4)] for _ in range(2)]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks), nn.AdaptiveAvgPool1d(3))


def ten_steps(case):
    engine = case.engine()
    results, copies = [], []
    for step in range(10):
        results.append(engine.train_step(case.share(engine, step)))
        copies.append(engine.model.lm_head.weight.detach().clone())
    return results, torch.stack(copies), engine.full_parameters()


def test_tied_copies_stay_equal():
    """Plain SGD, so that a gradient that was counted twice or left out would show in the weights."""
    case = replace(with_lengths(TIED, 6, 9, 4), optimizer=sgd).using(zero=1)
    ranks = run_ranks(4, ten_steps, case)
    assert all(torch.equal(copies, ranks[0][1]) for _, copies, _ in ranks)
    model = case.model()
    optimizer = sgd(model)
    for step, result in enumerate(ranks[0][0]):
        plain_gradients(model, case.batches(step))
        norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), case.max_grad_norm))
        assert norm > case.max_grad_norm and result.grad_norm == pytest.approx(norm, rel=1e-5)
        optimizer.step()
    assert_close(ranks[0][2], {name: p.detach() for name, p in model.named_parameters()}, 1e-5)


def losses(case):
    engine = case.engine()
    # Longer than one forward-only schedule on the first replica only.
    held_out = zoo.token_batches(7, (3, 4, 5) * 21 + (6, 2), rows=1)[engine.dp_rank :: engine.dp_size]
    before = engine.evaluate(iter(held_out))
    for batch in case.batches(0):
        engine.accumulate([batch] * (len(batch["labels"][0]) % engine.dp_size == engine.dp_rank))
    return before, engine.step(), engine.evaluate(held_out[: 1 - engine.dp_rank])


@pytest.fixture(scope="module")
def losses_alone():
    return losses(HELD_OUT.using(pp=1))


@pytest.mark.parametrize("name", EVALUATED)
def test_losses_and_counts_reach_every_rank(name, on_four_ranks, losses_alone):
    ranks = on_four_ranks[name]
    assert all(rank == ranks[0] for rank in ranks)
    for found, expected in zip(ranks[0], losses_alone, strict=True):
        assert found.count == expected.count and found.loss == pytest.approx(expected.loss, rel=1e-5)


def overflow(options):
    model = TIED.model()
    optimizer = zoo.adamw(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    strategy = maingrad.Strategy(pp=2, zero=1, **options)
    engine = maingrad.Engine(model, optimizer, strategy, scheduler=scheduler, device="cpu")

    def state():
        moments = [value.clone() for own in optimizer.state.values() for value in own.values()]
        return [*engine.full_parameters().values(), *moments, torch.tensor(optimizer.param_groups[0]["lr"])]

    batches = zoo.token_batches(engine.dp_rank, (5, 4))
    engine.train_step(batches)
    before, scale = state(), engine.loss_scale
    weight = model.model.layers[0].input_layernorm.weight
    hook = weight.register_hook(lambda grad: grad.index_fill(0, torch.tensor([3]), math.inf))
    if engine.rank != 1:
        hook.remove()
    result = engine.train_step(batches)
    hook.remove()
    kept = all(torch.equal(old, new) for old, new in zip(before, state(), strict=True))
    return result.skipped, kept, engine.loss_scale / scale, engine.train_step(batches).skipped


@pytest.mark.parametrize(("precision", "backoff"), [("fp16", 0.5), ("bf16", 1.0)])
def test_an_overflow_on_one_stage_skips_all(precision, backoff, on_four_ranks):
    assert on_four_ranks[precision] == [(True, True, backoff, False)] * 4


def inner_workings(schedule):
    gc.disable()  # memory that waits for the collector is memory held
    case = replace(TIED, model=partial(zoo.causal_lm, num_hidden_layers=4)).using(pp_cuts=[2], **schedule)
    engine = case.engine()
    stage, comms = engine.rank // 2, engine._store.comms
    live, peaks, reductions, stock_reduce = weakref.WeakSet(), [], [], comms.reduce

    def watch(module, args):
        live.add(args[0].untyped_storage())
        peaks.append(len(live))

    def reduce(bucket):
        reductions.append(comms.kind.name)
        stock_reduce(bucket)

    engine.model.model.layers[2 * stage].mlp.down_proj.register_forward_pre_hook(watch)
    comms.reduce = reduce
    engine.train_step(zoo.token_batches(0))
    assert len(reductions) == len(engine._store.buckets) and not live
    gc.enable()
    held = {engine._store.specs[position].name for position in engine._store.homes}
    return {"live inputs": max(peaks), "reduced in": set(reductions), "held": held}


@pytest.mark.parametrize("schedule", LIVE_INPUTS)
def test_activation_memory_follows_the_schedule(schedule, on_four_ranks):
    assert [stage["live inputs"] for stage in on_four_ranks[schedule][::2]] == LIVE_INPUTS[schedule]


@pytest.mark.parametrize("schedule", LIVE_INPUTS)
def test_the_reduction_overlaps_the_last_pass_that_makes_weight_gradients(schedule, on_four_ranks):
    first, last = (stage["reduced in"] for stage in on_four_ranks[schedule][::2])
    assert first == {"LAST_BACKWARD"}
    assert last == {"LAST_WEIGHT_GRADIENTS" if schedule == "zero bubble" else "LAST_BACKWARD"}


def test_each_stage_holds_only_its_own_parameters(on_four_ranks):
    names = [name for name, _ in zoo.causal_lm(num_hidden_layers=4).named_parameters()]
    cut = names.index("model.layers.2.self_attn.q_proj.weight")
    assert [stage["held"] for stage in on_four_ranks["1f1b"][::2]] == [set(names[:cut]), set(names[cut:])]


def save_and_export(case, folder):
    engine = case.engine()
    engine.train_step(case.batches(0))
    engine.save(folder / "checkpoint")
    engine.export(folder / "model")
    return engine.full_parameters(), engine.train_step(case.batches(1)), engine.full_parameters()


def test_a_checkpoint_and_an_export_of_a_pipeline_load_in_one_process(tmp_path):
    (saved, result, after), _ = run_ranks(2, save_and_export, TIED.using(**INTERLEAVED), tmp_path)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_close({name: p.detach() for name, p in exported.named_parameters()}, saved, 0)
    alone = TIED.using(pp=1).engine()
    alone.load(tmp_path / "checkpoint")
    assert alone.train_step(TIED.batches(1)).loss == pytest.approx(result.loss, rel=1e-6)
    assert_close(alone.full_parameters(), after, 1e-5)


def timed_step(case):
    engine = case.engine()
    seen = set()
    for layer in engine.model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: seen.add(engine.phase))
    with engine.timed() as seconds, torch.profiler.profile() as profile:
        engine.train_step(case.batches(0))
    engine.train_step(case.batches(1))
    assert seen == {"forward"} and engine.phase is None and engine._world.phases._marks is None
    return seconds, {event.name for event in profile.events()}


def test_timers_and_profiles_name_the_phases():
    case = with_lengths(TIED, 4, 5)
    phases = {"forward", "backward", "reduction", "update"}
    runs = [(timed_step(case.using(pp=1)), phases)]
    runs += [(rank, phases | {"waiting"}) for rank in run_ranks(2, timed_step, case.using(**ZERO_BUBBLE))]
    for (seconds, names), expected in runs:
        assert set(seconds) == expected <= names
        assert all(value > 0 for value in seconds.values())
