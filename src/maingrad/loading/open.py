"""Chooses where a model's initial values come from."""

import os

import torch
from torch import nn

from maingrad.loading.meta import fill_buffers
from maingrad.loading.pretrained import PretrainedWeights
from maingrad.loading.scratch import ScratchWeights
from maingrad.plan.weight_source import WeightSource


def open_weights(model: nn.Module, weights: str | os.PathLike[str] | None, seed: int) -> WeightSource:
    """The checkpoint `weights`, or else the model's own initialisation. Also fills the model's buffers.

    The source keeps what it needs, so the model may be changed afterwards.
    """
    source = ScratchWeights(model, seed) if weights is None else PretrainedWeights(model, weights, seed)
    fill_buffers(model, source, seed)
    return source


def given_dtypes(model: nn.Module, source: WeightSource) -> dict[str, torch.dtype]:
    """The dtype in which each parameter's values come. Values from scratch are drawn in FP32."""
    stored = source.dtypes() if isinstance(source, PretrainedWeights) else {}
    return {
        name: stored.get(name, torch.float32 if parameter.is_meta else parameter.dtype)
        for name, parameter in model.named_parameters()
    }
