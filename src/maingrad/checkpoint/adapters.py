"""Exports a PEFT model from a stream of tensors: its adapters alone, or the model with them merged in."""

import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint.disk import writing
from maingrad.checkpoint.export import ADAPTER_CONFIG
from maingrad.compat import own_parameters
from maingrad.errors import MaingradError
from maingrad.hf.model_info import meta_copy
from maingrad.loading.files import INDEX, WEIGHTS
from maingrad.state.whole import Named

_WRAPPING = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save\.[^.]+)(?=\.)")
_WHOLE_MODEL = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


def check_adapter_folder(folder: Path) -> None:
    """``from_pretrained`` would take a model that is there for the adapters' base."""
    for name in _WHOLE_MODEL:
        if os.path.lexists(folder / name):
            raise MaingradError(
                f"Cannot write the adapters to {folder}: it holds a whole model ({name}), which they would "
                "be loaded on top of. Name another folder, or merge the adapters."
            )


def plain_name(name: str) -> str:
    """What a PEFT model's tensor was called before PEFT wrapped the model."""
    return _WRAPPING.sub("", name)


def unwrapped(tensors: Iterable[Named]) -> Iterator[Named]:
    """Under their plain names, without the originals that ``modules_to_save`` has replaced."""
    return ((plain_name(name), tensor) for name, tensor in tensors if ".original_module." not in name)


class Adapters:
    """Holds a meta-device copy of the model, taken before the engine changes it, for PEFT to work on."""

    def __init__(self, model: nn.Module) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer

        self.model: Any = meta_copy(model)
        modules = self.model.named_modules()
        self._layers: dict[str, Any] = {path: one for path, one in modules if isinstance(one, BaseTunerLayer)}
        self._trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def needed(self, *, grown: bool = True) -> set[str]:
        """The parameters that `write` takes. `grown` is whether the vocabulary may have grown."""
        ends = [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
        ends = [end for end in ends if end is not None]
        adapted = any(one in self._layers.values() for end in ends for one in end.modules())
        # PEFT saves the embeddings too in these two cases.
        embeddings = {id(one) for end in ends for one in end.parameters() if grown or adapted}
        prefix = getattr(self.model.base_model, "prefix", None) or "prompt_encoder"
        marks = (prefix, ".modules_to_save.", ".trainable_tokens_delta.")
        named = list(self.model.named_parameters(remove_duplicate=False))
        saved = embeddings | {id(one) for name, one in named if any(mark in name for mark in marks)}
        return self._trained | {name for name, one in self.model.named_parameters() if id(one) in saved}

    def write(
        self,
        folder: Path,
        tensors: Iterable[Named],
        buffers: Mapping[str, torch.Tensor],
        dtypes: Mapping[str, torch.dtype],
    ) -> None:
        """Writes the adapters alone, as a folder that ``PeftModel.from_pretrained`` loads."""
        check_adapter_folder(folder)
        named, wanted = list(self.model.named_parameters(remove_duplicate=False)), self.needed()
        found = {
            id(self.model.get_parameter(name)): tensor.to(dtypes[name])
            for name, tensor in tensors
            if name in wanted
        }
        state = {name: found[id(parameter)] for name, parameter in named if id(parameter) in found}
        for name, parameter in named:
            if name.startswith("prompt_encoder."):
                _assign(self.model, name, found[id(parameter)])
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".adapter.partial") as staging:
                self.model.save_pretrained(staging, state_dict=state | dict(buffers))
                # An empty model card, which must not replace a README of the user's.
                Path(staging, "README.md").unlink(missing_ok=True)
                _move_in(Path(staging), folder)

    def check_mergeable(self) -> None:
        if not self._layers:
            raise MaingradError("This kind of PEFT model has no weights to merge. Export the adapters alone.")
        uses = Counter(id(parameter) for _, parameter in self.model.named_parameters(remove_duplicate=False))
        for path, layer in self._layers.items():
            if any(uses[id(parameter)] > 1 for parameter in layer.parameters()):
                raise MaingradError(
                    f"The weight of {plain_name(path)} is tied to another, which merging its adapter would "
                    "change too. Export the adapters alone, or do not adapt that layer."
                )

    def merged(self, tensors: Iterable[Named]) -> Iterator[Named]:
        """The tensors with the adapters merged in. Merging is in FP32, one layer at a time."""
        owners = {
            f"{path}.{key}": path
            for path, layer in reversed(self._layers.items())
            for key, _ in layer.named_parameters()
        }
        missing = Counter(owners.values())
        waiting: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in tensors:
            if name not in owners:
                yield name, tensor
                continue
            path = owners[name]
            waiting.setdefault(path, {})[name.removeprefix(f"{path}.")] = tensor
            if len(waiting[path]) == missing[path]:
                layer: Any = meta_copy(self._layers[path])
                for key, value in waiting.pop(path).items():
                    _assign(layer, key, value)
                # Nested where two parameters of one module are adapted.
                while hasattr(layer, "base_layer"):
                    layer.merge()
                    layer = layer.base_layer
                yield from ((f"{path}.{key}", value.data) for key, value in layer.named_parameters())


def _move_in(staging: Path, folder: Path) -> None:
    """A named adapter has a folder of its own. Only the files that PEFT wrote are replaced."""
    for named in (folder / path.name for path in staging.iterdir() if path.is_dir()):
        free = not os.path.lexists(named) or (named.is_dir() and not any(named.iterdir()))
        if not free and not (named / ADAPTER_CONFIG).is_file():
            raise MaingradError(
                f"Cannot write the adapter {named.name} to {named}: that holds something else. "
                "Name another folder."
            )
    # The config goes first, and so marks the folder as an adapter's even if we are killed.
    for path in sorted(filter(Path.is_file, staging.rglob("*"))):
        target = folder / path.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def _assign(module: nn.Module, name: str, value: torch.Tensor) -> None:
    owner, _, leaf = name.rpartition(".")
    own_parameters(module.get_submodule(owner))[leaf] = nn.Parameter(value, requires_grad=False)
