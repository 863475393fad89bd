"""What `lora_rank` and `optim=muon` do with a mixture of experts, and with a run from before they did."""

import os
import re
from dataclasses import replace

import families
import pytest
import torch
from mixtures import NAMED, moe
from ranks import run_ranks
from runs import FP32, column, tiny_run, train
from transformers import AutoModelForCausalLM

from maingrad import Trainer, TrainingArguments
from maingrad.cli import main
from maingrad.hf.experts import find_experts
from maingrad.train import lora, optimizer
from maingrad.train.lora import with_lora

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:Unsupported layer type")

IDS = torch.tensor([[1, 2, 3, 4, 5]])
OPTIONS = {"global_batch_size": 7, "max_steps": 2, "learning_rate": 0.05, "logging_steps": 1}
OPTIONS |= {"lr_scheduler_type": "constant", "adam_epsilon": 1e-4}


def run_of(folder, family, **options):
    arguments = tiny_run(folder)
    moe(family, vocab_size=256).model().save_pretrained(folder / "model")
    return replace(arguments, **OPTIONS | options)


def ranks_by_layer(model):
    """Keyed by the adapted layer's or stacked weight's name within its block."""
    found = {}
    for path, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            name = f"{path.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', '')}".rstrip(".")
            found[re.sub(r".*?\.\d+\.", "", name, count=1)] = layer.r["default"], layer.scaling["default"]
    return found


@pytest.mark.parametrize(
    "family", [*NAMED, "llama4_text", "granitemoe", "hunyuan_v1_moe", "nemotron_h", "jamba"]
)
def test_default_lora_takes_the_experts_and_the_linear_layers_but_no_router(family):
    model = families.build(family)
    ((path, form), *_) = find_experts(model).items()
    experts = re.sub(r".*?\.\d+\.", "", path, count=1)
    expected = {
        f"{experts}.{key}": (4 if key == "gate_up_proj" else 2, 2) for key in (form.first, "down_proj")
    }
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not re.search(
            r"lm_head|out_proj|\.(gate|router)(\.|$)", name
        ):
            expected[re.sub(r".*?\.\d+\.", "", name, count=1)] = 2, 2
    assert ranks_by_layer(with_lora(model, TrainingArguments(lora_rank=2))) == expected


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "deepseek_v3", "llama4_text"])
@pytest.mark.parametrize(("targets", "stacks"), [("o_proj gate_proj up_proj down_proj", 2), ("down_proj", 1)])
def test_the_usual_targets_take_the_experts_in_every_family(family, targets, stacks):
    model = families.build(family)
    experts = sum(name.endswith(".experts") for name, _ in model.named_modules())
    layers = sum(name.rpartition(".")[2] in targets.split() for name, _ in model.named_modules())
    adapted = with_lora(model, TrainingArguments(lora_rank=2, lora_target_modules=targets.split()))
    names = [name for name, _ in adapted.named_parameters() if "lora_A" in name]
    assert sum(".experts." in name for name in names) == stacks * experts
    assert len(names) == stacks * experts + layers


def test_default_lora_leaves_the_router_of_experts_in_an_unknown_form():
    adapted = ranks_by_layer(with_lora(families.build("dbrx"), TrainingArguments(lora_rank=2)))
    assert adapted and not any("router" in name for name in adapted)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_with_dropout_the_experts_are_left_out_with_a_warning(family):
    with pytest.warns(UserWarning, match="the experts are not adapted"):
        model = with_lora(moe(family).model(), TrainingArguments(lora_rank=2, lora_dropout=0.1))
    assert set(ranks_by_layer(model)) == {f"self_attn.{one}_proj" for one in "qkvo"}


def _train_and_merge(runs):
    logits = []
    for arguments in runs:
        trainer = Trainer(args=arguments, strategy=replace(FP32, ep=2, zero=3))
        trainer.train()
        trainer.engine.export(f"{arguments.output_dir}-merged", merge_adapters=True)
        logits.append(trainer.model.eval()(IDS).logits.detach())
    return logits


EXPORTED = ("mixtral", "deepseek_v3", "gpt_oss", "llama4_text")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    runs = [run_of(tmp_path_factory.mktemp(family), family, lora_rank=2, save_steps=2) for family in EXPORTED]
    return dict(zip(EXPORTED, zip(runs, run_ranks(2, _train_and_merge, runs)[0], strict=True), strict=True))


@pytest.mark.xdist_group("expert adapters")
@pytest.mark.parametrize("family", EXPORTED)
@pytest.mark.parametrize("way", ["peft", "transformers", "merged", "merged from the checkpoint"])
def test_adapters_trained_under_ep_load_in_plain_peft_and_transformers(exported, family, way, tmp_path):
    arguments, logits = exported[family]
    folder, model = arguments.output_dir, AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path)
    assert "model.safetensors" not in os.listdir(folder)
    assert not torch.allclose(model(IDS).logits, logits, atol=0.01)
    if way == "peft":
        model = peft.PeftModel.from_pretrained(model, folder)
    elif way == "merged from the checkpoint":
        assert main(["export", f"{folder}/checkpoint-2", str(tmp_path / "again"), "--merge_lora"]) == 0
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    else:
        model = AutoModelForCausalLM.from_pretrained(folder if way == "transformers" else f"{folder}-merged")
    torch.testing.assert_close(model(IDS).logits, logits, rtol=1e-4, atol=1e-5)


def test_muon_takes_the_experts_and_adamw_their_biases(tmp_path):
    trainer = Trainer(args=run_of(tmp_path, "gpt_oss", optim="muon"), strategy=FP32)
    names = {id(parameter): name for name, parameter in trainer.model.named_parameters()}
    muon, adamw = (
        {names[id(p)].rpartition(".")[2] for group in one.param_groups for p in group["params"]}
        for one in trainer.optimizers
    )
    assert {"gate_up_proj", "down_proj"} <= muon - adamw and "down_proj_bias" in adamw - muon
    trainer.train()
    first, second = column(tmp_path / "out", "loss")
    assert second < first


@pytest.mark.parametrize("earlier", [True, False], ids=["earlier default", "today's default"])
@pytest.mark.parametrize(
    ("family", "options"),
    [("mixtral", {"lora_rank": 2}), ("gpt_oss", {"lora_rank": 2}), ("mixtral", {"optim": "muon"})],
    ids=["adapted routers", "unadapted experts", "muon"],
)
def test_a_run_resumes_with_the_default_that_it_began_with(family, options, earlier, tmp_path, monkeypatch):
    arguments = run_of(tmp_path, family, save_steps=1, **options)
    with monkeypatch.context() as patch:
        if earlier:
            patch.setattr(lora, "_mixture_layers", lambda *_: None)
            patch.setattr(optimizer, "_stacked_experts", lambda *_: set())
        train(arguments)
    again = tmp_path / "again"
    train(replace(arguments, output_dir=again, resume_from_checkpoint=f"{arguments.output_dir}/checkpoint-1"))
    ours, whole = (AutoModelForCausalLM.from_pretrained(one) for one in (again, arguments.output_dir))
    assert torch.equal(ours(IDS).logits, whole(IDS).logits)
