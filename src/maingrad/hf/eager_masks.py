"""Spares a mixture of experts with eager attention, such as gpt-oss, the host sync of the stock mask code."""

from typing import Any

import torch
from torch import nn

from maingrad.hf.model_info import config_of
from maingrad.plan.model import ModelPlan
from maingrad.transforms.wrap import Method, Wrapper


def install_eager_masks(model: nn.Module, plan: ModelPlan, device: torch.device, cp: int) -> None:
    """Context parallel makes the masks itself."""
    if plan.experts and plan.core is not None and not plan.not_causal and device.type == "cuda" and cp == 1:
        core = model.get_submodule(plan.core)
        if config_of(core)._attn_implementation == "eager":
            Wrapper(core, _with_mask)


def _with_mask(forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Token ids alone cannot be packed. Given any mask, transformers does not read the device to find out."""
    given = {key for key, value in kwargs.items() if not isinstance(value, int | None)}
    if not args and given - {"labels"} == {"input_ids"}:
        kwargs["attention_mask"] = torch.ones_like(kwargs["input_ids"], dtype=torch.bool)
    return forward(*args, **kwargs)
