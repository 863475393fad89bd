"""From a base model to a chat model: new tokens, grown embeddings, and an export that stops."""

import json
from dataclasses import replace

import pytest
import torch
from ranks import close_groups, run_ranks
from runs import FP32, tiny_run, train
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from maingrad import MaingradError, Strategy, Trainer

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>a' if add_generation_prompt else '' }}"
)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
NEW = {"add_special_tokens": ["<|start|>", "<|end|>"], "add_tokens": ["word"]}


def chat_run(folder, family="llama", **config):
    arguments = tiny_run(folder, family, **config)
    (folder / "chat.jinja").write_text(TEMPLATE)
    (folder / "chats.jsonl").write_text(json.dumps({"messages": CHAT}) + "\n")
    settings = {"data": folder / "chats.jsonl", "chat_template": folder / "chat.jinja", "max_steps": 40}
    return replace(arguments, learning_rate=2e-2, **settings, **NEW)


def answer(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :])


def initial(arguments, layouts):
    found = []
    for layout in layouts:
        found.append(Trainer(args=arguments, strategy=Strategy(**layout)).engine.full_parameters())
        close_groups()
    return found


@pytest.mark.parametrize(("family", "tied"), [("llama", True), ("llama", False), ("phi", False)])
def test_new_rows_are_the_mean_of_the_old_on_every_layout(family, tied, tmp_path):
    arguments = chat_run(tmp_path, family, tie_word_embeddings=tied)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    (alone,) = initial(arguments, [{}])
    for name, old in base.named_parameters():
        grown = "embed_tokens" in name or "lm_head" in name
        expected = torch.cat([old, old.mean(0, keepdim=True).expand(3, *old.shape[1:])]) if grown else old
        torch.testing.assert_close(alone[name], expected.detach(), rtol=1e-5, atol=1e-8)
    for found in run_ranks(2, initial, arguments, [{"zero": 3}, {"tp": 2}, {"pp": 2}])[0]:
        torch.testing.assert_close(found, alone, rtol=0, atol=0)


def test_a_model_that_you_pass_grows_alike(tmp_path):
    arguments = chat_run(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    trainer = Trainer(model, replace(arguments, model_name_or_path=None), FP32)
    torch.testing.assert_close(trainer.engine.full_parameters(), initial(arguments, [{}])[0])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}, {"eos_token": "<|end|>"}], ids=str)
def test_the_export_answers_and_stops(options, tied, tmp_path):
    train(replace(chat_run(tmp_path, tie_word_embeddings=tied), **options))
    assert answer(tmp_path / "out") == "Yo<|end|>"


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}], ids=str)
def test_on_a_gpu_the_export_answers_and_stops(options, tmp_path, host_kernels):
    arguments = replace(chat_run(tmp_path), device="cuda", **options)
    train(arguments, Strategy(precision="bf16", compile=False))
    assert answer(tmp_path / "out") == "Yo<|end|>"


def test_the_end_token_is_the_tokenizers_and_the_configs(tmp_path):
    train(replace(chat_run(tmp_path), eos_token="<|end|>", pad_token="<pad>", max_steps=1))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|end|>", "<pad>")
    assert model.config.eos_token_id == tokenizer.eos_token_id
    assert model.config.vocab_size == len(tokenizer) == 260
    assert tokenizer.decode(tokenizer("<|start|>word").input_ids, skip_special_tokens=True) == "word"


def test_a_run_with_new_tokens_resumes(tmp_path):
    arguments = replace(chat_run(tmp_path), lora_rank=2, max_steps=4, save_steps=2)
    train(arguments)
    again = replace(arguments, output_dir=tmp_path / "again")
    train(replace(again, resume_from_checkpoint=tmp_path / "out" / "checkpoint-2"))
    first, second = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out", "again"))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def _train(arguments, layout):
    train(arguments, Strategy(precision="fp32", **layout))


@pytest.mark.parametrize("layout", [{}, {"zero": 3}, {"tp": 2}, {"pp": 2}], ids=str)
def test_modules_are_trained_whole_beside_the_adapters(layout, tmp_path):
    from peft import PeftModel

    arguments = tiny_run(tmp_path, tie_word_embeddings=True)
    whole = {"lora_rank": 2, "lora_modules_to_save": ["embed_tokens", "norm"], "max_steps": 3}
    run_ranks(2, _train, replace(arguments, **whole), layout)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    before = {name: parameter.clone() for name, parameter in base.named_parameters()}
    tuned = PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload()
    assert torch.equal(tuned.lm_head.weight, tuned.model.embed_tokens.weight)
    for name in ("model.embed_tokens.weight", "model.norm.weight"):
        assert not torch.equal(tuned.get_parameter(name), before[name])


def test_a_module_to_train_whole_must_exist(tmp_path):
    with pytest.raises(MaingradError, match="has no module embeddings"):
        Trainer(args=replace(tiny_run(tmp_path), lora_rank=2, lora_modules_to_save=["embeddings"]))


@pytest.mark.parametrize(
    "overrides",
    [
        ["attention_dropout=0.25", "rope_parameters.rope_theta=5e5", "hidden_act=gelu"],
        ["attention_dropout=0.25, rope_parameters.rope_theta=5e5,hidden_act=gelu"],
        {"attention_dropout": 0.25, "rope_parameters.rope_theta": 5e5, "hidden_act": "gelu"},
    ],
)
def test_any_field_of_the_config_can_be_set(overrides, tmp_path):
    train(replace(tiny_run(tmp_path), config_overrides=overrides, max_steps=1))
    config = AutoModelForCausalLM.from_pretrained(tmp_path / "out").config
    assert (config.attention_dropout, config.hidden_act) == (0.25, "gelu")
    assert config.rope_parameters == {"rope_theta": 5e5, "rope_type": "default"}


def test_a_size_that_is_derived_follows_the_override():
    from maingrad import TrainingArguments
    from maingrad.train.model import load_model

    model, _ = load_model(TrainingArguments(config_overrides=["num_hidden_layers=2", "mlp_bias=True"]))
    assert len(model.model.layers) == 2 and model.model.layers[0].mlp.up_proj.bias is not None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("atention_dropout=0.1", "has no atention_dropout. Did you mean attention_dropout"),
        ("hidden_size=wide", "cannot load config_overrides .*hidden_size"),
        ("hidden_size", "must be name=value"),
    ],
)
def test_a_wrong_override_is_refused(override, message, tmp_path):
    with pytest.raises(MaingradError, match=message):
        Trainer(args=replace(tiny_run(tmp_path), config_overrides=[override]))


def test_adapters_come_with_the_stop_token_and_a_word_on_its_use(tmp_path, capsys):
    arguments = replace(chat_run(tmp_path), max_steps=1)
    train(replace(arguments, output_dir=tmp_path / "base", data=tmp_path / "data.jsonl"))
    options = {"model_name_or_path": tmp_path / "base", "lora_rank": 2} | dict.fromkeys(NEW, ())
    train(replace(arguments, **options))
    end = AutoTokenizer.from_pretrained(tmp_path / "out").convert_tokens_to_ids("<|end|>")
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id[0] == end
    assert "ignores that beside adapters" in " ".join(capsys.readouterr().out.split())
