"""In 16 bits a transformers model has the dtypes that from_pretrained gives it, and trains if that does."""

import families
import pytest
import sweep
import torch
import zoo

import maingrad


def engine_for(model, **strategy):
    strategy = maingrad.Strategy(**{"precision": "bf16", "compile": False} | strategy)
    return maingrad.Engine(model, zoo.adamw(model), strategy, device="cpu")


def dtypes(model):
    return {name: parameter.dtype for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "precision", "kept"),
    [
        ("ernie4_5_moe", "bf16", "mlp.gate.weight"),
        ("deepseek_v3", "bf16", None if families.OLDER else "mlp.gate.weight"),
        ("rwkv", "fp16", "time_decay"),
        ("rwkv", "bf16", None),
        pytest.param("hunyuan_v1_moe", "bf16", "gate.wg.weight", id="a router that its constructor fixes"),
        pytest.param("olmo_hybrid", "bf16", "A_log", id="a decorated constructor"),
    ],
)
@pytest.mark.parametrize("loaded_in_fp32", [True, False])
def test_parameters_get_the_dtypes_of_from_pretrained(family, precision, kept, loaded_in_fp32, tmp_path):
    built = families.build(family)
    built.save_pretrained(tmp_path)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    expected = dtypes(type(built).from_pretrained(tmp_path, dtype=dtype))
    in_fp32 = [name for name in expected if expected[name] == torch.float32]
    assert any(name.endswith(kept) for name in in_fp32) if kept else not in_fp32

    model = type(built).from_pretrained(tmp_path, dtype=torch.float32 if loaded_in_fp32 else dtype)
    engine_for(model.train(), precision=precision)
    assert dtypes(model) == expected


def test_a_routers_bias_loads_unrounded_into_a_model_that_was_built_in_bf16(tmp_path):
    saved, name = families.build("deepseek_v3"), "model.layers.1.mlp.gate.e_score_correction_bias"
    saved.get_buffer(name).normal_()
    saved.save_pretrained(tmp_path)
    with maingrad.empty_weights():
        model = families.build("deepseek_v3").bfloat16()
    maingrad.Engine(
        model, zoo.adamw(model), maingrad.Strategy(precision="bf16"), device="cpu", weights=tmp_path
    )
    torch.testing.assert_close(model.get_buffer(name), saved.get_buffer(name), rtol=0, atol=0)


def test_the_names_that_peft_adds_do_not_match_a_pattern():
    peft = pytest.importorskip("peft")
    model = zoo.causal_lm()
    model._keep_in_fp32_modules_strict = ["base", "v_proj.weight"]
    engine_for(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])))
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.weight.dtype, attention.v_proj.weight.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("family", ["minimax", "openai-gpt", "inkling2_text", "ernie4_5_moe"])
def test_a_model_with_fp32_parts_passes_verify_in_bf16(family, native_bf16):
    if family not in families.names():
        pytest.skip(f"this transformers has no {family}")
    strategy = maingrad.Strategy(precision="bf16", compile=False)
    report = maingrad.verify(families.build(family), strategy, [sweep.batches()], device="cpu")
    assert report.passed, report


def test_a_model_that_mixes_dtypes_is_told_of_a_setting_that_works():
    with pytest.raises(maingrad.MaingradError, match="use amp_level O1, or precision fp32"):
        engine_for(families.build("xlstm")).train_step(sweep.batches())
    exact = engine_for(families.build("xlstm"), precision="fp32").train_step(sweep.batches())
    mixed = engine_for(families.build("xlstm"), amp_level="O1").train_step(sweep.batches())
    assert not mixed.skipped
    assert mixed.loss == pytest.approx(exact.loss, rel=2**-8)
