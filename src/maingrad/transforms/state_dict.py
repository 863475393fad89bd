"""Keeps ``load_state_dict`` and ``state_dict`` correct once the weights have FP32 masters or are sharded."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.compat import LOAD_METHOD, SAVE_METHOD, own_parameters
from maingrad.errors import MaingradError
from maingrad.state.store import Store
from maingrad.transforms.wrap import Method, Wrapper


def _load(
    store: Store,
    own: Mapping[str, int],
    whole: bool,
    load: Method,
    state: Any,
    prefix: str,
    metadata: Any,
    *rest: Any,
) -> None:
    """`own` has the positions of the module's parameters."""
    given = {position: state[prefix + key] for key, position in own.items() if prefix + key in state}
    if given and not whole:
        raise MaingradError(
            "load_state_dict cannot reach weights that are split over the ranks: load them before the "
            "Engine is built, or use Engine(weights=...) or engine.load(folder)"
        )
    if given and metadata.get("assign_to_params_buffers"):
        raise MaingradError("load_state_dict(assign=True) would replace parameters that the Engine holds")
    for position, value in given.items():
        # The masters get full precision; the module's own load then fills the 16-bit weight.
        if isinstance(value, torch.Tensor) and value.shape == store.specs[position].shape:
            store.write(position, value.detach().__getitem__)
    load(state, prefix, metadata, *rest)


def _refuse_save(save: Method, destination: Any, prefix: str, keep_vars: bool) -> None:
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
            Wrapper(module, partial(_load, store, own, len(whole) == len(positions)), LOAD_METHOD)
            if not whole.issuperset(own.values()):
                Wrapper(module, _refuse_save, SAVE_METHOD)
