"""Checkpoints, resumption on another layout, and the final model."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from paths import ROOT
from trainers import Run, as_torchrun, assert_same, build, line_trainer, on_ranks, outcome, train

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
        ("Trainer", {"zero": 1, "ep": 2}, {"tp": 2}, None),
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
    runs = [replace(run, family="qwen3_moe") for run in runs] if "ep" in first else runs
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


def saved_by_rank_0_alone(run, models, output):
    trainer, _ = build(run, models, output)
    trainer.train()
    if trainer.is_world_process_zero():
        with pytest.raises(MaingradError, match="every rank must call it"):
            trainer.save_model()


@pytest.mark.slow
def test_save_model_on_one_rank_names_the_cause(models):
    on_ranks(2, [Run("Trainer", {}, {"max_steps": 1, "ddp_timeout": 10})], models, saved_by_rank_0_alone)


def test_adapters_are_saved_as_peft_saves_them(models, tmp_path):
    run = Run("SFT", {}, SAVING | {"save_only_model": True}, lora={"init_lora_weights": False})
    trainer, _ = build(run, models, tmp_path)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    for folder in ("final", "checkpoint-4"):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / folder)
        torch.testing.assert_close(model(PROMPT).logits, trainer.model(PROMPT).logits)


def test_a_models_own_code_is_saved_with_it(models, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source = shutil.copytree(models / "llama", tmp_path / "source")
    (source / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    config = transformers.AutoConfig.from_pretrained(source)
    config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    config.save_pretrained(source)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, trust_remote_code=True)
    as_torchrun()
    args = transformers.TrainingArguments(tmp_path / "out", max_steps=1, use_cpu=True, report_to="none")
    samples = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
    trainer = transformers.Trainer(load(source), args, train_dataset=samples)
    attach(trainer)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert main(["export", str(tmp_path / "out/checkpoint-1"), str(tmp_path / "exported")]) == 0
    for folder in ("final", "exported"):
        assert (tmp_path / folder / "own.py").read_text() == (source / "own.py").read_text()
        assert type(load(tmp_path / folder)).__name__ == "Own"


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


class Counting(transformers.Trainer):
    """Keeps a file of its own beside each kind of save."""

    found = None

    def save_model(self, output_dir=None, _internal_call=False):
        super().save_model(output_dir, _internal_call)
        Path(output_dir, "model.txt").write_text(str(self.state.global_step))

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir, "optimizer.txt").write_text(str(self.state.global_step))

    def _load_from_checkpoint(self, folder, model=None):
        super()._load_from_checkpoint(folder, model)
        self.found = [Path(folder, name).read_text() for name in ("model.txt", "optimizer.txt")]


def attached_as(kind, output):
    line = line_trainer(output, **SAVING)
    attach(trainer := kind(line.model, line.args, train_dataset=line.train_dataset))
    return trainer


def test_a_subclass_saves_and_loads_its_own_files(tmp_path):
    first, second = (attached_as(Counting, tmp_path / name) for name in "ab")
    first.train()
    second.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-2"))
    assert second.found == ["2", "2"] and isinstance(second, Counting)
    assert_same(*(training_logs(outcome(one, Path(one.args.output_dir)), "loss") for one in (second, first)))
    assert (tmp_path / "b/final/model.txt").read_text() == "4"


def test_a_subclass_that_writes_the_weights_itself_is_refused(tmp_path):
    def write(self, output_dir, *_, **__):
        Path(output_dir).mkdir()

    with pytest.raises(MaingradError, match=r"Own's own _save.*override save_model"):
        attached_as(type("Own", (transformers.Trainer,), {"_save": write}), tmp_path)
    trainer = attached_as(type("Own", (transformers.Trainer,), {"save_model": write}), tmp_path)
    with pytest.raises(MaingradError, match=r"must call super\(\)\.save_model"):
        trainer.train()
