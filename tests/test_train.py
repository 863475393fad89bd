import json
import math
import os
from dataclasses import replace

import pytest
import torch
from ranks import run_ranks
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from maingrad import MaingradError, Strategy
from maingrad.data.batches import SampleOrder
from maingrad.data.tokens import byte_tokenizer
from maingrad.train.arguments import TrainingArguments
from maingrad.train.metrics import Meter, Step
from maingrad.train.optimizer import build_optimizer, build_scheduler
from maingrad.train.progress import Display
from maingrad.train.run import train

FP32 = Strategy(precision="fp32")
TEXTS = ["a", "to be", "or not to be", "that is the question", "whether 'tis", "nobler", "in the mind to"]
STEP = Step(
    number=1,
    epoch=0.5,
    loss=2.0,
    grad_norm=3.0,
    count=10,
    skipped=False,
    learning_rate=0.1,
    loss_scale=1.0,
    seconds=2.0,
)


def tiny_config(family="llama", **changes):
    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32}
    return AutoConfig.for_model(family, **sizes | {"bos_token_id": None, "eos_token_id": 2} | changes)


def metrics(folder):
    with open(f"{folder}/metrics.jsonl") as file:
        return [json.loads(line, parse_constant=pytest.fail) for line in file]


@pytest.fixture
def arguments(tmp_path):
    """A run on a pretrained tiny model and seven records."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config()).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return TrainingArguments(
        model_name_or_path=str(tmp_path / "model"),
        data=[str(tmp_path / "data.jsonl")],
        output_dir=str(tmp_path / "out"),
        device="cpu",
    )


def plain_pytorch(folder, steps, rates, decay):
    """Each record alone and unpadded, in one process. Gives the model, and each step's loss and norm."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    groups = [
        {"params": [parameter], "weight_decay": 0.0 if "norm" in name else decay}
        for name, parameter in model.named_parameters()
    ]
    optimizer, history = torch.optim.AdamW(groups, eps=1e-4), []
    for indices, rate in zip(steps, rates, strict=True):
        rows = [torch.tensor([[*TEXTS[i].encode(), 255]]) for i in indices]
        loss = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows)
        loss = loss / sum(row.numel() - 1 for row in rows)
        loss.backward()
        history.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()))
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return model, history


@pytest.mark.parametrize(("ranks", "micro"), [(1, 2), (2, 1)])
def test_n2_h3_a_run_with_short_steps_is_plain_pytorchs(arguments, ranks, micro):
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
    )
    if ranks == 1:
        train(arguments, FP32)
    else:
        run_ranks(ranks, train, arguments, FP32)

    order, rates = SampleOrder(7, 3, seed=5), [0, 0.01, 0.02, 0.015, 0.01, 0.005]
    expected, history = plain_pytorch(arguments.model_name_or_path, [order.take() for _ in rates], rates, 0.5)
    records = metrics(arguments.output_dir)
    assert [record["step"] for record in records] == [1, 2, 3, 4, 5, 6]
    assert [record["learning_rate"] for record in records] == pytest.approx(rates)
    assert [record["loss"] for record in records] == pytest.approx([loss for loss, _ in history], rel=1e-5)
    assert [record["grad_norm"] for record in records] == pytest.approx([n for _, n in history], rel=1e-5)
    targets = sum(map(len, TEXTS))
    assert (records[2]["num_tokens"], records[5]["num_tokens"]) == (targets, 2 * targets)
    exported = AutoModelForCausalLM.from_pretrained(arguments.output_dir)
    torch.testing.assert_close(exported.state_dict(), expected.state_dict())


def test_pretrained_weights_get_the_low_rate_and_the_last_step_is_logged(arguments, capsys):
    train(replace(arguments, max_steps=5, logging_steps=2, lr_scheduler_type="constant"), FP32)
    records = metrics(arguments.output_dir)
    assert [(one["step"], one["learning_rate"]) for one in records] == [(2, 5e-5), (4, 5e-5), (5, 5e-5)]
    assert f"step 5/5  loss {records[-1]['loss']:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_lone_config_trains_from_scratch_on_bytes(arguments, tmp_path, family):
    tiny_config(family).save_pretrained(tmp_path / "config")
    train(replace(arguments, model_name_or_path=str(tmp_path / "config"), global_batch_size=7), FP32)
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
        train(replace(arguments, **changes), FP32)
    assert not os.path.exists(arguments.output_dir)


def test_pretrained_weights_never_fall_back_on_bytes(arguments, tmp_path):
    for file in (tmp_path / "model").glob("tokenizer*"):
        file.unlink()
    with pytest.raises(MaingradError, match="has no tokenizer files"):
        train(arguments, FP32)


def refusal(arguments):
    with pytest.raises(MaingradError) as error:
        train(arguments, FP32)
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
    assert arguments.batch_sizes(2) == expected


def test_norms_and_biases_get_no_decay():
    model = AutoModelForCausalLM.from_config(tiny_config("cohere", use_qk_norm=True, attention_bias=True))
    optimizer = build_optimizer(model, TrainingArguments(weight_decay=0.1), pretrained=False)
    decay = {id(p): group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    for name, parameter in model.named_parameters():
        assert decay[id(parameter)] == (0 if "norm" in name or "bias" in name else 0.1), name


@pytest.mark.parametrize(
    ("kind", "decay"),
    [("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25]), ("constant", [1, 1, 1])],
)
def test_the_rate_warms_up_then_decays(kind, decay):
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1.0), []
    scheduler = build_scheduler(optimizer, TrainingArguments(lr_scheduler_type=kind, warmup_ratio=0.3), 5)
    for _ in range(5):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([0, 0.5, *decay])


def test_a_record_weighs_steps_by_their_targets_and_leaves_out_what_is_not_finite():
    meter, bad = Meter(), replace(STEP, loss=math.nan, grad_norm=math.inf, skipped=True)
    for step in (STEP, replace(STEP, loss=6.0, count=30, grad_norm=4.0), bad):
        meter.add(step)
    record = meter.record()
    assert (record["loss"], record["grad_norm"], record["skipped"]) == (5.0, 4.0, 1)
    assert (record["num_tokens"], record["tokens_per_second"]) == (50, 50 / 6)
    meter.add(bad)
    record = meter.record()
    assert (record["loss"], record["grad_norm"], record["num_tokens"]) == (-1, -1, 60)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(monkeypatch, capsys, terminal):
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.setenv(name, str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    meter, path = Meter(), "[red]{name}[/red] :smile: " + "x" * 200
    with Display(31) as display:
        display.table({"data": path})
        meter.add(STEP)
        display.on_step(STEP)
        display.on_log(meter.record())
    out = capsys.readouterr().out
    assert path in out
    assert "step  1/31  loss 2.0000  grad_norm 3.0000  lr 1.00e-01  5 tokens/s  0:01:00 left\n" in out
    assert ("loss 2.0000  5 tokens/s  0:01:00 left" in out) == ("\x1b" in out) == terminal
