"""The FP32 masters of one shard, however they are held."""

import torch

from maingrad.kernels.masters import Remainder, adopt_edits
from maingrad.plan.layout import aligned

_ALL = slice(None)


class Masters:
    """They are the weights themselves, an FP32 tensor beside them, or a `Remainder` that completes them.

    A slice of the shard starts at a multiple of the layout's alignment, as each piece of a parameter does.
    """

    def __init__(self, weights: torch.Tensor, held: torch.Tensor | Remainder) -> None:
        self._weights, self.held = weights, held

    @property
    def apart(self) -> bool:
        """Whether the weights are a rounded copy of the masters."""
        return self.held is not self._weights

    @property
    def compact(self) -> bool:
        return isinstance(self.held, Remainder)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.apart else self._weights.dtype

    def values(self, where: slice = _ALL) -> torch.Tensor:
        """A view, unless they are compact. After a change to it, call `keep`."""
        if not isinstance(self.held, Remainder):
            return self.held[where]
        padded = self._padded(where)
        return self.held[padded].join(self._weights[padded])[: len(self._weights[where])]

    def keep(self, values: torch.Tensor, where: slice = _ALL) -> None:
        """Stores the changed `values` of this slice, and rounds the weights from them."""
        if isinstance(self.held, Remainder):
            padded = self._padded(where)
            if gap := padded.stop - padded.start - len(values):
                values = torch.nn.functional.pad(values, (0, gap))
            self.held[padded].split(values, self._weights[padded])
        elif self.apart:
            self._weights[where] = values

    def adopt_edits(self, where: slice = _ALL) -> None:
        """Updates the masters from weights that the user's code changed. Compact ones need not."""
        if self.apart and not isinstance(self.held, Remainder):
            adopt_edits(self.held[where], self._weights[where].to(self.held.device))

    def store_as_fp32(self, device: torch.device | str) -> None:
        """From now on they are an FP32 tensor."""
        if self.compact or self.dtype != torch.float32:
            self.held = self.values().to(device, torch.float32)

    def _padded(self, where: slice) -> slice:
        """With the zeros that follow it, since a remainder has one byte for several weights."""
        start, stop, _ = where.indices(len(self._weights))
        return slice(start, aligned(stop))
