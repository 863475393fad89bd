"""Questions about a model and its modules that need no import of transformers or PEFT."""

import copy
import inspect
import re
import sys
from types import CodeType
from typing import Any

import torch
from torch import nn

from maingrad.compat import DropoutBase
from maingrad.errors import MaingradError

_RATE = re.compile(r"dropout|pdrop|layerdrop|drop_(path|prob|rate)|jitter")


def is_transformers_model(module: nn.Module) -> bool:
    # Whoever holds such a model has imported its base class; the others should not pay for that import.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_peft_model(module: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(module, peft.PeftModel)


def names_used(module: nn.Module) -> tuple[str, ...]:
    """The globals and attributes that a module's forward mentions."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return () if code is None else tuple(code.co_names)


def names_reached(module: nn.Module) -> set[str]:
    """The same, with those of the methods that it calls, and of the functions in its source file."""
    forward = inspect.unwrap(type(module).forward)
    names: set[str] = set()
    pending, scope = [getattr(forward, "__code__", None)], getattr(forward, "__globals__", {})
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            pending += code.co_consts
            for name in set(code.co_names) - names:
                names.add(name)
                function = inspect.unwrap(getattr(type(module), name, None) or scope.get(name) or len)
                pending += [function.__code__] if getattr(function, "__globals__", None) is scope else []
    return names


def is_attention(module: nn.Module) -> bool:
    """Whether it goes through transformers' attention interface."""
    return "ALL_ATTENTION_FUNCTIONS" in names_used(module)


def copy_of(model: nn.Module, memo: dict[int, Any] | None = None) -> nn.Module:
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise MaingradError(f"{type(model).__name__} must allow copy.deepcopy: {error}") from error


def turn_off_dropout(model: nn.Module, *, configs: bool = True) -> bool:
    """In the modules, and with `configs` in theirs too. Returns whether there was any."""
    found = False
    for module in model.modules():
        for owner in (module, vars(module).get("config") if configs else None):
            for key, value in list(getattr(owner, "__dict__", {}).items()):
                rate = key == "p" if isinstance(owner, DropoutBase) else _RATE.search(key)
                if rate and isinstance(value, float) and value:
                    vars(owner)[key], found = 0.0, True
    return found


def meta_copy(model: nn.Module) -> nn.Module:
    """A private copy of the model, with its parameters on the meta device."""
    blanks = {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in model.parameters()}
    return copy_of(model, blanks)


def config_of(model: nn.Module) -> Any:
    """That of the language model within. A module of the user's own may have any object, or none."""
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


def layer_config(model: nn.Module) -> Any:
    """The first layer's. A config whose layers differ, as Gemma 4's do, refuses to give their sizes."""
    config = config_of(model)
    return config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config


def in_tower(model: nn.Module, core: str | None, name: str) -> bool:
    """Whether a module belongs to another part of a multimodal model than its language model."""
    text = config_of(model.get_submodule(core or ""))
    if text is getattr(model.get_submodule(core or ""), "config", None):
        return False
    configs = (getattr(model.get_submodule(path), "config", None) for path in lineage(name))
    return type(next((config for config in configs if config is not None), None)) is not type(text)


def lineage(path: str) -> list[str]:
    """The module and its ancestors, up to the root."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]
