"""Finds the routers of a mixture of experts, and how transformers balances them."""

import inspect
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from maingrad.hf.model_info import config_of
from maingrad.plan.model import Router

SWITCH = "output_router_logits"

# By class, since older versions declare no router for the families that have no balancing loss.
_ROUTER = re.compile(r"(?<!Hash)(?<!Density)Router$|TopKGating$|MoEV1Gate$|CDMoE$")
_ADAPTED = re.compile(r"(\.(base_layer|original_module|modules_to_save\.[^.]+))+$")
_EXPERTS = "num_experts n_routed_experts num_local_experts num_classes num_router_classes out_features"
_TOP_K = "top_k top_k_experts num_experts_per_tok moe_topk"
_BIASES = ("e_score_correction_bias", "expert_bias")


def describe_routers(model: nn.Module) -> dict[str, Router]:
    """Those of transformers' own families."""
    found = {}
    for name, module in model.named_modules():
        caller = _ADAPTED.sub("", name).rpartition(".")[0]
        kind = _stock_name(module)
        if not (_ROUTER.search(kind) or name.endswith(".router")):
            continue
        layer = model.get_submodule(caller)
        linear = isinstance(getattr(module, "base_layer", module), nn.Linear) and not kind
        if not _ROUTER.search(kind) and not (linear and _stock_name(layer) and hasattr(layer, "experts")):
            continue
        owners = module, getattr(module, "config", None), layer, *module.children(), config_of(model)
        if not (experts := _number(owners, _EXPERTS)):
            continue
        biases = (
            f"{path}.{key}".lstrip(".")
            for path, owner in (*module.named_modules(prefix=name), (caller, layer))
            for key in _BIASES
            if getattr(owner, key, None) is not None
        )
        found[name] = Router(
            experts=experts,
            top_k=_number(owners, _TOP_K) or (2 if "Top2" in kind else 1),
            scores_last=kind.startswith(("Llama4", "Doge", "Nllb", "Switch")),
            probabilities="Gemma" in kind,
            product_keys=kind.startswith("Doge"),
            bias=next(biases, None),
        )
    return found


def _stock_name(module: nn.Module) -> str:
    """Of the class of transformers that it is, or derives from."""
    stock = (kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.models."))
    return next((kind.__name__ for kind in stock), "")


def _number(owners: Sequence[object], keys: str) -> int:
    """The first owner's that has one, and its largest: a router may score more than the stacked experts."""
    values = ([getattr(owner, key, None) for key in keys.split()] for owner in owners)
    largest = (max((value for value in own if type(value) is int), default=0) for own in values)
    return next(filter(None, largest), 0)


def own_coefficient(core: Any, *, has_routers: bool) -> float:
    """The weight that the model's class gives its balancing loss, by any of the families' names for it."""
    forwards = (inspect.unwrap(vars(one)["forward"]) for one in type(core).__mro__ if "forward" in vars(one))
    adds = any("load_balancing_loss_func" in forward.__code__.co_names for forward in forwards)
    if _stock_name(core) and (core.config.is_encoder_decoder or not (adds and has_routers)):
        return 0.0
    names = ("router_aux_loss_coef", "aux_loss_coef")
    found = (getattr(owner, name, None) for owner in (core, config_of(core)) for name in names)
    return float(next((value for value in found if value is not None), 0.0))


@contextmanager
def without_router_logits(model: nn.Module) -> Iterator[None]:
    """Within the body, no config asks for them."""
    configs = (vars(module).get("config") for module in model.modules())
    asking = [config for config in configs if getattr(config, SWITCH, None) is True]
    try:
        for config in asking:
            setattr(config, SWITCH, False)
        yield
    finally:
        for config in asking:
            setattr(config, SWITCH, True)
