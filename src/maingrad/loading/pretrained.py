"""A model's parameters, read slice by slice from safetensors files."""

import math
import os
import re
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_transformers_model, listed
from maingrad.loading import conversion
from maingrad.loading.conversion import Readable
from maingrad.loading.files import open_stored
from maingrad.loading.scratch import ScratchWeights

# What PEFT adds to the name of a module that it wraps.
_ADAPTER_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_COMPARED_AT_ONCE = 2**22


class PretrainedWeights:
    """A WeightSource with the values of ``from_pretrained``. Names and shapes are checked on construction.

    `seed` initialises a task head that the checkpoint lacks.
    """

    def __init__(self, model: nn.Module, name_or_path: str | os.PathLike[str], seed: int = 0) -> None:
        self._where = os.fspath(name_or_path)
        stored, config = open_stored(name_or_path)
        inner = _InnerModel(model)
        state = {
            key: value for key, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)
        }

        available: dict[str, Readable] = dict(stored)
        keys = {key: key for key in state}
        # A wrapper's own export carries the wrapper's names; any other checkpoint, those of the model inside.
        if inner.model is model or (inner.model is not None and not any(map(inner.holds, available))):
            keys = {key: inner.name(key) for key in state}
            available = conversion.from_checkpoint(inner.model, set(keys.values()), stored)

        copies: dict[int, list[Readable]] = defaultdict(list)
        for key, value in state.items():
            if keys[key] in available:
                self._check(key, value, available[keys[key]])
                copies[id(value)].append(available[keys[key]])
        self._parameters = {name: copies[id(p)][0] for name, p in model.named_parameters() if id(p) in copies}
        self._buffers = {name: copies[id(b)][0] for name, b in model.named_buffers() if id(b) in copies}

        used = set(keys.values())
        unused = [key for key in available if key not in used and not inner.may_be_unused(key)]
        missing = [name for name, _ in model.named_parameters() if name not in self._parameters]
        fresh = self._check_missing(model, inner, missing, unused, config.get("architectures") or ())
        fresh += [
            name
            for name, _ in model.named_buffers()
            if name in state and name not in self._buffers and not inner.may_be_missing(name)
        ]
        for first, *others in copies.values():
            for other in others:
                self._check_tied(first, other)
        self._rest = ScratchWeights(model, seed, missing)
        if fresh:
            message = f"{self._where} has no values for {listed(fresh)}: they start from scratch."
            warnings.warn(message, stacklevel=2)
        if unused:
            warnings.warn(f"The model does not use {listed(unused)} of {self._where}.", stacklevel=2)

    def read(self, name: str, index: tuple[slice, ...]) -> torch.Tensor:
        if name in self._parameters:
            return self._parameters[name].read(index)
        return self._rest.read(name, index)

    def dtypes(self) -> dict[str, torch.dtype]:
        """The dtype in which each parameter that the checkpoint has is stored."""
        first = {name: conversion.stored_parts(found)[0] for name, found in self._parameters.items()}
        return {name: part.dtype for name, part in first.items() if part.dtype is not None}

    def read_buffer(self, name: str) -> torch.Tensor | None:
        """The stored value of one of the model's ``named_buffers()``, if there is one."""
        return self._buffers[name].read() if name in self._buffers else None

    def _check(self, name: str, value: torch.Tensor, found: Readable) -> None:
        for part in conversion.stored_parts(found):
            if value.is_floating_point() and part.dtype is None and isinstance(value, nn.Parameter):
                raise MaingradError(
                    f"{self._where} is quantised: it stores {part.key} as {part.format}. "
                    "Train from the model's 16-bit or 32-bit weights."
                )
        if found.shape != tuple(value.shape):
            raise MaingradError(
                f"{name} has the shape {list(value.shape)} in the model but {list(found.shape)} in "
                f"{self._where}. Build the model from the checkpoint's own config."
            )

    def _check_missing(
        self,
        model: nn.Module,
        inner: "_InnerModel",
        missing: list[str],
        unused: list[str],
        architectures: Any,
    ) -> list[str]:
        """Refuses a checkpoint that lacks what it should have, and returns the parameters of a new head."""
        # Real values among meta ones were put there on purpose. In a wholly real model they are just random.
        if self._parameters and any(parameter.is_meta for parameter in model.parameters()):
            missing = [name for name in missing if model.get_parameter(name).is_meta]
        missing = [name for name in missing if not inner.may_be_missing(name)]
        if lacking := [name for name in missing if not inner.is_new_head(name, architectures)]:
            hint = f" It has {listed(unused)}, which the model does not use." if unused else ""
            raise MaingradError(f"{self._where} has no values for the model's {listed(lacking)}.{hint}")
        return missing

    def _check_tied(self, first: Readable, other: Readable) -> None:
        """from_pretrained unties weights that are stored with different values; here it is too late."""
        rows = max(1, _COMPARED_AT_ONCE // max(1, math.prod(first.shape[1:])))
        for start in range(0, first.shape[0] if first.shape else 1, rows):
            index = (slice(start, start + rows),) if first.shape else ()
            if not torch.equal(first.read(index).float(), other.read(index).float()):
                raise MaingradError(
                    f"The model ties {first.key} and {other.key}, but {self._where} has different values for "
                    "them. Build the model untied (tie_word_embeddings=False)."
                )


class _InnerModel:
    """The one Hugging Face model that a model is or wraps, if any, and the mapping of names to it."""

    def __init__(self, model: nn.Module) -> None:
        outermost: dict[str, nn.Module] = {}
        for path, module in model.named_modules():
            if is_transformers_model(module) and not path.startswith(tuple(outermost)):
                outermost[f"{path}." if path else ""] = module
        self.model: Any
        self._prefix, self.model = outermost.popitem() if len(outermost) == 1 else ("", None)
        self._keys = set(model.state_dict())

    def holds(self, key: str) -> bool:
        """Whether `key` names a tensor of the inner model as only the wrapper would."""
        return key in self._keys and key.startswith(self._prefix) and self._prefix + key not in self._keys

    def name(self, key: str) -> str:
        return _ADAPTER_WRAPPING.sub("", key.removeprefix(self._prefix))

    def may_be_unused(self, key: str) -> bool:
        return self.model is not None and conversion.may_be_unused(self.model, key)

    def may_be_missing(self, key: str) -> bool:
        return self.model is not None and conversion.may_be_missing(self.model, self.name(key))

    def is_new_head(self, key: str, architectures: Any) -> bool:
        if self.model is None:
            return False
        if not key.startswith(self._prefix):
            return True
        # A checkpoint of this same class should have the head, so its absence is an error.
        if self.model.base_model is self.model or type(self.model).__name__ in architectures:
            return False
        return not self.name(key).startswith(f"{self.model.base_model_prefix}.")
