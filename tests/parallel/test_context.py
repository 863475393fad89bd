"""Context parallel against the reference, on real ranks."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from ranks import run_ranks
from reference import assert_close, assert_matches, check, plain_gradients, record
from splitting import (
    FAMILIES,
    TIED,
    checkpointed,
    lm,
    padded_and_packed,
    partly_frozen,
    sequence_loss,
    small,
    with_lora,
)

import maingrad
from maingrad.kernels import attention
from tests.hf.test_masks import varlen_by_hand


def test_families_with_padding_and_packed_documents():
    cases = [replace(lm(name), batches=padded_and_packed) for name in FAMILIES]
    check(2, *(case.using(cp=2) for case in cases), lm("mixtral", router_aux_loss_coef=0.0).using(cp=2))


def test_fewer_key_value_heads_and_tokens_than_ranks():
    straddling = lm(hidden_size=48, num_attention_heads=12, num_key_value_heads=3)
    check(4, lm("qwen3").using(cp=4), straddling.using(cp=4))


def test_with_tensor_parallel():
    check(
        4,
        lm("qwen3", num_key_value_heads=1).using(tp=2, cp=2, zero=1),
        replace(lm("phi3"), batches=padded_and_packed).using(tp=2, cp=2, sequence_parallel=True),
        TIED.using(tp=2, cp=2, sequence_parallel=True, zero=3, recompute=True, precision="bf16"),
    )


def test_with_data_parallel():
    uneven = replace(TIED, batches=partial(zoo.token_batches, lengths=(7, 4, 5))).using(cp=2)
    check(4, uneven.using(zero=2, offload=True), uneven.using(zero=3, zero_group=2))


def test_options():
    models = [partly_frozen, partial(checkpointed, True), partial(checkpointed, False)]
    cases = [replace(lm(), model=model) for model in models]
    cases += [
        replace(lm("gpt2"), loss_fn=sequence_loss),
        lm().using(precision="fp16", initial_loss_scale=16.0),
        lm().using(precision="bf16", amp_level="O1", recompute=True),
        lm().using(precision="bf16", keep_fp32=["*RMSNorm", "*.1.self_attn", "lm_head"]),
    ]
    check(2, *(case.using(cp=2) for case in cases))


def test_lora():
    pytest.importorskip("peft")
    check(2, replace(lm(), model=with_lora).using(cp=2, zero=3))


def _squares_saved():
    engine, (batch,), shapes = lm().using(cp=2).engine(), zoo.token_batches(0, lengths=(14,)), []
    batch["attention_mask"] = (torch.arange(14) < torch.tensor([[14], [9]])).long()
    batch["labels"][1, 9:] = -100
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (shapes.append(t.shape[-2:]), t)[1], lambda t: t):
        engine.accumulate([batch])
    assert shapes
    return shapes.count((14, 14))


def _host_masks(cases):
    squares, calls, found = _squares_saved(), [], []
    attention.has_varlen = attention.fits_varlen = lambda *_: True
    attention.varlen.varlen_attn = lambda *a, **k: (calls.append(1), varlen_by_hand(*a, **k))[1]
    for case in cases:
        found.append(record(case))
        assert calls
        calls.clear()
    return squares, found


def test_right_padding_saves_no_mask_and_documents_take_the_variable_length_route():
    cases = [lm().using(recompute=True), lm("mistral", num_key_value_heads=1), lm("gemma3_text"), lm("gpt2")]
    cases = [replace(case, batches=padded_and_packed).using(cp=2) for case in cases]
    squares, found = run_ranks(2, _host_masks, cases)[1]
    assert squares == 0
    for case, records in zip(cases, found, strict=True):
        assert_matches(case, records)


def _different_batches():
    same = zoo.token_batches(0, lengths=(5, 4))
    for options in ({"tp": 2}, {"cp": 2}, {"pp": 2}):
        engine = lm().using(**options).engine()
        # As on a GPU, the values are out of sight once the batch has been moved.
        move, engine._objective._move = engine._objective._move, lambda tensor: tensor.to("meta")
        other = [same[0] | {"input_ids": same[0]["input_ids"].roll(engine.rank)}]
        with pytest.raises(maingrad.MaingradError, match="different micro-batches"):
            engine.evaluate(other)
        engine._objective._move = move
        with pytest.raises(maingrad.MaingradError, match="different micro-batches"):
            engine.evaluate(same[: 1 + engine.rank])
        assert engine.evaluate([dict(sorted(same[0].items(), reverse=bool(engine.rank)))]).count
        with pytest.raises(maingrad.MaingradError, match="different micro-batches"):
            engine.train_step(other)


def test_ranks_of_a_replica_that_get_different_batches_are_refused():
    run_ranks(2, _different_batches)


def _losses():
    found = []
    for options in ({}, {"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"cp": 2}, {"pp": 2}):
        engine = lm().using(**options).engine()
        batches = zoo.token_batches(0, lengths=(9, 2, 6))[engine.dp_rank :: engine.dp_size]
        found += [engine.evaluate(batches), engine.train_step(batches)]
    return found


def test_every_layout_reports_the_same_loss_and_count():
    """N4."""
    _, loss, count = plain_gradients(small(), zoo.token_batches(0, lengths=(9, 2, 6)))
    for results in run_ranks(2, _losses):
        assert [result.count for result in results] == [count] * 10
        assert [result.loss for result in results] == pytest.approx([loss] * 10, rel=1e-6)


def _own_loop():
    engine = lm().using(cp=2).engine()
    model, ids = engine.model, torch.arange(3, 8)[None]
    batches = zoo.token_batches(0, lengths=(7, 4))
    # Both forwards come first, so each backward must remember its own length.
    for loss in [sequence_loss(model(batch["input_ids"]), batch["labels"]) for batch in batches]:
        engine.backward(*loss)
    for option in ("use_cache", "output_hidden_states"):
        with pytest.raises(maingrad.MaingradError, match=option):
            model(ids, **{option: True})
    alone = copy.deepcopy(model)(ids[:, : 2 + engine.rank]).logits  # a copy does not communicate
    assert alone.shape[1] == 2 + engine.rank
    assert model.config._attn_implementation == "sdpa"
    tokens = model.generate(ids, max_new_tokens=4, do_sample=False)
    return engine.full_gradients(), tokens, engine.step()


def test_a_hand_written_loop_and_generation():
    plain = small()
    gradients, loss, count = plain_gradients(plain, zoo.token_batches(0, lengths=(7, 4)), sequence_loss)
    tokens = plain.generate(torch.arange(3, 8)[None], max_new_tokens=4, do_sample=False)
    for found, generated, result in run_ranks(2, _own_loop):
        assert_close(found, gradients, 1e-5)
        assert torch.equal(generated, tokens)
        assert (result.loss, result.count) == (pytest.approx(loss, rel=1e-5), count)


def _dropout(recompute):
    engine = lm("gpt2", resid_pdrop=0.5, attn_pdrop=0.5).using(cp=2, recompute=recompute).engine()
    kept = []
    engine.model.transformer.h[0].mlp.register_forward_hook(lambda _, args, out: kept.append(out != 0))
    engine.accumulate(zoo.token_batches(0, lengths=(8,)))
    return kept[0], engine.full_gradients()


def _both_dropouts():
    return _dropout(False), _dropout(True)


def test_slices_draw_their_own_masks_and_recomputation_finds_them_again():
    (first, again), (second, _) = run_ranks(2, _both_dropouts)
    assert first[0].shape == (2, 4, 32)
    assert not torch.equal(first[0], second[0])
    assert_close(again[1], first[1], 0)
