"""`token_loss_fn`, `log_probs`, `predict`, frozen engines and distillation, against plain PyTorch."""

import warnings
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import families
import pytest
import torch
import transformers
import zoo
from by_tokens import READ_TOO, assert_trained_and_read, frozen, preference, with_extras
from mixtures import moe
from ranks import on_ranks
from reference import (
    Case,
    assert_close,
    plain_divergence,
    plain_log_probs,
    plain_logits,
    record_all,
)
from spawns import each, on
from splitting import small, with_lora

from maingrad import MaingradError
from maingrad.engine import taught
from maingrad.kernels import head as head_kernel
from maingrad.loss.distill import Distillation


def banning(family="llama"):
    """Its logits are changed in place, so they are made whole."""
    model = small(family)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.mul_(0.5))
    return model


TIED = Case(model=partial(small, tie_word_embeddings=True), batches=with_extras, token_loss_fn=preference)
CAPPED = replace(TIED, model=partial(small, "gemma2"))
BANNING = replace(TIED, model=banning)
LORA = replace(TIED, model=with_lora)
SAVES_HEAD = replace(TIED, model=partial(with_lora, modules_to_save=["lm_head"]))
# Five micro-batches, so that one replica of two runs a stand-in.
EXPERTS = replace(
    moe("mixtral", output_router_logits=True, router_aux_loss_coef=0.1),
    batches=partial(with_extras, batches=moe().batches),
    token_loss_fn=preference,
)
ON_TWO = [
    TIED.using(zero=3),
    TIED.using(tp=2, sequence_parallel=True),
    TIED.using(pp=2, pp_schedule="zero_bubble"),
    CAPPED.using(tp=2),
    CAPPED.using(cp=2, zero=2),
    BANNING.using(cp=2),
    SAVES_HEAD.using(zero=3),
    EXPERTS.using(ep=2),
]
ON_FOUR = [
    TIED.using(tp=2, cp=2, zero=3, recompute=True),
    TIED.using(pp=2, zero=3, offload=True, offload_weights=True),
    replace(TIED, model=partial(small, num_hidden_layers=4)).using(
        pp=2, tp=2, pp_schedule="interleaved", pp_chunks=2
    ),
    BANNING.using(tp=2, pp=2),
    LORA.using(tp=2, cp=2),
    SAVES_HEAD.using(tp=2, pp=2, pp_schedule="zero_bubble"),
    SAVES_HEAD.using(tp=2, cp=2, sequence_parallel=True),
    EXPERTS.using(ep=2, pp=2),
    EXPERTS.using(ep=2, tp=2, zero=3),
]
HALF = [
    TIED.using(precision="bf16", zero=3),
    TIED.using(precision="fp16", pp=2, initial_loss_scale=16.0),
    TIED.using(precision="bf16", amp_level="O1", zero=1),
]


@each(on(1, TIED, BANNING), on(2, *ON_TWO, *HALF), on(4, *ON_FOUR, marks=[pytest.mark.slow]))
def test_a_loss_by_tokens_has_plain_pytorchs_gradients(scenario):
    scenario.check()


def readings(case):
    """Of a trained engine, between two parts of a step, and of a frozen one. Replica 1 also reads nothing."""
    engine, reference = case.engine(), frozen(case)
    batches = case.share(engine, 0)
    inputs = [
        {key: value for key, value in one.items() if key not in ("labels", "extras")} for one in batches
    ]
    engine.accumulate(batches)
    before = engine.full_gradients()
    found = [
        (one.log_probs(batches), [output.logits for output in one.predict(inputs)])
        for one in (engine, reference)
    ]
    assert len(reference.log_probs(batches[: 1 - engine.dp_rank])) == 1 - engine.dp_rank
    assert_close(engine.full_gradients(), before, 0)
    assert engine.model.training
    return engine.dp_rank, engine.dp_size, found


READ = partial(record_all, run=readings)


@each(on(2, *ON_TWO, run_all=READ), on(4, *ON_FOUR, run_all=READ, marks=[pytest.mark.slow]))
def test_every_rank_of_a_replica_reads_plain_pytorchs_values(scenario):
    model, by_replica = scenario.case.model().eval(), {}
    for replica, replicas, found in scenario.result():
        batches = scenario.case.batches(0)[replica::replicas]
        torch.testing.assert_close(found, by_replica.setdefault(replica, found), rtol=0, atol=0)
        for log_probs, logits in found:
            for batch, values, scores in zip(batches, log_probs, logits, strict=True):
                assert not values.requires_grad and not values[batch["labels"][:, 1:] == -100].any()
                torch.testing.assert_close(values, plain_log_probs(model, batch), rtol=1e-5, atol=1e-5)
                real = batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()
                torch.testing.assert_close(
                    scores[real], plain_logits(model, batch)[real], rtol=1e-5, atol=1e-5
                )


def with_adapters_off(case):
    """The reference's values after a step, and two steps' weights with and without reading them."""
    found = []
    for reads in (True, False):
        engine = case.engine()
        for step in range(2):
            engine.train_step(case.share(engine, step))
            if reads:
                with engine.model.disable_adapter():
                    values = engine.log_probs(case.batches(0))
        found.append(engine.full_parameters())
    return values, *found


@each(
    on(
        2,
        *(LORA.using(**layout) for layout in ({"zero": 3}, {"tp": 2}, {"pp": 2})),
        SAVES_HEAD.using(zero=3),
        run_all=partial(record_all, run=with_adapters_off),
    )
)
def test_with_its_adapters_off_a_model_is_its_base_and_goes_on_training(scenario):
    expected = [plain_log_probs(small().eval(), batch) for batch in scenario.case.batches(0)]
    for values, interrupted, plain in scenario.result():
        torch.testing.assert_close(values, expected, rtol=1e-5, atol=1e-5)
        assert_close(interrupted, plain, 0)


def held_bytes(cases):
    engine = frozen(cases[0])
    tensors = [t for b in engine._store.buckets for t in (b.weight, b.weight_shard, b.grad_shard)]
    tensors += [bucket.masters.held for bucket in engine._store.buckets]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
    return [sum(storages.values()) / sum(p.numel() for p in engine.model.parameters())]


WIDE = Case(model=partial(small, hidden_size=256, intermediate_size=512))


@each(on(2, WIDE.using(precision="bf16", zero=3), run_all=held_bytes))
def test_a_frozen_model_takes_two_bytes_a_parameter_over_all_ranks(scenario):
    assert 2 <= sum(scenario.result()) < 2.02


def test_a_frozen_engine_refuses_to_train():
    engine, batches = frozen(TIED), zoo.token_batches(0)
    for call in (partial(engine.train_step, batches), partial(engine.accumulate, batches), engine.step):
        with pytest.raises(MaingradError, match="has no optimizer"):
            call()
    assert engine.evaluate(batches) == Case(model=TIED.model).engine().evaluate(batches)
    assert "frozen" in engine.describe()["optimizer state"]
    with pytest.raises(MaingradError, match="need an optimizer"):
        frozen(TIED, max_grad_norm=1.0)


def test_a_frozen_engine_takes_a_trained_ones_weights(tmp_path):
    engine, reference, batches = TIED.engine(), frozen(TIED), with_extras(0)
    engine.train_step(batches)
    engine.save(tmp_path / "step")
    reference.load(tmp_path / "step", weights_only=True)
    torch.testing.assert_close(reference.log_probs(batches), engine.log_probs(batches), rtol=0, atol=0)
    (half := frozen(TIED.using(precision="bf16"))).load(tmp_path / "step", weights_only=True)
    assert not any(bucket.masters.apart for bucket in half._store.buckets)
    rounded = {name: one.bfloat16().float() for name, one in engine.full_parameters().items()}
    assert_close(half.full_parameters(), rounded, 0)


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=zoo.VOCABULARY, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


@on_ranks(2)
def test_a_pipeline_predicts_no_placeholder():
    batch, case = zoo.token_batches(0)[0], Case().using(pp=2)
    asked = {"input_ids": batch["input_ids"], "output_hidden_states": True}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (output,) = (engine := frozen(case, small)).predict([asked])
    assert any("predict gives None" in str(one.message) for one in caught) == (engine.rank == 1)
    torch.testing.assert_close(output.hidden_states, (None, *small().eval()(**asked).hidden_states[1:]))
    (output,), expected = frozen(case.using(pp_cuts=[2]), t5).predict([batch]), t5()(**batch)
    for key in ("logits", "encoder_last_hidden_state"):
        torch.testing.assert_close(output[key], expected[key])


def test_an_encoder_decoder_and_extras_without_a_loss_for_them_are_named():
    with pytest.raises(MaingradError, match="log-probabilities are those of the next token, which T5"):
        frozen(TIED, t5).log_probs(zoo.token_batches(0))
    with pytest.warns(UserWarning, match='no token_loss_fn, so "extras" go to the model'):
        Case(model=small).engine().train_step(with_extras(0)[:1])


@pytest.mark.parametrize(
    "arguments, change, message",
    [
        ({"loss_fn": zoo.next_token_loss}, {}, "not both"),
        ({"token_loss_fn": 3}, {}, "token_loss_fn must be a function"),
        (
            {"token_loss_fn": lambda values, _: values.sum()},
            {},
            r"token_loss_fn must return \(loss_sum, count",
        ),
        ({}, {"labels": None}, 'no "labels"'),
        ({}, {"shift_labels": torch.ones(2, 10, dtype=torch.long)}, "unshifted"),
        ({}, {"labels": torch.full((2, 10), 5000)}, "a label is 5000"),
    ],
)
def test_mistakes_are_named(arguments, change, message):
    with pytest.raises(MaingradError, match=message):
        TIED.engine(**arguments).train_step([with_extras(0)[0] | change])


def test_a_plain_module_predicts_from_bare_tensors_and_a_loss_fn_does_not_hinder_log_probs():
    inputs = zoo.vector_batches(0)[0][0]
    torch.testing.assert_close(frozen(Case(model=zoo.mlp)).predict([inputs]), [zoo.mlp()(inputs)])
    engine, (batch, *_) = Case(loss_fn=zoo.next_token_loss).engine(), zoo.token_batches(0)
    torch.testing.assert_close(engine.log_probs([batch]), [plain_log_probs(zoo.causal_lm(), batch)])


def test_the_heads_gradient_is_not_rounded_to_16_bits():
    engine = replace(TIED, model=small).using(precision="bf16").engine()
    engine.accumulate(with_extras(0)[:1])
    gradient = engine.full_gradients()["lm_head.weight"]
    assert (gradient != gradient.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("use", ["token_loss_fn", "log_probs", "distillation", "a copy", "the original"])
def test_only_labelled_tokens_get_logits_and_never_all_at_once(use, monkeypatch):
    chunks, product = [], head_kernel.product

    def watched(left, right, *bias, emulate):
        result = product(left, right, *bias, emulate=emulate)
        if result.shape[1] == zoo.VOCABULARY:
            assert all(chunk() is None for chunk, _ in chunks)
            chunks.append((weakref.ref(result), len(left)))
        return result

    monkeypatch.setattr(head_kernel, "product", watched)
    batch = with_extras(0, partial(zoo.token_batches, lengths=(200,), rows=3))[0]
    case = SAVES_HEAD if use in ("a copy", "the original") else CAPPED
    engine = case.engine(**{"token_loss_fn": Distillation(0.5, 1.0)} if use == "distillation" else {})
    batches = taught(frozen(CAPPED), [batch]) if use == "distillation" else [batch]
    with engine.model.disable_adapter() if use == "the original" else nullcontext():
        engine.accumulate(batches) if use in ("token_loss_fn", "distillation") else engine.log_probs(batches)
    rows, labelled = [length for _, length in chunks], (batch["labels"][:, 1:] != -100).sum()
    assert sum(rows) == labelled * (2 if use == "token_loss_fn" else 1) and max(rows) < labelled


def wider_teacher():
    return small("gemma2", hidden_size=48, tie_word_embeddings=True)


def distilled(case, teacher):
    engine, reference = case.engine(), frozen(case, teacher)
    batches = [{k: v for k, v in batch.items() if k != "extras"} for batch in case.share(engine, 0)]
    evaluated = engine.evaluate(taught(reference, batches))
    engine.accumulate(taught(reference, batches))
    return evaluated, engine.full_gradients(), engine.step()


def all_distilled(pairs):
    return record_all(pairs, run=lambda pair: distilled(*pair))


def student(case, beta, teacher=wider_teacher, **layout):
    return replace(case, token_loss_fn=Distillation(beta, 2.0)).using(**layout), teacher


NO_BALANCING = replace(EXPERTS, model=moe("mixtral", output_router_logits=False).model)


def plain_distillation(case, teacher):
    model, teacher, beta = case.model(), teacher().eval(), case.token_loss_fn.beta
    losses = []
    for batch in case.batches(0):
        both = (
            plain_logits(one, batch)[:, :-1][batch["labels"][:, 1:] != -100] / 2 for one in (model, teacher)
        )
        losses.append(plain_divergence(next(both).double(), next(both).detach().double(), beta))
    loss = torch.cat(losses).mean()
    loss.backward()
    gradients = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()}
    return loss.item(), sum(map(len, losses)), gradients


@each(
    on(
        2,
        student(TIED, 0.0, zero=3),
        student(CAPPED, 0.3, tp=2),
        student(TIED, 1.0, cp=2),
        student(TIED, 0.5, pp=2),
        student(BANNING, 0.5, tp=2),
        student(TIED, 1.0, banning, tp=2),
        student(NO_BALANCING, 0.5, partial(NO_BALANCING.model, hidden_size=48), ep=2),
        run_all=all_distilled,
    ),
    name=lambda pair: f"{pair[0].strategy} beta {pair[0].token_loss_fn.beta}",
)
def test_distillation_has_plain_pytorchs_loss_and_gradients(scenario):
    loss, count, gradients = plain_distillation(*scenario.case)
    for evaluated, found, result in scenario.result():
        assert (evaluated.count, result.count) == (count, count)
        assert (evaluated.loss, result.loss) == pytest.approx((loss, loss), rel=1e-5)
        assert_close(found, gradients, 1e-5)


def test_a_teacher_with_another_vocabulary_is_refused():
    case, _ = student(TIED, 0.5)
    with pytest.raises(MaingradError, match="needs one vocabulary"):
        distilled(case, partial(small, vocab_size=zoo.VOCABULARY + 3))


GPU = [pytest.mark.gpu]


def pretrained(family, folder):
    options = {"dtype": torch.float32, "use_kernels": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / family, **options)
    for name, parameter in model.named_parameters():
        # The decays' gradients nearly cancel: the weights' last bits move plain PyTorch's by 1e-5.
        parameter.requires_grad_(not name.endswith(("linear_attn.A_log", "linear_attn.dt_bias")))
    return model.train()


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in families.NAMED if name in families.names()])
def test_a_checkpoint_of_today_trains_on_log_probabilities(family, tmp_path):
    families.build(family).save_pretrained(tmp_path / family)
    batches = partial(with_extras, batches=partial(zoo.token_batches, lengths=(16, 9)))
    case = Case(
        model=partial(pretrained, family, tmp_path), batches=batches, token_loss_fn=preference, steps=1
    )
    cases = [case.using(**layout) for layout in ({"zero": 3}, {"tp": 2}, {"cp": 2}, {"pp": 2})]
    for one, ranks in zip(cases, on(2, *cases, run_all=READ_TOO).results(), strict=True):
        assert_trained_and_read(one, ranks)


def on_gpu(case, **layout):
    return replace(case, device="cuda:0", steps=1).using(**layout)


ON_GPUS = [on_gpu(TIED, pp=2), on_gpu(CAPPED, tp=2), on_gpu(BANNING, cp=2, zero=3), on_gpu(EXPERTS, ep=2)]


def on_the_host(case):
    replica, replicas, found = readings(case)
    assert all(tensor.is_cuda for pair in found for tensors in pair for tensor in tensors)
    return replica, replicas, [[[tensor.cpu() for tensor in tensors] for tensors in pair] for pair in found]


@pytest.mark.usefixtures("host_kernels")
@each(on(2, *ON_GPUS, on_gpu(TIED, zero=3, precision="bf16"), marks=GPU, timeout=400))
def test_gpus_train_on_log_probabilities(scenario):
    scenario.check()


@pytest.mark.usefixtures("host_kernels")
@each(on(2, *ON_GPUS[:2], run_all=partial(record_all, run=on_the_host), marks=GPU, timeout=400))
def test_gpus_read(scenario):
    test_every_rank_of_a_replica_reads_plain_pytorchs_values(scenario)


@pytest.mark.usefixtures("host_kernels")
@each(
    on(
        2,
        student(on_gpu(CAPPED), 0.3, tp=2),
        student(on_gpu(BANNING), 0.0, zero=3),
        run_all=all_distilled,
        marks=GPU,
        timeout=400,
    ),
    name=lambda pair: str(pair[0].strategy),
)
def test_gpus_distil(scenario):
    test_distillation_has_plain_pytorchs_loss_and_gradients(scenario)


@pytest.mark.gpu
def test_labels_on_the_device_give_the_same_and_the_host_does_not_wait(host_kernels):
    engine, batches = on_gpu(TIED).engine(), with_extras(0, zoo.token_batches)
    moved = [batch | {"labels": batch["labels"].cuda()} for batch in batches]
    engine.train_step(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found, expected = engine.log_probs(moved), engine.log_probs(batches)
        engine.accumulate(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_reading_between_replays_of_a_graph_changes_nothing(host_kernels):
    case = Case({"compile": True}, small, partial(zoo.token_batches, lengths=(8, 8, 8)), device="cuda")
    with torch.compiler.set_stance("force_eager"):
        ours, plain = case.engine(), case.engine()
        for step in range(3):
            found = ours.log_probs(case.batches(step))
            ours.predict(case.batches(step))
            assert ours.train_step(case.batches(step)) == plain.train_step(case.batches(step))
    assert "CUDA graphs" in ours.describe()["fast paths"] and found[0].any()
    assert_close(ours.full_parameters(), plain.full_parameters(), 0)


@pytest.mark.slow
def test_compiled_blocks_notice_that_the_adapters_are_off():
    values, interrupted, plain = with_adapters_off(LORA.using(compile=True))
    expected = [plain_log_probs(small().eval(), batch) for batch in LORA.batches(0)]
    torch.testing.assert_close(values, expected, rtol=1e-5, atol=1e-5)
    assert_close(interrupted, plain, 1e-6)
