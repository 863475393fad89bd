"""Latent attention, sinks, shared keys, recurrences and experts, under tp and cp together with the rest."""

from functools import partial

import families
import pytest
import torch
import zoo
from reference import Case, assert_close, assert_ranks_match, record
from spawns import each, on, run_each
from splitting import if_peft

import maingrad

TP, SP, CP = {"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"cp": 2}


def padded(step):
    (batch,) = zoo.token_batches(step, lengths=(13,))
    mask = (torch.arange(13) >= torch.tensor([[0], [4]])).long()
    return [
        batch
        | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask.roll(1, 1) * mask == 0, -100)}
    ]


def of(family, build=families.build, **changes):
    return Case(model=partial(build, family, **changes), batches=padded, steps=1)


def todays(family):
    """In two families the decays' gradients nearly cancel, and plain fp32 is itself 2e-5 from float64."""
    model = families.build(family)
    for name, parameter in model.named_parameters() if family in ("qwen3_next", "qwen3_5_moe_text") else ():
        parameter.requires_grad_(not name.endswith(("A_log", "dt_bias")))
    return model


def with_lora(family):
    import peft

    layers = ["in_proj_qkv", "in_proj_z", "out_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=layers, init_lora_weights=False)
    return peft.get_peft_model(families.build(family), config).train()


LORA = [of("qwen3_5_text", with_lora).using(**SP, **CP), of("deepseek_v3", with_lora).using(**TP, zero=3)]


@each(
    on(
        4,
        of("qwen3_5_text").using(**SP, **CP, zero=3, recompute=True),
        of("granitemoehybrid", mamba_n_groups=1).using(**TP, **CP),
        of("nemotron_h").using(tp=4),
        of("gpt_oss").using(**SP, **CP),
        of("gemma4_text").using(**SP, pp=2),
        *if_peft(dict(enumerate(LORA))).values(),
    ),
    on(
        4,
        *(of(family, todays).using(**SP, **CP, recompute=True) for family in families.NAMED),
        *(of(family, todays).using(**CP, pp=2, zero=1) for family in families.NAMED),
        *(of(family, todays).using(tp=4, sequence_parallel=True) for family in families.NAMED),
        *(of(family, todays).using(cp=4) for family in families.NAMED),
        marks=[pytest.mark.slow],
        timeout=1200,
    ),
)
def test_the_axes_compose(scenario):
    scenario.check()


def _saved_bytes(family, options):
    """What autograd keeps of the blocks, but for the weights."""
    engine, kept = of(family).using(**options).engine(), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in engine.model.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = engine.model.model(input_ids=torch.arange(256).view(2, -1) % 100, use_cache=False)
    engine.backward(output.last_hidden_state.sum(), 1)
    return sum(kept.values())


def _generated(family, options):
    model = of(family).using(**options).engine().model
    return model.eval().generate(torch.arange(3, 8)[None], max_new_tokens=3, do_sample=False)


def _dropout(recompute):
    """BERT's attention has no row layer of its own, so under sequence parallel it is gathered."""
    case = of("bert", attention_probs_dropout_prob=0.5, hidden_dropout_prob=0.5)
    engine, kept = case.using(**SP, recompute=recompute).engine(), {}
    for name in ("attention.output.dropout", "output.dropout"):
        module = engine.model.bert.encoder.layer[0].get_submodule(name)
        module.register_forward_hook(lambda _, args, out, name=name: kept.update({name: out != 0}))
    engine.accumulate(zoo.token_batches(0, lengths=(8,)))
    return kept, engine.full_gradients()


def _recomputing_within():
    with pytest.raises(maingrad.MaingradError) as caught:
        of("qwen3_5_text").using(**CP, recompute_modules=["*.linear_attn.norm"]).engine()
    return str(caught.value)


LAYOUTS = {"one": {}, "sp": SP, "cp": CP}
RECURRENT = ["qwen3_5_text", "granitemoehybrid"]
MEASURED = [*RECURRENT, "gpt_oss", "llama4_text"]
SELECTIVE = of("qwen3_5_text").using(**CP, recompute_modules=["*.linear_attn"])


@pytest.fixture(scope="module")
def on_two_ranks():
    scenarios = {("bytes", f, k): partial(_saved_bytes, f, LAYOUTS[k]) for f in MEASURED for k in LAYOUTS}
    scenarios |= {("tokens", f, k): partial(_generated, f, LAYOUTS[k]) for f in RECURRENT for k in LAYOUTS}
    scenarios |= {("dropout", recompute): partial(_dropout, recompute) for recompute in (False, True)}
    return run_each(2, scenarios | {"selective": partial(record, SELECTIVE), "within": _recomputing_within})


shares_ranks = pytest.mark.xdist_group("hybrids")


@shares_ranks
@pytest.mark.parametrize("layout", ["sp", "cp"])
@pytest.mark.parametrize("family", MEASURED)
@pytest.mark.slow
def test_two_ranks_each_keep_little_more_than_half_of_the_activations(family, layout, on_two_ranks):
    assert max(on_two_ranks["bytes", family, layout]) < 0.67 * on_two_ranks["bytes", family, "one"][0]


@shares_ranks
@pytest.mark.parametrize("layout", ["sp", "cp"])
@pytest.mark.parametrize("family", RECURRENT)
def test_generation_with_a_recurrent_cache_gives_the_plain_tokens(family, layout, on_two_ranks):
    assert torch.equal(on_two_ranks["tokens", family, layout][1], on_two_ranks["tokens", family, "one"][0])


@shares_ranks
def test_the_tp_ranks_draw_the_same_masks_in_a_gathered_module(on_two_ranks):
    (first, _), (second, _) = on_two_ranks["dropout", False]
    assert all(first[name].shape[1] == 8 and torch.equal(first[name], second[name]) for name in first)
    assert not torch.equal(*first.values())


@shares_ranks
def test_recomputation_draws_a_gathered_modules_masks_again(on_two_ranks):
    assert_close(on_two_ranks["dropout", True][0][1], on_two_ranks["dropout", False][0][1], 0)


@shares_ranks
def test_a_recurrence_is_recomputed_whole_or_not_at_all(on_two_ranks):
    assert_ranks_match(SELECTIVE, on_two_ranks["selective"])
    assert "the rest of model.layers.0.linear_attn" in on_two_ranks["within"][0]
