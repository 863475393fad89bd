"""Data parallel, ZeRO, offload and recomputation against the reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo
from reference import REGRESSION, Case, assert_close, check, plain_gradients
from spawns import each, on
from zoo import muon_and_adamw

TIED = Case(model=partial(zoo.causal_lm, tie_word_embeddings=True)).using(bucket_mb=0.01)
STAGES = (0, 1, 2, 3)


@pytest.mark.parametrize(
    "family", ["llama", "qwen3", "gpt2", "gpt_neox", "gemma2", "gemma3_text", "granite", "cohere", "mixtral"]
)
def test_families_alone(family):
    check(1, Case(model=partial(zoo.causal_lm, family)))


def test_a_balancing_loss_under_another_name():
    settings = {"kv_channels": 8, "num_local_experts": 4, "output_router_logits": True}
    check(1, Case(model=partial(zoo.causal_lm, "jetmoe", **settings), steps=1))


def test_a_coefficient_without_its_switch_adds_no_balancing_loss():
    model = partial(zoo.causal_lm, "mixtral", router_aux_loss_coef=0.9, output_router_logits=False)
    engine, batches = Case(model=model).engine(), zoo.token_batches(0, lengths=(5,))
    engine.accumulate(batches)
    assert_close(engine.full_gradients(), plain_gradients(model(), batches, zoo.next_token_loss)[0], 1e-5)


def test_a_mixture_of_experts_that_was_cut_down_to_its_dense_layers():
    model = partial(zoo.causal_lm, "qwen3_moe", mlp_only_layers=[0, 1, 2], router_aux_loss_coef=0.1)
    engine, batches = Case(model=model).engine(), zoo.token_batches(0, lengths=(5,))
    engine.accumulate(batches)
    assert_close(engine.full_gradients(), plain_gradients(model(), batches, zoo.next_token_loss)[0], 1e-5)


ALONE = [{"offload": True}, {"recompute": 0.5}, {"zero": 3, "offload": True, "offload_weights": True}]


@each(
    on(1, *(TIED.using(precision=precision, **option) for option in ALONE for precision in ("fp32", "bf16")))
)
def test_one_rank_with_every_option(scenario):
    scenario.check()


def every_stage(world):
    cases = [TIED.using(zero=stage) for stage in STAGES]
    cases += [TIED.using(zero=stage, precision="bf16", offload=world == 3) for stage in STAGES]
    cases += [REGRESSION.using(zero=stage, offload=True, recompute=True) for stage in STAGES]
    return on(world, *cases)


@each(*map(every_stage, (2, 3, 5)))
def test_every_stage(scenario):
    scenario.check()


PRECISIONS = [
    {"precision": "fp16", "initial_loss_scale": 16.0},
    {"precision": "bf16", "amp_level": "O1"},
    {"precision": "fp16", "amp_level": "O1", "initial_loss_scale": 16.0, "recompute": True},
    {"precision": "bf16", "keep_fp32": ["*RMSNorm", "*.layers.1.mlp"]},
]


@each(on(2, *(TIED.using(zero=stage, **option) for option in PRECISIONS for stage in (0, 3))))
def test_precisions_and_levels(scenario):
    scenario.check()


STAGE_THREE = [
    {"recompute": True},
    {"recompute": 0.5, "overlap": False},
    {"offload": True, "offload_weights": True},
    {"keep_whole": ["*.mlp", "Embedding"]},
    {"blocks": ["LlamaMLP", "LlamaAttention"]},
]


@each(on(2, *(TIED.using(zero=3, precision="bf16", **option) for option in STAGE_THREE)))
def test_stage_three_options(scenario):
    scenario.check()


SHARDED = ["gpt2", "gemma2", "gemma3_text", "mixtral"]


@each(on(2, *(Case(model=partial(zoo.causal_lm, family)).using(zero=3) for family in SHARDED)))
def test_families_sharded(scenario):
    scenario.check()


def stock(name, model, **settings):
    return getattr(torch.optim, name)(model.parameters(), lr=1e-2, **settings)


OPTIMIZERS = [
    partial(stock, "Adafactor"),
    partial(stock, "SGD", momentum=0.9, weight_decay=0.1),
    partial(stock, "Adagrad", initial_accumulator_value=0.1),
    partial(stock, "AdamW", amsgrad=True),
    partial(stock, "Adam", weight_decay=0.1),
]


def options_together(world):
    fp16 = {"precision": "fp16", "initial_loss_scale": 16.0}
    return on(
        world,
        REGRESSION.using(zero=3, offload=True, offload_weights=True, recompute=True, **fp16),
        REGRESSION.using(zero=1, amp_level="O1", offload=True, **fp16),
        REGRESSION.using(zero=2, zero_group=1 if world == 2 else world, precision="bf16", amp_level="O1"),
        replace(REGRESSION, optimizer=OPTIMIZERS[0]).using(zero=3, offload=True, precision="bf16"),
        replace(TIED, optimizer=muon_and_adamw, max_grad_norm=None, steps=1).using(zero=2, precision="bf16"),
    )


@each(*map(options_together, (2, 3, 5)))
def test_options_together(scenario):
    scenario.check()


FEW = replace(TIED, batches=partial(zoo.token_batches, lengths=(6, 9)))  # one group gets nothing
GROUPED = (TIED.using(precision="bf16", offload=True), FEW)


@each(on(4, *(case.using(zero=stage, zero_group=2) for stage in (1, 2, 3) for case in GROUPED)))
def test_zero_groups(scenario):
    scenario.check()


NOISY = Case(
    model=partial(zoo.causal_lm, "gpt2", resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2), random=True
)


@each(on(3, NOISY, NOISY.using(zero=3, recompute=True), NOISY.using(zero=2, recompute=0.5, precision="bf16")))
def test_dropout_masks_do_not_depend_on_the_layout(scenario):
    scenario.check()


def other_optimizers(world):
    cases = [replace(REGRESSION, optimizer=optimizer) for optimizer in OPTIMIZERS]
    # Muon works in bf16 inside, so it would magnify the last bit of a clip factor.
    cases.append(replace(TIED, optimizer=muon_and_adamw, max_grad_norm=None))
    options = [{"zero": 1}, {"zero": 3, "precision": "bf16"}, {"zero": 2, "offload": True}]
    return on(world, *(case.using(**option) for case in cases for option in options))


@each(*map(other_optimizers, (1, 3)))
def test_other_optimizers(scenario):
    scenario.check()
