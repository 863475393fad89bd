"""LoRA through PEFT: adds adapters to a model, which may be on the meta device."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint.adapters import plain_name
from maingrad.errors import MaingradError
from maingrad.hf.experts import find_experts
from maingrad.hf.model_info import is_peft_model
from maingrad.hf.structure import find_routers
from maingrad.hf.towers import frozen_towers
from maingrad.plan.model import inside_any
from maingrad.train.arguments import TrainingArguments
from maingrad.train.loggers import require_package
from maingrad.train.resumed import saved_optimizers
from maingrad.train.vocabulary import embedding_names

# The names by which a user may target the experts' first stack.
_STACKS = {"gate_up_proj": ("gate_up_proj", "gate_proj", "up_proj"), "up_proj": ("up_proj",)}


def with_lora(model: Any, arguments: TrainingArguments) -> Any:
    if not arguments.lora_rank:
        return model
    require_package("peft", "lora_rank")
    from peft import LoraConfig, get_peft_model
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    from transformers.pytorch_utils import Conv1D

    if is_peft_model(model):
        raise MaingradError("the model has adapters already: leave lora_rank out")
    rank, targets = arguments.lora_rank, list(arguments.lora_target_modules)
    if targets == ["all-linear"]:
        targets = []
    elif targets == ["peft"]:
        family = model.config.model_type
        if not (targets := list(TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(family, ()))):
            raise MaingradError(f"PEFT has no choice for {family}: give --lora_target_modules all-linear")
    towers = frozen_towers(model)
    modules = {f".{path}": one for path, one in model.named_modules() if not inside_any(path, towers)}
    in_stacks = {name for form in find_experts(model).values() for name in _STACKS[form.first]}
    known = {*modules, *(f".{name}" for name in (*in_stacks, *["down_proj"] * bool(in_stacks)))}
    # PEFT complains only if none of them matches.
    if absent := [name for name in targets if not any(path.endswith(f".{name}") for path in known)]:
        linear = (path for path, one in modules.items() if isinstance(one, nn.Linear | Conv1D))
        names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in linear))
        raise MaingradError(f"lora_target_modules: the model has no {absent[0]}. Its linear layers: {names}")
    tasks = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}
    task = next((task for ending, task in tasks.items() if type(model).__name__.endswith(ending)), None)
    # With no task, the adapters name their base's class. CAUSAL_LM would stand for its text class.
    if hasattr(model, "can_generate") and model.can_generate() and not towers:
        task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    # An adapter cannot wrap a router that is a linear layer with several outputs, as Llama 4's is.
    routers = [name for name in find_routers(model) or () if _is_more_than_linear(model.get_submodule(name))]
    layers: dict[str, Any] = {"target_modules": targets or "all-linear"}
    if mixture := _mixture_layers(model, arguments, towers, targets):
        layers, routers = mixture
    left_alone = "|".join(map(re.escape, (*towers, *routers)))
    config = LoraConfig(
        r=rank,
        lora_alpha=_alpha(arguments),
        lora_dropout=arguments.lora_dropout,
        exclude_modules=rf"({left_alone})(\..*)?" if left_alone else None,
        task_type=task,
        revision=arguments.model_revision if arguments.given("model_revision") else None,
        **_trained_whole(model, arguments),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        **layers,
    )
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(arguments.seed)
            wrapped = get_peft_model(model, config)
            _initialise_adapters(wrapped)
    except ValueError as error:
        raise MaingradError(f"cannot add LoRA adapters: {error}") from error
    return wrapped


def _alpha(arguments: Any) -> Any:
    return arguments.lora_alpha or 2 * arguments.lora_rank


def _mixture_layers(
    model: Any, arguments: Any, towers: Sequence[str], targets: list[str]
) -> tuple[dict[str, Any], list[str]] | None:
    """For a mixture of experts, PEFT's settings that name the layers, and the routers.

    PEFT's "all-linear" takes the experts and the routers of some families, and of others neither. It stays
    only for a resumed run that began with it. The same holds for `targets` such as up_proj.
    """
    modules = {name: one for name, one in model.named_modules() if not inside_any(name, towers)}
    if not any(name.endswith(".experts") for name in modules):
        return None
    gates = {name.removesuffix("experts") + "gate" for name in modules if name.endswith(".experts")}
    routers = [name for name in modules if name.endswith(".router") or name in gates]
    experts = {name: form for name, form in find_experts(model).items() if name in modules}
    named = [name for name in modules if any(f".{name}".endswith(f".{one}") for one in targets)]
    stacks = [f"{name}.{key}" for name, form in experts.items() for key in _named_stacks(form.first, targets)]
    if targets and (not stacks or set(named) & set(routers)):
        return None
    saved = list(map(plain_name, saved_optimizers(arguments)))
    lacks_experts = saved and experts and not any(inside_any(name, list(experts)) for name in saved)
    if (lacks_experts and not arguments.lora_dropout) or any(inside_any(name, routers) for name in saved):
        return None
    if saved and not all(any(name.startswith(f"{one}.") for name in saved) for one in named):
        return None
    if experts and arguments.lora_dropout:
        warnings.warn(
            "PEFT has no dropout for the adapters of stacked experts, so the experts are not adapted. "
            "To adapt them too, leave lora_dropout out",
            stacklevel=1,
        )
        experts, stacks = {}, []
    linear = [name for name in _hidden_linear_layers(model) if not inside_any(name, (*towers, *routers))]
    patterns = {re.sub(r"\.\d+", r".\\d+", re.escape(name)) for name in (named if targets else linear)}
    # Gate and up in one matrix get a rank for each, as PEFT gives them.
    doubled = {
        rf"{name.rpartition('.')[2]}\.gate_up_proj" for name, one in experts.items() if one.first != "up_proj"
    }
    return {
        "target_modules": "|".join(sorted(patterns)) or [],
        "target_parameters": stacks,
        "rank_pattern": dict.fromkeys(doubled, 2 * arguments.lora_rank),
        "alpha_pattern": dict.fromkeys(doubled, 2 * _alpha(arguments)),
    }, routers


def _named_stacks(first: str, targets: list[str]) -> list[str]:
    halves = {"gate_proj", "up_proj"}
    if first == "gate_up_proj" and len(halves & {*targets}) == 1:
        raise MaingradError("lora_target_modules: the experts hold gate_proj and up_proj as one. Name both")
    names = {first: _STACKS[first], "down_proj": ("down_proj",)}
    return [stack for stack, words in names.items() if not targets or {*words} & {*targets}]


def _hidden_linear_layers(model: Any) -> list[str]:
    """The plain ones, but not the head, nor Mamba's out_proj, whose weight a fused kernel reads directly."""
    body = set(getattr(model, "base_model", model).modules())
    body -= {getattr(one, "out_proj", None) for one in body if "Mamba" in type(one).__name__}
    body -= {model.get_output_embeddings()} if hasattr(model, "get_output_embeddings") else set()
    return [
        name for name, one in model.named_modules() if type(one).forward is nn.Linear.forward and one in body
    ]


def _is_more_than_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is not nn.Linear.forward


def _trained_whole(model: Any, arguments: TrainingArguments) -> dict[str, Any]:
    """LoraConfig's settings for the modules that get a trained copy. Tied embeddings stay tied."""
    names = list(arguments.lora_modules_to_save)
    paths = [f".{path}" for path, _ in model.named_modules()]
    if absent := [name for name in names if not any(path.endswith(f".{name}") for path in paths)]:
        raise MaingradError(f"lora_modules_to_save: the model has no module {absent[0]}")
    ends = embedding_names(model) if names else []
    tied = len(ends) == 2 and model.get_input_embeddings().weight is model.get_output_embeddings().weight
    if not tied or set(names).isdisjoint(ends):
        return {"modules_to_save": names or None}
    return {"modules_to_save": list(dict.fromkeys(names + ends)), "ensure_weight_tying": True}


def _initialise_adapters(model: nn.Module) -> None:
    """PEFT moves an adapter to its layer's device, which on the meta device loses its values."""
    for name, parameter in list(model.named_parameters()):
        if ".lora_" not in name or not parameter.is_meta:
            continue
        values = torch.zeros(parameter.shape)
        if ".lora_A." in name:
            nn.init.kaiming_uniform_(values, a=math.sqrt(5))
        elif ".lora_embedding_B." in name:
            nn.init.normal_(values)
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, nn.Parameter(values))
