"""Chooses where a model's initial values come from."""

from functools import cache

import torch
from torch import nn

from maingrad.compat import own_buffers
from maingrad.errors import MaingradError, listed
from maingrad.loading.pretrained import PretrainedWeights
from maingrad.loading.scratch import Initialiser, ScratchWeights
from maingrad.options import AnyPath

InitialWeights = ScratchWeights | PretrainedWeights
GIVEN_DTYPE = "given_dtype"
"""The attribute of an FP32 parameter that an earlier engine was given in another dtype."""


def open_weights(model: nn.Module, weights: AnyPath | None, seed: int) -> InitialWeights:
    """The checkpoint `weights`, or else the model's own initialisation. Also fills the model's buffers.

    The source keeps what it needs, so the model may be changed afterwards.
    """
    source = ScratchWeights(model, seed) if weights is None else PretrainedWeights(model, weights, seed)
    _fill_buffers(model, source, seed)
    return source


def given_dtypes(model: nn.Module, source: InitialWeights) -> dict[str, torch.dtype]:
    """The dtype in which each parameter's values come. Values from scratch are drawn in FP32."""
    stored = source.dtypes() if isinstance(source, PretrainedWeights) else {}
    return {
        name: stored.get(name, torch.float32 if one.is_meta else vars(one).get(GIVEN_DTYPE, one.dtype))
        for name, one in model.named_parameters()
    }


def _fill_buffers(model: nn.Module, source: InitialWeights, seed: int) -> None:
    """Loads the buffers that a pretrained source has, and initialises the other meta buffers."""
    initialiser = cache(lambda: Initialiser(model, seed))
    initial = cache(lambda path: initialiser().buffers(path))
    values: dict[int, torch.Tensor] = {}
    unknown = [
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if torch.is_tensor(value) and value.is_meta and not isinstance(value, nn.Parameter)
    ]
    for name, buffer in model.named_buffers():
        value = source.read_buffer(name) if isinstance(source, PretrainedWeights) else None
        if value is None and buffer.is_meta:
            path, _, key = name.rpartition(".")
            value = initial(path).get(key)
            if value is None:
                unknown.append(name)
        if value is not None:
            values[id(buffer)] = value.to("cpu" if buffer.is_meta else buffer.device, buffer.dtype)
    if unknown:
        raise MaingradError(
            f"The values of {listed(unknown)} were lost on the meta device. Build the model under "
            "maingrad.empty_weights(), which keeps everything but the parameters real."
        )
    for module in model.modules():
        own_buffers(module).update(
            {key: values[id(old)] for key, old in own_buffers(module).items() if id(old) in values}
        )
