"""Any Python value as a pickle without its tensors, so that those can go from device to device."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from maingrad.errors import MaingradError


def pack(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    stream = io.BytesIO()
    tensors: list[torch.Tensor] = []

    class Packer(pickle.Pickler):
        def persistent_id(self, one: Any) -> int | None:
            if not isinstance(one, torch.Tensor):
                return None
            tensors.append(one)
            return len(tensors) - 1

    try:
        Packer(stream).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise MaingradError(f"the model's output cannot be sent to the other stages: {error}") from None
    return stream.getvalue(), tensors


def unpack(note: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> torch.Tensor:
            return tensors[place]

    return Unpacker(io.BytesIO(note)).load()
