"""Checks that all ranks built the same model, and broadcasts rank 0's initial values."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from maingrad.comm.world import World
from maingrad.errors import MaingradError
from maingrad.strategy import Strategy


def facts(model: nn.Module, optimizers: Sequence[Any], strategy: Strategy, **arguments: object) -> list[str]:
    """All that must be the same on every rank, a line each."""
    lines = [f"Strategy.{key} = {value!r}" for key, value in asdict(strategy).items()]
    lines += [f"{key} = {value!r}" for key, value in arguments.items()]
    for name, parameter in model.named_parameters(remove_duplicate=False):
        notes = ("" if parameter.requires_grad else ", frozen") + (", on meta" if parameter.is_meta else "")
        lines.append(f"parameter {name}: {parameter.dtype} {list(parameter.shape)}{notes}")
    lines += [f"buffer {name}: {buffer.dtype} {list(buffer.shape)}" for name, buffer in model.named_buffers()]
    lines += [f"module {name or '(root)'}: {type(module).__name__}" for name, module in model.named_modules()]
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            title = f"{type(optimizer).__name__} group {number}"
            for key, value in sorted(group.items()):
                if isinstance(value, int | float | str | tuple | torch.Tensor | None):
                    lines.append(f"{title}: {key} = {value.tolist() if torch.is_tensor(value) else value}")
            # Sorted, because a group that was built from a set has another order in every process.
            lines += sorted(
                f"{title} holds {names.get(id(p))}, with state {sorted(optimizer.state.get(p, ()))}"
                for p in group["params"]
            )
    return lines


def agree(world: World, lines: list[str]) -> None:
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    if world.difference(digest) and (odd := world.difference(lines)):
        ours, theirs = next(pair for pair in zip_longest(odd.first, odd.other) if pair[0] != pair[1])
        raise MaingradError(
            f"the ranks differ: rank 0 has [{ours or 'nothing more'}] where rank {odd.rank} has "
            f"[{theirs or 'nothing more'}]. Build the same model, optimizer and Strategy on every rank"
        )


def copy_from_first(world: World, tensors: Iterable[torch.Tensor]) -> None:
    """Broadcasts from rank 0, in place, whatever device each tensor is on."""
    if world.size == 1:
        return
    everyone = world.group(world.everyone)
    for tensor in tensors:
        if not tensor.is_meta and tensor.numel():
            data = tensor.data
            sent = data.to(world.device).contiguous()
            everyone.broadcast(sent).wait()
            if sent is not data and not torch.equal(data, sent := sent.to(data.device)):
                data.copy_(sent)


def initial_tensors(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> list[torch.Tensor]:
    """Parameters, buffers and optimizer state, in an order that is the same on every rank."""
    states = [optimizer.state.get(p, {}) for p in model.parameters() for optimizer in optimizers]
    kept = [state[key] for state in states for key in sorted(state) if isinstance(state[key], torch.Tensor)]
    return [*model.parameters(), *model.buffers(), *kept]
