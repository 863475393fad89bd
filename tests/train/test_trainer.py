"""maingrad.Trainer with the user's own model, data, optimizer and callbacks."""

import copy
import json
import os
import runpy
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from paths import ROOT
from ranks import run_ranks
from runs import FP32, TEXTS, column, metrics, squared_error, text_loss, tiny_config, tiny_run, train
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset, TensorDataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from maingrad import Callback, MaingradError, Trainer, TrainingArguments
from maingrad.cli import main
from maingrad.data import byte_tokenizer


@pytest.fixture
def bare(tmp_path):
    torch.manual_seed(0)
    return TrainingArguments(output_dir=tmp_path / "out", device="cpu", peak_tflops=1)


def test_losses_agree_with_hugging_faces_trainer(bare, tmp_path):
    model = AutoModelForCausalLM.from_config(tiny_config(attention_bias=True))
    samples = [{"input_ids": torch.randint(9, (length,)).tolist()} for length in torch.randint(4, 30, (34,))]
    collator = transformers.DataCollatorForLanguageModeling(byte_tokenizer(), mlm=False)
    shared = {"max_steps": 20, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    shared |= {"learning_rate": 3e-3, "lr_scheduler_type": "cosine", "warmup_steps": 3, "weight_decay": 0.1}
    shared |= {"max_grad_norm": 1.0, "logging_steps": 1}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(samples)

    their_model = copy.deepcopy(model)
    their_arguments = transformers.TrainingArguments(
        str(tmp_path / "theirs"), use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **shared
    )
    theirs = InOrder(their_model, their_arguments, data_collator=collator, train_dataset=samples)
    theirs.train()
    train(replace(bare, shuffle=False, **shared), model=model, train_dataset=samples, data_collator=collator)

    expected = [line["loss"] for line in theirs.state.log_history if "loss" in line]
    assert len(expected) == 20 and expected[-1] < expected[0] - 0.5
    assert column(bare.output_dir, "loss") == pytest.approx(expected, abs=1e-4)


def regression(size=10):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, TensorDataset(torch.randn(size, 3), torch.randn(size, 1))


def sgd(model):
    groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    return {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}


def test_the_users_module_optimizer_and_scheduler_train_as_in_plain_pytorch(bare):
    (model, data), (reference, _) = regression(), regression()
    arguments = replace(bare, gradient_accumulation_steps=4, shuffle=False, max_grad_norm=0)
    trainer = Trainer(model, arguments, FP32, train_dataset=data, loss_fn=squared_error, **sgd(model))
    assert trainer.train().global_step == 3
    optimizer, scheduler = sgd(reference).values()
    for inputs, labels in (data[:4], data[4:8], data[8:]):
        functional.mse_loss(reference(inputs), labels).backward()
        for step in (optimizer.step, optimizer.zero_grad, scheduler.step):
            step()
    torch.testing.assert_close(trainer.engine.full_parameters(), dict(reference.named_parameters()))


def classifier(**config):
    torch.manual_seed(0)
    sizes = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.5}
    return AutoModelForSequenceClassification.from_config(tiny_config("bert", **sizes, **config))


def labelled(label):
    return [
        {"text": text, "input_ids": list(text.encode()), "label": label(i)} for i, text in enumerate(TEXTS)
    ]


def evaluate_classifier(arguments, config, samples):
    model = classifier(**config)
    return Trainer(model, arguments, FP32, train_dataset=samples, eval_dataset=samples).evaluate()


@pytest.mark.parametrize(
    ("config", "label", "ranks"),
    [
        ({"num_labels": 3}, lambda i: i % 3, 2),
        ({"num_labels": 1}, lambda i: i / 2, 1),
        ({"num_labels": 2, "problem_type": "multi_label_classification"}, lambda i: [i % 2 * 1.0, 1.0], 1),
    ],
)
def test_a_classifier_gets_its_own_loss_over_each_sample_once(bare, config, label, ranks):
    samples, model = labelled(label), classifier(**config)
    job = (evaluate_classifier, replace(bare, per_device_eval_batch_size=3), config, samples)
    results = run_ranks(2, *job) if ranks == 2 else [job[0](*job[1:])]
    outputs = [
        model(torch.tensor([one["input_ids"]]), labels=torch.tensor([one["label"]])) for one in samples
    ]
    expected = {"eval_loss": sum(output.loss.item() for output in outputs) / 7}
    expected["eval_count"] = 14 if "problem_type" in config else 7
    if config["num_labels"] == 3:
        right = sum(
            out.logits.argmax().item() == one["label"] for out, one in zip(outputs, samples, strict=True)
        )
        expected["eval_accuracy"] = right / 7
    assert results == [pytest.approx(expected, rel=1e-5)] * ranks


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_other_language_models_get_their_own_loss(bare, family):
    batch = {"input_ids": torch.randint(9, (2, 5)), "labels": torch.randint(9, (2, 5))}
    batch["labels"][0, 3:] = -100
    if family == "bert":
        model = transformers.AutoModelForMaskedLM.from_config(tiny_config(family))
    else:
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
        batch["decoder_input_ids"] = torch.randint(9, (2, 5))
    expected = model.eval()(**batch).loss.item()
    samples = [{name: rows[i] for name, rows in batch.items()} for i in range(2)]
    scores = Trainer(model, bare, FP32, train_dataset=samples).evaluate(samples)
    assert (scores["eval_loss"], scores["eval_count"]) == (pytest.approx(expected, rel=1e-5), 8)


def spaces(output, labels):
    return {"spaces": (labels[:, 1:] == ord(" ")).sum()}


LAYOUTS = {"zero": 3, "pp": 2, "tp": 2}


def spaces_on_layouts(arguments):
    strategies = {axis: replace(FP32, **{axis: size}) for axis, size in LAYOUTS.items()}
    return {
        axis: Trainer(None, arguments, one, compute_metrics=spaces).evaluate()
        for axis, one in strategies.items()
    }


@pytest.fixture(scope="module")
def scores_by_rank(tmp_path_factory):
    arguments = tiny_run(tmp_path_factory.mktemp("metric"))
    return run_ranks(2, spaces_on_layouts, replace(arguments, eval_data=arguments.data))


@pytest.mark.xdist_group("user metric")
@pytest.mark.parametrize("axis", LAYOUTS)
def test_a_users_metric_counts_each_sample_once_on_any_layout(scores_by_rank, axis):
    share = "".join(TEXTS).count(" ") / len("".join(TEXTS))
    assert [scores[axis]["eval_spaces"] for scores in scores_by_rank] == [share] * 2


@pytest.mark.parametrize("arrow", [False, True])
def test_records_in_memory_train_as_their_file_does(tmp_path, arrow):
    arguments = replace(tiny_run(tmp_path), max_steps=3, packing=True, max_length=24)
    train(arguments)
    records = [{"text": text} for text in TEXTS]
    if arrow:
        records = pytest.importorskip("datasets").Dataset.from_list(records)
    train(replace(arguments, data=(), output_dir=tmp_path / "memory"), train_dataset=records)
    assert column(tmp_path / "memory", "loss") == column(arguments.output_dir, "loss")


def test_a_hugging_face_data_set_and_a_users_metric(tmp_path):
    datasets = pytest.importorskip("datasets")
    arguments = replace(tiny_run(tmp_path), data=(), data_cache_dir=None, per_device_eval_batch_size=4)
    data = datasets.Dataset.from_dict({"text": TEXTS, "input_ids": [[*text.encode(), 255] for text in TEXTS]})

    trainer = Trainer(None, arguments, FP32, train_dataset=data, eval_dataset=data, compute_metrics=spaces)
    scores, model = trainer.evaluate(), AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path)
    assert scores["eval_loss"] == pytest.approx(text_loss(model, range(7)).item(), rel=1e-5)
    assert scores["eval_spaces"] == "".join(TEXTS).count(" ") / len("".join(TEXTS))


class EventLog(Callback):
    def __init__(self):
        self.events = []


for event in [name for name in vars(Callback) if name.startswith("on_")]:
    setattr(EventLog, event, lambda self, trainer, *_, event=event: self.events.append(event[3:]))


def regress(arguments, *callbacks, size=10):
    model, data = regression(size)
    parts = {"train_dataset": data, "eval_dataset": data, "loss_fn": squared_error, "callbacks": callbacks}
    trainer = Trainer(model, arguments, FP32, **parts)
    trainer.train()
    return trainer


def test_callbacks_get_every_event_in_order(bare):
    log = EventLog()
    regress(replace(bare, max_steps=3, logging_steps=5), log, size=2)
    step = "step_begin optimizer_begin optimizer_end step_end"
    expected = f"train_begin epoch_begin {step} {step} epoch_end evaluate log epoch_begin {step} evaluate log"
    assert log.events == [*expected.split(), "train_end"]


class Gradients(Callback):
    def on_optimizer_begin(self, trainer):
        self.norm = (
            torch.cat([one.flatten() for one in trainer.engine.full_gradients().values()]).norm().item()
        )


class StopAtThree(Callback):
    def on_step_end(self, trainer):
        trainer.control.should_evaluate = trainer.state.global_step == 2
        trainer.control.should_training_stop = trainer.state.global_step == 3


def steered_by_one_rank(arguments):
    gradients = Gradients()
    trainer = regress(arguments, gradients, *[StopAtThree()] * torch.distributed.get_rank())
    return trainer.state.global_step, gradients.norm


def test_one_ranks_callback_steers_them_all(bare):
    results = run_ranks(2, steered_by_one_rank, replace(bare, max_steps=50, logging_steps=10))
    records = metrics(bare.output_dir)
    assert [(one["step"], "eval_loss" in one) for one in records] == [(2, True), (3, True)]
    assert results == [(3, pytest.approx(records[-1]["grad_norm"], rel=1e-5))] * 2


def process_settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    logging = transformers.logging
    return logging.get_verbosity(), logging.is_progress_bar_enabled(), handlers, dict(os.environ)


class Verbosity(Callback):
    def on_step_end(self, trainer):
        self.level = transformers.logging.get_verbosity()


def settings_around_a_run(arguments):
    transformers.logging.set_verbosity_warning()
    before, during = process_settings(), Verbosity()
    regress(arguments, during)
    return during.level, before == process_settings()


def test_other_ranks_are_quiet_during_a_run_and_the_process_is_left_as_it_was(bare):
    results = run_ranks(2, settings_around_a_run, replace(bare, max_steps=1))
    assert results == [(transformers.logging.WARNING, True), (transformers.logging.ERROR, True)]


def test_a_callback_may_replace_the_control_and_reads_the_last_step(bare):
    class Stops(Callback):
        def on_step_end(self, trainer):
            self.loss = trainer.last_step.loss
            trainer.control = replace(trainer.control, should_training_stop=True)

    stops = Stops()
    assert regress(bare, stops).state.global_step == 1
    assert column(bare.output_dir, "loss") == [stops.loss]


class Scores(Callback):
    """Makes up a metric, and remembers the weights that went with each value."""

    def __init__(self, *values):
        self.values, self.weights = values, {}

    def on_evaluate(self, trainer, metrics):
        metrics["eval_score"] = self.values[trainer.state.global_step - 1]
        self.weights[trainer.state.global_step] = trainer.engine.full_parameters()


def test_early_stopping_counts_evaluations_without_enough_gain(bare):
    options = {
        "early_stopping_patience": 3,
        "early_stopping_threshold": 0.5,
        "metric_for_best_model": "score",
    }
    scores = Scores(1, 0, 2, 2.25, float("nan"), 1, 9)
    state = regress(replace(bare, max_steps=7, eval_steps=1, **options), scores).state
    assert (state.global_step, state.best_step, state.best_metric, state.stopped_early) == (6, 4, 2.25, True)


class Stream(IterableDataset):
    def __iter__(self):
        yield from ()


@pytest.mark.parametrize(
    ("options", "parts", "cause"),
    [
        ({"learning_rate": 1.0}, sgd, "learning_rate=1.0 would have no effect"),
        ({"warmup_steps": 1}, sgd, "warmup_steps=1 would have no effect"),
        ({"packing": True}, {}, "packing=True would have no effect"),
        ({"model_name_or_path": "x"}, {}, "this one has its weights"),
        ({}, {"train_dataset": Stream()}, "train_dataset starts with nothing"),
        ({}, {"train_dataset": 7}, "int is no data set"),
        ({}, {"train_dataset": []}, "the data set is empty"),
        ({}, {"train_dataset": None}, "pass a train_dataset"),
        ({}, {"train_dataset": {"train": []}}, "pick a split"),
        ({}, {"model": "gpt2"}, "A name goes into TrainingArguments"),
        ({}, {"callbacks": [transformers.TrainerCallback()]}, "expected a maingrad.Callback"),
        (
            {},
            {"model": transformers.AutoModel.from_config(tiny_config("bert")), "loss_fn": None},
            "no default loss",
        ),
    ],
)
def test_what_cannot_act_is_refused(bare, options, parts, cause):
    model, data = regression()
    parts = parts(model) if callable(parts) else parts
    with pytest.raises(MaingradError, match=cause):
        train(
            replace(bare, **options),
            **{"model": model, "train_dataset": data, "loss_fn": squared_error} | parts,
        )


def test_a_chat_is_exported_with_the_template_that_it_was_trained_on(tmp_path):
    arguments = tiny_run(tmp_path, max_position_embeddings=128)
    (tmp_path / "data.jsonl").write_text(json.dumps({"instruction": "Who?", "output": "{{name}}"}))
    train(arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.output_dir)
    assert "Who?" in tokenizer.apply_chat_template([{"role": "user", "content": "Who?"}], tokenize=False)
    assert column(arguments.output_dir, "num_tokens") == [len("{{name}}") + 1]


EXAMPLES = ROOT / "examples"


def test_the_classifier_example_runs_on_a_small_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers.AutoModel.from_config(tiny_config("bert")).save_pretrained("model")
    byte_tokenizer().save_pretrained("model")
    Path("a.csv").write_text("text,category\n" + "aaa,007\nzz,NA\n" * 10)
    monkeypatch.setattr(
        sys, "argv", ["", "a.csv", "--model", "model", "--output_dir", "out", "--epochs", "5"]
    )
    runpy.run_path(str(EXAMPLES / "classifier.py"))
    assert len(column("out", "eval_accuracy")) == 5
    assert AutoModelForSequenceClassification.from_pretrained("out").config.id2label == {0: "007", 1: "NA"}


def test_the_chat_example_runs_on_a_small_model(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    tiny = tiny_run(tmp_path, max_position_embeddings=128)
    flags = ["--model", tiny.model_name_or_path, "--output_dir", tiny.output_dir]
    flags += ["--data_cache_dir", tiny.data_cache_dir, "--device", "cpu"]
    assert main(["train", "--config", "examples/chat.yaml", *flags]) == 0
    assert column(tiny.output_dir, "learning_rate") == pytest.approx([2e-5 * n for n in range(10, 0, -1)])
