"""An export never mixes with what a folder holds, and a checkpoint never loads into another model."""

import os
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from runs import FP32, tiny_config
from transformers import AutoModelForCausalLM

from maingrad import Engine, MaingradError

IDS = torch.tensor([[1, 2, 3, 4, 5]])


def engine_of(model):
    return Engine(
        model, torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), FP32, device="cpu"
    )


def llama(**changes):
    return AutoModelForCausalLM.from_config(tiny_config(**changes))


def adapted(name="default"):
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return engine_of(get_peft_model(llama(), config, adapter_name=name))


def test_a_folder_never_holds_both_a_model_and_adapters(tmp_path):
    engine = adapted()
    engine.export(tmp_path)
    engine.export(tmp_path, merge_adapters=True)
    assert not list(tmp_path.glob("adapter*"))
    with pytest.raises(MaingradError, match="holds a whole model"):
        engine.export(tmp_path)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    torch.testing.assert_close(logits, engine.model(IDS).logits)


def test_a_named_adapter_deletes_nothing_of_the_users(tmp_path):
    engine, notes = adapted("data"), tmp_path / "taken" / "data" / "notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    with pytest.raises(MaingradError, match="holds something else"):
        engine.export(tmp_path / "taken")
    engine.export(tmp_path / "free")
    shutil.copy(notes, tmp_path / "free" / "data")
    engine.export(tmp_path / "free")
    kept = ["adapter_config.json", "adapter_model.safetensors", "notes.txt"]
    assert sorted(os.listdir(tmp_path / "free" / "data")) == kept


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_attention_heads": 4, "num_key_value_heads": 4}, "head_dim=8, and this one 4"),
        ({"hidden_act": "relu"}, "hidden_act='silu', and this one 'relu'"),
        ({"rope_theta": 5.0}, "rope_theta=10000"),
    ],
)
def test_a_checkpoint_of_the_same_shapes_but_another_structure_is_refused(tmp_path, changes, cause):
    engine_of(llama()).save(tmp_path)
    with pytest.raises(MaingradError, match=f"another model.*{cause}"):
        engine_of(llama(**changes)).load(tmp_path)


def test_a_checkpoint_loads_into_a_model_whose_config_differs_harmlessly(tmp_path):
    saved = engine_of(llama())
    saved.save(tmp_path)
    harmless = {"attention_dropout": 0.1, "max_position_embeddings": 64, "use_cache": False}
    engine = engine_of(llama(**harmless, eos_token_id=3, initializer_range=0.1))
    engine.load(tmp_path)
    torch.testing.assert_close(engine.full_parameters(), saved.full_parameters(), rtol=0, atol=0)
