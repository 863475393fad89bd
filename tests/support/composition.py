"""Run as a script, writes docs/reference/composition.md from the errors that the engine raises."""

from functools import partial

import torch
import transformers
import zoo
from paths import ROOT
from splitting import FAMILIES, small, with_lora
from zoo import muon_and_adamw

import maingrad
from maingrad import MaingradError, Strategy
from maingrad.optim.groups import as_list, memberships
from maingrad.runtime.engine_plan import plan_engine

PAGE = ROOT / "docs" / "reference" / "composition.md"
WORLD = 16
VERSION = f"transformers {transformers.__version__.rsplit('.', 1)[0]}."

# Each with what it needs in order to act.
OPTIONS = {
    "zero 1": {"zero": 1},
    "zero 2": {"zero": 2},
    "zero 3": {"zero": 3},
    "offload": {"offload": True},
    "tp": {"tp": 2},
    "sequence_parallel": {"tp": 2, "sequence_parallel": True},
    "cp": {"cp": 2},
    "pp": {"pp": 2},
    "ep": {"ep": 2},
    "recompute": {"recompute": True},
    "recompute_modules": {"recompute_modules": ["*Attention"]},
    "offload_activations": {"offload_activations": True},
    "compile": {"compile": True},
}
MORE_OPTIONS = {
    "zero_group": {"zero_group": 2},
    "offload_weights": {"zero": 3, "offload": True, "offload_weights": True},
    "gpipe": {"pp": 2, "pp_schedule": "gpipe"},
    "interleaved": {"pp": 2, "pp_schedule": "interleaved", "pp_chunks": 2},
    "zero_bubble": {"pp": 2, "pp_schedule": "zero_bubble"},
    "fp16": {"precision": "fp16"},
    "O1": {"amp_level": "O1"},
    "compact_masters": {"compact_masters": True},
    "keep_fp32": {"keep_fp32": ["*Norm"]},
    "reproducible": {"reproducible": True},
}


def checkpointing():
    model = small()
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    f"`{family}`": (partial(small, family), zoo.adamw)
    for family in [*FAMILIES, "granite", "cohere", "mixtral"]
}
MODELS |= {
    "a plain `nn.Sequential`": (zoo.mlp, zoo.adamw),
    "tied embeddings": (partial(small, tie_word_embeddings=True), zoo.adamw),
    "LoRA": (with_lora, zoo.adamw),
    "DoRA": (partial(with_lora, use_dora=True), zoo.adamw),
    "Muon": (small, muon_and_adamw),
    "`gradient_checkpointing_enable()`": (checkpointing, zoo.adamw),
}


def refusal(model, optimizer, settings, world):
    """Why the engine would not start, or None. It takes no rank and changes nothing."""
    groups = memberships(as_list(optimizer(model)), dict(model.named_parameters()))
    try:
        plan_engine(model, groups, Strategy(**settings), world, torch.bfloat16)
    except MaingradError as error:
        return str(error)
    return None


def page():
    reasons = {}

    def cell(model, optimizer, settings):
        reason = refusal(model, optimizer, settings, WORLD)
        return (
            "yes"
            if reason is None
            else "-"
            if "finds no experts" in reason
            else f"no ({reasons.setdefault(reason, len(reasons) + 1)})"
        )

    def table(rows):
        lines = [
            ["", *OPTIONS],
            ["---"] * (len(OPTIONS) + 1),
            *([name, *cells] for name, cells in rows.items()),
        ]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    with maingrad.empty_weights():
        mixtral = zoo.causal_lm("mixtral", num_hidden_layers=4, output_router_logits=False)

    def pair(first, second):
        if first is second or any(first[key] != second[key] for key in first.keys() & second.keys()):
            return "-"
        return cell(mixtral, zoo.adamw, {"zero": int("zero_group" in first)} | first | second)

    options = {
        name: [pair(own, other) for other in OPTIONS.values()]
        for name, own in (OPTIONS | MORE_OPTIONS).items()
    }
    models = {}
    for name, (make, optimizer) in MODELS.items():
        model = make()
        models[name] = [cell(model, optimizer, settings) for settings in OPTIONS.values()]
    notes = "\n".join(f"{number}. `{reason}`" for reason, number in reasons.items())
    return f"""# What composes with what

`tests/support/composition.py` writes this page by asking the engine, and a test keeps it current. A "yes" is
a combination that the engine accepts; a "no" is refused before any weight is loaded, with the message below.
[`maingrad verify`](verify.md) checks the result of any of them on your own model.

## Options with options

On a Mixtral, with sizes of 2. A dash marks an option with itself, or with another value of itself.

{table(options)}

## Models and optimizers with options

Families go by their `model_type`. The last five rows are on a Llama, and a dash is for a model without
experts. A family's plan for tp comes from its config, here that of {VERSION}

{table(models)}

## The refusals

{notes}

## Sizes

The number of ranks is a multiple of `tp` x `cp` x `pp`. `tp` divides the attention heads, and the
model has at least `pp` x `pp_chunks` blocks. `zero_group` and `ep` divide the data-parallel size times `cp`,
and `ep` also the number of experts.
"""


if __name__ == "__main__":
    PAGE.write_text(page())
