"""What the user's own code may do to the model, its gradients and the optimizer."""

import copy
import gc
import io
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from ranks import on_ranks, run_ranks
from reference import REGRESSION, Case, assert_close, check, plain_gradients
from spawns import each, on
from torch import nn
from zoo import Unruly, named

import maingrad
from maingrad import Engine, MaingradError, Strategy

STAGES = (0, 1, 2, 3)


def regression(optimizer=None, **strategy):
    model = zoo.mlp()
    optimizer = (optimizer or zoo.adamw)(model)
    strategy = Strategy(**{"precision": "fp32"} | strategy)
    return Engine(model, optimizer, strategy, loss_fn=zoo.squared_error, device="cpu"), optimizer


def exact(batches):
    return plain_gradients(zoo.mlp(), batches, zoo.squared_error)[0]


def at_rate_zero(kind, model):
    return kind(model.parameters(), lr=0.0)


@on_ranks(2)
def test_weights_set_after_wrapping_remain():
    other = {name: value + 0.1234567 for name, value in named(zoo.mlp()).items()}
    for kind in (torch.optim.AdamW, torch.optim.SGD):
        for options in [{"zero": stage} for stage in STAGES] + [{"offload": True}]:
            engine, _ = regression(partial(at_rate_zero, kind), precision="bf16", **options)
            engine.train_step(zoo.vector_batches(0))
            if options.get("zero") == 3:
                with pytest.raises(MaingradError, match="load_state_dict cannot reach"):
                    engine.model.load_state_dict(other)
                assert_close(engine.full_parameters(), named(zoo.mlp()), 0)
                continue
            engine.model.load_state_dict(other)
            engine.model[0].weight.data.fill_(0.5)  # leaves no trace in any version counter
            engine.model[4].weight.data = torch.ones(3, 12, dtype=torch.bfloat16)  # leaves the bucket
            engine.train_step(zoo.vector_batches(1))
            edited = {"0.weight": torch.full((12, 6), 0.5), "4.weight": torch.ones(3, 12)}
            assert_close(named(engine.model), {k: v.bfloat16() for k, v in (other | edited).items()}, 0)
            masters = engine.full_parameters()
            # A master that already rounds to the value written is rightly kept.
            assert_close({name: masters.pop(name) for name in edited}, edited, 2**-9)
            assert_close(masters, {name: other[name] for name in masters}, 0)


CLEARS = [
    lambda model, optimizer: model.zero_grad(),
    lambda model, optimizer: model.zero_grad(set_to_none=False),
    lambda model, optimizer: optimizer.zero_grad(),
]


@on_ranks(2)
def test_changes_to_gradients_are_honoured_or_refused():
    first, second = zoo.vector_batches(0), zoo.vector_batches(1)
    for stage in STAGES:
        for clear in CLEARS:
            engine, optimizer = regression(zero=stage)
            clear(engine.model, optimizer)
            engine.accumulate(first[engine.rank :: 2])
            clear(engine.model, optimizer)
            engine.accumulate(second[engine.rank :: 2])
            assert_close(engine.full_gradients(), exact(second), 1e-5)

        engine, _ = regression(zero=stage)
        engine.accumulate(first[engine.rank :: 2])
        weight, other = engine.model[0].weight, engine.model[4].weight
        if stage >= 2:
            with pytest.raises(MaingradError, match="sharded over the ranks"):
                weight.grad = weight.grad * 2
            continue
        weight.grad = weight.grad * 2
        other.grad.mul_(3)
        expected = exact(first)
        expected["0.weight"] *= 2
        expected["4.weight"] *= 3
        assert_close(engine.full_gradients(), expected, 1e-5)


def zero_loss(output, labels):
    return output.sum() * 0, 1


@on_ranks(3)
def test_groups_in_one_bucket_keep_their_own_settings():
    for options in [{"zero": stage} for stage in STAGES] + [{"zero": 2, "offload": True}]:
        model = zoo.mlp()
        before, parameters = named(model), list(model.parameters())
        groups = [
            {"params": parameters[::2], "lr": 0.5, "weight_decay": 0.5},
            {"params": parameters[1::2], "lr": 0.25, "weight_decay": 0.5},
        ]
        strategy = Strategy(precision="bf16", **options)
        engine = Engine(model, torch.optim.AdamW(groups), strategy, loss_fn=zero_loss, device="cpu")
        engine.train_step(zoo.vector_batches(0))
        shrunk = {
            name: value * (0.875 if at % 2 else 0.75) for at, (name, value) in enumerate(before.items())
        }
        assert_close(engine.full_parameters(), shrunk, 0)


@on_ranks(2)
def test_two_engines_share_nothing():
    def train(engines):
        for step in range(2):
            for engine in engines:
                engine.accumulate(zoo.vector_batches(step)[engine.rank :: 2])
            for engine in reversed(engines):
                engine.step()
        return [engine.full_parameters() for engine in engines]

    options = [{"zero": 3, "precision": "fp16", "initial_loss_scale": 4}, {"zero": 1, "precision": "bf16"}]
    together = train([regression(**option)[0] for option in options])
    for option, weights in zip(options, together, strict=True):
        assert_close(weights, train([regression(**option)[0]])[0], 0)


def test_an_engine_that_is_dropped_is_freed():
    engine = Case().using(precision="bf16").engine()
    engine.train_step(zoo.token_batches(0))
    held = [weakref.ref(engine._store.buckets[0]), weakref.ref(engine.model.lm_head.weight)]
    del engine
    gc.collect()
    gc.collect()  # the first runs the finaliser that still holds the buckets
    assert [reference() for reference in held] == [None, None]


def frozen_embeddings():
    model = zoo.causal_lm()
    model.get_input_embeddings().requires_grad_(False)
    model.model.layers[1].mlp.requires_grad_(False)
    return model


def own_checkpointing(reentrant):
    model = zoo.causal_lm(tie_word_embeddings=True)
    model.model.layers[2].mlp = model.model.layers[0].mlp
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": reentrant})
    return model


CHECKPOINTED = [Case(model=partial(own_checkpointing, reentrant)) for reentrant in (True, False)]
WAYS = ("twice", "reversed", "borrowed", "reentrant", "checkpointed")
UNRULY = [
    Case(model=frozen_embeddings),
    *CHECKPOINTED,
    *(replace(REGRESSION, model=partial(Unruly, way)) for way in WAYS),
    replace(REGRESSION, model=partial(Unruly, "twice")).using(recompute=True),
]


@each(on(2, *(case.using(zero=stage, bucket_mb=0.001) for case in UNRULY for stage in STAGES)))
def test_shared_frozen_and_checkpointed_blocks(scenario):
    scenario.check()


@pytest.mark.parametrize("reentrant", [True, False])
def test_own_checkpointing_in_16_bits(reentrant):
    options = {"precision": "fp16", "initial_loss_scale": 4}  # on a CPU, fp16 products are emulated in FP32
    check(1, Case(options, partial(own_checkpointing, reentrant), steps=1))


@on_ranks(2)
def test_a_hand_written_loop_with_several_forwards_before_a_backward():
    batches = zoo.vector_batches(0, sizes=(3, 4, 5, 6, 2, 3))
    for stage in STAGES:
        for last in (False, True):
            engine, _ = regression(zero=stage, bucket_mb=0.001)
            one, two, three = (zoo.squared_error(engine.model(x), y) for x, y in batches[engine.rank :: 2])
            engine.evaluate(batches[:1])
            engine.backward(one[0] + two[0], one[1] + two[1], last=last)  # a promise that is then broken
            engine.backward(*three, last=last)
            assert_close(engine.full_gradients(), exact(batches), 1e-5)
            norm = torch.cat([value.flatten() for value in exact(batches).values()]).norm()
            assert engine.step().grad_norm == pytest.approx(float(norm), rel=1e-5)
        with pytest.raises(MaingradError, match=r"engine\.backward"):
            engine.model(batches[0][0]).sum().backward()
        with pytest.raises(MaingradError, match="before the last step"):
            engine.backward(*three)


def hooked():
    model = zoo.mlp()
    model[0].weight.register_hook(lambda gradient: gradient * 2)
    nn.utils.parametrizations.weight_norm(model[4])
    return model


def test_gradient_hooks_and_parametrisations_go_through_autograd():
    model = hooked()
    engine = Engine(
        model, zoo.adamw(model), Strategy(precision="fp32"), loss_fn=zoo.squared_error, device="cpu"
    )
    seen = []
    model[1][0].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.shape))
    engine.accumulate(zoo.vector_batches(0))
    expected = plain_gradients(hooked(), zoo.vector_batches(0), zoo.squared_error)[0]
    assert_close(engine.full_gradients(), expected, 1e-5)
    assert seen == [(12, 12)] * 5


def test_a_gradient_penalty():
    def penalised(model, x, y):
        x = x.clone().requires_grad_()
        loss, count = zoo.squared_error(model(x), y)
        return loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), count

    (engine, _), plain, batch = regression(), zoo.mlp(), zoo.vector_batches(0)[0]
    engine.backward(*penalised(engine.model, *batch))
    (penalised(plain, *batch)[0] / 4).backward()
    assert_close(engine.full_gradients(), {n: p.grad for n, p in plain.named_parameters()}, 1e-5)


@on_ranks(3)
def test_optimizer_state_is_carried_over():
    for make in (zoo.adamw, lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)):
        models = [zoo.mlp(), zoo.mlp()]
        optimizers = [make(model) for model in models]
        for model, optimizer in zip(models, optimizers, strict=True):
            plain_gradients(model, zoo.vector_batches(0), zoo.squared_error)
            optimizer.step()
        strategy = Strategy(precision="fp32", zero=2)
        engine = Engine(models[0], optimizers[0], strategy, loss_fn=zoo.squared_error, device="cpu")
        optimizers[0].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
        engine.train_step(zoo.vector_batches(1)[engine.rank :: 3])
        plain_gradients(models[1], zoo.vector_batches(1), zoo.squared_error)
        optimizers[1].step()
        assert_close(engine.full_parameters(), named(models[1]), 1e-5)


def test_a_copy_or_pickle_of_the_model_is_a_plain_model():
    engine, _ = regression()
    engine.train_step(zoo.vector_batches(0))
    file = io.BytesIO()
    torch.save(engine.model, file)
    x = torch.ones(2, 6)
    expected = engine.model(x).detach()
    twins = [copy.deepcopy(engine.model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    engine.train_step(zoo.vector_batches(1))
    for twin in twins:
        assert torch.allclose(twin(x), expected)
        twin(x).sum().backward()
        assert twin[0].weight.grad is not None


def test_a_failed_step_leaves_nothing_behind():
    (engine, _), batches = regression(), zoo.vector_batches(0)
    with pytest.raises(RuntimeError):
        engine.train_step([batches[0], (torch.ones(2, 5), torch.ones(2, 3))])
    engine.accumulate(batches)
    assert_close(engine.full_gradients(), exact(batches), 1e-5)


def test_the_users_random_stream_is_left_alone():
    engine = Case(model=partial(zoo.causal_lm, "gpt2", resid_pdrop=0.5)).engine()
    state, batch = torch.get_rng_state(), zoo.token_batches(0)[:1]
    engine.accumulate(batch)
    once = engine.full_gradients()
    engine.accumulate(batch)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.allclose(
        once["transformer.wte.weight"], engine.full_gradients()["transformer.wte.weight"]
    )


def _loaded_from_meta(folder):
    results = []
    for weights in (folder, None):
        for stage in STAGES:
            with maingrad.empty_weights():
                model = zoo.causal_lm("gemma3_text")
            strategy = Strategy(precision="fp32", zero=stage)
            engine = Engine(model, zoo.adamw(model), strategy, weights=weights, device="cpu")
            assert model.lm_head.weight is model.model.embed_tokens.weight
            results.append((engine.full_parameters(), engine.evaluate(zoo.token_batches(0)).loss))
    with pytest.raises(MaingradError, match=r"engine\.full_parameters"):
        model.state_dict()
    with pytest.raises(MaingradError, match=r"engine\.full_parameters"):
        model.lm_head.weight.sum()
    assert not any(bucket.present for bucket in engine._store.buckets if bucket.layout.transient)
    return results


def test_loading_from_the_meta_device(tmp_path):
    source = zoo.causal_lm("gemma3_text")
    source.save_pretrained(tmp_path)
    results, alone = run_ranks(3, _loaded_from_meta, tmp_path)[0], run_ranks(1, _alone_from_scratch)[0]
    for weights, loss in results[:4]:
        assert_close(weights, named(source), 0)
        assert loss == pytest.approx(plain_gradients(source, zoo.token_batches(0))[1], rel=1e-5)
    for weights, _ in results[4:]:
        assert_close(weights, alone, 0)


def _alone_from_scratch():
    with maingrad.empty_weights():
        model = zoo.causal_lm("gemma3_text")
    return Engine(model, zoo.adamw(model), device="cpu").full_parameters()
