"""Every release must open what every earlier one wrote. Never write the files of a version again.

Two ranks of the first release wrote fixtures/checkpoint-v1 after two steps of `case`, under ZeRO 1 in fp16.
Beside it is what they had in memory then, and the logits of their model.
"""

from pathlib import Path

import torch
import transformers
from reference import Case
from resuming import build, state, train
from safetensors.torch import load_file

from maingrad.checkpoint import Checkpoint
from maingrad.cli import main

V1 = Path(__file__).parent / "fixtures" / "checkpoint-v1"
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


def test_version_1_resumes():
    engine, expected = build(case(), schedule, seed=0), load_file(V1.with_suffix(".safetensors"))
    assert engine.load(V1) == EXTRA
    found = state(engine)
    logits = expected.pop("logits")
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=0, atol=0)
    assert len(expected) == sum(isinstance(value, torch.Tensor) for value in found.values())
    assert (found["step and seed"], engine.loss_scale, engine.model.seen.tolist()) == ((2, 3), 8.0, [5, 0])
    assert [(group["lr"], group["betas"]) for group in found["groups"]] == [
        (0.005, (0.8, 0.9)),
        (0.015, (0.8, 0.9)),
    ]
    assert Checkpoint(V1).tensor("replica/1/buffer/seen").tolist() == [5, 1]

    torch.testing.assert_close(engine.model(IDS).logits.float(), logits, rtol=0.02, atol=0.02)
    assert not train(engine, case(), [2])[0].skipped
    assert state(engine)["groups"][0]["lr"] == 0.0025


def test_version_1_exports(tmp_path):
    assert main(["export", str(V1), str(tmp_path)]) == 0
    logits = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    torch.testing.assert_close(logits, load_file(V1.with_suffix(".safetensors"))["logits"])
    assert (tmp_path / "chat_template.jinja").read_text() == "{{ messages }}"
