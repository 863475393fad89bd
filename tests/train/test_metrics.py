"""What a run measures, logs and shows."""

import json
import math
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from runs import TEXTS, column, metrics, tiny_config, tiny_run, train
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from maingrad import Strategy
from maingrad.train.metrics import Meter, Step
from maingrad.train.progress import Display
from maingrad.train.throughput import FlopCounter

STEP = Step(loss=2.0, grad_norm=3.0, count=10, skipped=False, learning_rate=0.1, loss_scale=1.0, seconds=2.0)


@pytest.fixture
def arguments(tmp_path):
    return tiny_run(tmp_path)


def test_fp16_overflows_are_logged_as_strict_json(arguments):
    train(replace(arguments, max_steps=2), Strategy(precision="fp16", initial_loss_scale=2.0**40))
    records = metrics(arguments.output_dir)
    assert [(one["skipped"], one["grad_norm"]) for one in records] == [(1, -1), (1, -1)]
    assert [one["loss_scale"] for one in records] == [2.0**40, 2.0**39]


def test_a_record_weighs_steps_by_their_targets_and_leaves_out_what_is_not_finite():
    meter, bad = Meter(), replace(STEP, loss=math.nan, grad_norm=math.inf, skipped=True)
    for step in (STEP, replace(STEP, loss=6.0, count=30, grad_norm=4.0), bad):
        meter.add(step)
    record = meter.record()
    assert (record["loss"], record["grad_norm"], record["skipped"]) == (5.0, 4.0, 1)
    assert record["tokens_per_second"] == 50 / 6
    meter.add(bad)
    record = meter.record()
    assert (record["loss"], record["grad_norm"]) == (-1, -1)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_flops_behind_mfu_are_those_that_torch_counts(family):
    model = AutoModelForCausalLM.from_config(tiny_config(family), attn_implementation="eager")
    ids, ours = torch.zeros(3, 20, dtype=torch.long), FlopCounter(model, causal=False)
    ours.add([{"input_ids": ids}])
    with FlopCounterMode(display=False) as theirs:
        model(ids).logits.sum().backward()
    assert ours.take() == pytest.approx(theirs.get_total_flops(), rel=0.001)


def test_mfu_memory_and_phases_are_logged(arguments):
    train(replace(arguments, max_steps=1, global_batch_size=7, profile=True))
    trace = json.loads(Path(arguments.output_dir, "profile", "rank-0.json").read_text())
    assert {"forward", "backward", "update"} <= {event.get("name") for event in trace["traceEvents"]}
    (record,) = metrics(arguments.output_dir)
    matrices = 2 * (4 * 16 * 16 + 3 * 16 * 32) + 16 * 256
    flops = sum((len(text) + 1) * (6 * matrices + 6 * 2 * 16 * (len(text) + 1)) for text in TEXTS)
    assert record["mfu"] == pytest.approx(flops / record["step_seconds"] / 0.1e12)
    assert 0.05 < record["peak_memory_gib"] < 64
    assert all(record[f"time_{phase}"] > 0 for phase in ("data", "forward", "backward", "update"))
    assert 0 < sum(value for name, value in record.items() if "time_" in name) <= record["step_seconds"]


@pytest.mark.gpu
def test_on_a_gpu_the_losses_are_the_cpus_and_the_device_is_measured(arguments, tmp_path):
    arguments = replace(arguments, max_steps=4, eval_fraction=0.3, save_steps=2, peak_tflops=None)
    train(arguments)
    train(replace(arguments, device="cuda", output_dir=tmp_path / "gpu"), Strategy(precision="bf16"))
    assert column(tmp_path / "gpu", "loss") == pytest.approx(column(arguments.output_dir, "loss"), rel=0.01)
    last = metrics(tmp_path / "gpu")[-1]
    assert 0 < last["mfu"] < 1 and last["time_update"] > 0
    assert 0 < last["peak_memory_gib"] <= torch.cuda.max_memory_reserved() / 2**30


def test_tensorboard_and_wandb_get_the_metrics(arguments, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    calls = []
    run = types.SimpleNamespace(
        log=calls.append,
        define_metric=lambda *_, **__: None,
        finish=lambda exit_code: calls.append(exit_code),
    )
    wandb = types.SimpleNamespace(run=None, __spec__="", init=lambda **given: calls.append(given) or run)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train(
        replace(
            arguments, max_steps=2, report_to=["tensorboard", "wandb"], run_name="mine", eval_fraction=0.3
        )
    )

    losses = column(arguments.output_dir, "loss")
    events = EventAccumulator(f"{arguments.output_dir}/tensorboard").Reload()
    assert [one.value for one in events.Scalars("train/loss")] == pytest.approx(losses)
    assert [one.step for one in events.Scalars("eval/loss")] == [2]
    started, *logged, exit_code = calls
    assert (started["name"], started["config"]["max_steps"], exit_code) == ("mine", 2, 0)
    assert [(one["train/step"], one["train/loss"]) for one in logged] == list(enumerate(losses, 1))


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(monkeypatch, capsys, terminal):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    meter, display, path = Meter(), Display(), "[red]{name}[/red] :smile: " + "x" * 200
    display.table({"data": path})
    display.start(0, 31)
    meter.add(STEP)
    display.on_step(STEP)
    display.on_log(meter.record())
    display.stop()
    out = capsys.readouterr().out
    assert path in out
    assert "step  1/31  loss 2.0000  grad_norm 3.0000  lr 1.00e-01  5 tokens/s  0:01:00 left\n" in out
    assert ("loss 2.0000  5 tokens/s  0:01:00 left" in out) == ("\x1b" in out) == terminal
