"""Recomputes blocks, or modules within them, in backward instead of keeping their activations."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from maingrad.compat import own_buffers
from maingrad.errors import MaingradError
from maingrad.plan.model import inside, matching, outermost
from maingrad.state.module_buffers import state_buffers
from maingrad.strategy import Strategy
from maingrad.transforms.rng import current_graph_rng
from maingrad.transforms.wrap import Wrapper, uncompiled


def recomputed_blocks(blocks: int, fraction: float) -> set[int]:
    """Spread evenly, so that every pipeline stage gets its share. Any fraction above 0 takes at least one."""
    count = math.ceil(round(blocks * fraction, 9))
    return {index * blocks // count for index in range(count)}


def recomputed_modules(model: nn.Module, blocks: Sequence[str], strategy: Strategy) -> list[str]:
    """The blocks that `recompute` takes, and what `recompute_modules` takes of the others."""
    chosen = {blocks[at] for at in recomputed_blocks(len(blocks), float(strategy.recompute))}
    for pattern in strategy.recompute_modules:
        names = matching(model, "recompute_modules", [pattern])
        if not (within := {name for name in names if any(inside(name, block) for block in blocks)}):
            raise MaingradError(f"recompute_modules: {pattern!r} matches no module within the model's blocks")
        chosen |= within
    return outermost([name for name, _ in model.named_modules() if name in chosen])


def check_activations(
    model: nn.Module, blocks: Sequence[str], strategy: Strategy, split: Mapping[str, Sequence[str]]
) -> None:
    """`split` has the layers that tp splits, by the module that calls them."""
    checkpointed = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if strategy.offload_activations and (checkpointed or not blocks):
        raise MaingradError(
            "offload_activations needs blocks that the model does not checkpoint itself: name them with "
            "Strategy(blocks=...), and use recompute in place of gradient_checkpointing_enable()"
        )
    for name in recomputed_modules(model, blocks, strategy) if strategy.recompute_modules else ():
        module, refusal = model.get_submodule(name), f"recompute_modules cannot run {name} again by itself"
        if type(module).forward is nn.Module.forward or getattr(module, "inplace", False):
            raise MaingradError(f"{refusal}: it has no forward, or works in place. Name the module around it")
        for caller, layers in split.items():
            if name.startswith(f"{caller}.") and any(inside(layer, name) for layer in layers):
                raise MaingradError(f"{refusal}: it is split together with the rest of {caller}. Name that")


class Recomputed(Wrapper):
    def __init__(self, module: nn.Module, *state: object) -> None:
        """The second run finds the attributes of the objects in `state` as the first did."""
        super().__init__(module)
        self._state = state

    @uncompiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # checkpoint saves, and finds the device among, only what it gets by position. Offload gives back
        # other objects, so only activations are taken from there: a mask may be known by its identity.
        tensors = {id(value): value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)}
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        order = {key: at for at, (key, tensor) in enumerate(tensors.items()) if tensor.requires_grad}
        places = {key: order[id(value)] for key, value in given.items() if id(value) in order}
        rest, count = given | places, len(args)

        def forward(*inputs: torch.Tensor) -> Any:
            values: Any = rest | {key: inputs[at] for key, at in places.items()}
            return self.__wrapped__(*[values.pop(at) for at in range(count)], **values)

        graph_rng = current_graph_rng()
        return checkpoint(
            forward if graph_rng is None else graph_rng.repeatable(forward),
            *tensors.values(),
            use_reentrant=False,
            preserve_rng_state=graph_rng is None,
            context_fn=lambda: (nullcontext(), _Snapshot(self.module, self._state)),
        )


class _Snapshot:
    """Swaps in state and copies of buffers as the forward saw them, so that no buffer is updated twice."""

    def __init__(self, module: nn.Module, state: Sequence[object]) -> None:
        self._buffers = [
            (own_buffers(owner), name, buffer.clone())
            for owner in module.modules()
            for name, buffer in state_buffers(owner, aliases=True).items()
        ]
        self._state = [(vars(one), name, value) for one in state for name, value in vars(one).items()]
        self._live: list[tuple[dict[str, Any], str, Any]] = []

    def __enter__(self) -> None:
        saved = [(table, name, value.clone()) for table, name, value in self._buffers] + self._state
        self._live = [(table, name, table[name]) for table, name, _ in saved]
        for table, name, value in saved:
            table[name] = value

    def __exit__(self, *error: object) -> None:
        for table, name, value in self._live:
            table[name] = value
