"""How a micro-batch's sequence is sharded, and how the modules in a block learn of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.errors import MaingradError
from maingrad.parallel.tensor.rng import TensorRng
from maingrad.transforms.rng import seed_with
from maingrad.transforms.wrap import ByName, uncompiled

KEYWORD = "maingrad_slices"
"""`Slices` are passed to each attention as this keyword, so that a recomputed forward gets its own."""
POSITIONS = {"position_ids": -1, "cache_position": -1, "position_embeddings": -2}
"""The arguments that say where each token is, and the dimension that has the tokens."""
TILE = 1024
"""The most queries for which a mask is written out at a time."""


@dataclass(frozen=True)
class Slices:
    """How one micro-batch is sharded: by context parallel first, then again by sequence parallel."""

    context: Cut
    sequence: Cut
    streams_last: bool = False
    positions: Mapping[str, Any] = field(default_factory=dict)
    """The running block's `POSITIONS`, of the whole sequence."""
    shared: Sequence[Any] = ()
    """The running block's arguments that are not sliced, whatever their shapes."""
    seed: int = 0
    """The running block's, the same on all ranks."""

    def split(self, hidden: torch.Tensor) -> torch.Tensor:
        context, sequence = self.cuts(hidden, self.context.length)
        return sequence.split(context.split(hidden, partial=True), partial=False)

    def join(self, hidden: torch.Tensor) -> torch.Tensor:
        context, sequence = self.cuts(hidden, self.sequence.size)
        return context.join(sequence.join(hidden, partial=False), partial=True)

    def cuts(self, hidden: torch.Tensor, length: int) -> tuple[Cut, Cut]:
        """Along the tokens of this tensor, which must have `length` of them."""
        dim = -3 if self.streams_last and hidden.dim() == 4 else -2
        if hidden.dim() < 2 or hidden.shape[dim] != length:
            raise MaingradError(
                f"the hidden state has the shape {list(hidden.shape)}, where cp and sequence_parallel expect "
                f"(batch, {length}, features)"
            )
        return replace(self.context, dim=dim), replace(self.sequence, dim=dim)


class Slicer:
    """The groups and the current `Slices` of one model. A group of one rank shards nothing."""

    def __init__(
        self, context: Group, sequence: Group, rng: TensorRng, config: Any, tile: int | None
    ) -> None:
        self.context, self.sequence, self.rng, self.tile = context, sequence, rng, tile or TILE
        self._config = config
        self.paused = False
        """While the model generates with a cache, every rank runs whole sequences."""
        self.current: Slices | None = None
        """For the modules of a model that does not pass its keywords on."""

    def slices_in(self, kwargs: Mapping[str, Any], module: nn.Module) -> Slices | None:
        slices: Slices | None = kwargs.get(KEYWORD, self.current)
        if slices is None and not self.paused:
            raise MaingradError(
                f"under cp and sequence_parallel, {type(module).__name__} can run only within the model's "
                "forward. If the model checkpoints it, turn that off and use Strategy(recompute=True)"
            )
        return slices

    def is_eager(self) -> bool:
        return bool(self._config._attn_implementation == "eager")

    @uncompiled
    def reseed(self, slices: Slices, *key: object, shared: bool) -> None:
        """Gives each slice random numbers of its own, or with `shared` the same on all tp ranks."""
        if self.rng.active():
            seed_with(
                self.rng.device, slices.seed, self.context.rank, *[self.sequence.rank] * (not shared), *key
            )


class OnSlices(ByName):
    def __init__(self, module: nn.Module, slicer: Slicer) -> None:
        super().__init__(module)
        self._slicer = slicer


def with_first(change: Callable[[torch.Tensor], torch.Tensor], result: Any) -> Any:
    """A module returns its hidden state alone, or as the first of several results."""
    return (
        type(result)([change(result[0]), *result[1:]]) if isinstance(result, tuple | list) else change(result)
    )
