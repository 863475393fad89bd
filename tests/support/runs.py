"""A tiny pretrained model and seven records, for the tests of the trainer."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from maingrad import Callback, Strategy, Trainer, TrainingArguments
from maingrad.data import byte_tokenizer

FP32 = Strategy(precision="fp32")
TEXTS = ["a", "to be", "or not to be", "that is the question", "whether 'tis", "nobler", "in the mind to"]


def tiny_config(family="llama", **changes):
    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32}
    return AutoConfig.for_model(family, **sizes | {"bos_token_id": None, "eos_token_id": 2} | changes)


def tiny_run(folder, family="llama", **config):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(tiny_config(family, **config)).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return TrainingArguments(
        model_name_or_path=folder / "model",
        data=folder / "data.jsonl",
        output_dir=folder / "out",
        data_cache_dir=str(folder / "cache"),
        device="cpu",
        peak_tflops=0.1,
    )


def train(arguments, strategy=FP32, **parts):
    return Trainer(args=arguments, strategy=strategy, **parts).train()


def metrics(folder):
    with open(f"{folder}/metrics.jsonl") as file:
        return [json.loads(line, parse_constant=pytest.fail) for line in file]


def column(folder, name):
    return [record[name] for record in metrics(folder) if name in record]


def text_loss(model, indices):
    """The mean loss of these records, each alone and unpadded."""
    rows = [torch.tensor([[*TEXTS[i].encode(), 255]]) for i in indices]
    total = sum(model(input_ids=row, labels=row).loss * (row.numel() - 1) for row in rows)
    return total / sum(row.numel() - 1 for row in rows)


class At(Callback):
    """Counts the steps of the whole run, and acts after one of them, on the last rank."""

    def __init__(self, step=None, action=None):
        self.step, self.action, self.seen = step, action, 0

    def on_step_end(self, trainer):
        self.seen += 1
        if self.seen == self.step and trainer.engine.rank == trainer.engine.world_size - 1:
            self.action()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def squared_error(output, labels):
    return (output - labels).square().sum(), len(labels)
