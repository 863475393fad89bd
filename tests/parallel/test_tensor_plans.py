"""What tp and cp plan and refuse, with no process group and no weights."""

import math
import re
from functools import partial
from itertools import pairwise, product

import families
import pytest
import torch
import transformers
import zoo
from splitting import small, with_lora
from torch import nn

import maingrad
from maingrad.optim.groups import memberships
from maingrad.parallel.tensor.partition import key_value_heads, spans
from maingrad.runtime.engine_plan import plan_engine


def planned(build, optimizer=torch.optim.AdamW, world=None, **options):
    with torch.device("meta"):
        model = build()
    strategy = maingrad.Strategy(**options)
    groups = memberships([optimizer(model.parameters())], dict(model.named_parameters()))
    return plan_engine(model, groups, strategy, world or strategy.tp * strategy.cp, torch.bfloat16)


def test_spans_cover_any_size_nearly_evenly():
    for size, ranks in product([*range(9, 140), 50257, 151665], range(1, 10)):
        parts = spans(size, ranks)
        assert (parts[0][0], parts[-1][1]) == (0, size)
        assert all(left[1] == right[0] for left, right in pairwise(parts))
        assert all(stop > start and abs(stop - start - size / ranks) < 16 for start, stop in parts)


def test_each_query_head_keeps_its_key_value_head():
    for heads, key_values, ranks in product(range(1, 25), repeat=3):
        if heads % key_values == heads % ranks == 0:
            needed = key_value_heads(heads, key_values, ranks)
            repeated = [head for own in needed for head in own for _ in range(heads // ranks // len(own))]
            assert repeated == [head // (heads // key_values) for head in range(heads)]
            if key_values % ranks == 0 or ranks % key_values == 0:
                assert len(needed[0]) == max(key_values // ranks, 1)


def test_specs_say_what_is_split_and_summed():
    engine_plan = planned(partial(small, "qwen3"), world=16, tp=4)
    assert engine_plan.mesh.along("tp")[1] == (4, 5, 6, 7)
    specs = {spec.name.removeprefix("model.layers.0."): spec for spec in engine_plan.specs}
    expected = {
        "model.embed_tokens.weight": ((26, 32), False),
        "self_attn.q_proj.weight": ((8, 32), False),
        "self_attn.k_proj.weight": ((8, 32), True),
        "self_attn.o_proj.weight": ((32, 8), False),
        "self_attn.q_norm.weight": ((8,), True),
        "input_layernorm.weight": ((32,), False),
    }
    assert {name: (specs[name].local_shape(3), specs[name].partial) for name in expected} == expected


def nine_heads():
    return small(hidden_size=72, num_attention_heads=9, num_key_value_heads=3)


def nine_heads_with_flash_attention():
    model = nine_heads()
    model.config._attn_implementation = "flash_attention_2"
    return model


def style_of_a_later_version():
    model = small()
    model.config.base_model_tp_plan = model.config.base_model_tp_plan | {"layers.*.mlp.up_proj": "new"}
    return model


def tied_pair():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    return model


def normed_between():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))


def fused_gate():
    model = small("stablelm")
    for layer in model.model.layers:
        layer.mlp = nn.ModuleDict({"up_proj": nn.Linear(32, 48), "down_proj": nn.Linear(24, 32)})
    return model


REFUSALS = [
    (nine_heads_with_flash_attention, {"cp": 2}, "attn_implementation sdpa, or use 1, 3 or 9"),
    (nine_heads, {"tp": 2}, "model.layers.0.self_attn, which has 9 heads: use 1, 3 or 9"),
    (small, {"tp": 2, "tp_plan": ["*.up_proj=columns"]}, "'*.up_proj=columns', which tp does not know"),
    (small, {"tp": 2, "tp_plan": ["*.upper=colwise"]}, "no module matches '*.upper'"),
    (small, {"tp": 2, "tp_plan": ["lm_head=rowwise_split_input"]}, "lm_head makes the logits"),
    (small, {"tp": 2, "tp_plan": ["*.mlp=colwise"]}, "LlamaMLP, not a plain linear layer"),
    (small, {"tp": 2, "tp_plan": ["*.down_proj=replicated"]}, "is colwise, but no rowwise layer"),
    (small, {"tp": 2, "optimizer": torch.optim.Adafactor}, "may need the whole matrix"),
    (small, {"tp_plan": ["*.mlp=replicated"]}, "it needs tp of 2 or more"),
    (
        fused_gate,
        {"tp": 2, "tp_plan": ["*.up_proj=colwise", "*.down_proj=rowwise"]},
        "up_proj=packed_colwise",
    ),
    (zoo.mlp, {"tp": 2}, "tp finds no layers to split in Sequential"),
    (zoo.mlp, {"cp": 2}, "it needs a transformers model"),
    (zoo.mlp, {"tp": 4, "tp_plan": ["4=colwise_gather_output"]}, "4, which has 3 features"),
    (tied_pair, {"tp": 2, "tp_plan": ["0=colwise", "1=rowwise"]}, "0.weight and 1.weight are one parameter"),
    (normed_between, {"tp": 2, "tp_plan": ["0=colwise", "2=rowwise"]}, "1.weight lies beside"),
]


@pytest.mark.parametrize(("build", "options", "message"), REFUSALS, ids=[row[2] for row in REFUSALS])
def test_what_cannot_be_split_is_refused_with_its_cause(build, options, message):
    with pytest.raises(maingrad.MaingradError, match=re.escape(message)):
        planned(build, **options)


def split_modules(build, **options):
    specs = planned(build, tp=2, **options).specs
    return {spec.name.split(".")[3] for spec in specs if spec.boxes and spec.block is not None}


def test_a_style_of_a_later_version_leaves_the_rest_of_the_plan():
    assert split_modules(style_of_a_later_version) == {"self_attn", "mlp"}


def test_a_users_plan_overrides_the_configs():
    assert split_modules(small, tp_plan={"model.layers.*.mlp": "replicated"}) == {"self_attn"}


def test_a_fused_gate_without_a_plan_is_split_by_halves():
    split = planned(fused_gate, tp=2).splits.splits["model.layers.0.mlp.up_proj.weight"]
    assert split.parts == (((0, 12), (24, 36)), ((12, 24), (36, 48)))


@pytest.mark.parametrize("family", families.NAMED)
def test_tp_halves_the_weights_of_the_published_models(family):
    """A config's defaults are those of a published model."""

    def build():
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family))

    specs = planned(build, tp=2).specs
    assert sum(spec.local_numel(0) for spec in specs) < 0.52 * sum(math.prod(spec.shape) for spec in specs)


def test_an_adapters_factors_are_no_sublayers_of_their_own():
    pytest.importorskip("peft")
    model = with_lora()
    assert not any("lora" in name for name in planned(lambda: model, tp=2).splits.sublayers)


def test_dora_is_refused():
    pytest.importorskip("peft")
    model = with_lora(use_dora=True)
    with pytest.raises(maingrad.MaingradError, match="DoRA"):
        planned(lambda: model, tp=2)
