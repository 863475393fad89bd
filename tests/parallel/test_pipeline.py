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
from reference import REGRESSION, Case, assert_close, check, plain_gradients
from torch import nn

import maingrad

TIED = Case(model=partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=4)).using(
    pp=2, bucket_mb=0.01
)
GPIPE, ZERO_BUBBLE = {"pp_schedule": "gpipe"}, {"pp_schedule": "zero_bubble"}
INTERLEAVED = {"pp_schedule": "interleaved", "pp_chunks": 2}
SCHEDULES = [{}, GPIPE, INTERLEAVED, ZERO_BUBBLE]
FP16 = {"precision": "fp16", "initial_loss_scale": 16.0}


def with_lengths(case, *lengths):
    return replace(case, batches=partial(zoo.token_batches, lengths=lengths))


def shrinking(step):
    """H5: the lengths change, and the last micro-batch has fewer rows."""
    return zoo.token_batches(step, (5, 17)) + zoo.token_batches(step + 9, (9,), rows=1)


def test_two_stages():
    case = replace(TIED, batches=shrinking)
    options = [
        FP16 | ZERO_BUBBLE | {"recompute": True},
        {"precision": "bf16", "amp_level": "O1", "offload": True} | INTERLEAVED,
        {"precision": "bf16", "keep_fp32": ["*RMSNorm"], "pp_cuts": [1]},
        # Without overlap every send blocks until it is received.
        {"precision": "bf16", "overlap": False} | INTERLEAVED,
        {"zero": 3, "offload": True, "offload_weights": True} | ZERO_BUBBLE,
    ]
    check(2, *(case.using(**option) for option in SCHEDULES + options))


def test_more_stages_than_micro_batches():
    deep = replace(TIED, model=partial(zoo.causal_lm, tie_word_embeddings=True, num_hidden_layers=7))
    few, many = with_lengths(deep, 6, 4).using(pp=3), with_lengths(deep, 3, 5, 4, 6).using(pp=3)
    check(
        3,
        few,
        few.using(**INTERLEAVED),
        few.using(**ZERO_BUBBLE),
        many.using(**INTERLEAVED, overlap=False),
        many.using(**ZERO_BUBBLE, precision="bf16"),
        REGRESSION.using(pp=3, **GPIPE),
    )


def test_with_data_parallel():
    """Replicas bring 2 and 1 micro-batches, or 1 and none."""
    uneven, one = with_lengths(TIED, 6, 9, 4), with_lengths(TIED, 6)
    check(
        4,
        uneven.using(**GPIPE),
        one.using(zero=1, **INTERLEAVED),
        uneven.using(zero=1, offload=True, **ZERO_BUBBLE, **FP16),
        uneven.using(zero=2, overlap=False, precision="bf16"),
        uneven.using(zero=2, **ZERO_BUBBLE),
        uneven.using(zero=2, pp_shared=["*.embed_tokens"], **INTERLEAVED),
        one.using(zero=3),
        uneven.using(zero=3, recompute=True, precision="bf16", **ZERO_BUBBLE),
        uneven.using(zero=3, offload=True, recompute=0.5, **INTERLEAVED),
    )


def test_dropout_masks_do_not_depend_on_the_stages():
    drops = {"resid_pdrop": 0.2, "embd_pdrop": 0.2, "attn_pdrop": 0.2}
    case = Case(model=partial(zoo.causal_lm, "gpt2", num_hidden_layers=4, **drops), random=True)
    case = with_lengths(case, 6, 9, 4).using(pp=2)
    check(4, case.using(**INTERLEAVED), case.using(recompute=True, zero=3, **ZERO_BUBBLE))


def test_with_tensor_and_context_parallel():
    case = with_lengths(TIED, 8, 5, 12)
    check(
        4,
        case.using(tp=2, **ZERO_BUBBLE),
        case.using(tp=2, sequence_parallel=True, **INTERLEAVED),
        case.using(tp=2, sequence_parallel=True, recompute=True, precision="bf16", **ZERO_BUBBLE),
        case.using(cp=2, zero=3, **INTERLEAVED),
    )


def test_every_axis_at_once():
    case = with_lengths(TIED, 8, 5, 12).using(tp=2, cp=2, bucket_mb=None)
    everything = case.using(sequence_parallel=True, zero=3, precision="bf16", **ZERO_BUBBLE)
    check(16, replace(case.using(zero=1), steps=1), replace(everything, steps=1), timeout=400)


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
    """T1. Plain SGD, so that a gradient that was counted twice or left out would show in the weights."""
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


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def losses(cases):
    found = []
    for case in cases:
        engine = case.engine()
        # Longer than one forward-only schedule on the first replica only.
        held_out = zoo.token_batches(7, (3, 4, 5) * 21 + (6, 2), rows=1)[engine.dp_rank :: engine.dp_size]
        before = engine.evaluate(iter(held_out))
        for batch in case.batches(0):
            engine.accumulate([batch] * (len(batch["labels"][0]) % engine.dp_size == engine.dp_rank))
        found.append((before, engine.step(), engine.evaluate(held_out[: 1 - engine.dp_rank])))
    return found


def test_losses_and_counts_reach_every_rank():
    """N4."""
    case = replace(TIED, optimizer=sgd)
    (alone,) = losses([case.using(pp=1)])
    ranks = run_ranks(4, losses, [case.using(zero=3, **INTERLEAVED), case.using(pp=4, **ZERO_BUBBLE)])
    assert all(rank == ranks[0] for rank in ranks)
    for results in ranks[0]:
        for found, expected in zip(results, alone, strict=True):
            assert found.count == expected.count and found.loss == pytest.approx(expected.loss, rel=1e-5)


def overflow(options):
    found = []
    for option in options:
        model = TIED.model()
        optimizer = zoo.adamw(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        engine = maingrad.Engine(
            model, optimizer, maingrad.Strategy(pp=2, zero=1, **option), scheduler=scheduler, device="cpu"
        )

        def state(engine=engine, optimizer=optimizer):
            moments = [value.clone() for own in optimizer.state.values() for value in own.values()]
            return [
                *engine.full_parameters().values(),
                *moments,
                torch.tensor(optimizer.param_groups[0]["lr"]),
            ]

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
        found.append((result.skipped, kept, engine.loss_scale / scale, engine.train_step(batches).skipped))
    return found


def test_an_overflow_on_one_stage_skips_all():
    """P3."""
    ranks = run_ranks(4, overflow, [FP16 | ZERO_BUBBLE, {"precision": "bf16"}])
    assert ranks == [[(True, True, 0.5, False), (True, True, 1.0, False)]] * 4


def inner_workings(schedules):
    """For each schedule: the most live inputs of a block, the passes and reductions, and who holds what."""
    found = []
    gc.disable()  # memory that waits for the collector is memory held
    for schedule in schedules:
        case = replace(TIED, model=partial(zoo.causal_lm, num_hidden_layers=4)).using(pp_cuts=[2], **schedule)
        engine = case.engine()
        stage, comms = engine.rank // 2, engine._store.comms
        live, peaks, reductions = weakref.WeakSet(), [], []

        def watch(module, args, live=live, peaks=peaks):
            live.add(args[0].untyped_storage())
            peaks.append(len(live))

        def reduce(bucket, reduce=comms.reduce, comms=comms, reductions=reductions):
            reductions.append(comms.kind.name)
            reduce(bucket)

        engine.model.model.layers[2 * stage].mlp.down_proj.register_forward_pre_hook(watch)
        comms.reduce = reduce
        engine.train_step(zoo.token_batches(0))
        assert len(reductions) == len(engine._store.buckets) and not live
        held = {engine._store.specs[position].name for position in engine._store.homes}
        found.append((max(peaks), set(reductions), held))
    return found


def test_memory_and_overlap_follow_the_schedule():
    first, _, last, _ = run_ranks(4, inner_workings, [{}, GPIPE, ZERO_BUBBLE])
    assert [[peak for peak, _, _ in stage] for stage in (first, last)] == [[2, 5, 2], [1, 5, 2]]
    behind = [{"LAST_BACKWARD"}] * 5 + [{"LAST_WEIGHT_GRADIENTS"}]
    assert [passes for _, passes, _ in first + last] == behind
    names = [name for name, _ in zoo.causal_lm(num_hidden_layers=4).named_parameters()]
    cut = names.index("model.layers.2.self_attn.q_proj.weight")
    assert (first[0][2], last[0][2]) == (set(names[:cut]), set(names[cut:]))


def save_and_export(case, folder):
    engine = case.engine()
    engine.train_step(case.batches(0))
    engine.save(folder / "checkpoint")
    engine.export(folder / "model")
    return engine.full_parameters(), engine.train_step(case.batches(1)), engine.full_parameters()


def test_checkpoints_and_exports(tmp_path):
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
