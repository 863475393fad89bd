"""A model's parameters, read slice by slice from safetensors files."""

import math
import os
import warnings
from collections import defaultdict

import torch
from torch import nn

from maingrad.errors import MaingradError, listed
from maingrad.loading.conversion import InnerModel, Readable, from_checkpoint, stored_parts
from maingrad.loading.files import open_stored
from maingrad.loading.scratch import ScratchWeights
from maingrad.options import AnyPath

STORED_VOCABULARY = "maingrad_stored_vocabulary"
"""The attribute of a model whose embeddings have grown, with the rows that its checkpoint has."""
_READ_AT_ONCE = 2**22


class PretrainedWeights:
    """Reads the values of ``from_pretrained``. Names and shapes are checked on construction.

    `seed` initialises a task head that the checkpoint lacks.
    """

    def __init__(self, model: nn.Module, name_or_path: AnyPath, seed: int = 0) -> None:
        self._where = os.fspath(name_or_path)
        stored, config = open_stored(name_or_path)
        inner = InnerModel(model, config.get("architectures") or ())
        state = {
            key: value for key, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)
        }

        available: dict[str, Readable] = dict(stored)
        keys = {key: key for key in state}
        # A wrapper's own export carries the wrapper's names; any other checkpoint, those of the model inside.
        if inner.model is model or (inner.model is not None and not any(map(inner.holds, available))):
            keys = {key: inner.name(key) for key in state}
            available = from_checkpoint(inner.model, set(keys.values()), stored)

        self._grown_from = getattr(inner.model, STORED_VOCABULARY, None)
        self._shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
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
        fresh = self._check_missing(model, inner, missing, unused)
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
        if name not in self._parameters:
            return self._rest.read(name, index)
        found, shape = self._parameters[name], self._shapes[name]
        if found.shape == shape:
            return found.read(index)
        rows, stored = range(shape[0])[index[0] if index else slice(None)], found.shape[0]
        if rows.stop <= stored:
            return found.read(index)
        # Of whole rows, so that the mean has the same bits whichever part is asked for.
        mean = sum(found.read(part).double().sum(0) for part in _runs(found)) / stored
        new = torch.as_tensor(mean)[index[1:]].float()
        old = found.read((slice(min(rows.start, stored), stored), *index[1:])).float()
        return torch.cat([old, new.expand(len(rows) - len(old), *new.shape)])

    def dtypes(self) -> dict[str, torch.dtype]:
        """The dtype in which each parameter that the checkpoint has is stored."""
        first = {name: stored_parts(found)[0] for name, found in self._parameters.items()}
        return {name: part.dtype for name, part in first.items() if part.dtype is not None}

    def read_buffer(self, name: str) -> torch.Tensor | None:
        """The stored value of one of the model's ``named_buffers()``, if there is one."""
        return self._buffers[name].read() if name in self._buffers else None

    def _check(self, name: str, value: torch.Tensor, found: Readable) -> None:
        for part in stored_parts(found):
            if value.is_floating_point() and part.dtype is None and isinstance(value, nn.Parameter):
                raise MaingradError(
                    f"{self._where} is quantised: it stores {part.key} as {part.format}. "
                    "Train from the model's 16-bit or 32-bit weights."
                )
        grown = found.shape == (self._grown_from, *value.shape[1:]) and found.shape < tuple(value.shape)
        if found.shape != tuple(value.shape) and not grown:
            raise MaingradError(
                f"{name} has the shape {list(value.shape)} in the model but {list(found.shape)} in "
                f"{self._where}. Build the model from the checkpoint's own config."
            )

    def _check_missing(
        self, model: nn.Module, inner: InnerModel, missing: list[str], unused: list[str]
    ) -> list[str]:
        """Refuses a checkpoint that lacks what it should have, and returns the parameters of a new head."""
        # Real values among meta ones were put there on purpose. In a wholly real model they are just random.
        if self._parameters and any(parameter.is_meta for parameter in model.parameters()):
            missing = [name for name in missing if model.get_parameter(name).is_meta]
        missing = [name for name in missing if not inner.may_be_missing(name)]
        if lacking := [name for name in missing if not inner.is_new_head(name)]:
            hint = f" It has {listed(unused)}, which the model does not use." if unused else ""
            raise MaingradError(f"{self._where} has no values for the model's {listed(lacking)}.{hint}")
        return missing

    def _check_tied(self, first: Readable, other: Readable) -> None:
        """from_pretrained unties weights that are stored with different values; here it is too late."""
        for index in _runs(first):
            if not torch.equal(first.read(index).float(), other.read(index).float()):
                raise MaingradError(
                    f"The model ties {first.key} and {other.key}, but {self._where} has different values for "
                    "them. Build the model untied (tie_word_embeddings=False)."
                )


def _runs(tensor: Readable) -> list[tuple[slice, ...]]:
    """Indices that cover it, a few rows at a time."""
    rows = max(1, _READ_AT_ONCE // max(1, math.prod(tensor.shape[1:])))
    return (
        [(slice(start, start + rows),) for start in range(0, tensor.shape[0], rows)] if tensor.shape else [()]
    )
