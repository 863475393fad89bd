"""Runs that the arguments describe, as the command line makes them."""

import json
import math
import os
import sys
import types
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from ranks import run_ranks
from runs import FP32, TEXTS, column, metrics, text_loss, tiny_config, tiny_run, train
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from maingrad import MaingradError, Strategy, TrainingArguments
from maingrad.data import SampleOrder
from maingrad.train.metrics import Meter, Step
from maingrad.train.optimizer import Schedule, build_optimizers
from maingrad.train.progress import Display
from maingrad.train.throughput import FlopCounter

STEP = Step(loss=2.0, grad_norm=3.0, count=10, skipped=False, learning_rate=0.1, loss_scale=1.0, seconds=2.0)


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
def test_n2_h3_a_run_with_short_steps_is_plain_pytorchs(arguments, tmp_path, ranks, micro, layout):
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


def test_fp16_overflows_are_logged_as_strict_json(arguments):
    train(replace(arguments, max_steps=2), Strategy(precision="fp16", initial_loss_scale=2.0**40))
    records = metrics(arguments.output_dir)
    assert [(one["skipped"], one["grad_norm"]) for one in records] == [(1, -1), (1, -1)]
    assert [one["loss_scale"] for one in records] == [2.0**40, 2.0**39]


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


@pytest.mark.parametrize(
    ("micro", "accumulation", "total", "expected"),
    [
        (None, None, None, (8, 16)),
        (3, 4, None, (3, 24)),
        (None, None, 6, (3, 6)),
        (4, None, 7, (4, 7)),
        (None, 3, 12, (2, 12)),
        (2, 3, 12, (2, 12)),
    ],
)
def test_batch_sizes_on_two_replicas(micro, accumulation, total, expected):
    arguments = TrainingArguments(
        per_device_train_batch_size=micro, gradient_accumulation_steps=accumulation, global_batch_size=total
    )
    assert arguments.batch_sizes(2, usual=8) == expected


def test_norms_and_biases_get_no_decay():
    model = AutoModelForCausalLM.from_config(tiny_config("cohere", use_qk_norm=True, attention_bias=True))
    (optimizer,) = build_optimizers(model, TrainingArguments(weight_decay=0.1), 1.0)
    decay = {id(p): group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        assert decay[id(parameter)] == (0 if "norm" in name or "bias" in name else 0.1), name


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(arguments):
    changes = {"global_batch_size": 7, "learning_rate": 0.01, "weight_decay": 0.1, "adam_epsilon": 1e-4}
    train(replace(arguments, optim="muon", max_steps=1, max_grad_norm=0, **changes))
    model = AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path)
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    text_loss(model, range(7)).backward()
    exported = AutoModelForCausalLM.from_pretrained(arguments.output_dir)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            torch.optim.Muon([parameter], 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw").step()
        else:
            torch.optim.AdamW([parameter], 0.01, eps=1e-4, weight_decay=0.1 * ("norm" not in name)).step()
        error = (exported.get_parameter(name) - parameter).norm() / (parameter - before[name]).norm()
        # Muon orthogonalises in bf16, which magnifies the last bits of the gradient.
        assert error < (0.05 if "_proj" in name else 1e-3), name


def rates(scheduler, steps):
    seen = []
    for _ in range(steps):
        seen.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return seen


def our_rates(**options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    return rates(Schedule([optimizer], TrainingArguments(**options), lambda: 24).schedulers[0], 24)


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("linear", {}, {}),
        ("cosine", {}, {}),
        ("constant_with_warmup", {}, {}),
        ("inverse_sqrt", {}, {}),
        ("cosine_with_min_lr", {"min_learning_rate": 0.5}, {"min_lr": 0.5}),
        ("polynomial", {"power": 2, "min_learning_rate": 0.1}, {"power": 2, "lr_end": 0.1}),
        ("cosine_with_restarts", {"num_cycles": 2}, {"num_cycles": 2}),
        ("warmup_stable_decay", {}, {"num_decay_steps": 4, "decay_type": "linear"}),
    ],
)
def test_the_schedules_are_hugging_faces(kind, ours, theirs):
    scheduler = transformers.get_scheduler(kind, torch.optim.SGD([torch.zeros(1)], lr=2.0), 4, 24, theirs)
    assert our_rates(lr_scheduler_type=kind, warmup_ratio=0.15, **ours) == pytest.approx(rates(scheduler, 24))


def test_a_logarithmic_warm_up_and_a_decay_that_ends_early():
    seen = our_rates(warmup_steps=4, warmup_type="log", decay_steps=6, min_learning_rate=1)
    assert seen == pytest.approx([0, 1, math.log2(3), 2, 2, 1.5] + [1] * 18)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_steps": "5"}, "max_steps must be a whole number, not '5'"),
        ({"max_steps": True}, "max_steps must be a whole number"),
        ({"learning_rate": math.nan}, "learning_rate must be zero or a positive number"),
        ({"report_to": ["mlflow"]}, "report_to must be tensorboard or wandb"),
        ({"power": 2}, "power=2 would have no effect"),
        ({"lora_alpha": 8}, "it needs lora_rank"),
        ({"eval_data": "a", "eval_fraction": 0.1}, "give only one"),
    ],
)
def test_arguments_are_checked_in_python_too(options, cause):
    with pytest.raises(MaingradError, match=cause):
        TrainingArguments(**options)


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
