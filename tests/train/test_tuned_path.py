"""`maingrad train` on packed text, with every fast path in use."""

import json
import textwrap
from collections import Counter
from dataclasses import replace

import pytest
import torch
import zoo
from paths import ROOT
from reference import Case
from runs import column, metrics, tiny_run, train
from torch._dynamo.utils import counters

import maingrad
from maingrad.cli import main

ALL_PATHS = (
    "fused gradient GEMMs, chunked loss, fused AdamW, Triton loss, Triton AdamW, variable-length attention, "
    "compiled blocks, CUDA graphs"
)


def count_calls(calls, monkeypatch, owner, name):
    function = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args, **kwargs: (calls.update([name]), function(*args, **kwargs))[1]
    )


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:maingrad runs without")
def test_the_command_takes_every_fast_path_to_the_losses_of_the_cpu(tmp_path, monkeypatch, capsys):
    from maingrad.kernels import triton_adamw, triton_cross_entropy

    arguments = tiny_run(tmp_path, hidden_size=32, num_attention_heads=4, max_position_embeddings=64)
    text = (ROOT / "LICENSE").read_text()
    lines = textwrap.wrap(" ".join(text.split()), 20)  # so that every row has several documents
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    command = ["train", "--model", str(tmp_path / "model"), "--data", arguments.data[0], "--packing"]
    command += ["--max_length=48", "--per_device_train_batch_size=1", "--gradient_accumulation_steps=2"]
    command += ["--max_steps=4", "--logging_steps=1", "--learning_rate=1e-2", "--peak_tflops=1"]
    command += ["--data_cache_dir", str(tmp_path / "cache"), "--output_dir"]
    assert main([*command, str(tmp_path / "cpu"), "--device=cpu", "--precision=fp32"]) == 0

    calls = Counter()
    count_calls(calls, monkeypatch, torch.cuda.CUDAGraph, "replay")
    count_calls(calls, monkeypatch, triton_adamw, "adamw")
    count_calls(calls, monkeypatch, triton_cross_entropy, "differentiate")
    torch._dynamo.reset()
    counters.clear()
    capsys.readouterr()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert main([*command, str(tmp_path / "gpu")]) == 0
    table = capsys.readouterr().out
    assert ALL_PATHS in table and "not in use" not in table
    assert calls["replay"] == 2 + 4 * 2 and calls["adamw"] >= 4 and calls["differentiate"]
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    ops = {event.name for event in profile.events()}
    assert {"maingrad::add_outer", "maingrad::merged_product", "aten::_flash_attention_forward"} <= ops

    losses = column(tmp_path / "cpu", "loss")
    assert losses[-1] < losses[0] - 0.3
    assert column(tmp_path / "gpu", "loss") == pytest.approx(losses, rel=2e-3)
    assert column(tmp_path / "gpu", "grad_norm") == pytest.approx(
        column(tmp_path / "cpu", "grad_norm"), rel=2e-2
    )


@pytest.mark.gpu
def test_the_trainer_launches_a_step_before_it_reads_the_last_and_logs_the_same(
    tmp_path, host_kernels, monkeypatch
):
    """Step 2 has no finite loss, and so must not move the schedule."""
    arguments = replace(tiny_run(tmp_path), max_steps=6, logging_steps=3, per_device_train_batch_size=2)
    train_step, order = maingrad.Engine.train_step, []

    def loss_fn(output, labels):
        loss, count = zoo.next_token_loss(output, labels)
        return loss * (torch.nan if order.count("launch") == 2 else 1), count

    monkeypatch.setattr(
        maingrad.Engine, "train_step", lambda *args: (order.append("launch"), train_step(*args))[1]
    )
    monkeypatch.setattr("maingrad.train.progress.Display.on_step", lambda _, step: order.append("read"))
    monkeypatch.setattr("maingrad.train.progress.Display.on_log", lambda _, record: None)
    records = []
    for device in ("cpu", "cuda"):
        order.clear()
        strategy = maingrad.Strategy(precision="fp32", compile=False)
        train(replace(arguments, device=device, output_dir=tmp_path / device), strategy, loss_fn=loss_fn)
        names = ("step", "num_tokens", "loss", "grad_norm", "learning_rate", "skipped")
        records.append([record[name] for record in metrics(tmp_path / device) for name in names])
    assert order == ["launch", "launch", "read", "launch", "read", "read"] * 2
    assert records[1] == pytest.approx(records[0], rel=1e-4) and records[1][5] == 1


def test_the_table_says_why_a_path_is_not_in_use():
    rows = Case(loss_fn=zoo.next_token_loss, optimizer=lambda model: torch.optim.SGD(model.parameters()))
    rows = rows.engine().describe()
    assert rows["fast paths"] == "fused gradient GEMMs"
    assert rows["not in use"].split("; ") == [
        "chunked loss (a loss_fn needs the whole logits)",
        "fused AdamW (the optimizer is no plain AdamW)",
        "Triton loss, Triton AdamW, variable-length attention, CUDA graphs (no GPU)",
        "compiled blocks (compile is off)",
    ]
