"""Finds the modules that hold a layer's experts as stacked weights."""

from typing import Any

from torch import nn

from maingrad.plan.model import Experts

_SHARED = ("shared_experts", "shared_expert", "shared_mlp")
_ROUTERS = ("gate", "router")


def find_experts(model: nn.Module) -> dict[str, Experts]:
    """Those whose forward is known: transformers' common one, and Llama 4's."""
    found = {}
    for name, module in model.named_modules():
        kind = type(module)
        common = "experts_interface" in getattr(getattr(kind.forward, "__code__", None), "co_freevars", ())
        dense = (kind.__name__, kind.__module__.partition(".")[0]) == ("Llama4TextExperts", "transformers")
        if not (common or dense):
            continue
        caller = name.replace(".base_layer", "").rpartition(".")[0]
        parent = model.get_submodule(caller)
        stock = type(parent).__module__.startswith("transformers.")
        shared = [f"{caller}.{key}".lstrip(".") for key in _SHARED if stock and hasattr(parent, key)]
        routers = [f"{caller}.{key}".lstrip(".") for key, _ in parent.named_children() if key in _ROUTERS]
        found[name] = Experts(
            count=len(module.get_parameter("down_proj")),
            first="gate_up_proj" if getattr(module, "has_gate", True) else "up_proj",
            transposed=bool(dense or module.is_transposed),
            interleaved=not getattr(module, "is_concatenated", True),
            caller=caller,
            shared=next((one for one in shared if _is_mlp(model, one)), None),
            dense_top_k=getattr(parent, "top_k", None) if dense else None,
            router=next(iter(routers), None),
            adapters=_adapters(model, name),
        )
    return found


def _adapters(model: nn.Module, name: str) -> dict[str, str]:
    """PEFT nests a module in one wrapper for each of its ``target_parameters``."""
    found = {}
    while name.endswith(".base_layer"):
        name = name.removesuffix(".base_layer")
        wrapper: Any = model.get_submodule(name)
        if type(wrapper).__name__ == "ParamWrapper" and wrapper.get_param().dim() == 3:
            found[wrapper.parameter_name] = name
    return found


def _is_mlp(model: nn.Module, name: str) -> bool:
    """Whether it is a module that takes the hidden state alone."""
    caller, _, key = name.rpartition(".")
    module = getattr(model.get_submodule(caller), key)
    return isinstance(module, nn.Module) and type(module).forward.__code__.co_argcount == 2
