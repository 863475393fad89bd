"""An encoder and a decoder train on `labels` alone, which the model shifts in its own way."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from runs import FP32, column, train
from spawns import run_each
from torch.nn.functional import cross_entropy

import maingrad

_SIZES = {"vocab_size": 40, "d_model": 16, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_SIZES |= {"decoder_start_token_id": 3}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
_BART |= {"dropout": 0.0, "init_std": 0.3}
FAMILIES = {
    "t5": {"d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0},
    "bart": _BART,  # Without the labels it would silently shift the encoder's input.
    "mbart": _BART,  # It moves the last token to the front.
    "whisper": _BART | {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None},
}


def build(family):
    torch.manual_seed(0)
    speech = family == "whisper"
    kind = transformers.AutoModelForSpeechSeq2Seq if speech else transformers.AutoModelForSeq2SeqLM
    model = kind.from_config(transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family]))
    samples = [{"labels": torch.randint(4, 40, (length,)).tolist()} for length in (3, 6, 4, 5)]
    for sample, length in zip(samples, (5, 4, 7, 5), strict=True):
        text = {"input_ids": torch.randint(4, 40, (length,)).tolist()}
        sample |= {"input_features": torch.randn(4, 12).tolist()} if speech else text
    return model, samples


def as_batch(sample):
    return {name: torch.tensor([value]) for name, value in sample.items()}


def own_losses(family):
    """Of two steps, by the model's own loss on each sample alone."""
    model, samples = build(family)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        loss = sum(model(**as_batch(one)).loss * len(one["labels"]) for one in samples) / 18
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def run(family, folder, **layout):
    model, samples = build(family)
    options = {"max_steps": 2, "global_batch_size": 4, "per_device_train_batch_size": 2, "max_grad_norm": 0}
    options |= {"lr_scheduler_type": "constant", "logging_steps": 1, "device": "cpu", "peak_tflops": 1}
    parts = {"model": model, "train_dataset": samples, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    train(maingrad.TrainingArguments(output_dir=folder, **options), replace(FP32, **layout), **parts)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trainer_gets_the_models_own_loss_from_labels_of_any_length(family, tmp_path):
    run(family, tmp_path)
    assert column(tmp_path, "loss") == pytest.approx(own_losses(family), rel=1e-5)


@pytest.mark.slow
def test_labels_alone_are_enough_under_zero_3_and_in_a_pipeline(tmp_path):
    layouts = {"zero": {"zero": 3}, "pp": {"pp": 2, "pp_shared": ["shared", "*coder.final_layer_norm"]}}
    run_each(2, {name: partial(run, "t5", tmp_path / name, **layout) for name, layout in layouts.items()})
    for name in layouts:
        assert column(tmp_path / name, "loss") == pytest.approx(own_losses("t5"), rel=1e-5)


def summed(output, labels):
    return cross_entropy(output.logits.flatten(0, 1), labels.flatten(), reduction="sum"), labels.numel()


def test_the_engine_and_verify_shift_the_labels_for_a_loss_fn():
    model, samples = build("whisper")
    batch = as_batch(samples[1])
    assert maingrad.verify(model, FP32, [[batch]], loss_fn=summed, device="cpu")
    expected = copy.deepcopy(model)(**batch).loss.item()
    engine = maingrad.Engine(model, torch.optim.SGD(model.parameters()), FP32, loss_fn=summed, device="cpu")
    assert engine.train_step([batch]).loss == pytest.approx(expected, rel=1e-5)
