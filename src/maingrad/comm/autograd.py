"""Differentiable collectives on activations.

The gradient of a replicated tensor is either *whole*, the same on every rank, or *partial*, and right only
once it is summed over the ranks. Where that matters, the argument `partial` says which.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from maingrad.comm.group import Group
from maingrad.comm.opaque import in_graph, ordered

Pending = Callable[[], torch.Tensor]
"""A collective in flight. Calling it waits, and returns the result."""

Route = tuple[Group | torch.Tensor, int, Sequence[int], int]
"""The fields of a `Cut`, in a form that a graph can hold."""

ROUTE = "Tensor group, int dim, SymInt[] sizes, SymInt length"
"""The same in an op's schema."""


def apply(function: Any, *arguments: Any) -> Any:
    """Calls an autograd Function, whose own ``apply`` has no types."""
    return function.apply(*arguments)


class Collective(torch.autograd.Function):
    """Marks the autograd nodes that communicate."""


@dataclass(frozen=True)
class Cut:
    """One dimension of a tensor, sharded over a group. Shards that reach past `length` are zero-padded."""

    group: Group
    dim: int = 0
    sizes: Sequence[int] = ()
    """Of each rank's shard. Empty if the tensor is not sharded."""
    length: int = 0

    @classmethod
    def evenly(cls, group: Group, dim: int, length: int) -> "Cut":
        """No shard is empty: models reshape with -1, which an empty tensor does not allow."""
        return cls(group, dim, (-(-length // group.size),) * group.size, length)

    @property
    def size(self) -> int:
        return self.sizes[self.group.rank]

    def route(self) -> Route:
        group = self.group.handle if torch.compiler.is_compiling() else self.group
        return group, self.dim, self.sizes, self.length

    def split(self, whole: torch.Tensor, *, partial: bool) -> torch.Tensor:
        """This rank's shard."""
        if self.group.size == 1:
            return whole
        return _linear_map(whole, "own", "spread" if partial else "gather", self.size, self.route())

    def join(self, part: torch.Tensor, *, partial: bool) -> torch.Tensor:
        """All-gathers the shards."""
        if self.group.size == 1:
            return part
        return _linear_map(part, "gather", "reduce" if partial else "own", self.length, self.route())

    def replicate(self, part: torch.Tensor) -> torch.Tensor:
        """The whole tensor, for work whose gradient is partial. That is summed in FP32."""
        size = self.length if self.sizes else part.shape[self.dim]
        return _linear_map(part, "gather", "reduce_in_fp32", size, self.route())

    def sum(self, terms: torch.Tensor) -> torch.Tensor:
        """The transpose of `replicate`: this rank's shard of the sum over the ranks, or all of it."""
        size = self.size if self.sizes else terms.shape[self.dim]
        return _linear_map(terms, "reduce_in_fp32", "gather", size, self.route())

    def to_features(self, part: torch.Tensor) -> torch.Tensor:
        """An all-to-all from this rank's shard with all features, to all shards with its own features."""
        arrived = all_to_all(self.group, torch.unflatten(part, -1, (self.group.size, -1)).movedim(-2, 0))
        return (
            arrived.movedim(0, self.dim - 1).flatten(self.dim - 1, self.dim).narrow(self.dim, 0, self.length)
        )

    def from_features(self, whole: torch.Tensor) -> torch.Tensor:
        """The inverse of `to_features`. Both need even shards, and a `dim` that counts from the end."""
        if padding := sum(self.sizes) - self.length:
            whole = F.pad(whole, (0, 0) * (-self.dim - 1) + (0, padding))
        sent = torch.unflatten(whole, self.dim, (self.group.size, -1)).movedim(self.dim - 1, 0)
        return all_to_all(self.group, sent).movedim(0, -2).flatten(-2)

    def unpadded(self, whole: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """A view of a rank's shard, by default this rank's, without its padding."""
        rank = self.group.rank if rank is None else rank
        start = min(sum(self.sizes[:rank]), self.length)
        return whole.narrow(self.dim, start, min(self.sizes[rank], self.length - start))

    def own(self, whole: torch.Tensor, padding: int = 0) -> torch.Tensor:
        """A copy of this rank's shard: a view would keep the whole tensor alive."""
        part = whole.new_empty(resized(whole.shape, self.dim, self.size))
        return self._fill(part, self.unpadded(whole), padding)

    def start_gather(self, part: torch.Tensor) -> Pending:
        flat, bounds, parts = self._buffer(part)
        parts[self.group.rank].copy_(part)
        starts = accumulate(self.sizes, initial=0)
        lengths = [min(size, max(self.length - at, 0)) for size, at in zip(self.sizes, starts, strict=False)]
        unpadded = [shard.narrow(self.dim, 0, length) for shard, length in zip(parts, lengths, strict=True)]
        return self.group.all_gather(flat, bounds).then(lambda: torch.cat(unpadded, self.dim))

    def start_reduce(self, whole: torch.Tensor) -> Pending:
        """A reduce-scatter. If the tensor is not sharded, an all-reduce in place."""
        if not self.sizes:
            whole = whole.contiguous()
            return self.group.all_reduce(whole).then(lambda: whole)
        flat, bounds, parts = self._buffer(whole)
        for rank, part in enumerate(parts):
            self._fill(part, self.unpadded(whole, rank))
        return self.group.reduce_scatter(flat, bounds).then(parts[self.group.rank].clone)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        return self.start_gather(part)() if self.sizes else part.clone()

    def reduce(self, whole: torch.Tensor) -> torch.Tensor:
        return self.start_reduce(whole)()

    def reduce_in_fp32(self, whole: torch.Tensor) -> torch.Tensor:
        return self.reduce(whole.to(torch.float32, copy=not self.sizes)).to(whole.dtype)

    def spread(self, part: torch.Tensor) -> torch.Tensor:
        """This rank's shard in its place, and zeros elsewhere."""
        whole = part.new_zeros(resized(part.shape, self.dim, self.length))
        own = self.unpadded(whole)
        own.copy_(part.narrow(self.dim, 0, own.shape[self.dim]))
        return whole

    def exchange(self, sent: torch.Tensor) -> torch.Tensor:
        arrived = torch.empty_like(sent, memory_format=torch.contiguous_format)
        self.group.all_to_all(sent.contiguous(), arrived).wait()
        return arrived

    def _fill(self, part: torch.Tensor, values: torch.Tensor, padding: int = 0) -> torch.Tensor:
        real = values.shape[self.dim]
        part.narrow(self.dim, 0, real).copy_(values)
        if real < part.shape[self.dim]:
            part.narrow(self.dim, real, part.shape[self.dim] - real).fill_(padding)
        return part

    def _buffer(self, like: torch.Tensor) -> tuple[torch.Tensor, list[int], list[torch.Tensor]]:
        shapes = [resized(like.shape, self.dim, size) for size in self.sizes]
        counts = [math.prod(shape) for shape in shapes]
        flat = like.new_empty(sum(counts))
        parts = [part.view(shape) for part, shape in zip(flat.split(counts), shapes, strict=True)]
        return flat, list(accumulate(counts, initial=0)), parts


def all_to_all(group: Group, blocks: torch.Tensor) -> torch.Tensor:
    """Sends ``blocks[r]`` to rank r, and returns what each rank sent here."""
    return _linear_map(blocks, "exchange", "exchange", group.size, Cut(group).route())


def moved(route: Route, tensor: torch.Tensor, method: str, size: int) -> torch.Tensor:
    """Calls a method of `Cut` by name, without a gradient. `size` is the result's along the cut."""
    # Outside the op, the compiler can fuse this copy with the tensor's producer.
    return _move(*route, tensor.contiguous() if method == "exchange" else tensor, method, size)


def resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    result = list(shape)
    result[dim] = size
    return result


@ordered(
    f"{ROUTE}, Tensor tensor, str method, SymInt size",
    "Tensor",
    lambda _, dim, sizes, length, tensor, method, size: tensor.new_empty(resized(tensor.shape, dim, size)),
)
def _move(
    group: Group, dim: int, sizes: Sequence[int], length: int, tensor: torch.Tensor, method: str, size: int
) -> torch.Tensor:
    result: torch.Tensor = getattr(Cut(group, dim, sizes, length), method)(tensor)
    return result.contiguous()


@in_graph
def _linear_map(tensor: torch.Tensor, forward: str, transposed: str, size: int, route: Route) -> torch.Tensor:
    """`forward` and `transposed` name the methods of `Cut` for the two directions."""
    result: torch.Tensor = apply(_LinearMap, tensor, forward, transposed, size, route)
    return result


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
