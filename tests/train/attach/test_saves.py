"""Checkpoints, resumption on another layout, and the final model."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from paths import ROOT
from trainers import Run, assert_same, build, line_trainer, on_ranks, outcome, train

from maingrad import MaingradError, attach
from maingrad.checkpoint import list_checkpoints
from maingrad.cli import main

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
ONCE = {"gradient_accumulation_steps": 1}
PROMPT = torch.tensor([[97, 32, 98, 101]])


def saved_or_resumed(run, models, _):
    """`source` is the checkpoint to resume from."""
    args = dict(run.args)
    source, output = args.pop("source", None), args.pop("output")
    trainer, _ = build(replace(run, args=args), models, output)
    trainer.train(resume_from_checkpoint=source and str(source))
    return outcome(trainer, output)


def training_logs(result, *keys):
    return result | {
        "logs": [{key: entry[key] for key in keys} for entry in result["logs"] if "loss" in entry]
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "first", "then", "lora"),
    [
        ("SFT", {"zero": 3}, {"tp": 2}, None),
        ("DPO", {"zero": 2, "offload": True}, {"cp": 2}, {}),
        ("GRPO", {"tp": 2}, {"cp": 2}, None),
    ],
    ids=str,
)
def test_a_run_resumes_on_another_layout_with_the_same_samples(kind, first, then, lora, models, tmp_path):
    """The script is the same, so fewer replicas make up for their number by accumulating."""
    args = SAVING | {"per_device_train_batch_size": 2 if "zero" in first else 4} | ONCE
    runs = [
        Run(kind, first, args | {"output": tmp_path / "a"}, lora=lora),
        Run(kind, then, args | {"output": tmp_path / "b", "source": tmp_path / "a/checkpoint-2"}, lora=lora),
    ]
    whole, resumed = on_ranks(2, runs, models, saved_or_resumed)
    keys = "loss", "grad_norm", "learning_rate", "step", "epoch"
    assert_same(training_logs(resumed[1], *keys), training_logs(whole[0], *keys), weights=2e-6)
    assert [path.name for path in list_checkpoints(tmp_path / "b")] == ["checkpoint-4"]


def test_a_resumed_run_ends_as_the_stock_trainers_unbroken_one(models, tmp_path):
    first, _ = build(Run("Trainer", {}, SAVING), models, tmp_path / "out")
    first.train()
    shutil.rmtree(tmp_path / "out/checkpoint-4")
    second, _ = build(
        Run("Trainer", {}, SAVING | {"per_device_train_batch_size": 1}), models, tmp_path / "out"
    )
    with pytest.warns(UserWarning, match="gradient_accumulation_steps is now 4, to keep the 4 samples"):
        second.train(resume_from_checkpoint=True)
    found = outcome(second, tmp_path)
    expected = train(Run("Trainer", None, {"max_steps": 4}), models, tmp_path / "stock")
    assert_same(*(training_logs(one, "loss", "learning_rate") for one in (found, expected)), weights=2e-6)

    assert main(["export", str(tmp_path / "out/checkpoint-4"), str(tmp_path / "exported")]) == 0
    for folder in ("final", "exported"):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(model(PROMPT).logits, second.model(PROMPT).logits)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / folder).chat_template
        assert model.generation_config.pad_token_id == second.processing_class.pad_token_id


def test_a_checkpoint_of_version_1_resumes(tmp_path):
    stock, ours = line_trainer(tmp_path), line_trainer(tmp_path)
    attach(ours)
    stock.train()
    ours.train(resume_from_checkpoint=str(ROOT / "tests/fixtures/attach-v1"))
    assert_same(*(training_logs(outcome(one, tmp_path), "loss", "learning_rate") for one in (ours, stock)))


def best_of_a_run_that_gets_worse(run, models, output):
    steps = iter([3, 1, 2, 4])
    trainer, _ = build(run, models, output, compute_metrics=lambda _: {"error": next(steps)})
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    return outcome(trainer, output) | {"kept": sorted(path.name for path in output.glob("checkpoint-*"))}


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1, 2])
def test_the_best_model_is_kept_and_loaded_at_the_end(limit, models):
    args = SAVING | {"save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "save_total_limit": limit}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "error", "greater_is_better": False}
    runs = [Run("Trainer", {"zero": 3}, args), Run("Trainer", None, args)]
    found, expected = on_ranks(2, runs, models, best_of_a_run_that_gets_worse)
    assert_same(found[0], expected[0])
    assert found[0]["kept"] == expected[0]["kept"] == ["checkpoint-2", "checkpoint-4"][:limit]


def test_adapters_are_saved_as_peft_saves_them(models, tmp_path):
    run = Run("SFT", {}, SAVING | {"save_only_model": True}, lora={"init_lora_weights": False})
    trainer, _ = build(run, models, tmp_path)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    for folder in ("final", "checkpoint-4"):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(model(PROMPT).logits, trainer.model(PROMPT).logits)


def test_what_cannot_be_resumed_is_refused(models, tmp_path):
    build(Run("Trainer", None, SAVING), models, tmp_path / "stock")[0].train()
    build(Run("Trainer", {}, SAVING), models, tmp_path / "ours")[0].train()

    def refused(folder, message, **args):
        trainer, attached = build(Run("Trainer", {}, SAVING | args), models, tmp_path / "next")
        with pytest.raises(MaingradError, match=message):
            trainer.train(resume_from_checkpoint=str(folder))
        assert attached.engine is None

    ours = tmp_path / "ours/checkpoint-2"
    refused(tmp_path / "absent", "no such folder")
    refused(tmp_path / "stock/checkpoint-2", "no attached trainer saved it")
    refused(ours, "4 samples, which is no multiple of the 3", per_device_train_batch_size=3)
    state = (ours / "trainer_state.json").read_text()
    assert json.loads(state)["global_step"] == 2
    (ours / "trainer_state.json").write_text(state[: len(state) // 2])
    refused(ours, "trainer_state.json.*cut short")
    (ours / "trainer_state.json").unlink()
    refused(ours, "trainer_state.json.*cut short")
    (ours / "index.json").unlink()
    refused(ours, "index.json")
