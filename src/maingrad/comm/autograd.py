"""Collectives on activations, and the gradients that go with them.

A tensor that every rank holds has either a *whole* gradient, the same on each, or a *partial* one, which is
right only once the ranks add theirs. `partial` says which, wherever that matters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from maingrad.comm.group import Group
from maingrad.comm.opaque import ordered, reference

Pending = Callable[[], torch.Tensor]
"""A collective that has started. Calling it waits, and gives the result."""

Route = tuple[Group | torch.Tensor, int, Sequence[int], int]
"""The fields of a `Cut`, as compiled code can pass them on."""

ROUTE = "Tensor group, int dim, SymInt[] sizes, SymInt length"
"""The same in an op's schema."""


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

    def route(self) -> Route:
        return reference(self.group), self.dim, self.sizes, self.length

    def split(self, whole: torch.Tensor, *, partial: bool) -> torch.Tensor:
        """This rank's part."""
        if self.group.size == 1:
            return whole
        return _linear_map(whole, "own", "spread" if partial else "gather", self.size, self.route())

    def join(self, part: torch.Tensor, *, partial: bool) -> torch.Tensor:
        """All ranks' parts as one tensor."""
        if self.group.size == 1:
            return part
        return _linear_map(part, "gather", "reduce" if partial else "own", self.length, self.route())

    def unpadded(self, whole: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """A view of what a rank, by default this one, has of the tensor itself."""
        rank = self.group.rank if rank is None else rank
        start = min(sum(self.sizes[:rank]), self.length)
        return whole.narrow(self.dim, start, min(self.sizes[rank], self.length - start))

    def own(self, whole: torch.Tensor) -> torch.Tensor:
        """A copy, because a view would keep the whole alive."""
        return self._fill(whole.new_empty(resized(whole.shape, self.dim, self.size)), self.unpadded(whole))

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

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        return self.start_gather(part)()

    def reduce(self, whole: torch.Tensor) -> torch.Tensor:
        return self.start_reduce(whole)()

    def spread(self, part: torch.Tensor) -> torch.Tensor:
        whole = part.new_zeros(resized(part.shape, self.dim, self.length))
        own = self.unpadded(whole)
        own.copy_(part.narrow(self.dim, 0, own.shape[self.dim]))
        return whole

    def exchange(self, sent: torch.Tensor) -> torch.Tensor:
        arrived = torch.empty_like(sent, memory_format=torch.contiguous_format)
        self.group.all_to_all(sent.contiguous(), arrived).wait()
        return arrived

    def _places(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, accumulate(self.sizes, initial=0), strict=False))

    def _fill(self, part: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        real = values.shape[self.dim]
        part.narrow(self.dim, 0, real).copy_(values)
        if real < part.shape[self.dim]:
            part.narrow(self.dim, real, part.shape[self.dim] - real).zero_()
        return part

    def _buffer(self, like: torch.Tensor) -> tuple[torch.Tensor, list[int], list[torch.Tensor]]:
        shapes = [resized(like.shape, self.dim, size) for size in self.sizes]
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
    """The sum over all ranks, which has a whole gradient. It spoils `terms`: not for compiled code."""
    result: torch.Tensor = apply(_Sum, terms, group)
    return result


class _Sum(Collective):
    @staticmethod
    def forward(ctx: Any, terms: torch.Tensor, group: Group) -> torch.Tensor:
        # Detached, because autograd would forbid changing in place an input that is handed back.
        return start_sum(group, terms.detach())()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, None]:
        return upstream, None


def all_to_all(group: Group, blocks: torch.Tensor) -> torch.Tensor:
    """Sends ``blocks[r]`` to rank r, and returns what each rank sent here."""
    return _linear_map(blocks, "exchange", "exchange", group.size, (reference(group), 0, (), 0))


def moved(route: Route, tensor: torch.Tensor, method: str, size: int) -> torch.Tensor:
    """What the `Cut`'s method makes of the tensor, with no gradient. `size` is the result's along the cut."""
    # Compiled code then fuses this copy with whatever makes the tensor.
    return _move(*route, tensor.contiguous() if method == "exchange" else tensor, method, size)


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    result = list(shape)
    result[dim] = size
    return result


@ordered(
    f"{ROUTE}, Tensor tensor, str method, SymInt size",
    "Tensor",
    lambda group, dim, sizes, length, tensor, method, size: tensor.new_empty(
        resized(tensor.shape, dim, size)
    ),
)
def _move(
    group: Group, dim: int, sizes: Sequence[int], length: int, tensor: torch.Tensor, method: str, size: int
) -> torch.Tensor:
    result: torch.Tensor = getattr(Cut(group, dim, tuple(sizes), length), method)(tensor)
    return result.contiguous()


def _linear_map(tensor: torch.Tensor, forward: str, transposed: str, size: int, route: Route) -> torch.Tensor:
    result: torch.Tensor = apply(_LinearMap, tensor, forward, transposed, size, route)
    return result


torch.compiler.allow_in_graph(_linear_map)


class _LinearMap(Collective):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, forward: str, transposed: str, size: int, route: Route
    ) -> torch.Tensor:
        ctx.route, ctx.transposed, ctx.size = route, transposed, tensor.shape[route[1]]
        return moved(route, tensor, forward, size)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return moved(ctx.route, upstream, ctx.transposed, ctx.size), None, None, None, None
