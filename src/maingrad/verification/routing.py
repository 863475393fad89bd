"""Which experts a mixture of experts sends its tokens to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

Routing = list[torch.Tensor]
"""For each call of a layer's experts, the indices of each token's experts."""


def experts(model: nn.Module) -> list[nn.Module]:
    return [module for name, module in model.named_modules() if name.endswith("experts")]


@contextmanager
def record_routing(model: nn.Module, *, enabled: bool = True) -> Iterator[Routing]:
    """Hooks transformers' usual call, ``experts(states, indices, weights)``, and stays empty otherwise."""
    choices: Routing = []

    def record(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        if len(inputs) == 3 and torch.is_tensor(inputs[1]) and not inputs[1].is_floating_point():
            choices.append(inputs[1].sort().values)

    with ExitStack() as hooks:
        for module in experts(model) if enabled else ():
            hooks.enter_context(module.register_forward_pre_hook(record))
        yield choices


def rerouted(found: Routing, expected: Routing) -> int:
    """Tokens count once for each layer. Only the last try of a step that overflowed counts."""
    pairs = zip(reversed(found), reversed(expected), strict=False)
    return sum(int(ours.ne(theirs).any(-1).sum()) for ours, theirs in pairs)
