"""A good checkpoint is never replaced by a ruined one."""

import errno
from dataclasses import replace

import pytest
import runs
import torch
from transformers import AutoModelForCausalLM

from maingrad import DivergenceError, MaingradError


@pytest.fixture
def good(tmp_path):
    arguments = replace(runs.tiny_run(tmp_path), max_steps=2, save_steps=1, save_total_limit=1)
    arguments = replace(arguments, resume_from_checkpoint="auto", lr_scheduler_type="constant")
    runs.train(arguments)
    return arguments


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize("steps", [3, 4, 30])
def test_a_ruinous_rate_costs_neither_the_checkpoint_nor_the_export(tmp_path, good, steps):
    before = weights(good.output_dir)
    with pytest.raises(DivergenceError):
        runs.train(replace(good, max_steps=steps, learning_rate=1e30))
    assert checkpoints(tmp_path / "out") == ["checkpoint-2"]
    torch.testing.assert_close(weights(good.output_dir), before, rtol=0, atol=0)
    assert runs.train(replace(good, max_steps=4)).global_step == 4
    assert checkpoints(tmp_path / "out") == ["checkpoint-4"]


def test_a_run_that_ends_on_bad_data_keeps_its_weights_apart(tmp_path, good):
    def poisoned(output, labels):
        return output.logits.sum() * torch.nan, 1

    with pytest.raises(DivergenceError, match=r"maingrad export .*not-finite-4"):
        runs.train(replace(good, max_steps=4), loss_fn=poisoned)
    assert checkpoints(tmp_path / "out") == ["checkpoint-2"] and (tmp_path / "out" / "not-finite-4").is_dir()


def test_a_restart_prunes_what_a_kill_left_over_the_limit(tmp_path, good):
    runs.train(replace(good, max_steps=4, save_total_limit=None))
    assert len(checkpoints(tmp_path / "out")) == 3
    runs.train(replace(good, max_steps=4))
    assert checkpoints(tmp_path / "out") == ["checkpoint-4"]


def test_a_full_disk_is_named_and_the_run_goes_on_later(tmp_path, good, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(MaingradError, match="No space left"):
        patch.setattr("os.fsync", full)
        runs.train(replace(good, max_steps=4))
    assert runs.train(replace(good, max_steps=4)).global_step == 4
