"""`maingrad export` and `engine.export` write the same folder, from every layout."""

import json
import os
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
import zoo
from peft import LoraConfig, get_peft_model
from ranks import run_ranks
from reference import Case
from resuming import LM, LM_16, ODD, build, train
from torch import nn

from maingrad.checkpoint import Checkpoint
from maingrad.cli import main
from maingrad.data import byte_tokenizer
from tests.checkpoint.test_export import contents, stored
from tests.checkpoint.test_files import rewrite_index

IDS = torch.tensor([[5, 6, 7, 8, 9]])
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"


def export(*words):
    return main(["export", *map(str, words)])


def train_save_and_export(cases, folder):
    weights = []
    for number, case in enumerate(cases):
        engine = build(case)
        train(engine, case, [0])
        engine.save(folder / f"saved{number}")
        engine.export(folder / f"direct{number}")
        weights.append(engine.full_parameters())
    return weights


def test_c4_every_layout_exports_the_same_logits(tmp_path):
    gpt2, mixtral = (Case(model=partial(zoo.causal_lm, family)) for family in ("gpt2", "mixtral"))
    cases = [LM.using(zero=1, offload=True), LM_16.using(zero=3), mixtral.using(zero=3)]
    cases += [LM.using(tp=4), gpt2.using(tp=2, zero=1), LM.using(pp=2, tp=2), gpt2.using(cp=2, pp=2)]
    masters = run_ranks(4, train_save_and_export, cases, tmp_path)[0]
    for number, (case, weights) in enumerate(zip(cases, masters, strict=True)):
        folder = tmp_path / f"later{number}"
        assert export(tmp_path / f"saved{number}", folder) == 0
        assert contents(folder) == contents(tmp_path / f"direct{number}"), case
        expected = case.model().eval()
        expected.load_state_dict(weights, strict=False)
        found = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert found.dtype == expected.dtype
        assert torch.equal(found(IDS).logits, expected(IDS).logits), case
        assert ("lm_head.weight" in stored(folder)) != expected.config.tie_word_embeddings


class OwnConfig(transformers.PreTrainedConfig):
    model_type = "not-in-transformers"


class Own(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self):
        super().__init__(OwnConfig(limit=float("inf"), name="µ"))
        self.body = zoo.mlp()

    def forward(self, inputs):
        return self.body(inputs)


def with_adapters():
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], task_type="CAUSAL_LM")
    return get_peft_model(zoo.causal_lm(), config)


def test_models_that_are_not_transformers_own(tmp_path):
    cases = [ODD, replace(ODD, model=Own), Case(model=with_adapters)]
    train_save_and_export(cases, tmp_path)
    for number in range(len(cases)):
        assert export(tmp_path / f"saved{number}", tmp_path / f"later{number}") == 0
        found, expected = (contents(tmp_path / f"{kind}{number}") for kind in ("later", "direct"))
        for files in (found, expected):
            files |= {name: json.loads(text) for name, text in files.items() if name.endswith(".json")}
        assert found == expected
    assert stored(tmp_path / "later0")["body.1.num_batches_tracked"] == 5

    engine = build(cases[2])
    engine.load(tmp_path / "saved2")
    engine.export(tmp_path / "direct", merge_adapters=True)
    assert export(tmp_path / "saved2", tmp_path / "later", "--merge-lora") == 0
    assert contents(tmp_path / "later") == contents(tmp_path / "direct")


@pytest.fixture
def saved(tmp_path):
    engine = build(LM)
    engine.save(tmp_path / "run" / "checkpoint-7", files={"chat/é.jinja": b"x", "empty": b""})
    return tmp_path / "run" / "checkpoint-7"


def test_dtype_shards_files_and_tokenizer(saved, tmp_path, capsys):
    folder = tmp_path / "out"
    assert export(saved, folder, "--dtype", "bf16", "--max_shard_size", "10kB") == 0
    assert "has no tokenizer" in capsys.readouterr().out
    assert (folder / "chat" / "é.jinja").read_bytes() == b"x" and (folder / "empty").read_bytes() == b""
    assert len(list(folder.glob("*.safetensors"))) > 4
    expected = {name: value.bfloat16() for name, value in LM.model().named_parameters()}
    torch.testing.assert_close(stored(folder), expected, rtol=0, atol=0)

    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert export(saved, folder, "--overwrite", "--tokenizer", tmp_path / "tokenizer") == 0
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == torch.float32


def test_an_export_holds_one_shard_at_a_time(tmp_path, monkeypatch):
    layers = Case(model=lambda: nn.Sequential(*(nn.Linear(50, 50, bias=False) for _ in range(6))))
    build(layers).save(tmp_path / "saved")
    written, read = [], Checkpoint.tensor

    def watched(checkpoint, name):
        written.append(len(list((tmp_path / "out").rglob("*.safetensors"))))
        return read(checkpoint, name)

    monkeypatch.setattr(Checkpoint, "tensor", watched)
    assert export(tmp_path / "saved", tmp_path / "out", "--max_shard_size", "20kB") == 0
    assert written == [0, 0, 0, 1, 1, 2]


def test_a_mistake_gets_one_line_and_writes_nothing(saved, tmp_path, capsys):
    def refused(cause, *words):
        assert export(*words) == 2
        message = capsys.readouterr().err
        assert cause in message and message.count("\n") == 1
        assert not (tmp_path / "out").exists() or not os.listdir(tmp_path / "out")

    out, model = tmp_path / "out", tmp_path / "model"
    export(saved, model)
    before = (model / "model.safetensors").read_bytes()
    refused("holds a model (config.json)", saved, model, "--dtype", "fp16")
    refused("looks like a from_pretrained folder", model, out)
    refused(f"such as {saved}", saved.parent, out)
    refused("there is no checkpoint at", tmp_path / "absent", out)
    refused("Not a directory", saved, saved / "index.json")
    refused("invalid choice", saved, out, "--dtype", "int8")
    refused("such as 500MB", saved, out, "--max_shard_size", "0")
    refused("needs a PEFT model", saved, out, "--merge_lora")
    refused("has no tokenizer files", saved, out, "--tokenizer", model)

    data = saved / "maingrad-00000.safetensors"
    data.write_bytes(data.read_bytes()[:20_000] + b"!" * 4 + data.read_bytes()[20_004:])
    refused(f"{data} was altered", saved, model, "--overwrite")
    assert (model / "model.safetensors").read_bytes() == before
    rewrite_index(saved, lambda index: index["tensors"].update({"file/../x": index["tensors"]["file/empty"]}))
    refused("points outside its folder", saved, out)
