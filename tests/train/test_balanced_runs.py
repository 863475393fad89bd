"""The trainer's balancing options, and what its metrics and report say of the experts."""

import math
from dataclasses import replace

import pytest
import routers
import torch
from mixtures import moe
from reference import assert_close, plain_step
from runs import TEXTS, column, tiny_run, train
from transformers import AutoModelForCausalLM

from maingrad import MaingradError
from maingrad.data import Collator
from maingrad.train.report import load_runs, render

ALL_RECORDS = Collator(attention_mask=True)([{"input_ids": [*text.encode(), 255]} for text in TEXTS])


def run_of(folder, family, config=None, **options):
    arguments = tiny_run(folder)
    model = moe(family, vocab_size=256, **config or {}).model()
    model.save_pretrained(folder / "model")
    return model, replace(arguments, **{"per_device_train_batch_size": 7, "max_steps": 1} | options)


def exported_biases(folder):
    return routers.biases(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize(
    ("config", "options", "parts"),
    [
        ({}, {"router_aux_loss_coef": 0.5}, {}),
        ({"output_router_logits": True}, {}, {"compute_metrics": lambda output, labels: {}}),
    ],
)
def test_the_metrics_and_the_report_have_the_loss_apart(config, options, parts, tmp_path):
    options = options | {"eval_data": tmp_path / "data.jsonl", "learning_rate": 1e-12}
    model, arguments = run_of(tmp_path, "mixtral", config, **options)
    train(arguments, **parts)
    _, loss, _, aux_loss = plain_step(model, [ALL_RECORDS], coefficient=0.5)
    expected = {"loss": loss, "eval_loss": loss, "eval_perplexity": math.exp(loss), "aux_loss": aux_loss}
    expected["expert_imbalance"] = routers.move_biases(model, [ALL_RECORDS], 0)
    found = {name: column(tmp_path / "out", name)[0] for name in expected}
    assert found == pytest.approx(expected, rel=1e-5)
    page = render(load_runs([tmp_path / "out"]))
    assert "Balancing loss" in page and "load over the mean" in page and "Last expert imbalance" in page


def test_the_export_has_the_moved_bias(tmp_path):
    model, arguments = run_of(tmp_path, "deepseek_v3", router_bias_update_rate=0.01)
    train(arguments)
    routers.move_biases(model, [ALL_RECORDS], 0.01)
    assert_close(exported_biases(tmp_path / "out"), routers.biases(model), 0)
    assert not column(tmp_path / "out", "aux_loss")


def test_a_resumed_run_may_start_to_move_the_bias_and_says_so(tmp_path, capsys):
    _, arguments = run_of(tmp_path, "deepseek_v3", save_steps=1)
    train(arguments)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    train(replace(arguments, max_steps=2, resume_from_checkpoint="auto", router_bias_update_rate=0.01))
    assert "router_bias_update_rate was 0" in " ".join(capsys.readouterr().out.split())
    routers.move_biases(model, [ALL_RECORDS], 0.01)
    assert_close(exported_biases(tmp_path / "out"), routers.biases(model), 0)


def test_a_moved_bias_needs_the_adapters_merged(tmp_path):
    _, arguments = run_of(tmp_path, "deepseek_v3", router_bias_update_rate=0.01, lora_rank=2)
    with pytest.raises(MaingradError, match="merge_lora"):
        train(arguments)
