"""What keeps a run, a resume or an export from losing work or giving another model.

The Trainer of the first release wrote fixtures/trainer-v1 after three steps of `run` with `V1_OPTIONS`.
Never write it again.
"""

import os
import re
import shutil
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from paths import FIXTURES
from ranks import run_ranks
from resuming import rewrite_index
from runs import FP32, At, column, metrics, squared_error, tiny_run, train
from torch import nn
from torch.utils.data import TensorDataset

from maingrad import MaingradError, Trainer, TrainingArguments
from maingrad.checkpoint import list_checkpoints, newest_checkpoint, prune_checkpoints, saver

V1 = FIXTURES / "trainer-v1"
V1_OPTIONS = {"max_steps": 6, "global_batch_size": 2, "logging_steps": 2, "eval_steps": 2, "save_steps": 3}
V1_OPTIONS |= {"learning_rate": 0.1}


@pytest.fixture
def bare(tmp_path):
    return TrainingArguments(
        output_dir=tmp_path / "out", device="cpu", peak_tflops=1, resume_from_checkpoint="auto"
    )


def trainer(arguments, *callbacks, size=7, eval_size=3, **parts):
    model, inputs = nn.Linear(2, 1), torch.arange(14.0).view(7, 2).sin()
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    first, second = (TensorDataset(inputs[:n], inputs[:n, :1] + 2) for n in (size, eval_size))
    parts |= {"train_dataset": first, "eval_dataset": second, "loss_fn": squared_error}
    return Trainer(model, arguments, FP32, callbacks=callbacks, **parts)


def run(arguments, *callbacks, **parts):
    return trainer(arguments, *callbacks, **parts).train()


def test_a_run_that_could_not_export_its_adapters_does_not_start(tmp_path):
    arguments = replace(tiny_run(tmp_path), lora_rank=2, save_steps=1, resume_from_checkpoint="auto")
    train(replace(arguments, max_steps=1, merge_lora=True))
    with pytest.raises(MaingradError, match="holds a whole model"):
        train(replace(arguments, max_steps=2))
    assert column(arguments.output_dir, "step") == [1]


def test_an_unknown_metric_is_refused_before_the_first_step(bare):
    with pytest.raises(MaingradError, match=r"is accuracy, but there are: loss$"):
        run(replace(bare, metric_for_best_model="accuracy"), At())
    assert not os.path.exists(bare.output_dir)


def test_an_unknown_metric_that_shows_only_later_loses_no_step(bare):
    bare, parts = replace(bare, max_steps=3, eval_steps=2), {"compute_metrics": lambda *_: {"score": 1}}
    with pytest.raises(MaingradError, match=r"there are: loss, score.*checkpoint-2"):
        run(replace(bare, metric_for_best_model="scor"), **parts)
    assert newest_checkpoint(bare.output_dir).name == "checkpoint-2"
    assert run(replace(bare, metric_for_best_model="score"), **parts).best_step == 3
    assert column(bare.output_dir, "step") == [1, 2, 3]


def test_another_trainers_checkpoint_is_refused(bare, tmp_path):
    foreign = tmp_path / "out" / "checkpoint-2"
    foreign.mkdir(parents=True)
    (foreign / "model.safetensors").write_text("x")
    with pytest.raises(MaingradError, match="already holds other work"):
        run(bare)
    (foreign / "trainer_state.json").write_text("{}")
    for arguments in (bare, replace(bare, output_dir=tmp_path / "new", resume_from_checkpoint=foreign)):
        with pytest.raises(MaingradError, match=f"give it as --model {foreign}"):
            run(arguments)
    assert len(list(tmp_path.rglob("*"))) == 4


def refusals_of_differing_ranks(folder, text):
    rank, messages = torch.distributed.get_rank(), {}
    arguments = TrainingArguments(output_dir=folder / "out", device="cpu")
    own_text = replace(text, data=folder / "other.jsonl") if rank else text
    for name, build in {
        "training samples": lambda: trainer(arguments, size=7 - rank),
        "evaluation samples": lambda: trainer(arguments, eval_size=3 - rank),
        "seed": lambda: trainer(replace(arguments, seed=rank)),
        "save_steps": lambda: trainer(replace(arguments, save_steps=1 + rank)),
        "text": lambda: Trainer(args=own_text, strategy=FP32),
    }.items():
        try:
            build()
        except MaingradError as error:
            messages[name] = str(error)
    return messages


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    text = tiny_run(folder := tmp_path_factory.mktemp("ranks"))
    (folder / "other.jsonl").write_text((folder / "data.jsonl").read_text().replace("be", "do"))
    return run_ranks(2, refusals_of_differing_ranks, folder, text)


@pytest.mark.xdist_group("differing ranks")
@pytest.mark.parametrize(
    ("differs", "cause"),
    [
        ("training samples", "training samples = 7.*training samples = 6"),
        ("evaluation samples", "evaluation samples = 3"),
        ("seed", "seed = 0"),
        ("save_steps", "save_steps = 1"),
        ("text", "training data's fingerprint"),
    ],
)
def test_ranks_with_other_data_or_arguments_are_named(refusals, differs, cause):
    for messages in refusals:
        assert re.search(f"the ranks differ.*{cause}", messages[differs])


def test_a_finished_run_that_was_once_interrupted_stays_finished(bare):
    with pytest.raises(SystemExit):
        run(replace(bare, max_steps=5), At(1, lambda: signal.raise_signal(signal.SIGTERM)))
    run(replace(bare, max_steps=5))
    finished = Path(bare.output_dir, "model.safetensors").read_bytes()
    assert run(replace(bare, max_steps=2)).global_step == 5
    assert Path(bare.output_dir, "model.safetensors").read_bytes() == finished


@pytest.mark.parametrize("change", [{"greater_is_better": True}, {"metric_for_best_model": "other_loss"}])
def test_the_best_value_of_another_metric_is_forgotten(bare, change, capsys):
    parts = {"compute_metrics": lambda *_: {"other_loss": 1000}}
    assert run(replace(bare, max_steps=2, save_steps=2), **parts).best_step == 2
    assert run(replace(bare, max_steps=3, **change), **parts).best_step == 3
    assert "lowest eval_loss, so the search starts anew" in capsys.readouterr().out


def test_version_1_of_the_trainers_state_resumes(bare, tmp_path):
    arguments, counter = replace(bare, **V1_OPTIONS), At()
    whole = run(replace(arguments, output_dir=tmp_path / "whole"))
    resumed = run(replace(arguments, resume_from_checkpoint=V1), counter)
    assert [record["step"] for record in vars(resumed).pop("log_history")] == [4, 6]
    del whole.log_history
    assert vars(resumed) == pytest.approx(vars(whole), rel=1e-5) and counter.seen == 6
    assert [record["step"] for record in metrics(bare.output_dir)] == [4, 6]
    for name in ("loss", "eval_loss", "learning_rate", "num_tokens"):
        assert column(bare.output_dir, name) == pytest.approx(column(tmp_path / "whole", name)[1:], rel=1e-5)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda saved: saved.update(version=4), "has version 4.*Upgrade"),
        (lambda saved: saved.pop("order"), "malformed: it lacks 'order'"),
        (lambda saved: saved["state"].update(global_step="3"), "malformed: its global_step is '3'"),
        (lambda saved: saved["order"].update(position=-1), "malformed.*at sample -1"),
        (lambda saved: saved.update(unlogged=[]), "malformed"),
    ],
)
def test_a_trainer_state_that_cannot_be_read_gets_a_message(bare, tmp_path, spoil, cause):
    folder = shutil.copytree(V1, tmp_path / "saved")
    rewrite_index(folder, lambda index: spoil(index["values"]["extra"]["trainer"]))
    with pytest.raises(MaingradError, match=cause):
        run(replace(bare, resume_from_checkpoint=folder, **V1_OPTIONS))


def test_an_error_waits_for_the_save_that_is_under_way(bare, monkeypatch):
    go, write, join = threading.Event(), saver.write_file, threading.Thread.join

    def fail():
        raise MaingradError("a bad batch")

    def joined(thread, *timeout):
        if thread.name == "maingrad save":
            go.set()
        join(thread, *timeout)

    # The writer gets on only once somebody waits for it.
    monkeypatch.setattr(saver, "write_file", lambda *given: go.wait() and write(*given))
    monkeypatch.setattr(threading.Thread, "join", joined)
    try:
        with pytest.raises(MaingradError, match="a bad batch"):
            run(replace(bare, save_steps=2), At(3, fail))
        assert [path.name for path in list_checkpoints(bare.output_dir)] == ["checkpoint-2"]
    finally:
        go.set()


def test_a_tilde_is_the_home_folder_everywhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    one = Trainer(args=tiny_run(tmp_path), strategy=FP32)
    for step in (1, 2, 3):
        one.engine.save(f"~/checkpoint-{step}")
    assert newest_checkpoint("~") == tmp_path / "home" / "checkpoint-3"
    assert prune_checkpoints("~", 1, protect=["~/checkpoint-1"]) == [tmp_path / "home" / "checkpoint-2"]
    one.engine.export("~/exported")
    one.save_model("~/saved")
    assert (tmp_path / "home" / "exported" / "model.safetensors").exists()
    assert (tmp_path / "home" / "saved" / "tokenizer.json").exists() and not (tmp_path / "~").exists()
