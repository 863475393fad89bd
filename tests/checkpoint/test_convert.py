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
from pretrained import contents, stored
from ranks import run_ranks
from reference import Case
from resuming import LM, LM_16, ODD, build, rewrite_index, train
from torch import nn

from maingrad.checkpoint import Checkpoint
from maingrad.cli import main
from maingrad.data import byte_tokenizer

IDS = torch.tensor([[5, 6, 7, 8, 9]])
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"


def export(*words):
    return main(["export", *map(str, words)])


GPT2, MIXTRAL = (Case(model=partial(zoo.causal_lm, family)) for family in ("gpt2", "mixtral"))
LAYOUTS = {
    "zero1-offload": LM.using(zero=1, offload=True),
    "zero3-bf16": LM_16.using(zero=3),
    "zero3-mixtral": MIXTRAL.using(zero=3),
    "tp4": LM.using(tp=4),
    "tp2-zero1-gpt2": GPT2.using(tp=2, zero=1),
    "pp2-tp2": LM.using(pp=2, tp=2),
    "cp2-pp2-gpt2": GPT2.using(cp=2, pp=2),
}


def train_save_and_export(case, folder):
    engine = build(case)
    train(engine, case, [0])
    engine.save(folder / "saved")
    engine.export(folder / "direct")
    return engine.full_parameters()


def on_every_layout(root):
    return {name: train_save_and_export(case, root / name) for name, case in LAYOUTS.items()}


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return root, run_ranks(4, on_every_layout, root)[0]


@pytest.mark.xdist_group("convert")
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_exports_the_same_logits(four_ranks, name, tmp_path):
    root, masters = four_ranks
    assert export(root / name / "saved", tmp_path) == 0
    assert contents(tmp_path) == contents(root / name / "direct")
    expected = LAYOUTS[name].model().eval()
    expected.load_state_dict(masters[name], strict=False)
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert found.dtype == expected.dtype
    assert torch.equal(found(IDS).logits, expected(IDS).logits)
    assert ("lm_head.weight" in stored(tmp_path)) != expected.config.tie_word_embeddings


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


@pytest.mark.parametrize(
    "case", [ODD, replace(ODD, model=Own), Case(model=with_adapters)], ids=["plain", "own class", "peft"]
)
def test_a_model_that_is_not_transformers_own_exports_the_same_files(tmp_path, case):
    train_save_and_export(case, tmp_path)
    assert export(tmp_path / "saved", tmp_path / "later") == 0
    found, expected = (contents(tmp_path / kind) for kind in ("later", "direct"))
    for files in (found, expected):
        files |= {name: json.loads(text) for name, text in files.items() if name.endswith(".json")}
    assert found == expected


def test_buffers_are_exported_as_trained(tmp_path):
    train_save_and_export(ODD, tmp_path)
    assert export(tmp_path / "saved", tmp_path / "later") == 0
    assert stored(tmp_path / "later")["body.1.num_batches_tracked"] == 5


def with_adapters_and_a_stop_token():
    model = with_adapters()
    model.generation_config.eos_token_id = [2, 77]
    return model


def test_merged_adapters_export_the_same_files_and_keep_the_generation_config(tmp_path):
    engine = build(case := Case(model=with_adapters_and_a_stop_token))
    train(engine, case, [0])
    engine.save(tmp_path / "saved")
    engine.export(tmp_path / "direct", merge_adapters=True)
    assert export(tmp_path / "saved", tmp_path / "later", "--merge-lora") == 0
    assert contents(tmp_path / "later") == contents(tmp_path / "direct")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "later").eos_token_id == [2, 77]


def test_a_shard_size_applies_to_merged_adapters_and_is_refused_for_adapters_alone(tmp_path, capsys):
    build(Case(model=with_adapters)).save(tmp_path / "saved")
    words = (tmp_path / "saved", tmp_path / "out", "--max_shard_size", "20kB")
    assert export(*words) == 2 and "cannot be chosen for adapters alone" in capsys.readouterr().err
    assert export(*words, "--merge-lora") == 0
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 4


@pytest.fixture
def saved(tmp_path):
    engine = build(LM)
    engine.save(tmp_path / "run" / "checkpoint-7", files={"chat/é.jinja": b"x", "empty": b""})
    return tmp_path / "run" / "checkpoint-7"


def test_an_export_has_the_asked_dtype_and_shards_and_the_stored_files(saved, tmp_path, capsys):
    folder = tmp_path / "out"
    assert export(saved, folder, "--dtype", "bf16", "--max_shard_size", "10kB") == 0
    assert "has no tokenizer" in capsys.readouterr().out
    assert (folder / "chat" / "é.jinja").read_bytes() == b"x" and (folder / "empty").read_bytes() == b""
    assert len(list(folder.glob("*.safetensors"))) > 4
    expected = {name: value.bfloat16() for name, value in LM.model().named_parameters()}
    torch.testing.assert_close(stored(folder), expected, rtol=0, atol=0)


def test_an_export_over_another_takes_the_named_tokenizer(saved, tmp_path):
    assert export(saved, folder := tmp_path / "out", "--dtype", "bf16", "--max_shard_size", "10kB") == 0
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


@pytest.fixture
def refused(tmp_path, capsys):
    """Checks that an export fails with one line, and leaves nothing in `out`."""

    def check(cause, *words):
        assert export(*words) == 2
        message = capsys.readouterr().err
        assert cause in message and message.count("\n") == 1
        assert not (tmp_path / "out").exists() or not os.listdir(tmp_path / "out")

    return check


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("{saved} model --dtype fp16", "holds a model (config.json)"),
        ("model out", "looks like a from_pretrained folder"),
        ("run out", "such as {saved}"),
        ("absent out", "there is no checkpoint at"),
        ("{saved} {saved}/index.json", "Not a directory"),
        ("{saved} out --dtype int8", "invalid choice"),
        ("{saved} out --max_shard_size 0", "such as 500MB"),
        ("{saved} out --merge_lora", "needs a PEFT model"),
        ("{saved} out --tokenizer model", "has no tokenizer files"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(saved, refused, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    LM.model().config.save_pretrained("model")
    saved = saved.relative_to(tmp_path)
    refused(cause.format(saved=saved), *words.format(saved=saved).split())


def test_a_damaged_checkpoint_leaves_the_last_export(saved, refused, tmp_path):
    export(saved, model := tmp_path / "model")
    before, data = (model / "model.safetensors").read_bytes(), saved / "maingrad-00000.safetensors"
    data.write_bytes(data.read_bytes()[:20_000] + b"!" * 4 + data.read_bytes()[20_004:])
    refused(f"{data} was altered", saved, model, "--overwrite")
    assert (model / "model.safetensors").read_bytes() == before


def test_a_stored_file_outside_the_folder_is_refused(saved, refused, tmp_path):
    rewrite_index(saved, lambda index: index["tensors"].update({"file/../x": index["tensors"]["file/empty"]}))
    refused("points outside its folder", saved, tmp_path / "out")
