"""Reads a model's structure into a ModelPlan."""

import copy
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from maingrad.hf.experts import find_experts
from maingrad.hf.model_info import is_peft_model, is_transformers_model
from maingrad.hf.routers import SWITCH, describe_routers, own_coefficient
from maingrad.hf.towers import frozen_towers
from maingrad.loss.objective import Annotate
from maingrad.plan.model import ModelPlan, inside, inside_any, matching, outermost

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# What PEFT puts into the names of the parameters that it wraps.
_PEFT_PARTS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)")


def plan_model(model: nn.Module, block_patterns: Sequence[str] = ()) -> ModelPlan:
    modules = dict(model.named_modules())
    core = next((name for name, module in modules.items() if is_transformers_model(module)), None)
    towers = frozen_towers(model)
    text = {name: module for name, module in modules.items() if not inside_any(name, towers)}
    blocks = matching(model, "blocks", block_patterns) if block_patterns else _find_blocks(text)
    blocks = outermost([name for name in blocks if name and not isinstance(modules[name], _CONTAINERS)])
    head = _find_head(modules, core)
    plan = ModelPlan(
        blocks=tuple(blocks),
        experts=find_experts(model),
        routers=describe_routers(model),
        towers=towers,
        # The fused loss runs in backward, when ZeRO 3 may have released a block's weights.
        head=None if head is None or any(inside(head, block) for block in blocks) else head,
        transposed=frozenset(name for name, module in modules.items() if _is_conv1d(module)),
    )
    return plan if core is None else _with_transformers(plan, core, modules[core])


def _find_blocks(modules: dict[str, nn.Module]) -> list[str]:
    """transformers' ``_no_split_modules``; else the members of module lists; else the model's children."""
    kinds = {
        kind
        for module in modules.values()
        if is_transformers_model(module)
        for kind in getattr(module, "_no_split_modules", None) or ()
    }
    lists = {name for name, module in modules.items() if isinstance(module, nn.ModuleList | nn.Sequential)}
    candidates = [
        name
        for name, module in modules.items()
        if name and not isinstance(module, _CONTAINERS) and next(module.parameters(), None) is not None
    ]
    listed = [name for name in candidates if name.rpartition(".")[0] in lists]
    return (
        [name for name in listed if type(modules[name]).__name__ in kinds]
        or listed
        or [name for name in candidates if "." not in name and name != "lm_head"]
    )


def _find_head(modules: dict[str, nn.Module], core: str | None) -> str | None:
    pretrained: Any = None if core is None else modules[core]
    head = modules.get("lm_head") if pretrained is None else pretrained.get_output_embeddings()
    return next((name for name, module in modules.items() if module is head), None)


def _is_conv1d(module: nn.Module) -> bool:
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and type(module).forward is utilities.Conv1D.forward


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[int]:
    """The ids of the parameters and buffers that `from_pretrained` leaves in FP32 beside `dtype`."""
    cores = [name for name, module in model.named_modules() if is_transformers_model(module)]
    kept = set()
    for core in map(model.get_submodule, outermost(cores) if dtype != torch.float32 else ()):
        kinds = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
        patterns = [glob.replace("*", ".*") for kind in kinds for glob in getattr(core, kind, None) or ()]
        made = _made_in_fp32(core, dtype)
        for path, tensor in (*core.named_parameters(remove_duplicate=False), *core.named_buffers()):
            name = _PEFT_PARTS.sub("", path)
            if name in made or any(re.search(pattern, name) for pattern in patterns):
                kept.add(id(tensor))
    return kept


def _made_in_fp32(core: Any, dtype: torch.dtype) -> set[str]:
    """A constructor may fix a parameter's dtype, which shows only in a model that is built in another."""
    constructors = {type(module).__init__ for module in core.modules()}
    decorated = [cell.cell_contents for one in constructors for cell in getattr(one, "__closure__", ()) or ()]
    codes = [one.__code__ for one in (*constructors, *decorated) if hasattr(one, "__code__")]
    suspects = any("float32" in code.co_names for code in codes)
    if not suspects or not type(core).__module__.startswith("transformers."):
        return set()
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        twin = type(core)._from_config(copy.deepcopy(core.config), dtype=dtype)
    return {name for name, parameter in twin.named_parameters() if parameter.dtype == torch.float32}


def find_routers(model: nn.Module) -> dict[str, int] | None:
    """The modules whose outputs transformers collects for a mixture of experts' auxiliary loss, and which
    output of each. None if the model declares no kind of router.
    """
    declared = [
        (path, owner, recorder)
        for path, owner in model.named_modules()
        if is_transformers_model(owner)
        for key, value in (getattr(owner, "_can_record_outputs", None) or {}).items()
        if "router" in key
        for recorder in (value if isinstance(value, list) else [value])
    ]
    routers = {}
    for path, owner, recorder in declared:
        kind = getattr(recorder, "target_class", recorder)
        suffix = recorder if isinstance(recorder, str) else getattr(recorder, "class_name", None)
        for name, module in owner.named_modules(prefix=path):
            named = suffix is not None and name.endswith(suffix)
            if named or (isinstance(kind, type) and isinstance(module, kind)):
                routers[name] = getattr(recorder, "index", 1)
    return routers if declared else None


def _with_transformers(plan: ModelPlan, name: str, core: Any) -> ModelPlan:
    config = core.config.get_text_config()
    defaults: dict[str, Any] = {}
    if getattr(config, "use_cache", False) and (core.can_generate() or config is core.config):
        # With a cache, attention crosses the boundaries of packed documents.
        defaults["use_cache"] = False
    # A user's own head may sit on a base model.
    causal = not core.config.is_encoder_decoder and (
        core.can_generate() or (name and core.base_model is core)
    )
    plan = replace(plan, shifts_labels=core.config.is_encoder_decoder and core.can_generate())
    plan = replace(
        plan,
        core=name,
        call_defaults=defaults,
        auxiliary_coefficient=own_coefficient(core, has_routers=bool(plan.routers)),
        outputs_router_logits=bool(getattr(config, SWITCH, False)),
    )
    return plan if causal else replace(plan, not_causal=type(core).__name__)


def install_host_masks(model: nn.Module, plan: ModelPlan) -> Annotate | None:
    """Where the model allows it. The result must then see each batch before it goes to the device."""
    if plan.core is None or (plan.core and not is_peft_model(model)):
        return None
    from maingrad.hf import masks  # which imports transformers

    core = model.get_submodule(plan.core)
    return masks.HostMasks(core).annotate if masks.fits(core) else None


def why_no_graph(model: nn.Module) -> str | None:
    """A CUDA graph runs the model's Python once, which is safe only for code that is known."""
    for module in model.modules():
        if type(module).__module__.split(".")[0] not in ("torch", "transformers", "peft"):
            return f"{type(module).__name__} is no stock module, and a graph would freeze its Python"
        if getattr(module, "layerdrop", 0):
            return "layerdrop chooses other layers for every micro-batch"
    return None
