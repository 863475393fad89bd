"""A tiny model, another as its reference or teacher, and preference records, for the objectives' tests."""

import json
from dataclasses import replace

import torch
from runs import tiny_config, tiny_run
from transformers import AutoModelForCausalLM

from maingrad.data import byte_tokenizer

PAIRS = [
    ("2+2=", "4", "five, surely"),
    ("sky:", " blue", " no"),
    ("a cat says", " meow", " woof"),
    ("3*3=", "9 it is", "6"),
    ("snow:", " white", " green"),
    ("one, two,", " three", " 7"),
    ("hi", " hello", " go away now"),
]
RECORDS = {
    "dpo": [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in PAIRS],
    "kto": [
        {"prompt": prompt, "completion": bad if at % 3 else good, "label": at % 3 == 0}
        for at, (prompt, good, bad) in enumerate(PAIRS)
    ],
    "distill": [{"prompt": prompt, "completion": good} for prompt, good, _ in PAIRS],
}
OTHER = {"dpo": "ref_model_name_or_path", "kto": "ref_model_name_or_path"}


def objective_run(folder, objective, family="llama", *, other=True, config=(), **options):
    """With `other`, the frozen model is not the trained one, so that no log-ratio starts at 0."""
    folder.mkdir(exist_ok=True)
    arguments = tiny_run(folder, family, **dict(config))
    (folder / "data.jsonl").write_text("".join(json.dumps(one) + "\n" for one in RECORDS[objective]))
    if other:
        torch.manual_seed(1)
        frozen = tiny_config(family, **dict(config) | {"initializer_range": 0.2, "num_hidden_layers": 3})
        AutoModelForCausalLM.from_config(frozen).save_pretrained(folder / "other")
        byte_tokenizer().save_pretrained(folder / "other")
        options[OTHER.get(objective, "teacher_model_name_or_path")] = str(folder / "other")
    return replace(arguments, objective=objective, **options)
