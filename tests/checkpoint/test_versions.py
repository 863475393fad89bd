"""Every release must open what every earlier one wrote. Never write the files of a version again.

Two ranks wrote each fixtures/checkpoint-vN after two steps of `case`, under ZeRO 1 in fp16.
Beside it is what they had in memory then, and the logits of their model.

Each fixtures/lora-vN is the same for `lora_case`, whose base is fixtures/lora-base. That has since moved.
"""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from paths import FIXTURES
from peft import LoraConfig, PeftModel, get_peft_model
from ranks import run_ranks
from reference import Case
from resuming import build, rewrite_index, state, train
from safetensors.torch import load_file

from maingrad.checkpoint import Checkpoint, list_checkpoints
from maingrad.checkpoint.index import VERSION
from maingrad.cli import main
from maingrad.errors import DamagedCheckpointError

FOLDERS = [FIXTURES / f"checkpoint-v{n}" for n in range(1, VERSION + 1)]
each_version = pytest.mark.parametrize("saved", FOLDERS, ids=lambda folder: folder.name)
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])
EXTRA = {"position": (3, 14), 7: [float("inf"), "µ"]}


def model():
    sizes = {"vocab_size": 11, "hidden_size": 6, "intermediate_size": 15, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": True}
    built = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.5))
    built.model.layers[0].mlp.up_proj.weight.requires_grad_(False)
    built.register_buffer("seen", torch.zeros(2, dtype=torch.int64))
    return built


def optimizer(model):
    groups = [[one for one in model.parameters() if one.dim() == dim] for dim in (2, 1)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "lr": 0.03}], 0.01, (0.8, 0.9))


def schedule(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)


def case():
    batches = [{"input_ids": ids, "labels": ids} for ids in (IDS, IDS.flip(1))]
    strategy = {"precision": "fp16", "initial_loss_scale": 4.0, "loss_scale_growth_interval": 2}
    return Case(strategy, model, lambda step: batches, optimizer=optimizer)


def adapted(base):
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], modules_to_save=["norm"])
    return get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)


def lora_case(base=FIXTURES / "lora-base"):
    return replace(case(), model=partial(adapted, base))


@each_version
def test_every_version_resumes(saved):
    engine, expected = build(case(), schedule, seed=0), load_file(saved.with_suffix(".safetensors"))
    assert engine.load(saved) == EXTRA
    found = state(engine)
    logits = expected.pop("logits")
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)
    assert len(expected) == sum(isinstance(value, torch.Tensor) for value in found.values())
    assert (found["step and seed"], engine.loss_scale, engine.model.seen.tolist()) == ((2, 3), 8.0, [5, 0])
    assert [(group["lr"], group["betas"]) for group in found["groups"]] == [
        (0.005, (0.8, 0.9)),
        (0.015, (0.8, 0.9)),
    ]

    torch.testing.assert_close(engine.model(IDS).logits.float(), logits, rtol=0.02, atol=0.02)
    assert not train(engine, case(), [2])[0].skipped
    assert state(engine)["groups"][0]["lr"] == 0.0025


@each_version
def test_every_version_exports(saved, tmp_path):
    assert main(["export", str(saved), str(tmp_path)]) == 0
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    torch.testing.assert_close(logits, load_file(saved.with_suffix(".safetensors"))["logits"])
    assert (tmp_path / "chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.parametrize("version", range(2, VERSION + 1))
def test_every_version_of_a_lora_checkpoint_resumes_and_exports(version, tmp_path):
    saved, whole = FIXTURES / f"lora-v{version}", version == 2
    expected = load_file(saved.with_suffix(".safetensors"))
    logits, engine = expected.pop("logits"), build(lora_case(), schedule, scramble=whole)
    assert engine.load(saved) == EXTRA
    found = state(engine)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)
    assert len(expected) == sum(isinstance(value, torch.Tensor) for value in found.values())

    base = [] if whole else ["--model", str(FIXTURES / "lora-base")]
    assert main(["export", str(saved), str(tmp_path / "merged"), "--merge_lora", *base]) == 0
    assert main(["export", str(saved), str(tmp_path / "adapters"), *base]) == 0
    load = transformers.AutoModelForCausalLM.from_pretrained
    on_base = PeftModel.from_pretrained(load(FIXTURES / "lora-base"), tmp_path / "adapters")
    for exported in (load(tmp_path / "merged"), on_base):
        torch.testing.assert_close(exported(IDS).logits, logits)


def load_in_shards():
    engine, found = build(case().using(zero=3), schedule, seed=0), []
    for saved in FOLDERS:
        engine.load(saved)
        found.append((state(engine), engine.model.seen.tolist()))
    return found


def test_every_version_is_resharded_and_gives_each_replica_its_own_buffers():
    for rank, loads in enumerate(run_ranks(2, load_in_shards)):
        for saved, (found, seen) in zip(FOLDERS, loads, strict=True):
            expected = load_file(saved.with_suffix(".safetensors"))
            assert all(torch.equal(found[name], expected[name]) for name in expected.keys() - {"logits"})
            assert seen == [5, rank]


@each_version
def test_every_version_is_listed_and_saved_over(saved, tmp_path):
    folder, engine = shutil.copytree(saved, tmp_path / "checkpoint-2"), build(case(), schedule)
    assert list_checkpoints(tmp_path) == [folder]
    engine.save(folder, extra="new")
    names = ["index.json", "maingrad-00000.1.safetensors", "maingrad-table.1.bin"]
    assert sorted(path.name for path in folder.iterdir()) == names and engine.load(folder) == "new"


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda index: index["files"][0].update(name="../x"), "points outside its folder"),
        (lambda index: index["files"][0].update(name="/x"), "points outside its folder"),
        (lambda index: index["files"][0].update(block=0), "malformed"),
        (lambda index: index["files"][1].update(size=9999), "00001.safetensors is truncated"),
        (lambda index: index["files"][0].update(checksums="0" * 16), "00000.safetensors was altered"),
        (lambda index: index["tensors"]["buffer/seen"]["chunks"].clear(), "do not cover"),
        (lambda index: index["tensors"]["buffer/seen"].update(chunks=[[2, [0], [2]]]), "malformed"),
    ],
)
def test_damage_to_version_1_is_named(tmp_path, harm, message):
    rewrite_index(folder := shutil.copytree(FOLDERS[0], tmp_path / "saved"), harm)
    with pytest.raises(DamagedCheckpointError, match=message):
        Checkpoint(folder).tensor("buffer/seen")
