"""ParamSpec: all that reduction, the norm and checkpoints need to know of a parameter."""

import math
from dataclasses import dataclass

import torch

Span = tuple[int, int]
"""A half-open range."""


@dataclass(frozen=True)
class Split:
    """How tensor parallel cuts a parameter: rank r holds the spans ``parts[r]`` of `dim`, joined in order.

    A fused q/k/v projection has three spans per rank. Ranks may hold the same part (a replicated key-value
    head); they are then neighbours, and equally many hold each part.
    """

    dim: int
    parts: tuple[tuple[Span, ...], ...]

    @property
    def copies(self) -> int:
        """How many ranks hold each part."""
        return len(self.parts) // len(set(self.parts))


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
    split: Split | None = None
    boxes: tuple[tuple[Span, ...], ...] = ()
    """In place of `split`, for a parameter on a mesh of the user's: rank r holds the rectangle boxes[r]."""
    chunks: tuple[int, ...] = (0,)
    """The pipeline chunks that use it. Chunk c lives on stage ``c % pp``."""
    sum_over: tuple[str, ...] = ("dp", "cp")
    """The mesh axes along which the ranks that hold the same elements add their gradients."""

    @property
    def trainable(self) -> bool:
        return self.group is not None

    def local_shape(self, tp_rank: int) -> tuple[int, ...]:
        if self.boxes:
            return tuple(stop - start for start, stop in self.boxes[tp_rank])
        if self.split is None:
            return self.shape
        shape = list(self.shape)
        shape[self.split.dim] = sum(stop - start for start, stop in self.split.parts[tp_rank])
        return tuple(shape)

    def local_numel(self, tp_rank: int) -> int:
        return math.prod(self.local_shape(tp_rank))
