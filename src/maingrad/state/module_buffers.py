"""The buffers of a model's modules, which stay outside the buckets."""

import torch
from torch import nn

from maingrad.compat import non_persistent_buffers, own_buffers


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """They keep their dtype, and one that several modules share stays shared."""
    moved = {id(buffer): buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        own_buffers(module).update(
            {key: moved.get(id(buffer), buffer) for key, buffer in own_buffers(module).items()}
        )


def state_buffers(module: nn.Module, *, aliases: bool = False) -> dict[str, torch.Tensor]:
    """A module's own buffers that belong in a state dict; with `aliases`, each under all of its names."""
    own = module.named_buffers(recurse=False, remove_duplicate=not aliases)
    return {key: buffer for key, buffer in own if key not in non_persistent_buffers(module)}


def head_tables(module: nn.Module) -> list[torch.Tensor]:
    """A transformers layer's FP32 masks and decays by head, which it expects in its weights' dtype."""
    own = module.buffers(recurse=False) if type(module).__module__.startswith("transformers.") else ()
    return [buffer for buffer in own if buffer.dtype == torch.float32 and buffer.dim() > 2]


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a state dict."""
    return {
        f"{path}.{key}".lstrip("."): buffer
        for path, module in model.named_modules()
        for key, buffer in state_buffers(module).items()
    }
