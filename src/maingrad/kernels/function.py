"""Calls an autograd Function, whose own ``apply`` has no types."""

from typing import Any

import torch


def apply(function: Any, *arguments: Any) -> torch.Tensor:
    result: torch.Tensor = function.apply(*arguments)
    return result
