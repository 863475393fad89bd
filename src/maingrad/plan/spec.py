"""ParamSpec: all that the reduction, the gradient norm and checkpoints need to know of a parameter."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

Span = tuple[int, int]
"""A half-open range."""
Box = tuple[Span, ...]
"""A rectangle of a tensor: one span for each dimension."""
Partition = tuple[tuple[int, ...], ...]
"""Disjoint groups of ranks."""
WeightSource = Callable[[str, tuple[slice, ...]], torch.Tensor]
"""Gives ``parameter[index]`` by name, in any floating-point dtype, so that no rank needs the whole model.

The values never depend on who asks, or when. A rank asks for one parameter's parts in a row."""


@dataclass(frozen=True, eq=False)
class RankGroups:
    """The groups of ranks that work together on a parameter. A rank that is in none does not hold it.

    Parameters can lie in one bucket only if they have the very same object.
    """

    sharing: Partition
    """The ranks that ZeRO shards one copy over: they reduce-scatter and all-gather."""
    holding: Partition
    """The ranks that hold the same shard: they all-reduce its gradient."""
    repeating: frozenset[int] = frozenset()
    """Ranks whose gradient only repeats another holder's, as for a norm's weight under tensor parallel."""
    folding: Partition = ()
    """The ranks of one stage that each compute a term of the same gradient, whatever ZeRO shards."""

    @property
    def shards(self) -> int:
        return len(self.sharing[0])


_ONE_RANK = RankGroups(((0,),), ((0,),), folding=((0,),))


@dataclass(frozen=True)
class ParamSpec:
    """One parameter of the original model. Every rank has the same spec for it."""

    name: str
    shape: tuple[int, ...]
    """The global shape, before any split."""
    dtype: torch.dtype = torch.float32
    """The dtype that the model computes with."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied parameter."""
    group: int | None = 0
    """Its parameter group, numbered through all optimizers; None if it is frozen."""
    indivisible: bool = False
    """Whether its optimizer must see it whole."""
    block: int | None = None
    """The repeated block that alone uses it, if any."""
    resident: bool = False
    """Whether its 16-bit weight stays whole even where the policy shards weights."""
    boxes: tuple[tuple[Box, ...], ...] = ()
    """Rank r's part is ``boxes[r % len(boxes)]``, concatenated along `dim`. Empty if it is not split.

    A fused q/k/v projection has three boxes for each rank.
    """
    dim: int = 0
    ep: int = 1
    """Over how many of the data-parallel ranks `boxes` split it too, along its first dimension."""
    partial: bool = False
    """Whether the tensor-parallel ranks that have the same part each compute only a term of its gradient."""
    chunks: tuple[int, ...] = (0,)
    """The pipeline chunks that use it. Chunk c lives on stage ``c % pp``."""
    ranks: RankGroups = _ONE_RANK

    @property
    def trainable(self) -> bool:
        return self.group is not None

    @property
    def tp_parts(self) -> int:
        return len({*self.boxes}) // self.ep or 1

    def boxes_of(self, rank: int) -> tuple[Box, ...]:
        return self.boxes[rank % len(self.boxes)] if self.boxes else (whole_box(self.shape),)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        shapes = [extent(box) for box in self.boxes_of(rank)]
        return tuple(
            sum(sizes) if dim == self.dim else sizes[0] for dim, sizes in enumerate(zip(*shapes, strict=True))
        )

    def local_numel(self, rank: int) -> int:
        return math.prod(self.local_shape(rank))


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Selects the box from the whole tensor, or from a tensor that holds only the box `within`."""
    corner = [start for start, _ in within] if within else [0] * len(box)
    return tuple(slice(start - at, stop - at) for (start, stop), at in zip(box, corner, strict=True))
