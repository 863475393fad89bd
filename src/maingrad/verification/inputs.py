"""The model and the batches that are verified."""

import torch
from torch import nn

from maingrad.errors import MaingradError
from maingrad.hf.model_info import config_of, copy_of, turn_off_dropout
from maingrad.loading.open import open_weights
from maingrad.options import AnyPath

_LENGTH = 64


def without_dropout(model: nn.Module) -> tuple[nn.Module, bool]:
    """A copy in training mode, with a config of its own, and whether it had any dropout."""
    model = copy_of(model).train()
    return model, turn_off_dropout(model)


def materialize(model: nn.Module, weights: AnyPath | None, seed: int, device: torch.device) -> None:
    """Loads or initialises the parameters whole, in FP32, on the device. Buffers keep their dtype."""
    stored = weights is not None or any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    source = open_weights(model, weights, seed) if stored else None
    values = {}
    for name, parameter in model.named_parameters():
        index = tuple(slice(0, size) for size in parameter.shape)
        value = parameter.detach() if source is None else source.read(name, index)
        values[id(parameter)] = nn.Parameter(value.to(torch.float32, copy=True), parameter.requires_grad)
    for module in model.modules():
        for key, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, key, values[id(parameter)])
    model.to(device)


def random_steps(
    model: nn.Module, steps: int, micro_batches: int, seed: int, *, rows: int = 2, length: int | None = None
) -> list[list[dict[str, torch.Tensor]]]:
    """Random tokens, in micro-batches that differ in their length and in their number of targets."""
    config = config_of(model)
    vocabulary = getattr(config, "vocab_size", None)
    if not isinstance(vocabulary, int):
        raise MaingradError(
            f"verify makes up batches only for a model with config.vocab_size, which {type(model).__name__} "
            "lacks: pass batches=[[micro_batch, ...], ...], a list for each step"
        )
    longest = length or min(_LENGTH, getattr(config, "max_position_embeddings", None) or _LENGTH)
    generator = torch.Generator().manual_seed(seed)

    def draw(index: int) -> dict[str, torch.Tensor]:
        shorter = int(torch.randint(max(longest // 2, 1), (), generator=generator)) if index else 0
        ids = torch.randint(vocabulary, (rows, longest - shorter), generator=generator)
        ignored = torch.rand(ids.shape, generator=generator) < 0.2
        ignored[:, -1] = False
        return {"input_ids": ids, "labels": ids.masked_fill(ignored, -100)}

    return [[draw(index) for index in range(micro_batches)] for _ in range(steps)]


def usual_micro_batches(replicas: int, stages: int) -> int:
    """Enough to accumulate and to fill a pipeline, and one more, so that the replicas' shares differ."""
    return replicas * max(2, stages) + 1
