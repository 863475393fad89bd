"""What the Trainer makes of the user's files, data sets and collators."""

import json
import multiprocessing
import os
import signal
from dataclasses import replace

import pytest
import torch
import transformers
from runs import FP32, TEXTS, tiny_config, tiny_run, train
from transformers import AutoModelForCausalLM

from maingrad import Callback, MaingradError, Trainer, TrainingArguments
from maingrad.data import byte_tokenizer
from maingrad.train.datasets import DataPreparer


@pytest.fixture
def arguments(tmp_path):
    return tiny_run(tmp_path)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def prepared(arguments, model=None, collate=None, samples=None, causal=True, **options):
    model = model or AutoModelForCausalLM.from_config(tiny_config(max_position_embeddings=1023))
    preparer = DataPreparer(
        arguments, model, byte_tokenizer, collate, causal=causal, progress=False, **options
    )
    return preparer.prepare(samples, None, 0)


class SignalsEveryProcess(Callback):
    def on_step_begin(self, trainer):
        if trainer.state.global_step == 1:
            (self.worker,) = set(multiprocessing.active_children()) - self.others
            for pid in (self.worker.pid, os.getpid()):
                os.kill(pid, signal.SIGTERM)
            self.worker.join(0.2)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_sigterm_to_the_workers_too_still_saves(arguments, tmp_path):
    signals = SignalsEveryProcess()
    signals.others = set(multiprocessing.active_children())
    with pytest.raises(SystemExit):
        train(replace(arguments, max_steps=5, dataloader_num_workers=1), callbacks=[signals])
    assert (tmp_path / "out" / "checkpoint-2").is_dir() and signals.worker.exitcode in (0, -signal.SIGKILL)


@pytest.mark.parametrize("bounds", [{"position_ids": [0, 1, 2, 3, 0, 1, 2]}, {"seq_lengths": [4, 3]}])
def test_a_users_packed_samples_stay_apart_in_a_model_that_takes_no_positions(tmp_path, bounds):
    torch.manual_seed(0)
    config = transformers.MptConfig(d_model=16, n_heads=2, n_layers=1, vocab_size=32, initializer_range=0.3)
    model, documents = transformers.MptForCausalLM(config).eval(), [[5, 6, 7, 8], [9, 10, 11]]
    rows = [torch.tensor([ids]) for ids in documents]
    expected = sum(model(input_ids=row, labels=row).loss.item() * (row.numel() - 1) for row in rows) / 5
    samples = [{"input_ids": documents[0] + documents[1]} | bounds]
    bare = TrainingArguments(output_dir=tmp_path / "out", device="cpu", peak_tflops=1)
    scores = Trainer(model, bare, FP32, train_dataset=samples, eval_dataset=samples).evaluate()
    assert (scores["eval_count"], scores["eval_loss"]) == (5, pytest.approx(expected, rel=1e-5))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_collator_that_would_train_on_the_prompts_is_refused(arguments, tmp_path, side):
    tokenizer = byte_tokenizer()
    tokenizer.padding_side = side
    relabels = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    keeps = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=16)

    def pads_and_relabels(samples):
        ids = keeps(samples)["input_ids"]
        return ids, ids

    pairs = write(tmp_path / "pairs.jsonl", [{"text": "abc"}, {"prompt": "q?", "completion": "a"}])
    for collate in (relabels, pads_and_relabels):
        for files in ({"data": pairs}, {"eval_data": pairs}):
            with pytest.raises(MaingradError, match="replaces the samples' labels"):
                prepared(replace(arguments, **files), collate=collate)
    assert prepared(replace(arguments, data=pairs), collate=keeps).collate is keeps
    for harmless in (arguments, replace(arguments, data=pairs, assistant_only_loss=False)):
        assert prepared(harmless, collate=relabels).collate is relabels


@pytest.mark.parametrize("labels", [[1, 0], [[1, 0, 1], [1, 1]]])
def test_an_encoder_with_position_ids_keeps_its_padding_mask_and_labels(labels):
    model = transformers.BertModel(tiny_config("bert"))
    samples = [
        {"input_ids": [5] * size, "position_ids": list(range(size)), "labels": label}
        for size, label in zip((3, 2), labels, strict=True)
    ]
    batch = prepared(TrainingArguments(), model, samples=samples, causal=False).collate(samples)
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]
    assert batch["labels"][0].tolist() == labels[0]


def test_the_evaluation_file_in_the_training_folder_is_not_trained_on(arguments, tmp_path):
    (folder := tmp_path / "set").mkdir()
    files = [write(folder / f"{name}.jsonl", [{"text": name}]) for name in ("test", "train")]
    for data in (folder, folder / "*.jsonl", files):
        found = prepared(replace(arguments, data=data, eval_data=f"{folder}/../set/test.jsonl"))
        texts = [
            [bytes(s["input_ids"][:-1].tolist()) for s in part]
            for part in (found.train, found.evaluation[""])
        ]
        assert texts == [[b"train"], [b"test"]]
        assert f"left out 1 file(s) that are evaluated on ({files[0]})" in found.rows["data"]
    same = prepared(replace(arguments, eval_data=arguments.data))
    assert len(same.train) == len(TEXTS) and "all of it is evaluated on too" in same.rows["data"]


def test_a_pipe_gets_lines_of_tokenising_progress(arguments, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr("maingrad.data.display._SECONDS_PER_LINE", -1)
    Trainer(None, arguments, FP32)
    assert "tokenising: 0 of 0 MB\n" in capsys.readouterr().err


def test_compiled_code_gets_few_widths_at_an_odd_max_length(arguments):
    own = {"arguments": TrainingArguments(), "samples": [{"input_ids": [1, 2]}]}
    for given in ({"arguments": replace(arguments, max_length=1023)}, own):
        collate = prepared(**given, few_shapes=True).collate
        widths = [collate([{"input_ids": [1] * n}])["input_ids"].shape[1] for n in (5, 129, 900, 1023)]
        assert widths == [128, 256, 1023, 1023]


def test_a_cache_inside_the_output_folder_is_refused_before_it_is_made(arguments, tmp_path):
    with pytest.raises(MaingradError, match=r"token cache, .* is inside output_dir"):
        train(replace(arguments, data_cache_dir=str(tmp_path / "out" / "cache")))
    assert not (tmp_path / "out").exists()
