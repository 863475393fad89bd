"""In Python, another trainer's name for an argument works, or the error names ours."""

import inspect
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any, TypeVar

from maingrad.errors import MaingradError, suggestion
from maingrad.strategy import Strategy
from maingrad.train import foreign_keys

T = TypeVar("T", bound=type[Any])

_SAME = {"processing_class": "tokenizer"}
_REMEDIES = {
    "optimizers": "give `optimizer` and `scheduler`",
    "optimizer_cls_and_kwargs": "give `optimizer`",
    "compute_loss_func": "give `loss_fn(output, labels)`, which returns a sum and a count",
    "preprocess_logits_for_metrics": "do it in `compute_metrics`, which gets one micro-batch",
    "ref_model": "give TrainingArguments(ref_model_name_or_path=...)",
    "teacher_model": "give TrainingArguments(teacher_model_name_or_path=...)",
    "model_init": "give `model`",
    "peft_config": "give the model from get_peft_model, or TrainingArguments(lora_rank=...)",
    "formatting_func": "map it over the data set, to a field named text",
    "deepspeed": "give a Strategy, such as Strategy(zero=3). The command line reads the file: --deepspeed",
}


class UnknownArgumentError(MaingradError, TypeError):
    """A TypeError too, as Python's own is."""


def knows_foreign_names(cls: T) -> T:
    init = cls.__init__
    known = list(inspect.signature(cls).parameters)
    options = fields(cls) if is_dataclass(cls) else ()
    aliases = {alias: one.name for one in options for alias in one.metadata.get("aliases", ())}
    aliases |= {alias: name for alias, name in _SAME.items() if name in known}

    @wraps(init)
    def __init__(self: Any, *args: Any, **named: Any) -> None:
        for alias in named.keys() & aliases.keys():
            if aliases[alias] in named:
                raise MaingradError(f"{alias} is another name for {aliases[alias]}: give only one")
            named[aliases[alias]] = named.pop(alias)
        if unknown := [f"{name}{_remedy(name, known)}" for name in named if name not in known]:
            raise UnknownArgumentError(f"{cls.__name__} has no argument " + "\n  nor ".join(unknown))
        init(self, *args, **named)

    cls.__init__ = __init__
    return cls


def _remedy(name: str, known: list[str]) -> str:
    remedies = dict(_REMEDIES)
    layout = {one.name for one in fields(Strategy)}
    for ours, keys in [*foreign_keys.TRANSLATED.items(), *((one, one) for one in layout)]:
        owner = "Strategy" if ours in layout else "TrainingArguments"
        remedies |= dict.fromkeys(keys.split(), f"use {owner}({ours}=...)")
    for why, keys in foreign_keys.IGNORED.items():
        remedies |= dict.fromkeys(keys.split(), f"leave it out, as {why}")
    for why, (keys, _) in (foreign_keys.DIFFERENT | foreign_keys.UNSUPPORTED).items():
        remedies |= dict.fromkeys(keys.split(), why)
    return f": {remedies[name]}" if name in remedies else suggestion(name, known)
