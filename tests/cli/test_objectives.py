"""TRL's and LLaMA-Factory's files for DPO, KTO and distillation."""

import json
from dataclasses import fields
from pathlib import Path

import pytest
import runs
from configs import resolve

from maingrad import MaingradError, Strategy, TrainingArguments
from maingrad.cli import main
from maingrad.cli.flags import Parser, add_fields, from_flags
from maingrad.train import foreign_keys

LLAMAFACTORY = """
model_name_or_path: model
finetuning_type: lora
lora_dropout: 0.1
template: default
cutoff_len: 64
pref_beta: 0.3
pref_loss: ipo
pref_ftx: 0
kto_chosen_weight: 1.5
max_steps: 1
"""
ASKED = {"from": "human", "value": "q"}
GOOD, BAD = ({"from": "gpt", "value": one} for one in ("good", "bad"))
SIDES = {"chosen": "chosen", "rejected": "rejected"}
CATALOGUE = {
    "alpaca": (
        {"ranking": True, "columns": {"prompt": "task"} | SIDES},
        {"task": "q", "chosen": "a", "rejected": "b"},
    ),
    "sharegpt": (
        {"ranking": True, "formatting": "sharegpt", "columns": {"messages": "talk"} | SIDES},
        {"talk": [ASKED], "chosen": GOOD, "rejected": BAD},
    ),
    "tagged": (
        {"formatting": "sharegpt", "columns": {"messages": "messages", "kto_tag": "label"}},
        {"messages": [ASKED, BAD], "label": False},
    ),
}


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    catalogue = {name: {"file_name": f"{name}.json"} | about for name, (about, _) in CATALOGUE.items()}
    Path("data/dataset_info.json").write_text(json.dumps(catalogue))
    for name, (_, record) in CATALOGUE.items():
        Path(f"data/{name}.json").write_text(json.dumps([record] * 2))


def read(content, *flags):
    Path("c.yaml").write_text(content)
    return resolve("--config", "c.yaml", *flags)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("stage: dpo\ndataset: alpaca,sharegpt", ("dpo", ("ipo",), 1.0, None)),
        ("stage: kto\ndataset: tagged\nref_model: model", ("kto", (), 1.5, "model")),
    ],
)
def test_a_file_of_llama_factory_trains(tmp_path, capsys, more, expected):
    runs.tiny_run(tmp_path, max_position_embeddings=64)
    found, _, notes = read(LLAMAFACTORY + more)
    assert (
        found.objective,
        found.loss_type,
        found.desirable_weight,
        found.ref_model_name_or_path,
    ) == expected
    assert (found.beta, found.lora_dropout) == (0.3, 0) and "lora_dropout: dropout is disabled" in notes
    assert (
        main(
            [
                "train",
                "--config",
                "c.yaml",
                "--data_cache_dir",
                "cache",
                "--device",
                "cpu",
                "--peak_tflops",
                "1",
            ]
        )
        == 0
    )
    assert "rewards/rejected" in runs.metrics("out")[0]


def test_a_file_of_trl_gets_the_defaults_of_its_objective():
    content = "dataset_name: data\nuse_peft: true\nloss_type: [sigmoid, sft]\nloss_weights: [1, 0.2]\n"
    found, strategy, notes = read(content + "precompute_ref_log_probs: true", "--objective", "dpo")
    assert "precompute_ref_log_probs" in notes and "windows" not in notes
    assert found.weighted_losses() == [("sigmoid", 1), ("sft", 0.2)] and found.effective_beta == 0.1
    assert (found.learning_rate, found.lora_dropout, found.assistant_only_loss) == (1e-6, 0, True)
    assert strategy == Strategy(precision="bf16", recompute=True)
    content = "dataset_name: data\nuse_peft: true\nteacher_model_name_or_path: big\nuse_vllm: false"
    found, _, notes = read(content, "--objective", "distill")
    assert (found.effective_beta, found.lora_dropout) == (1, 0.05) and "generates none of its own" in notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("stage: sft\ndataset: alpaca", "needs stage: dpo"),
        ("stage: ppo", "--objective sft, dpo, kto or distill"),
        ("stage: dpo\npref_loss: simpo", "sigmoid, hinge and ipo"),
        ("stage: dpo\npref_ftx: 0.1", "--loss_type sigmoid sft"),
        ("stage: dpo\ndpo_label_smoothing: 0.1", "--loss_type robust"),
        ("stage: dpo\nloss_type: aot", "sorts each micro-batch"),
        ("objective: dpo\nsync_ref_model: true", "the reference is frozen"),
        ("objective: dpo\nf_divergence_type: js_divergence", "maingrad.attach"),
        ("objective: distill\nmax_completion_length: 64", "--max_length"),
        ("dataset_name: data\nbeta: 0.2", "needs objective=dpo"),
    ],
)
def test_what_is_not_implemented_is_refused_with_a_remedy(content, message):
    with pytest.raises(MaingradError, match=message):
        read(content)


def test_every_option_of_trls_configs_is_known():
    trl = pytest.importorskip("trl")
    options = fields(TrainingArguments)
    known = {name for one in options for name in (one.name, *one.metadata["aliases"])} | foreign_keys.KEYS
    shared = {one.name for one in fields(trl.SFTConfig)}
    for config in (trl.DPOConfig, trl.KTOConfig, trl.DistillationConfig):
        assert {one.name for one in fields(config)} - shared - known == set()


def test_the_planner_refuses_what_it_does_not_count(capsys):
    Path("c.yaml").write_text("objective: dpo")
    assert main(["plan", "--config", "c.yaml"]) == 2
    assert "leave out the second model" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["nll", "none", "false", "0"])
def test_a_loss_type_that_means_plain_cross_entropy_is_taken(word):
    parser = Parser()
    add_fields(parser, "training", TrainingArguments)
    assert from_flags(TrainingArguments, parser.parse_args(["--loss_type", word])).loss_type == ()
