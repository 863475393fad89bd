"""Collectives on activations, and the gradients that go with them.

A tensor that every rank holds has either a *whole* gradient, the same on each, or a *partial* one, which is
right only once the ranks add theirs. `partial` says which, wherever that matters.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from maingrad.comm.group import Group

Pending = Callable[[], torch.Tensor]
"""A collective that has started. Calling it waits, and gives the result."""

_Map = Callable[[torch.Tensor], torch.Tensor]


def apply(function: Any, *arguments: Any) -> Any:
    """Calls an autograd Function, whose own ``apply`` has no types."""
    return function.apply(*arguments)


class Collective(torch.autograd.Function):
    """A step of the autograd graph at which the ranks' parts meet."""


@dataclass(frozen=True)
class Cut:
    """One dimension of a tensor, divided among a group. The parts may reach past `length`, with zeros."""

    group: Group
    dim: int
    sizes: tuple[int, ...]
    length: int

    @classmethod
    def evenly(cls, group: Group, dim: int, length: int) -> "Cut":
        """No rank's part is empty: models reshape with -1, which an empty tensor does not allow."""
        return cls(group, dim, (-(-length // group.size),) * group.size, length)

    @property
    def size(self) -> int:
        return self.sizes[self.group.rank]

    def split(self, whole: torch.Tensor, *, partial: bool) -> torch.Tensor:
        """This rank's part."""
        if self.group.size == 1:
            return whole
        return _linear_map(whole, self.own, self._spread if partial else self._gather)

    def join(self, part: torch.Tensor, *, partial: bool) -> torch.Tensor:
        """All ranks' parts as one tensor."""
        if self.group.size == 1:
            return part
        return _linear_map(part, self._gather, self._reduce if partial else self.own)

    def unpadded(self, whole: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """A view of what a rank, by default this one, has of the tensor itself."""
        rank = self.group.rank if rank is None else rank
        start = min(sum(self.sizes[:rank]), self.length)
        return whole.narrow(self.dim, start, min(self.sizes[rank], self.length - start))

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        """A copy, because a view would keep the whole alive."""
        return self._fill(whole.new_empty(self._shape(whole, self.size)), self.unpadded(whole))

    def start_gather(self, part: torch.Tensor) -> Pending:
        flat, bounds, parts = self._buffer(part)
        parts[self.group.rank].copy_(part)
        work = self.group.all_gather(flat, bounds)

        def result() -> torch.Tensor:
            work.wait()
            lengths = [min(size, max(self.length - at, 0)) for size, at in self._places()]
            return torch.cat(
                [p.narrow(self.dim, 0, n) for p, n in zip(parts, lengths, strict=True)], self.dim
            )

        return result

    def start_reduce(self, whole: torch.Tensor) -> Pending:
        """This rank's part of the sum over all ranks."""
        flat, bounds, parts = self._buffer(whole)
        for rank, part in enumerate(parts):
            self._fill(part, self.unpadded(whole, rank))
        work = self.group.reduce_scatter(flat, bounds)

        def result() -> torch.Tensor:
            work.wait()
            return parts[self.group.rank].clone()

        return result

    def _gather(self, part: torch.Tensor) -> torch.Tensor:
        return self.start_gather(part)()

    def _reduce(self, whole: torch.Tensor) -> torch.Tensor:
        return self.start_reduce(whole)()

    def _spread(self, part: torch.Tensor) -> torch.Tensor:
        whole = part.new_zeros(self._shape(part, self.length))
        own = self.unpadded(whole)
        own.copy_(part.narrow(self.dim, 0, own.shape[self.dim]))
        return whole

    def _places(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, accumulate(self.sizes, initial=0), strict=False))

    def _shape(self, like: torch.Tensor, size: int) -> list[int]:
        shape = list(like.shape)
        shape[self.dim] = size
        return shape

    def _fill(self, part: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        real = values.shape[self.dim]
        part.narrow(self.dim, 0, real).copy_(values)
        if real < part.shape[self.dim]:
            part.narrow(self.dim, real, part.shape[self.dim] - real).zero_()
        return part

    def _buffer(self, like: torch.Tensor) -> tuple[torch.Tensor, list[int], list[torch.Tensor]]:
        shapes = [self._shape(like, size) for size in self.sizes]
        counts = [math.prod(shape) for shape in shapes]
        flat = like.new_empty(sum(counts))
        parts = [part.view(shape) for part, shape in zip(flat.split(counts), shapes, strict=True)]
        return flat, list(accumulate(counts, initial=0)), parts


def start_sum(group: Group, terms: torch.Tensor) -> Pending:
    """The sum over all ranks, in the memory of `terms`."""
    terms = terms.contiguous()
    work = group.all_reduce(terms)

    def result() -> torch.Tensor:
        work.wait()
        return terms

    return result


def summed(group: Group, terms: torch.Tensor) -> torch.Tensor:
    """The sum over all ranks, which has a whole gradient. It spoils `terms`."""
    # Detached, because autograd would forbid changing in place an input that is handed back.
    return _linear_map(terms, lambda own: start_sum(group, own.detach())(), lambda upstream: upstream)


def all_to_all(group: Group, blocks: torch.Tensor) -> torch.Tensor:
    """Sends ``blocks[r]`` to rank r, and returns what each rank sent here."""

    def exchange(sent: torch.Tensor) -> torch.Tensor:
        arrived = torch.empty_like(sent, memory_format=torch.contiguous_format)
        group.all_to_all(sent.contiguous(), arrived).wait()
        return arrived

    return _linear_map(blocks, exchange, exchange)


def _linear_map(tensor: torch.Tensor, forward: _Map, transposed: _Map) -> torch.Tensor:
    result: torch.Tensor = apply(_LinearMap, tensor, forward, transposed)
    return result


class _LinearMap(Collective):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: _Map, transposed: _Map) -> torch.Tensor:
        ctx.transposed = transposed
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return ctx.transposed(upstream), None, None
