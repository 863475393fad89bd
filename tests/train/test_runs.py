"""Runs that the arguments describe, as the command line makes them."""

import math
import os
from dataclasses import replace

import pytest
import torch
from ranks import run_ranks
from runs import FP32, TEXTS, metrics, text_loss, tiny_config, tiny_run, train
from transformers import AutoModelForCausalLM, AutoTokenizer

from maingrad import MaingradError
from maingrad.data import SampleOrder


@pytest.fixture
def arguments(tmp_path):
    return tiny_run(tmp_path)


def plain_pytorch(folder, steps, rates, decay):
    """Each record alone and unpadded, in one process. Gives the model, and each step's loss and norm."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    groups = [
        {"params": [parameter], "weight_decay": 0.0 if "norm" in name else decay}
        for name, parameter in model.named_parameters()
    ]
    optimizer, history = torch.optim.AdamW(groups, eps=1e-4), []
    for indices, rate in zip(steps, rates, strict=True):
        loss = text_loss(model, indices)
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return model, history


@pytest.mark.parametrize(
    ("ranks", "micro", "layout"),
    [(1, 2, {}), (2, 1, {}), (2, 2, {"zero": 3}), (2, 1, {"pp": 2}), (2, 2, {"tp": 2})],
)
def test_a_run_with_short_last_steps_matches_plain_pytorch(arguments, tmp_path, ranks, micro, layout):
    (tmp_path / "one.txt").write_text(TEXTS[3])
    arguments = replace(
        arguments,
        global_batch_size=3,
        per_device_train_batch_size=micro,
        num_train_epochs=2,
        learning_rate=0.02,
        warmup_steps=2,
        weight_decay=0.5,
        adam_epsilon=1e-4,
        max_grad_norm=0.5,
        seed=5,
        eval_data=tmp_path / "one.txt",
    )
    if ranks == 1:
        train(arguments)
    else:
        run_ranks(ranks, train, arguments, replace(FP32, **layout))

    order, rates = SampleOrder(7, 3, seed=5), [0, 0.01, 0.02, 0.015, 0.01, 0.005]
    expected, history = plain_pytorch(arguments.model_name_or_path, [order.take() for _ in rates], rates, 0.5)
    records = metrics(arguments.output_dir)
    assert [record["step"] for record in records] == [1, 2, 3, 4, 5, 6]
    assert [record["learning_rate"] for record in records] == pytest.approx(rates)
    assert [record["loss"] for record in records] == pytest.approx([loss for loss, _ in history], rel=1e-5)
    assert [record["grad_norm"] for record in records] == pytest.approx([n for _, n in history], rel=1e-5)
    targets = sum(map(len, TEXTS))
    assert (records[2]["num_tokens"], records[5]["num_tokens"]) == (targets, 2 * targets)
    assert [(one["step"], one["eval_count"]) for one in records if "eval_loss" in one] == [(3, 20), (6, 20)]
    assert records[-1]["eval_loss"] == pytest.approx(text_loss(expected, [3]).item(), rel=1e-5)
    assert records[-1]["eval_perplexity"] == pytest.approx(math.exp(records[-1]["eval_loss"]))
    exported = AutoModelForCausalLM.from_pretrained(arguments.output_dir)
    torch.testing.assert_close(exported.state_dict(), expected.state_dict())


def test_pretrained_weights_get_the_low_rate_and_the_last_step_is_logged(arguments, capsys):
    train(replace(arguments, max_steps=5, logging_steps=2, lr_scheduler_type="constant"))
    records = metrics(arguments.output_dir)
    assert [(one["step"], one["learning_rate"]) for one in records] == [(2, 5e-5), (4, 5e-5), (5, 5e-5)]
    assert f"step 5/5  loss {records[-1]['loss']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lone_config_trains_from_scratch_on_bytes(arguments, tmp_path, family):
    tiny_config(family).save_pretrained(tmp_path / "config")
    train(replace(arguments, model_name_or_path=str(tmp_path / "config"), global_batch_size=7))
    (record,) = metrics(arguments.output_dir)
    assert (record["learning_rate"], record["num_tokens"]) == (1e-3, sum(map(len, TEXTS)))
    assert record["loss"] == pytest.approx(math.log(256), rel=0.02)
    assert AutoTokenizer.from_pretrained(arguments.output_dir)("é")["input_ids"] == [195, 169]
    assert AutoModelForCausalLM.from_pretrained(arguments.output_dir).generation_config.eos_token_id == 255


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (None, {"model_name_or_path": "./no/such/model"}, "cannot load model ./no/such/model: there is no"),
        (None, {"model_name_or_path": "."}, "has no config.json"),
        (None, {"model_name_or_path": "data.jsonl"}, "is a file"),
        (None, {"tokenizer_name_or_path": "."}, "has no tokenizer files"),
        (None, {"max_length": 33}, "max_length=33 is longer than the model's context of 32"),
        (None, {"global_batch_size": 3, "gradient_accumulation_steps": 2}, "global_batch_size=3 is not"),
        (None, {"load_best_model_at_end": True}, "would have no effect: it needs eval_data"),
        (None, {"merge_lora": True}, "it needs lora_rank"),
        (None, {"min_learning_rate": 1.0}, "above the learning rate"),
        (
            None,
            {"lora_rank": 2, "lora_target_modules": ["q_proj", "w"]},
            "has no w. Its linear layers: q_proj",
        ),
        ("{", {}, "cannot load model .*JSON"),
        ('{"model_type": "unheard_of"}', {}, "cannot load model .*unheard_of"),
        ('{"model_type": "t5"}', {}, "not a causal language model"),
        ('{"model_type": "bert"}', {}, "not a causal language model"),
        pytest.param(tiny_config(vocab_size=100).to_json_string(), {}, "vocab_size=100", id="vocabulary"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(
    arguments, tmp_path, monkeypatch, config, changes, cause
):
    monkeypatch.chdir(tmp_path)
    if config is not None:
        (tmp_path / "model" / "config.json").write_text(config)
    with pytest.raises(MaingradError, match=cause):
        train(replace(arguments, **changes))
    assert not os.path.exists(arguments.output_dir)


def test_pretrained_weights_never_fall_back_on_bytes(arguments, tmp_path):
    for file in (tmp_path / "model").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(MaingradError, match="has no tokenizer files"):
        train(arguments)


def refusal(arguments):
    with pytest.raises(MaingradError) as error:
        train(arguments)
    return str(error.value)


def test_every_rank_refuses_a_folder_with_other_work(arguments):
    messages = run_ranks(2, refusal, replace(arguments, output_dir=arguments.model_name_or_path))
    assert ["already holds other work" in message for message in messages] == [True, True]


def test_a_models_own_code_runs_only_when_trusted(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "model" / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w')\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    text = tiny_config(auto_map=classes).to_json_string().replace('"llama"', '"own"')
    (tmp_path / "model" / "config.json").write_text(text)
    with pytest.raises(MaingradError, match="allow it with --trust_remote_code"):
        train(arguments)
    assert not (tmp_path / "ran").exists()
    train(replace(arguments, trust_remote_code=True, max_steps=1))
    exported = AutoModelForCausalLM.from_pretrained(arguments.output_dir, trust_remote_code=True)
    assert type(exported).__name__ == "Model"
