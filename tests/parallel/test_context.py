"""Context parallel against the reference, on real ranks."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import assert_close, assert_matches, assert_ranks_match, plain_gradients, record
from spawns import recordings, run_each
from splitting import (
    FAMILIES,
    TIED,
    checkpointed,
    force_varlen,
    if_peft,
    lm,
    padded_and_packed,
    partly_frozen,
    sequence_loss,
    small,
    with_lora,
)

import maingrad

pytestmark = pytest.mark.xdist_group("context parallel")


def packed(case):
    return replace(case, batches=padded_and_packed)


def with_cp(cases):
    return {name: case.using(cp=2) for name, case in cases.items()}


TWO_RANKS = with_cp(
    {
        **{f"{family}, padded and packed": packed(lm(family)) for family in FAMILIES},
        "mixtral without its auxiliary loss": lm("mixtral", output_router_logits=False),
        "frozen weights": replace(lm(), model=partly_frozen),
        "reentrant checkpointing": replace(lm(), model=partial(checkpointed, True)),
        "non-reentrant checkpointing": replace(lm(), model=partial(checkpointed, False)),
        "a loss_fn": replace(lm("gpt2"), loss_fn=sequence_loss),
        "fp16": lm().using(precision="fp16", initial_loss_scale=16.0),
        "O1 with recomputation": lm().using(precision="bf16", amp_level="O1", recompute=True),
        "keep_fp32": lm().using(precision="bf16", keep_fp32=["*RMSNorm", "*.1.self_attn", "lm_head"]),
        **if_peft({"LoRA with zero 3": replace(lm(), model=with_lora).using(zero=3)}),
    }
)
SP = {"tp": 2, "cp": 2, "sequence_parallel": True}
STRADDLING = {"hidden_size": 48, "num_attention_heads": 12, "num_key_value_heads": 3}
UNEVEN = replace(TIED, batches=partial(zoo.token_batches, lengths=(7, 4, 5))).using(cp=2)
FOUR_RANKS = {
    "fewer key-value heads and tokens than ranks": lm("qwen3").using(cp=4),
    "key-value heads that straddle ranks": lm(**STRADDLING).using(cp=4),
    "tp with one key-value head": lm("qwen3", num_key_value_heads=1).using(tp=2, cp=2, zero=1),
    "sp, padded and packed": packed(lm("phi3")).using(**SP),
    "sp with zero 3 in bf16": TIED.using(**SP, zero=3, recompute=True, precision="bf16"),
    "replicas under zero 2 with offload": UNEVEN.using(zero=2, offload=True),
    "replicas under zero 3 in groups": UNEVEN.using(zero=3, zero_group=2),
}
VARLEN = with_cp(
    {
        "varlen, recomputed": packed(lm()).using(recompute=True),
        "varlen, one key-value head": packed(lm("mistral", num_key_value_heads=1)),
        "varlen, gemma3": packed(lm("gemma3_text")),
        "varlen, gpt2": packed(lm("gpt2")),
    }
)
LAYOUTS = {
    "dp": {},
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sequence_parallel": True},
    "cp": {"cp": 2},
    "pp": {"pp": 2},
}
PROMPT = torch.arange(3, 8)[None]


def refusal(function, *args, **kwargs):
    with pytest.raises(maingrad.MaingradError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def _shapes_saved_for_right_padding():
    engine, (batch,), shapes = lm().using(cp=2).engine(), zoo.token_batches(0, lengths=(14,)), []
    batch["attention_mask"] = (torch.arange(14) < torch.tensor([[14], [9]])).long()
    batch["labels"][1, 9:] = -100
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.append(t.shape[-2:]), t)[1], lambda t: t):
        engine.accumulate([batch])
    return shapes


def _by_varlen(case):
    with pytest.MonkeyPatch.context() as patch:
        calls = force_varlen(patch)
        return record(case), len(calls)


def _different_batches(layout):
    engine, same = lm().using(**LAYOUTS[layout]).engine(), zoo.token_batches(0, lengths=(5, 4))
    other = [same[0] | {"input_ids": same[0]["input_ids"].roll(engine.rank)}]
    with pytest.MonkeyPatch.context() as patch:
        # As on a GPU, the values are out of sight once the batch has been moved.
        patch.setattr(engine._objective, "_move", lambda tensor: tensor.to("meta"))
        found = {"values": refusal(engine.evaluate, other)}
    found["number"] = refusal(engine.evaluate, same[: 1 + engine.rank])
    found["order of keys"] = engine.evaluate([dict(sorted(same[0].items(), reverse=bool(engine.rank)))])
    return found | {"values in training": refusal(engine.train_step, other)}


def _losses(layout):
    engine = lm().using(**LAYOUTS[layout]).engine()
    batches = zoo.token_batches(0, lengths=(9, 2, 6))[engine.dp_rank :: engine.dp_size]
    return engine.evaluate(batches), engine.train_step(batches)


def _hand_written_loop():
    engine = lm().using(cp=2).engine()
    model, batches = engine.model, zoo.token_batches(0, lengths=(7, 4))
    # Both forwards come first, so each backward must remember its own length.
    for loss in [sequence_loss(model(batch["input_ids"]), batch["labels"]) for batch in batches]:
        engine.backward(*loss)
    found = {
        option: refusal(model, PROMPT, **{option: True}) for option in ("use_cache", "output_hidden_states")
    }
    return found | {
        "copy": copy.deepcopy(model)(PROMPT[:, : 2 + engine.rank]).logits.shape[1],
        "attention": model.config._attn_implementation,
        "tokens": model.generate(PROMPT, max_new_tokens=4, do_sample=False),
        "gradients": engine.full_gradients(),
        "result": engine.step(),
    }


def _dropout(recompute):
    engine = lm("gpt2", resid_pdrop=0.5, attn_pdrop=0.5).using(cp=2, recompute=recompute).engine()
    kept = []
    engine.model.transformer.h[0].mlp.register_forward_hook(lambda _, args, out: kept.append(out != 0))
    engine.accumulate(zoo.token_batches(0, lengths=(8,)))
    return kept[0], engine.full_gradients()


@pytest.fixture(scope="module")
def on_two_ranks():
    scenarios = recordings(TWO_RANKS) | {
        "shapes": _shapes_saved_for_right_padding,
        "loop": _hand_written_loop,
    }
    scenarios |= {name: partial(_by_varlen, case) for name, case in VARLEN.items()}
    scenarios |= {("losses", layout): partial(_losses, layout) for layout in LAYOUTS}
    scenarios |= {("dropout", recompute): partial(_dropout, recompute) for recompute in (False, True)}
    scenarios |= {("batches", layout): partial(_different_batches, layout) for layout in ("tp", "cp", "pp")}
    return run_each(2, scenarios)


@pytest.fixture(scope="module")
def on_four_ranks():
    return run_each(4, recordings(FOUR_RANKS))


@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_match_the_reference(name, on_two_ranks):
    assert_ranks_match(TWO_RANKS[name], on_two_ranks[name])


@pytest.mark.parametrize("name", FOUR_RANKS)
def test_four_ranks_match_the_reference(name, on_four_ranks):
    assert_ranks_match(FOUR_RANKS[name], on_four_ranks[name])


def test_right_padding_saves_no_dense_mask(on_two_ranks):
    shapes = on_two_ranks["shapes"][1]
    assert shapes and (14, 14) not in shapes


@pytest.mark.parametrize("name", VARLEN)
def test_packed_documents_take_the_variable_length_route(name, on_two_ranks):
    assert all(calls for _, calls in on_two_ranks[name])
    assert_matches(VARLEN[name], on_two_ranks[name][1][0])


@pytest.mark.parametrize("difference", ["values", "number", "values in training"])
@pytest.mark.parametrize("layout", ["tp", "cp", "pp"])
def test_ranks_of_a_replica_that_get_different_batches_are_refused(layout, difference, on_two_ranks):
    assert all("different micro-batches" in found[difference] for found in on_two_ranks["batches", layout])


@pytest.mark.parametrize("layout", ["tp", "cp", "pp"])
def test_the_order_of_a_batchs_keys_is_no_difference(layout, on_two_ranks):
    assert all(found["order of keys"].count for found in on_two_ranks["batches", layout])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reports_the_same_loss_and_count(layout, on_two_ranks):
    _, loss, count = plain_gradients(small(), zoo.token_batches(0, lengths=(9, 2, 6)))
    for results in on_two_ranks["losses", layout]:
        assert [(one.loss, one.count) for one in results] == [(pytest.approx(loss, rel=1e-6), count)] * 2


def test_a_hand_written_loop_has_the_plain_gradients_and_loss(on_two_ranks):
    gradients, loss, count = plain_gradients(small(), zoo.token_batches(0, lengths=(7, 4)), sequence_loss)
    for found in on_two_ranks["loop"]:
        assert_close(found["gradients"], gradients, 1e-5)
        assert (found["result"].loss, found["result"].count) == (pytest.approx(loss, rel=1e-5), count)


@pytest.mark.parametrize("option", ["use_cache", "output_hidden_states"])
def test_an_option_that_needs_the_whole_sequence_is_refused(option, on_two_ranks):
    assert all(option in found[option] for found in on_two_ranks["loop"])


def test_a_copy_of_the_model_does_not_communicate(on_two_ranks):
    assert [found["copy"] for found in on_two_ranks["loop"]] == [2, 3]


def test_the_models_config_keeps_its_attention(on_two_ranks):
    assert [found["attention"] for found in on_two_ranks["loop"]] == ["sdpa"] * 2


def test_generation_gives_the_plain_tokens(on_two_ranks):
    expected = small().generate(PROMPT, max_new_tokens=4, do_sample=False)
    assert all(torch.equal(found["tokens"], expected) for found in on_two_ranks["loop"])


def test_each_slice_draws_its_own_dropout_mask(on_two_ranks):
    (first, _), (second, _) = on_two_ranks["dropout", False]
    assert first.shape == (2, 4, 32)
    assert not torch.equal(first, second)


def test_recomputation_draws_the_same_masks_again(on_two_ranks):
    assert_close(on_two_ranks["dropout", True][0][1], on_two_ranks["dropout", False][0][1], 0)
