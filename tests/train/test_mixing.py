"""Runs on mixtures, token files and streams.

The Trainers that brought versions 2 and 3 of their state wrote fixtures/trainer-v2 and -v3, after three steps
of `stored_run`. In the latter, the first step was on c alone. Never write them again.
"""

import gzip
import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from corpora import prepared, texts, write_indexed, write_texts
from paths import FIXTURES
from ranks import run_ranks
from runs import FP32, TEXTS, At, column, metrics, tiny_config, tiny_run, train
from torch.utils.data import IterableDataset
from transformers import AutoModelForCausalLM

from maingrad import MaingradError, Strategy, Trainer, TrainingArguments, cli
from maingrad.data import shards, streams

NAMES = ["a.jsonl", "b.jsonl.gz", "c"]


def write_sources(folder):
    write_texts(folder / "a.jsonl", texts(300))
    lines = write_texts(folder / "lines", texts(9, "b")).read_bytes()
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines, 0, mtime=0))
    write_indexed(folder / "c", [[[*range(number, 3 * number + 2), 255]] for number in range(12)])


def shrink(patch):
    patch.setattr(shards, "SHARD_BYTES", 200)
    patch.setattr(streams, "_LANE_BYTES", 1000)
    patch.setattr(streams, "_GROUP_CHARACTERS", 8)


@pytest.fixture
def mixture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sources(tmp_path)
    options = {"data": NAMES, "data_weights": [5, 2, 3], "max_length": 16, "packing": True, "max_steps": 6}
    options |= {"global_batch_size": 6, "resume_from_checkpoint": "auto", "learning_rate": 0.01}
    return replace(tiny_run(tmp_path), **options)


def test_the_table_and_the_metrics_account_for_each_source(mixture, capsys):
    trainer = Trainer(args=replace(mixture, max_steps=5, eval_fraction=0.2), strategy=FP32)
    trainer.train()
    last, said = metrics(mixture.output_dir)[-1], capsys.readouterr().out
    # The 168 tokens of c make 12 windows, of which 2 are held out.
    assert "c: 30% of the samples, 9 in all, 0.9 epoch(s)" in said and last["epoch/c"] == 0.9
    tokens = [last[f"num_tokens/{name}"] for name in NAMES]
    assert sum(tokens) == last["num_tokens"] and min(tokens) > 40 and last["eval_loss"] > 0


def test_an_epoch_of_a_mixture_is_as_long_as_its_sources_together(mixture):
    arguments = replace(mixture, data=["data.jsonl", "c"], data_weights=[1, 1], packing=False)
    train(replace(arguments, max_steps=None, num_train_epochs=2, logging_steps="epoch"))
    # 8 and 12 samples, in steps of 6.
    assert column(mixture.output_dir, "step") == [4, 8] and column(mixture.output_dir, "epoch") == [1, 2]


def _on_ranks(folder, arguments, strategy, stop):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shrink(patch)
        try:
            train(arguments, strategy, callbacks=[At(stop, lambda: signal.raise_signal(signal.SIGTERM))])
        except SystemExit:
            assert stop


@pytest.mark.slow
def test_a_streamed_mixture_resumes_on_other_ranks(mixture, tmp_path):
    arguments = replace(mixture, streaming=True, shuffle_buffer=30, eval_data="data.jsonl")
    _on_ranks(tmp_path, replace(arguments, output_dir="whole"), FP32, None)
    run_ranks(3, _on_ranks, tmp_path, arguments, Strategy(precision="fp32", zero=2), 2)
    run_ranks(2, _on_ranks, tmp_path, arguments, Strategy(precision="fp32", pp=2), 4)
    _on_ranks(tmp_path, arguments, FP32, None)
    assert "read in 3 lane(s)" in json.loads((tmp_path / "whole/run.json").read_text())["summary"]["share 1"]
    for name in ("step", "dropped_records", *(f"num_tokens/{name}" for name in NAMES)):
        assert column("out", name) == column("whole", name) != []
    for name in ("loss", "eval_loss"):
        assert column("out", name) == pytest.approx(column("whole", name), rel=1e-5)


@pytest.mark.gpu
@pytest.mark.usefixtures("host_kernels")
def test_a_streamed_mixture_on_a_gpu_resumes_and_gives_the_cpus_run(mixture, tmp_path):
    arguments = replace(mixture, streaming=True, shuffle_buffer=30, eval_data="data.jsonl")
    _on_ranks(tmp_path, replace(arguments, output_dir="cpu"), FP32, None)
    for stop in (3, None):
        _on_ranks(tmp_path, replace(arguments, device="cuda"), replace(FP32, compile=False), stop)
    assert (tmp_path / "out/checkpoint-3").is_dir()
    for name in ("step", "num_tokens", *(f"num_tokens/{name}" for name in NAMES)):
        assert column("out", name) == column("cpu", name) != []
    for name in ("loss", "eval_loss"):
        assert column("out", name) == pytest.approx(column("cpu", name), rel=1e-4)


def test_other_weights_or_sources_need_consent_and_the_rest_keep_their_places(mixture, capsys):
    train(first := replace(mixture, streaming=True, max_steps=5, save_steps=5))
    second = replace(first, data=["c", "data.jsonl"], data_weights=[1, 2], max_steps=7)
    with pytest.raises(MaingradError, match=r"new or changed: data\.jsonl.*--allow_changed_data"):
        train(second)
    with pytest.raises(MaingradError, match="other sources or weights"):
        train(replace(first, data_weights=[1, 1, 1]))
    train(replace(second, allow_changed_data=True))
    assert column("out", "epoch/c")[-3:] == [9 / 12, 11 / 12, 13 / 12]
    assert "only unchanged sources keep their places" in capsys.readouterr().out
    plain = replace(second, data="c", data_weights=(), streaming=False, max_steps=8, allow_changed_data=True)
    train(plain)
    assert train(replace(second, max_steps=9, allow_changed_data=True)).global_step == 9


def seen_in(arguments):
    """The first token of each sample that the run trains on."""
    trainer, seen = Trainer(args=arguments, strategy=FP32), []
    trainer.model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: seen.extend(ids[0][:, 0].tolist())
    )
    trainer.train()
    return seen


@pytest.mark.parametrize("own", ["own.npy", "own.jsonl"])
@pytest.mark.parametrize(
    "others", [(0, 1, 0, 0), pytest.param((1, 0, 0, 1), marks=pytest.mark.slow)], ids=str
)
def test_a_source_keeps_its_place_when_it_is_joined_or_left_alone(mixture, tmp_path, own, others):
    np.save("own.npy", np.arange(85))
    np.save("other.npy", np.arange(100, 200))
    (tmp_path / "own.jsonl").write_text("".join(f'{{"input_ids": [{n}, 1, 2]}}\n' for n in range(0, 84, 2)))
    arguments, seen = replace(mixture, max_length=3, packing=False, allow_changed_data=True), []
    for stage, other in enumerate(others, 1):
        sources = {"data": [own, *["other.npy"] * other], "data_weights": [1, 1] * other}
        seen += seen_in(replace(arguments, max_steps=2 * stage, save_steps=2, **sources))
    epoch = [token for token in seen if token < 100][:42]
    assert len(set(epoch)) == len(epoch) == 48 - 6 * sum(others) and epoch != sorted(epoch)
    if not others[0]:
        fourth = metrics("out")[3]
        assert fourth[f"num_tokens/{own}"] + fourth["num_tokens/other.npy"] == fourth["num_tokens"]


@pytest.mark.parametrize(
    ("steps", "drop_last", "epochs", "left"), [(3, False, 1, 33), (3, True, 1, 30), (13, True, 2, 42)]
)
def test_a_source_that_is_left_alone_finishes_its_epochs(mixture, steps, drop_last, epochs, left):
    np.save("own.npy", np.arange(85))
    np.save("other.npy", np.arange(100, 200))
    arguments = replace(mixture, max_length=3, packing=False, allow_changed_data=True, save_steps=99)
    train(replace(arguments, data=["own.npy", "other.npy"], data_weights=[1, 1], max_steps=steps))
    length = {"max_steps": None, "num_train_epochs": epochs, "dataloader_drop_last": drop_last}
    seen = seen_in(replace(arguments, data="own.npy", data_weights=(), **length))
    assert len(seen) == len(set(seen)) == left and column("out", "epoch")[-1] == epochs


@pytest.mark.parametrize("cap", [None, 5])
def test_a_held_out_part_that_moves_with_the_sources_is_reported(mixture, cap):
    options = {"eval_fraction": 0.2, "max_eval_samples": 20, "max_train_samples": cap, "save_steps": 1}
    train(first := replace(mixture, max_steps=1, **options))
    for changes, moved in (
        ({"data": NAMES[1:], "data_weights": [1, 1]}, True),
        ({"data": "c", "data_weights": ()}, True),
        ({"max_eval_samples": 9}, True),
        ({"data_weights": [1] * 3}, False),
    ):
        with pytest.raises(MaingradError, match="trained on other samples") as raised:
            train(replace(first, **changes))
        assert ("now holds out may have been trained on" in str(raised.value)) == moved


def test_a_stream_says_that_it_evaluates_only_at_the_end(mixture):
    arguments = replace(mixture, streaming=True, eval_data="data.jsonl", eval_steps="epoch")
    assert "--eval_steps" in prepared(arguments).rows["evaluated"]
    assert "evaluated" not in prepared(replace(arguments, eval_steps=2)).rows


def test_a_stream_needs_its_steps(mixture):
    for options, said in (
        ({"max_steps": None}, "Give max_steps.*about"),
        ({"save_steps": "epoch"}, "no common"),
    ):
        with pytest.raises(MaingradError, match=said):
            train(replace(mixture, streaming=True, **options))


def test_token_files_need_no_tokenizer_and_get_none_made_up(mixture, tmp_path, capsys):
    tiny_config(eos_token_id=7).save_pretrained(tmp_path / "bare")
    train(replace(mixture, model_name_or_path="bare", data="c.bin", data_weights=(), max_steps=1))
    assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == 7
    assert not list((tmp_path / "out").glob("tokenizer*"))
    assert cli.main(["train", "--model", "bare", "--data", "c", "--preview", "1"]) == 0
    assert " 0⟦ 1 255 1 2 3 4 255" in capsys.readouterr().out


def test_preview_and_verify_take_a_streamed_mixture(mixture, capsys):
    flags = ["--model", "model", "--data", *NAMES, "--data_weights", "5", "2", "3", "--streaming"]
    assert cli.main(["train", *flags, "--preview", "1"]) == 0
    said = capsys.readouterr().out
    assert "b.jsonl.gz: 20.0% of the samples" in said and "b⟦0 " in said and "read in place" in said
    assert cli.main(["verify", *flags, "--steps", "2", "--device", "cpu", "--precision", "fp32"]) == 0


class Rows(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("kind", ["text", "input_ids"])
def test_an_iterable_data_set_trains_and_evaluates_as_its_list_does(tmp_path, kind):
    rows = [{kind: text if kind == "text" else list(text.encode() + b"."), "id": 1} for text in TEXTS[:6]]
    arguments = replace(tiny_run(tmp_path), data=(), max_steps=5, global_batch_size=2, shuffle=False)
    arguments = replace(arguments, eval_steps=5, **{} if kind == "text" else {"data_cache_dir": None})
    for name, make in (("list", list), ("stream", Rows)):
        train(
            replace(arguments, output_dir=tmp_path / name), train_dataset=make(rows), eval_dataset=make(rows)
        )
    for name in ("loss", "eval_loss"):
        assert column(tmp_path / "stream", name) == column(tmp_path / "list", name) != []


def test_predict_reads_all_of_an_iterable_data_set(tmp_path):
    trainer = Trainer(args=tiny_run(tmp_path), strategy=FP32)
    rows = [{"input_ids": [number] * (2 + number % 3)} for number in range(20)]
    assert [len(one) for one in trainer.predict(Rows(rows))] == [len(row["input_ids"]) for row in rows]


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_mix_too(mixture, tmp_path, objective):
    for name, answer in (("x.jsonl", "yes"), ("y.jsonl", "surely")):
        rows = ({"prompt": f"{n}?", "chosen": answer, "rejected": "no"} for n in range(4))
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"data": ["x.jsonl", "y.jsonl"], "data_weights": [2, 1], "packing": False, "max_steps": 1}
    train(replace(mixture, objective=objective, **options))
    [last] = metrics("out")
    assert last["num_tokens/x.jsonl"] + last["num_tokens/y.jsonl"] == last["num_tokens"]
    assert objective == "kto" or last["num_tokens/y.jsonl"] == 2 * (7 + 3)


def _with_a_share_each(arguments):
    rows = Rows([{"text": text} for text in TEXTS[torch.distributed.get_rank() + 1 :: 2]])
    with pytest.raises(MaingradError, match=r"fingerprint.*the whole data"):
        Trainer(args=arguments, train_dataset=rows)


@pytest.mark.slow
def test_a_stream_that_is_split_by_rank_is_refused(tmp_path):
    run_ranks(2, _with_a_share_each, replace(tiny_run(tmp_path), data=(), max_steps=1))


def stored_run(**options):
    torch.manual_seed(0)
    small = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "tie_word_embeddings": True}
    usual = {
        "data": NAMES,
        "data_weights": [5, 2, 3],
        "streaming": True,
        "shuffle_buffer": 30,
        "max_steps": 6,
    }
    usual |= {"max_length": 16, "global_batch_size": 6, "save_steps": 3, "resume_from_checkpoint": "auto"}
    arguments = TrainingArguments(device="cpu", peak_tflops=1, **usual | options)
    return Trainer(AutoModelForCausalLM.from_config(tiny_config(**small)), arguments, FP32).train()


@pytest.mark.parametrize(
    ("version", "tokens"),
    [
        (2, [[113, 147, 179], [54, 68, 75], [105, 122, 152]]),
        (3, [[89, 118, 147], [34, 54, 68], [167, 182, 199]]),
    ],
)
def test_a_stored_state_goes_on_with_the_very_samples(mixture, monkeypatch, caplog, version, tokens):
    shrink(monkeypatch)
    shutil.copytree(FIXTURES / f"trainer-v{version}", "out/checkpoint-3")
    stored_run()
    assert [column("out", f"num_tokens/{name}") for name in NAMES] == tokens
    assert "does not give the samples" not in caplog.text
