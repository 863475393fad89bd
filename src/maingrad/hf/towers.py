"""The parts of a multimodal model that text never reaches: towers and projectors."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from maingrad.hf.model_info import config_of, is_transformers_model
from maingrad.plan.model import inside


def _find_towers(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """The outermost modules and parameters beside the language model and its head, by name."""
    paths = {module: path for path, module in model.named_modules()}
    core: Any = next(filter(is_transformers_model, paths), None)
    if core is None or config_of(core) is core.config or core.config.is_encoder_decoder:
        return {}
    decoder = core.get_decoder()
    head = core.get_output_embeddings() or getattr(decoder, "get_output_embeddings", lambda: None)()
    text = [paths.get(decoder), paths.get(head)]
    if None in text or not inside(paths.get(core.get_input_embeddings(), ""), str(text[0])):
        return {}

    def beside(path: str, module: nn.Module) -> Iterator[tuple[str, list[nn.Parameter]]]:
        if not any(inside(str(part), path) for part in text):
            yield path, list(module.parameters())
        elif path not in text:
            yield from ((name, [one]) for name, one in module.named_parameters(path, recurse=False))
            for name, child in module.named_children():
                yield from beside(f"{path}.{name}".lstrip("."), child)

    return {name: parameters for name, parameters in beside(paths[core], core) if parameters}


def has_towers(model: object) -> bool:
    return isinstance(model, nn.Module) and bool(_find_towers(model))


def freeze_towers(model: nn.Module) -> nn.Module:
    for parameter in chain(*_find_towers(model).values()):
        parameter.requires_grad_(False)
    return model


def frozen_towers(model: nn.Module) -> tuple[str, ...]:
    return tuple(name for name, own in _find_towers(model).items() if not any(p.requires_grad for p in own))
