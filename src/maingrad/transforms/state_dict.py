"""Keeps ``load_state_dict`` and ``state_dict`` correct once the weights have FP32 masters or are sharded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from maingrad.compat import LOAD_METHOD, SAVE_METHOD, own_parameters
from maingrad.errors import MaingradError
from maingrad.state.store import Store
from maingrad.transforms.wrap import Wrapper


class _Given:
    def __init__(self, value: torch.Tensor) -> None:
        self._value = value

    def read(self, name: str, index: tuple[slice, ...]) -> torch.Tensor:
        return self._value.detach()[index]


class _Load(Wrapper):
    method = LOAD_METHOD

    def __init__(self, module: nn.Module, positions: Mapping[str, int], store: Store, whole: bool) -> None:
        super().__init__(module)
        self._positions, self._store, self._whole = positions, store, whole

    def __call__(
        self, state: Mapping[str, Any], prefix: str, metadata: Mapping[str, Any], *rest: Any
    ) -> None:
        given = {
            position: state[prefix + key]
            for key, position in self._positions.items()
            if prefix + key in state
        }
        if given and not self._whole:
            raise MaingradError(
                "load_state_dict cannot reach weights that are split over the ranks: load them before the "
                "Engine is built, or use Engine(weights=...) or engine.load(folder)"
            )
        if given and metadata.get("assign_to_params_buffers"):
            raise MaingradError("load_state_dict(assign=True) would replace parameters that the Engine holds")
        for position, value in given.items():
            # The masters get full precision; the module's own load then fills the 16-bit weight.
            if isinstance(value, torch.Tensor) and value.shape == self._store.specs[position].shape:
                self._store.write(position, _Given(value))
        self.__wrapped__(state, prefix, metadata, *rest)


class _RefuseSave(Wrapper):
    method = SAVE_METHOD

    def __call__(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        raise MaingradError(
            f"state_dict() cannot give {prefix.rstrip('.') or 'the model'}, whose weights are split over the "
            "ranks: use engine.full_parameters() or engine.export(folder)"
        )


def guard_state_dict(model: nn.Module, store: Store) -> None:
    positions = {id(parameter): position for position, parameter in enumerate(store.parameters)}
    whole = {
        position
        for position, (bucket, slot) in store.homes.items()
        if not bucket.layout.transient and not slot.spec.boxes
    }
    for module in model.modules():
        own = {
            key: positions[id(value)]
            for key, value in own_parameters(module).items()
            if id(value) in positions
        }
        if own:
            # Refusing everywhere keeps a refused load from being half done.
            _Load(module, own, store, len(whole) == len(positions))
            if not whole.issuperset(own.values()):
                _RefuseSave(module)
