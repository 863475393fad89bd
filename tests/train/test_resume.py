"""Checkpoints as the trainer makes, keeps and resumes them."""

import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from runs import FP32, At, column, metrics, tiny_run, train
from transformers import AutoModelForCausalLM

from maingrad import Callback, MaingradError, Strategy, Trainer

RESULTS = ("step", "epoch", "loss", "grad_norm", "learning_rate", "loss_scale", "num_tokens", "eval_loss")


def nine_steps(tmp_path):
    """In three epochs, with dropout."""
    options = {"global_batch_size": 3, "num_train_epochs": 3, "learning_rate": 0.01, "adam_epsilon": 1e-4}
    return replace(tiny_run(tmp_path, attention_dropout=0.3), resume_from_checkpoint="auto", **options)


@pytest.fixture
def arguments(tmp_path):
    return nine_steps(tmp_path)


def results(folder):
    return [{name: record[name] for name in RESULTS if name in record} for record in metrics(folder)]


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in Path(folder).glob("checkpoint-*"))


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupted(arguments, step, strategy=FP32, number=signal.SIGTERM):
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        train(arguments, strategy, callbacks=[At(step, lambda: signal.raise_signal(number))])
    return getattr(stop.value, "code", "ctrl-c")


def crashed(arguments, step):
    trainer = Trainer(args=arguments, strategy=FP32, callbacks=[At(step, lambda: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.engine.finish_save()


def stop_and_resume(arguments, strategy):
    whole = replace(arguments, output_dir=f"{arguments.output_dir}-whole")
    train(whole, strategy)
    code, counter = interrupted(arguments, 5, strategy), At()
    train(arguments, strategy, callbacks=[counter])
    return code, counter.seen


@pytest.mark.parametrize(
    ("ranks", "strategy", "options"),
    [
        (1, Strategy(precision="fp16", loss_scale_growth_interval=2), {"optim": "muon"}),
        (2, Strategy(precision="bf16", zero=2), {"eval_fraction": 0.15, "global_batch_size": 2}),
        (2, Strategy(precision="bf16", zero=3), {"lora_rank": 2, "lora_dropout": 0.2, "merge_lora": True}),
    ],
)
def test_a_run_stopped_inside_its_second_epoch_resumes_bit_for_bit(arguments, ranks, strategy, options):
    job = (stop_and_resume, replace(arguments, logging_steps=2, **options), strategy)
    assert (run_ranks(2, *job) if ranks == 2 else [job[0](*job[1:])]) == [(143, 9)] * ranks
    out = arguments.output_dir
    assert checkpoints(out) == [5, 9]
    assert results(out) == results(f"{out}-whole")
    assert weights(out) == weights(f"{out}-whole")


def test_after_a_crash_the_steps_since_the_last_save_are_redone_and_logged_once(arguments, tmp_path):
    arguments = replace(arguments, save_steps=2, save_total_limit=2)
    train(replace(arguments, output_dir=tmp_path / "whole"))
    crashed(arguments, 2)
    assert (checkpoints(arguments.output_dir), column(arguments.output_dir, "step")) == ([], [1])
    crashed(arguments, 6)
    assert (checkpoints(arguments.output_dir), column(arguments.output_dir, "step")[-1]) == ([2, 4], 5)
    with open(tmp_path / "out" / "metrics.jsonl", "a") as file:
        file.write('{"step": 6, "lo')
    (tmp_path / "out" / "checkpoint-1").mkdir()
    (tmp_path / "out" / "checkpoint-1" / "notes.txt").write_text("mine")
    # The second call finds the run finished, as a job does that is killed at its very end.
    for _ in range(2):
        train(arguments)
        assert checkpoints(arguments.output_dir) == [1, 8, 9]
        assert results(arguments.output_dir) == results(tmp_path / "whole")
        assert weights(arguments.output_dir) == weights(tmp_path / "whole")


def test_on_another_layout_the_global_batch_is_kept_and_the_same_samples_follow(arguments, tmp_path):
    arguments = replace(arguments, global_batch_size=None, gradient_accumulation_steps=3)
    train(replace(arguments, output_dir=tmp_path / "whole"))
    assert interrupted(arguments, 4, number=signal.SIGINT) == "ctrl-c"
    run_ranks(2, train, arguments, replace(FP32, zero=3))
    assert results(arguments.output_dir) == [
        pytest.approx(one, rel=1e-5) for one in results(tmp_path / "whole")
    ]


def test_a_resumed_run_follows_changed_arguments_and_says_so(arguments, capsys):
    interrupted(arguments, 3)
    train(replace(arguments, num_train_epochs=None, max_steps=5, learning_rate=0.5))
    assert column(arguments.output_dir, "learning_rate")[3:] == pytest.approx([0.2, 0.1])
    assert "after step 3; learning_rate was 0.01" in capsys.readouterr().out


def test_auto_passes_over_a_checkpoint_that_was_altered(arguments, capsys):
    arguments = replace(arguments, save_steps=4)
    train(arguments)
    expected = weights(arguments.output_dir)
    (file,) = Path(arguments.output_dir, "checkpoint-9").glob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    train(arguments)
    assert "checkpoint-8, after step 8; passed over a newer one" in capsys.readouterr().out
    assert weights(arguments.output_dir) == expected


def test_auto_passes_over_a_checkpoint_whose_table_was_altered(arguments):
    arguments = replace(arguments, save_steps=4)
    train(arguments)
    expected, table = (
        weights(arguments.output_dir),
        Path(arguments.output_dir, "checkpoint-9/maingrad-table.bin"),
    )
    table.write_bytes(bytes(512) + table.read_bytes()[512:])
    with pytest.warns(UserWarning, match=r"table\.bin was altered.*Going back to .*checkpoint-8"):
        train(arguments)
    assert weights(arguments.output_dir) == expected


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a finished run that saved each epoch, one that saved nothing, and other data."""
    folder = tmp_path_factory.mktemp("finished")
    arguments = nine_steps(folder)
    train(replace(arguments, save_steps="epoch"))
    train(replace(arguments, output_dir=folder / "unsaved", max_steps=1, num_train_epochs=None))
    (folder / "other.jsonl").write_text((folder / "data.jsonl").read_text().replace("be", "do"))
    return folder, arguments


@pytest.mark.xdist_group("finished run")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"resume_from_checkpoint": None}, "already holds other work.*--resume_from_checkpoint auto"),
        (
            {"resume_from_checkpoint": "out/checkpoint-3"},
            "holds checkpoint-9, which a run from .* would overwrite",
        ),
        ({"resume_from_checkpoint": "out"}, "holds some: name one"),
        ({"resume_from_checkpoint": "absent"}, "absent"),
        ({"data": "other.jsonl"}, "trained on other samples.*--allow_changed_data"),
        ({"seed": 1}, "seed is 0, but this run's is 1"),
        ({"global_batch_size": 4}, "its steps have 3 samples"),
        ({"output_dir": "model"}, "already holds other work"),
        ({"output_dir": "unsaved"}, "has finished, and left no checkpoint"),
    ],
)
def test_a_resume_that_would_lose_or_change_something_is_refused(finished, monkeypatch, changes, cause):
    folder, arguments = finished
    monkeypatch.chdir(folder)
    before = snapshot("out")
    with pytest.raises(MaingradError, match=cause):
        train(replace(arguments, **changes))
    assert snapshot("out") == before


@pytest.mark.xdist_group("finished run")
def test_an_older_checkpoint_resumes_into_a_new_folder(finished, tmp_path):
    folder, arguments = finished
    train(replace(arguments, resume_from_checkpoint=folder / "out" / "checkpoint-3", output_dir=tmp_path))
    assert results(tmp_path) == results(folder / "out")[3:]


@pytest.mark.xdist_group("finished run")
def test_a_run_goes_on_with_changed_samples_if_allowed(finished, tmp_path, capsys):
    folder, arguments = finished
    lines = (folder / "data.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "more.jsonl").write_text("".join((lines * 2)[:12]))
    start = folder / "out" / "checkpoint-3"
    arguments = replace(arguments, resume_from_checkpoint=start, data=tmp_path / "more.jsonl")
    with pytest.raises(MaingradError, match=r"other samples \(\d then, 12 now\).*--allow_changed_data"):
        train(replace(arguments, output_dir=tmp_path / "refused"))
    train(replace(arguments, output_dir=tmp_path / "out", allow_changed_data=True))
    assert column(tmp_path / "out", "epoch") == [step / 4 for step in range(4, 13)]
    assert "the samples have changed" in " ".join(capsys.readouterr().out.split())


def test_two_runs_cannot_share_a_folder(arguments):
    def second_run():
        with pytest.raises(MaingradError, match="in use by another run"):
            train(arguments)
        tried.append(True)

    tried = []
    train(arguments, callbacks=[At(2, second_run)])
    assert tried and column(arguments.output_dir, "step") == list(range(1, 10))


class Scores(Callback):
    def __init__(self):
        self.saved = []

    def on_evaluate(self, trainer, metrics):
        metrics["eval_score"] = -abs(trainer.state.global_step - 2)
        if trainer.state.global_step == 2:
            self.best = trainer.engine.full_parameters()

    def on_save(self, trainer, checkpoint):
        self.saved.append((checkpoint.name, checkpoints(checkpoint.parent)))


def test_the_best_checkpoint_outlives_the_limit_and_a_resume_and_is_exported(arguments):
    options = {"eval_data": arguments.data, "eval_steps": 1, "metric_for_best_model": "score"}
    arguments = replace(arguments, load_best_model_at_end=True, save_steps=3, save_total_limit=1, **options)
    scores = Scores()
    with pytest.raises(SystemExit):
        train(arguments, callbacks=[scores, At(4, lambda: signal.raise_signal(signal.SIGTERM))])
    state = train(replace(arguments, early_stopping_patience=3), callbacks=[scores])
    assert (state.global_step, state.best_step) == (5, 2)
    kept = [[1], [2], [2, 3], [2, 4], [2, 5]]
    assert scores.saved == [(f"checkpoint-{step}", steps) for step, steps in enumerate(kept, 1)]
    exported = AutoModelForCausalLM.from_pretrained(arguments.output_dir)
    torch.testing.assert_close(dict(exported.named_parameters()), scores.best, rtol=0, atol=0)


def test_a_save_that_fails_behind_the_training_ends_the_run_and_deletes_nothing(arguments, monkeypatch):
    def disk_is_full(*_):
        raise OSError(28, os.strerror(28))

    fill = At(3, lambda: monkeypatch.setattr("maingrad.checkpoint.saver.write_file", disk_is_full))

    class Patient(Callback):
        def on_step_begin(self, trainer):
            if trainer.state.global_step == 2:
                trainer.engine.finish_save()

    with pytest.raises(MaingradError, match=r"checkpoint-4 failed.*No space left"):
        train(replace(arguments, save_steps=2, save_total_limit=1), callbacks=[fill, Patient()])
    assert checkpoints(arguments.output_dir) == [2]


def test_a_checkpoint_that_was_copied_into_a_new_folder_is_found(arguments, tmp_path):
    interrupted(arguments, 7)
    shutil.copytree(tmp_path / "out" / "checkpoint-7", tmp_path / "new" / "checkpoint-7")
    train(replace(arguments, output_dir=tmp_path / "new"))
    assert column(tmp_path / "new", "step") == [8, 9]
