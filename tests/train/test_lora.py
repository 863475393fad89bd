import os
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from ranks import run_ranks
from runs import FP32, column, text_loss, tiny_config, tiny_run, train
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from maingrad import MaingradError, Trainer, TrainingArguments
from maingrad.cli import main

IDS = torch.tensor([[1, 2, 3, 4, 5]])
OPTIONS = {
    "lora_rank": 2,
    "global_batch_size": 7,
    "max_steps": 3,
    "learning_rate": 0.05,
    "adam_epsilon": 1e-4,
}
OPTIONS |= {"lr_scheduler_type": "constant", "max_grad_norm": 0}


def plain_peft(arguments):
    """The same run in PEFT and PyTorch alone, from the Trainer's first adapters."""
    first = Trainer(args=arguments, strategy=FP32).model
    config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.model_name_or_path), config)
    adapters = {name: value for name, value in first.named_parameters() if value.requires_grad}
    assert not model.load_state_dict(adapters, strict=False).unexpected_keys
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-4, weight_decay=0), []
    for _ in range(3):
        loss = text_loss(model, range(7))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[2] < losses[0] - 0.01
    return model, losses


def train_each(by_family):
    for number, (family, layout) in enumerate(LAYOUTS):
        arguments = by_family[family]
        trainer = Trainer(
            args=replace(arguments, output_dir=f"{arguments.output_dir}{number}"),
            strategy=replace(FP32, **layout),
        )
        trainer.train()
        trainer.engine.export(f"{arguments.output_dir}{number}-merged", merge_adapters=True)


NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
CONFIGS = {"llama": {"tie_word_embeddings": True}, "gpt2": NO_DROPOUT}
LAYOUTS = [
    ("llama", layout) for layout in ({}, {"zero": 1}, {"zero": 3, "recompute": True}, {"pp": 2}, {"tp": 2})
]
LAYOUTS += [("gpt2", {"zero": 2, "offload": True})]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By family, its arguments, and PEFT's model and losses. Each of LAYOUTS has then run on two ranks."""
    arguments = {
        family: replace(tiny_run(tmp_path_factory.mktemp(family), family, **config), **OPTIONS)
        for family, config in CONFIGS.items()
    }
    run_ranks(2, train_each, arguments)
    return {family: (one, *plain_peft(one)) for family, one in arguments.items()}


@pytest.mark.xdist_group("lora layouts")
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("case", LAYOUTS, ids=str)
def test_lora_on_any_layout_matches_plain_peft_and_exports_both_ways(trained, case):
    arguments, expected, losses = trained[case[0]]
    folder = f"{arguments.output_dir}{LAYOUTS.index(case)}"
    assert column(folder, "loss") == pytest.approx(losses, rel=1e-5)
    assert "model.safetensors" not in os.listdir(folder)
    # Both load by their folder alone.
    for export in (folder, f"{folder}-merged"):
        logits = AutoModelForCausalLM.from_pretrained(export)(IDS).logits
        torch.testing.assert_close(logits, expected(IDS).logits)


@pytest.mark.parametrize("merge", [False, True])
def test_a_peft_model_of_the_users_keeps_its_dora_and_its_new_head(tmp_path, merge):
    def base():
        torch.manual_seed(0)
        return AutoModelForSequenceClassification.from_config(tiny_config("bert", num_labels=3))

    model = get_peft_model(base(), LoraConfig(r=2, task_type="SEQ_CLS", use_dora=True))
    samples = [{"input_ids": [1, 2, i], "label": i} for i in range(3)]
    arguments = TrainingArguments(output_dir=tmp_path, device="cpu", learning_rate=0.1, merge_lora=merge)
    train(arguments, model=model, train_dataset=samples)
    if merge:
        loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    else:
        loaded = PeftModel.from_pretrained(base(), tmp_path)
    logits = loaded.eval()(IDS).logits
    torch.testing.assert_close(logits, model.eval()(IDS).logits)
    assert not torch.allclose(logits, base().eval()(IDS).logits, atol=0.01)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_on_a_tied_weight_is_not_merged(tmp_path):
    arguments = replace(tiny_run(tmp_path, tie_word_embeddings=True), **OPTIONS)
    with pytest.raises(MaingradError, match="lm_head is tied"):
        train(replace(arguments, lora_target_modules=["lm_head"], merge_lora=True))
    assert not os.path.exists(arguments.output_dir)


def test_adapters_on_a_base_that_is_stored_nowhere_are_merged(tmp_path):
    trainer = Trainer(args=replace(tiny_run(tmp_path), from_scratch=True, **OPTIONS), strategy=FP32)
    trainer.train()
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits
    torch.testing.assert_close(logits, trainer.model(IDS).logits)


@pytest.mark.filterwarnings("error:The PEFT config")
def test_the_adapters_of_a_checkpoint_still_name_their_base(tmp_path):
    arguments = replace(tiny_run(tmp_path), save_steps=3, **OPTIONS)
    train(arguments)
    assert main(["export", f"{arguments.output_dir}/checkpoint-3", str(tmp_path / "again")]) == 0
    ours, again = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out", "again"))
    assert torch.equal(ours(IDS).logits, again(IDS).logits)
