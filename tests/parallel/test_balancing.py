"""The balancing loss and the routers' biases are plain PyTorch's and transformers', on every layout."""

import copy
import gc
import weakref
from dataclasses import replace
from functools import partial

import families
import peft
import pytest
import routers
import torch
import transformers
import zoo
from mixtures import moe
from ranks import close_groups, run_ranks
from reference import Case, assert_close, check, plain_gradients, plain_step
from spawns import each, on
from splitting import padded_and_packed

import maingrad
from maingrad import MaingradError
from maingrad.data import Collator
from maingrad.hf.structure import plan_model
from maingrad.parallel.expert import balance
from maingrad.plan.model import inside_any

SLOW = [pytest.mark.slow]
RATE = 0.01


def with_padding(step):
    """Masks on either side, packed rows, and packed rows of which one is padded. No length is even."""
    ids = zoo.token_batches(step + 9, lengths=(11,))[0]["input_ids"].tolist()
    rows = [
        {"input_ids": ids[0], "position_ids": [*range(7), *range(4)]},
        {"input_ids": ids[1][:4], "position_ids": [0, 1, 0, 1]},
    ]
    return [*padded_and_packed(step), Collator()(rows)]


def balanced(family, coefficient=None, rate=0.0, **changes):
    options = {"router_aux_loss_coef": coefficient, "router_bias_update_rate": rate}
    return replace(moe(family, use_cache=False, **changes), batches=with_padding, balancing=options)


MIXTRAL = balanced("mixtral", router_aux_loss_coef=0.5, output_router_logits=True)
DEEPSEEK = balanced("deepseek_v3", 0.5)
DEEP = balanced("qwen3_moe", 0.5, num_hidden_layers=4, mlp_only_layers=[1])
BIASED = balanced("deepseek_v3", rate=RATE)
ERNIE = balanced("ernie4_5_moe", rate=RATE, moe_layer_start_index=0, moe_layer_end_index=1)


def _last_batch(step):
    return with_padding(step)[-1:]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.5}),
        ("jetmoe", {"aux_loss_coef": 0.5}),
        ("doge", {"router_aux_loss_coef": 0.5, "is_moe": True, "num_experts": 16, "num_experts_per_tok": 2}),
        ("dbrx", {"ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_loss_weight": 0.5}}),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_the_models_own_forward(family, settings):
    if families.OLDER and family != "mixtral":
        pytest.skip(f"this transformers has no sound balancing loss for {family}")
    case = balanced(family, output_router_logits=True, **settings)
    plain, engine, batch = case.model(), case.engine(), with_padding(0)[1]
    output = plain(**batch, output_router_logits=True, use_cache=False)
    output.loss.backward()
    engine.accumulate([batch])
    found = {name: one for name, one in engine.full_gradients().items() if one.any()}
    assert_close(found, {n: p.grad for n, p in plain.named_parameters() if n in found}, 1e-5)
    assert engine.step().aux_loss == pytest.approx(output.aux_loss.item(), rel=1e-6)


DOGE = balanced("doge", 0.5, is_moe=True, num_experts=16, num_experts_per_tok=2)
OWN_LOSSES = [balanced("jetmoe", 0.5).using(cp=2), DOGE.using(cp=2), DOGE.using(tp=2)]
"""An older transformers has no sound balancing loss for these."""


@each(
    on(
        1,
        MIXTRAL,
        DEEPSEEK,
        balanced("llama4_text", 0.5),
        balanced("llama4_text", output_router_logits=True),
        replace(MIXTRAL, balancing={"router_aux_loss_coef": 0}),
        replace(MIXTRAL, balancing={"router_aux_loss_coef": 2.0}),
        replace(MIXTRAL, balancing={"router_aux_loss_coef": 2.0}, loss_fn=zoo.next_token_loss),
        MIXTRAL.using(recompute=True, offload_activations=True),
        MIXTRAL.using(recompute_modules=["*.mlp"]),
    ),
    on(
        2,
        MIXTRAL.using(zero=3),
        MIXTRAL.using(tp=2),
        MIXTRAL.using(tp=2, sequence_parallel=True),
        MIXTRAL.using(cp=2, recompute=True),
        DEEP.using(pp=2, pp_schedule="interleaved", pp_chunks=2),
        replace(DEEPSEEK, batches=_last_batch).using(ep=2),
    ),
    on(
        2,
        DEEP.using(pp=2, pp_schedule="zero_bubble", recompute=True),
        DEEP.using(pp=2, pp_schedule="gpipe", pp_cuts=[1]),
        replace(DEEP, loss_fn=zoo.next_token_loss).using(cp=2),
        MIXTRAL.using(cp=2, precision="bf16"),
        MIXTRAL.using(zero=2, precision="bf16"),
        MIXTRAL.using(cp=2, ep=2, compile=True),
        balanced("llama4_text", 0.5).using(tp=2, sequence_parallel=True),
        *([] if families.OLDER else OWN_LOSSES),
        marks=SLOW,
        timeout=900,
    ),
    on(
        4,
        DEEPSEEK.using(cp=2, tp=2, sequence_parallel=True, ep=2),
        DEEP.using(pp=2, cp=2, zero=3),
        DEEP.using(pp=2, tp=2, sequence_parallel=True),
        replace(DEEP, batches=_last_batch).using(pp=2, ep=2),
        marks=SLOW,
    ),
)
def test_the_loss_on_a_layout(scenario):
    scenario.check()


def test_the_padding_of_packed_rows_changes_nothing():
    batch, results = with_padding(0)[-1], []
    for pad in (0, 77):
        batch["input_ids"][1, 4:] = pad
        result = MIXTRAL.engine().train_step([batch])
        results.append((result.aux_loss, result.grad_norm, result._imbalance))
    assert results[0] == pytest.approx(results[1], rel=1e-6)


def test_a_batch_can_ask_for_the_loss():
    def batches(step):
        first, second = zoo.token_batches(step, lengths=(5, 7))
        return [first | {"output_router_logits": True}, second]

    check(1, replace(balanced("mixtral", router_aux_loss_coef=0.5), batches=batches, steps=1))


def test_evaluation_leaves_the_loss_out():
    batches = with_padding(0)
    expected = plain_gradients(MIXTRAL.model(), batches)[1]
    assert MIXTRAL.engine().evaluate(batches).loss == pytest.approx(expected, rel=1e-6)


def test_the_exported_config_is_the_users(tmp_path):
    engine = replace(MIXTRAL, balancing={"router_aux_loss_coef": 0.25}).engine()
    engine.train_step(with_padding(0))
    engine.export(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (config.router_aux_loss_coef, config.output_router_logits) == (0.5, True)


def _adds_it_itself(output, labels):
    loss, count = zoo.next_token_loss(output, labels)
    return loss + 0.5 * output.aux_loss * count, count


def _gradients(cases):
    found = []
    for case in cases:
        engine = case.engine()
        engine.evaluate(case.share(engine, 0))
        engine.accumulate(case.share(engine, 0))
        found.append(engine.full_gradients())
        close_groups()
    return found


OWN_LOSS = replace(MIXTRAL, loss_fn=_adds_it_itself)


@each(
    on(1, OWN_LOSS, run_all=_gradients),
    on(2, OWN_LOSS.using(pp=2), OWN_LOSS.using(cp=2), run_all=_gradients, marks=SLOW),
)
def test_a_loss_fn_finds_the_configs_loss_in_the_output(scenario):
    assert_close(scenario.result()[0], plain_gradients(MIXTRAL.model(), with_padding(0))[0], 1e-5)


@pytest.mark.parametrize("coefficient", [None, 2.0])
def test_the_users_loop_gets_the_loss_once_with_backwards_in_any_order(coefficient):
    case, batches = replace(MIXTRAL, balancing={"router_aux_loss_coef": coefficient}), with_padding(0)[:2]
    engine = case.engine()
    engine.model(**batches[0])  # never gets a backward
    losses = [engine.model(**batch).loss for batch in batches]
    for loss, batch in zip(losses, batches, strict=True):
        count = int(batch["labels"][:, 1:].ne(-100).sum())
        engine.backward(loss * count, count)
    gradients, _, _, aux_loss = plain_step(case.model(), batches, coefficient=coefficient)
    assert_close(engine.full_gradients(), gradients, 1e-5)
    result = engine.step()
    assert result.aux_loss == pytest.approx(aux_loss if coefficient else 0, rel=1e-5)
    assert result._imbalance == pytest.approx(routers.move_biases(case.model(), batches, 0))


def test_a_loss_from_a_part_of_the_model_is_refused():
    engine = DEEPSEEK.engine()
    hidden = engine.model.model(with_padding(0)[0]["input_ids"], use_cache=False).last_hidden_state
    with pytest.raises(MaingradError, match="no call of the whole model"):
        engine.backward(hidden.sum(), 1)


def _checkpointed(build, *, reentrant):
    model = build()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def test_the_models_own_checkpointing():
    engine = replace(MIXTRAL, model=partial(_checkpointed, MIXTRAL.model, reentrant=False)).engine()
    engine.accumulate(with_padding(0))
    assert_close(engine.full_gradients(), plain_gradients(MIXTRAL.model(), with_padding(0))[0], 1e-5)


def test_the_models_own_checkpointing_keeps_nothing_that_it_recomputed():
    engine = replace(MIXTRAL, model=partial(_checkpointed, MIXTRAL.model, reentrant=False)).engine()
    results = []
    router = engine.model.model.layers[0].mlp.gate
    router.register_forward_hook(lambda _, inputs, output: results.append(weakref.ref(output[0])))
    engine.accumulate(with_padding(0)[:1])
    gc.collect()
    assert [result() for result in results] == [None, None]


def test_reentrant_checkpointing_is_refused_since_it_would_drop_the_gradient():
    engine = replace(MIXTRAL, model=partial(_checkpointed, MIXTRAL.model, reentrant=True)).engine()
    with pytest.raises(MaingradError, match="reentrant"):
        engine.train_step(with_padding(0))


class OwnMixture(transformers.PreTrainedModel, transformers.GenerationMixin):
    """As code that comes with a model has it: a loss that the engine cannot compute."""

    def __init__(self):
        super().__init__(transformers.MixtralConfig(router_aux_loss_coef=0.25, output_router_logits=True))
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(zoo.VOCABULARY, zoo.VOCABULARY)

    def forward(self, input_ids, **_):
        logits = self.table(input_ids)
        return {"logits": logits, "aux_loss": logits.square().mean()}


def test_a_model_with_routers_of_its_own_computes_the_loss_itself():
    plain, engine, (batch,) = OwnMixture(), Case(model=OwnMixture).engine(), zoo.token_batches(0, (5,))
    output = plain(batch["input_ids"])
    loss, count = zoo.next_token_loss(output["logits"], batch["labels"])
    (loss / count + 0.25 * output["aux_loss"]).backward()
    engine.accumulate([batch])
    assert_close(engine.full_gradients(), {"table.weight": plain.table.weight.grad}, 1e-5)
    assert engine.step().aux_loss == pytest.approx(output["aux_loss"].item())


@pytest.mark.parametrize(
    ("case", "options", "reason"),
    [
        (MIXTRAL, {"router_bias_update_rate": 1e-3}, "has neither: use router_aux_loss_coef"),
        (Case(), {"router_aux_loss_coef": 0.1}, "finds no such router"),
        (MIXTRAL, {"router_aux_loss_coef": -1}, "0 or more"),
        (BIASED, {"router_bias_update_rate": None}, "0 or more"),
    ],
)
def test_an_option_that_cannot_act_is_refused(case, options, reason):
    with pytest.raises(MaingradError, match=reason):
        case.engine(**options)


def _still(model):
    return torch.optim.SGD(model.parameters(), lr=0)


def _biases_of(engine):
    found = {name: one.clone() for name, one in engine.model.named_buffers()} | engine.full_parameters()
    return {name: one for name, one in found.items() if name.endswith(routers.BIASES)}


def _two_steps(cases):
    found = []
    for case in cases:
        engine, imbalances = replace(case, optimizer=_still).engine(), []
        for step in range(2):
            engine.evaluate(case.share(engine, step + 5))
            imbalances.append(engine.train_step(case.share(engine, step))._imbalance)
        found.append((_biases_of(engine), imbalances))
        close_groups()
    return found


def _listed(tensors):
    return {name: one.tolist() for name, one in tensors.items()}


def assert_biases_match(case, ranks):
    plain = case.model()
    rate = case.balancing["router_bias_update_rate"]
    expected = [routers.move_biases(plain, case.batches(step), rate) for step in range(2)]
    for biases, imbalances in ranks:
        assert imbalances == pytest.approx(expected)
        assert _listed(biases) == _listed(routers.biases(plain))


@each(
    on(1, BIASED.using(recompute=True), ERNIE, balanced("minimax_m2", rate=RATE), run_all=_two_steps),
    on(
        2,
        ERNIE.using(zero=3),
        ERNIE.using(pp=2),
        BIASED.using(cp=2),
        BIASED.using(tp=2),
        BIASED.using(tp=2, sequence_parallel=True),
        replace(BIASED, batches=_last_batch).using(ep=2),
        run_all=_two_steps,
    ),
    on(
        4,
        ERNIE.using(zero=1, offload=True, cp=2),
        BIASED.using(pp=2, ep=2, zero=3, recompute=True),
        run_all=_two_steps,
        marks=SLOW,
    ),
)
def test_the_bias_has_the_same_bits_on_a_layout(scenario):
    assert_biases_match(scenario.case, scenario.result())


def test_a_skipped_step_neither_moves_the_bias_nor_counts_for_the_next():
    def loss_fn(output, labels):
        loss, count = zoo.next_token_loss(output, labels)
        return loss * factor, count

    case = replace(BIASED, loss_fn=loss_fn, optimizer=_still)
    engine, plain, factor = case.engine(), case.model(), torch.nan
    assert engine.train_step(with_padding(0)).skipped
    factor = 1.0
    engine.train_step(with_padding(1))
    routers.move_biases(plain, with_padding(1), RATE)
    assert_close(_biases_of(engine), routers.biases(plain), 0)


def _in_bf16(build):
    model = build().bfloat16()
    for bias in routers.biases(model).values():
        bias.data.fill_(8.0)
    return model


@pytest.mark.parametrize("family", ["laguna", "minimax_m2"])
def test_a_bias_in_16_bits_keeps_small_steps_up_to_the_export(family, tmp_path):
    case = balanced(family, rate=2**-10, num_hidden_layers=4)
    engine = replace(case, model=partial(_in_bf16, case.model)).using(precision="bf16").engine()
    engine.train_step(with_padding(0))
    engine.export(tmp_path)
    exported = routers.biases(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    )
    assert all((bias - 8).abs().max() == 2**-10 for bias in exported.values())
    assert_close(_biases_of(engine), {name: one.detach() for name, one in exported.items()}, 0)


def _resumed(case, folder):
    engine = case.engine()
    engine.load(folder)
    engine.train_step(case.share(engine, 1))
    return _biases_of(engine)


@pytest.mark.slow
@pytest.mark.parametrize("case", [BIASED, ERNIE], ids=["a buffer", "a parameter"])
def test_the_bias_resumes_on_another_layout(case, tmp_path):
    engine = case.engine()
    engine.train_step(case.batches(0))
    engine.save(tmp_path / "saved")
    engine.train_step(case.batches(1))
    for biases in run_ranks(2, _resumed, case.using(ep=2, zero=3), tmp_path / "saved"):
        assert_close(biases, _biases_of(engine), 0)


def test_adapters_alone_are_not_exported_without_the_moved_bias(tmp_path):
    def adapted():
        return peft.get_peft_model(BIASED.model(), peft.LoraConfig(r=2, target_modules=["o_proj"]))

    engine = replace(BIASED, model=adapted).engine()
    engine.train_step(with_padding(0))
    with pytest.raises(MaingradError, match="merge_adapters"):
        engine.export(tmp_path)
    engine.export(tmp_path, merge_adapters=True)
    exported = routers.biases(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert [one.tolist() for one in exported.values()] == [
        one.tolist() for one in _biases_of(engine).values()
    ]


def test_without_a_mask_the_reported_loads_end_with_the_last_label():
    case, batch = balanced("qwen3_moe"), with_padding(0)[1]
    expected = routers.move_biases(case.model(), [batch], 0)
    batch["labels"][:, 1:] = batch["input_ids"].masked_fill(batch.pop("attention_mask") == 0, -100)[:, 1:]
    assert case.engine().train_step([batch])._imbalance == pytest.approx(expected)


def _verified(case, precision="fp32", **options):
    strategy = maingrad.Strategy(precision=precision)
    return maingrad.verify(case.model(), strategy, [with_padding(0)], **options)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (MIXTRAL, {}),
        (DEEP, {"router_aux_loss_coef": 0.5, "precision": "bf16"}),
        (MIXTRAL, {"router_aux_loss_coef": 2.0, "loss_fn": zoo.next_token_loss}),
    ],
)
def test_verify_agrees_on_padded_and_packed_rows(case, options):
    report = _verified(case, **options)
    assert report and "balancing loss" in [one.name for one in report.checks], str(report)


def test_verify_finds_a_loss_that_counts_padding_however_small_its_weight(monkeypatch):
    monkeypatch.setattr(balance, "real_tokens", lambda *_, **__: None)
    report = _verified(MIXTRAL, router_aux_loss_coef=1e-9)
    assert [one.name for one in report.checks if not one.passed] == ["balancing loss"]


def test_verify_refuses_a_loss_that_it_has_no_reference_for():
    with pytest.raises(MaingradError, match="no balancing loss to compare with"):
        _verified(balanced("hunyuan_v1_moe"), router_aux_loss_coef=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("family", families.names())
def test_every_family_with_experts(family):
    if families.OLDER and family in ("doge", "longcat_flash"):
        pytest.skip("in this transformers Doge does not run, and LongCat's router returns no logits")
    try:
        with torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(families.config(family))
    except Exception:
        pytest.skip("no small config")
    plan = plan_model(outline)
    if not plan.experts and not plan.routers:
        pytest.skip("no experts")
    plain = families.build(family)
    rate = RATE * bool(routers.biases(plain))
    options = {"router_aux_loss_coef": 0.5, "router_bias_update_rate": rate}
    case = Case(
        model=partial(copy.deepcopy, plain), batches=_right_padded, balancing=options, optimizer=_still
    )
    engine = case.engine()
    engine.accumulate(case.batches(0))
    gradients, _, _, aux_loss = plain_step(case.model(), case.batches(0), coefficient=0.5)
    found, names = (
        engine.full_gradients(),
        [name for name in gradients if inside_any(name, list(plan.routers))],
    )
    assert_close({name: found[name] for name in names}, {name: gradients[name] for name in names}, 1e-5)
    assert engine.step().aux_loss == pytest.approx(aux_loss, rel=1e-5)
    assert_biases_match(case, _two_steps([case]))


def _right_padded(step):
    return with_padding(step)[1:2]
