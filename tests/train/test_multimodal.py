"""A multimodal checkpoint trains on text with its towers frozen, and is exported whole."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import multimodal
import pytest
import torch
from fake_hub import Hub, machine
from multimodal import PROCESSOR
from peft import AutoPeftModel, PeftModel
from pretrained import assert_same, contents, stored
from runs import FP32, column, text_loss, train
from spawns import run_each
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer

from maingrad import MaingradError, Trainer, TrainingArguments, verify
from maingrad.cli import main
from maingrad.runtime.engine_plan import plan_engine

IDS = torch.arange(5, 15)[None]
TOWER = re.compile("vis(ion|ual)|projector")
OPTIONS = {"max_steps": 2, "global_batch_size": 7, "learning_rate": 0.01, "adam_epsilon": 1e-3}
OPTIONS |= {"weight_decay": 0.0, "lr_scheduler_type": "constant", "max_grad_norm": 0, "peak_tflops": 0.1}
OPTIONS |= {"per_device_train_batch_size": 2, "logging_steps": 1, "save_steps": 2}
FLAGS = [f"--{name}={value}" for name, value in OPTIONS.items()]
load = AutoModelForMultimodalLM.from_pretrained


def families(*quick):
    marked = [
        pytest.param(one, marks=() if one in quick else pytest.mark.slow) for one in multimodal.FAMILIES
    ]
    return pytest.mark.parametrize("family", marked)


def run(family, folder, *more):
    flags = [*multimodal.save(family, folder), *FLAGS, f"--output_dir={folder / 'out'}"]
    assert main(["train", *flags, "--precision=fp32", *more]) == 0
    return folder / "out"


def arguments_for(folder, **changes):
    places = {"model_name_or_path": "model", "data": "data.jsonl", "output_dir": "out"}
    places = {name: str(folder / path) for name, path in (places | {"data_cache_dir": "cache"}).items()}
    return TrainingArguments(**places | OPTIONS | {"device": "cpu"} | changes)


def plain_run(folder):
    """The model after the same steps in transformers and PyTorch alone, and their losses."""
    model, losses = load(folder / "model").train(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0)
    for _ in range(2):
        losses.append((loss := text_loss(model, range(7))).item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), losses


def assert_whole(export, base):
    """It has the base's class, tensors and processor, with the very same towers and another text model."""
    ours, theirs = stored(export), stored(base)
    classes = [json.loads((one / "config.json").read_text())["architectures"] for one in (export, base)]
    assert classes[0] == classes[1] and ours.keys() == theirs.keys()
    towers = list(filter(TOWER.search, theirs))
    assert towers
    assert_same({key: ours[key] for key in towers}, {key: theirs[key] for key in towers})
    assert not all(torch.equal(ours[key], theirs[key]) for key in theirs if "down_proj" in key)
    assert {name: (export / name).read_bytes() for name in PROCESSOR} == PROCESSOR


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(input_ids=IDS).logits, expected(input_ids=IDS).logits, rtol=0, atol=2e-4)


@families("qwen3_5", "gemma3")
def test_it_trains_as_plain_pytorch_does_and_is_exported_whole(family, tmp_path, capsys):
    out = run(family, tmp_path)
    assert re.search(r"frozen +\w*vis", capsys.readouterr().out)
    assert main(["export", str(out / "checkpoint-2"), str(tmp_path / "again")]) == 0
    expected, losses = plain_run(tmp_path)
    assert column(out, "loss") == pytest.approx(losses, rel=1e-5)
    for export in (out, tmp_path / "again"):
        assert_whole(export, tmp_path / "model")
        assert_same_logits(load(export), expected)


@families("qwen3_5", "llama4")
def test_adapters_leave_the_towers_alone_and_act_on_the_checkpoints_class(family, tmp_path):
    multimodal.save(family, tmp_path)
    trainer, out = Trainer(None, arguments_for(tmp_path, lora_rank=2), FP32), tmp_path / "out"
    trainer.train()
    assert main(["export", str(out / "checkpoint-2"), str(tmp_path / "again")]) == 0
    assert main(["export", str(out / "checkpoint-2"), str(tmp_path / "merged"), "--merge_lora"]) == 0
    assert not any(map(TOWER.search, stored(out))) and (out / "processor_config.json").exists()
    assert_whole(tmp_path / "merged", tmp_path / "model")
    base, trained = load(tmp_path / "model"), trainer.model.eval()
    assert (base(input_ids=IDS).logits - trained(input_ids=IDS).logits).abs().max() > 0.01
    for loaded in (PeftModel.from_pretrained(base, out), load(tmp_path / "again"), load(tmp_path / "merged")):
        assert_same_logits(loaded, trained)
    assert_same_logits(AutoPeftModel.from_pretrained(out), trained)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in multimodal.FAMILIES if "qwen3_5" not in name])
def test_packed_documents_stay_apart(family, tmp_path):
    out = run(family, tmp_path, "--packing", "--max_length=64", "--max_steps=1", "--global_batch_size=2")
    assert column(out, "loss") == pytest.approx(plain_run(tmp_path)[1][:1], rel=1e-5)


def test_a_named_lora_target_is_adapted_in_the_text_model_only(tmp_path):
    out = run("llava", tmp_path, "--lora_rank=2", "--lora_target_modules=q_proj")
    assert len(stored(out)) == 4 and not any(map(TOWER.search, stored(out)))
    with pytest.raises(MaingradError, match="has no fc1"):
        Trainer(None, arguments_for(tmp_path, lora_rank=2, lora_target_modules=["fc1"]), FP32)


@pytest.mark.parametrize("more", [[], ["--lora_rank=2", "--merge_lora"]], ids=["full", "merged"])
def test_a_run_in_bf16_keeps_every_bit_of_fp32_towers(tmp_path, more):
    out = run("mistral3", tmp_path, "--precision=bf16", "--weight_decay=0.5", *more)
    assert_whole(out, tmp_path / "model")


def test_the_processor_of_a_model_on_the_hub_is_exported(tmp_path):
    multimodal.save("llava", tmp_path, torch.bfloat16)
    with Hub({"acme/llava": [contents(tmp_path / "model")]}) as hub, machine(hub.url, tmp_path / "disk"):
        train(arguments_for(tmp_path, model_name_or_path="acme/llava", lora_rank=2))
        words = [str(tmp_path / "out/checkpoint-2"), str(tmp_path / "again"), "--merge_lora"]
        assert main(["export", *words]) == 0
    assert_whole(tmp_path / "again", tmp_path / "model")
    adapters = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert adapters["base_model_name_or_path"] == "acme/llava"


@pytest.mark.parametrize("replaced", [False, True])
def test_the_exported_processor_has_the_chat_template_that_was_trained(tmp_path, replaced):
    multimodal.save("mistral3", tmp_path)
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    (tmp_path / "model/chat_template.json").write_text(json.dumps({"chat_template": template}))
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": chat}))
    train(arguments_for(tmp_path, max_steps=1, **{"chat_template": "plain"} if replaced else {}))
    assert (AutoTokenizer.from_pretrained(tmp_path / "out").chat_template != template) is replaced
    assert (tmp_path / "out/chat_template.json").exists() is not replaced


LAYOUTS = [{"zero": 1}, {"zero": 2, "offload": True}, {"zero": 3, "recompute": True}, {"pp": 2}]
LAYOUTS += [{"zero": 3, "offload": True}, {"tp": 2}, {"tp": 2, "sequence_parallel": True}, {"cp": 2}]


def on_layout(folder, number, family):
    arguments, layout = arguments_for(folder, output_dir=folder / f"out{number}"), LAYOUTS[number]
    trainer = Trainer(None, arguments, replace(FP32, **layout))
    trainer.train()


@families()
def test_every_layout_trains_the_text_model_and_exports_the_towers(family, tmp_path):
    multimodal.save(family, tmp_path)
    run_each(2, {number: partial(on_layout, tmp_path, number, family) for number in range(len(LAYOUTS))})
    expected, losses = plain_run(tmp_path)
    for out in (tmp_path / f"out{number}" for number in range(len(LAYOUTS))):
        assert column(out, "loss") == pytest.approx(losses, rel=1e-5), out
        assert_whole(out, tmp_path / "model")
        assert_same_logits(load(out), expected)


def frozen_llava():
    torch.manual_seed(0)
    model = AutoModelForMultimodalLM.from_config(multimodal.config("llava"))
    for tower in (model.model.vision_tower, model.model.multi_modal_projector):
        tower.requires_grad_(False)
    return model


def test_a_pipeline_is_cut_by_the_text_model_and_only_its_first_stage_holds_frozen_towers():
    plan = plan_engine(frozen_llava(), {}, replace(FP32, pp=2), 2, torch.float32)
    assert plan.plan.blocks == ("model.language_model.layers.0", "model.language_model.layers.1")
    assert {spec.chunks for spec in plan.specs if TOWER.search(spec.name)} == {(0,)}


def verify_with_images(layout):
    ids = torch.tensor([[3, 270, 270, 270, 270, 4, 5, 6]])
    images = torch.randn(2, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    step = [{"input_ids": ids, "labels": ids, "pixel_values": image} for image in images]
    return str(verify(frozen_llava(), replace(FP32, **layout), [step], device="cpu"))


@pytest.mark.slow
def test_frozen_towers_still_take_images():
    layouts = {str(layout): partial(verify_with_images, layout) for layout in ({"zero": 3}, {"pp": 2})}
    for report, _ in run_each(2, layouts).values():
        assert report.endswith("PASSED"), report


@pytest.mark.gpu
@pytest.mark.parametrize("more", [[], ["--zero=3", "--offload"]], ids=["plain", "offload"])
@pytest.mark.parametrize("family", ["gemma3", "llama4"])
def test_on_a_gpu_it_trains_in_bf16_and_is_exported_whole(family, more, tmp_path):
    out = run(family, tmp_path, "--device=cuda", "--precision=bf16", "--compile=false", *more)
    assert column(out, "loss") == pytest.approx(plain_run(tmp_path)[1], rel=0.01)
    assert_whole(out, tmp_path / "model")


@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_a_run_of_the_text_class_or_with_trained_towers_resumes_as_it_was(family, lora_rank, tmp_path):
    """That is what `maingrad train` saved while it built every model by AutoModelForCausalLM."""
    multimodal.save(family, tmp_path)
    arguments = arguments_for(tmp_path, lora_rank=lora_rank, save_steps=1, model_name_or_path=None)
    train(arguments, model=AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
    first = tmp_path / "out/checkpoint-1"
    train(
        arguments_for(tmp_path, lora_rank=lora_rank, output_dir=tmp_path / "on", resume_from_checkpoint=first)
    )
    assert main(["export", str(tmp_path / "on/checkpoint-2"), str(tmp_path / "again")]) == 0
    for folder in ("on", "again"):
        assert_same(stored(tmp_path / folder), stored(tmp_path / "out"))


def test_a_run_with_frozen_towers_resumes_with_them(tmp_path):
    out = run("qwen3_5", tmp_path, "--save_steps=1")
    train(arguments_for(tmp_path, output_dir=tmp_path / "on", resume_from_checkpoint=out / "checkpoint-1"))
    assert_same(stored(tmp_path / "on"), stored(out))


@families("gemma3")
def test_plan_and_verify_take_it(family, tmp_path, capsys):
    model = multimodal.save(family, tmp_path)[0]
    assert main(["plan", model, "--world_size=2", "--pp=2"]) == 0
    capsys.readouterr()
    small = ["--steps=1", "--max_length=8", "--layers=2"]
    assert main(["verify", model, "--device=cpu", "--precision=fp32", "--json", *small]) == 0
    report = json.loads(capsys.readouterr().out)
    assert not any(map(TOWER.search, report["fused"] + report["through_autograd"]))


@pytest.mark.parametrize("family", ["paligemma", "blip-2"])
def test_a_model_that_sees_its_targets_or_needs_an_image_is_refused(family, tmp_path):
    Path(tmp_path, "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(MaingradError, match="not a causal language model"):
        Trainer(None, arguments_for(tmp_path, model_name_or_path=tmp_path), FP32)


def test_a_given_model_and_tokenizer_are_exported_with_the_processor(tmp_path):
    multimodal.save("llava", tmp_path)
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForMultimodalLM, AutoTokenizer)
    )
    Trainer(model, arguments_for(tmp_path, model_name_or_path=None), FP32, tokenizer=tokenizer).train()
    assert all((tmp_path / "out" / name).exists() for name in PROCESSOR)
