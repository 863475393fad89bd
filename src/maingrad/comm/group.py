"""Collectives over one group of ranks, each by the fastest route that its backend has."""

import operator
import os
import pickle
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from maingrad.comm.hops import Hop, plan_hops
from maingrad.comm.opaque import new_handle
from maingrad.compat import profiling, unprofiled

FULLY_CONNECTED = 8
"""The largest gloo group in which every rank has a socket for every other."""

_Value = TypeVar("_Value")
_Number = TypeVar("_Number", int, float)


def added(first: Mapping[_Value, _Number], second: Mapping[_Value, _Number]) -> dict[_Value, _Number]:
    """Sums by key, for a `fold`. Adding two Counters would drop the zeros, which one process keeps."""
    return {key: first.get(key, 0) + second.get(key, 0) for key in {**first, **second}}


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable within the body, unless the user has. NCCL and gloo have no other way."""
    ours = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if ours:
            del os.environ[name]


@dataclass
class Traffic:
    """Calls and payload bytes by collective. The payload is the whole buffer, not one rank's part."""

    calls: Counter[str] = field(default_factory=Counter)
    payload: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.calls[name] += 1
        self.payload[name] += tensor.nbytes


class Work:
    """A collective in flight. On CUDA, waiting orders the current stream and does not block the host."""

    def __init__(self, parts: Sequence[Any] = (), then: Callable[[], object] | None = None) -> None:
        self._parts, self._then = parts, then

    def wait(self) -> None:
        # Only the first wait acts: a second one on gloo would write the output again, or never return.
        parts, then, self._parts, self._then = self._parts, self._then, (), None
        for part in parts:
            part.wait()
        if then is not None:
            then()

    def then(self, result: Callable[[], _Value]) -> Callable[[], _Value]:
        """A function that waits, and returns `result()`."""

        def wait() -> _Value:
            self.wait()
            return result()

        return wait


class Group:
    """A process group. In a group of one rank, every collective is a no-op."""

    def __init__(
        self,
        process_group: "dist.ProcessGroup | None" = None,
        traffic: Traffic | None = None,
        *,
        host: bool = False,
    ) -> None:
        """A `host` group carries small CPU tensors, for which latency matters and bandwidth does not."""
        self._group, self._host = process_group, host
        self._traffic = traffic or Traffic()
        self.rank = dist.get_rank(process_group) if process_group else 0
        self.size = dist.get_world_size(process_group) if process_group else 1
        self._gloo = process_group is not None and dist.get_backend(process_group) == "gloo"
        self._direct = self._gloo and self.size <= FULLY_CONNECTED
        self._hops = plan_hops(self.rank, self.size)
        self.handle = new_handle(self)

    # NCCL would otherwise connect each algorithm, and allocate its buffers, at the first message of its size.
    @default_variable("NCCL_RUNTIME_CONNECT", "0")
    def connect(self, device: torch.device, *, all_to_all: bool = False) -> None:
        """Creates the communicator now, not at the first collective: NCCL blocks and allocates for that."""
        if self.size == 1 or self._direct:
            return
        self._sum(torch.zeros(1, device=device)).wait()
        if all_to_all:
            sent, arrived = torch.zeros(2, self.size, device=device)
            dist.all_to_all_single(arrived, sent, group=self._group, async_op=True).wait()

    @default_variable("NCCL_RUNTIME_CONNECT", "0")
    def connect_neighbours(self, device: torch.device, *, ring: bool = False) -> None:
        """Creates the point-to-point connections between neighbours now, in both directions."""
        links = range(self.size if ring and self.size > 2 else self.size - 1)
        # Connecting blocks both ends, so all ranks keep one order. Even links go first: two rounds in all.
        for first in (*links[::2], *links[1::2]):
            ends = first, (first + 1) % self.size
            for sender, receiver in (ends, ends[::-1]) if self.rank in ends else ():
                word = torch.zeros(1, device=device)
                sends, receives = ({receiver: word}, {}) if self.rank == sender else ({}, {sender: word})
                Work(self._post(sends, receives)).wait()

    def all_reduce(self, tensor: torch.Tensor) -> Work:
        """Sums in place."""
        return self._sum(tensor) if self._starts("all_reduce", tensor) else Work()

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> Work:
        if not self._starts("broadcast", tensor):
            return Work()
        raw = tensor.view(-1).view(torch.uint8)  # not every dtype has a collective
        return Work([dist.broadcast(raw, group=self._group, group_src=source, async_op=True)])

    def reduce_scatter(self, whole: torch.Tensor, bounds: Sequence[int]) -> Work:
        """In place on a flat tensor: this rank's part gets the sum, and the other parts are undefined.

        Part r is ``bounds[r]:bounds[r + 1]``. Pass equal parts as a `range`, which is never iterated.
        """
        if not self._starts("reduce_scatter", whole):
            return Work()
        own = whole[bounds[self.rank] : bounds[self.rank + 1]]
        # gloo's reduce-scatter is slower than its all-reduce; sends and a local sum are 2.5 times faster.
        if self._direct:
            sends = self._parts_of_peers(whole, bounds)
            arrived = {peer: torch.empty_like(own) for peer in sends}
            return Work(self._post(sends, arrived), lambda: [own.add_(part) for part in arrived.values()])
        if self._gloo:
            return self._sum(whole)
        if _even(bounds):
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return Work([scatter(own, whole, group=self._group, async_op=True)])
        parts = _owned_parts(whole, bounds)
        return Work([dist.reduce(part, group=self._group, group_dst=r, async_op=True) for r, part in parts])

    def even_part(self, count: int, rank: int | None = None) -> tuple[int, int]:
        """A rank's range, by default this one's, where `count` elements are divided evenly."""
        rank = self.rank if rank is None else rank
        return count * rank // self.size, count * (rank + 1) // self.size

    def scatter_terms(self, whole: torch.Tensor) -> tuple[Work, Iterable[torch.Tensor]]:
        """A reduce-scatter without its sum: every rank's values of this rank's `even_part`, in rank order."""
        if self.size == 1:
            return Work(), [whole]
        count, own = len(whole), whole[slice(*self.even_part(len(whole)))]
        if self._direct and self._starts("all_to_all", whole):  # its own term needs no copy
            sends = self._parts_of_peers(whole, [count * rank // self.size for rank in range(self.size + 1)])
            arrived = {peer: torch.empty_like(own) for peer in sends}
            return Work(self._post(sends, arrived)), [arrived.get(peer, own) for peer in range(self.size)]
        terms, rows = own.new_empty(self.size, len(own)), cast(Any, (None, None))
        if count % self.size:
            parts = (self.even_part(count, rank) for rank in range(self.size))
            rows = [stop - start for start, stop in parts], [len(own)] * self.size
        return self.all_to_all(whole, terms.view(-1), rows), terms

    def all_gather(self, whole: torch.Tensor, bounds: Sequence[int]) -> Work:
        """In place on a flat tensor that already holds this rank's part."""
        if not self._starts("all_gather", whole):
            return Work()
        own = whole[bounds[self.rank] : bounds[self.rank + 1]]
        if self._direct:
            # Three times faster than gloo's all-gather.
            arrived = self._parts_of_peers(whole, bounds)
            return Work(self._post(dict.fromkeys(arrived, own), arrived))
        if _even(bounds):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return Work([gather(whole, own, group=self._group, async_op=True)])
        parts = _owned_parts(whole, bounds)
        return Work([dist.broadcast(own, group=self._group, group_src=r, async_op=True) for r, own in parts])

    def send(self, tensor: torch.Tensor, peer: int) -> Work:
        self._starts("send", tensor)
        return Work(self._post({peer: tensor}, {}))

    def receive(self, tensor: torch.Tensor, peer: int) -> Work:
        return Work(self._post({}, {peer: tensor}))

    def all_to_all(self, sent: torch.Tensor, arrived: torch.Tensor, rows: Any = (None, None)) -> Work:
        """Rank r gets ``sent[r]``, and what it sends here goes into ``arrived[r]``.

        With `rows`, the parts are runs of rows: how many go to each rank, and how many come from each.
        """
        if not self._starts("all_to_all", sent):
            return Work([], lambda: arrived.copy_(sent))
        return Work([dist.all_to_all_single(arrived, sent, rows[1], rows[0], self._group, async_op=True)])

    def maximum(self, values: torch.Tensor) -> torch.Tensor:
        """The elementwise maximum of small CPU tensors."""
        self._starts("agreement", values)
        return self._fold(values, torch.maximum, self._swap)

    def fold(self, value: _Value, combine: Callable[[_Value, _Value], _Value]) -> _Value:
        """All ranks' small Python values, combined in rank order. `combine` must be associative."""
        return self._fold(value, combine, self._swap_pickled)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's small Python value, in rank order. Unlike a `fold`, it grows with the group."""
        return self.fold([value], operator.add)

    def _sum(self, tensor: torch.Tensor) -> Work:
        if not self._host:
            return Work([dist.all_reduce(tensor, group=self._group, async_op=True)])
        tensor.copy_(self._fold(tensor, torch.add, self._swap))
        return Work()

    def _fold(
        self,
        value: _Value,
        combine: Callable[[_Value, _Value], _Value],
        swap: Callable[[_Value, Hop], _Value],
    ) -> _Value:
        """An all-reduce in log2(size) hops, where gloo's ring takes 2 x size. All get the same bits."""
        for hop in self._hops:
            arrived = swap(value, hop)
            if hop.whole:
                value = arrived
            elif hop.receives:
                value = combine(value, arrived) if self.rank < hop.peer else combine(arrived, value)
        return value

    def _swap(self, sent: torch.Tensor, hop: Hop, length: int | None = None) -> torch.Tensor:
        # A copy, so that on torch's fake group, which delivers nothing, every peer agrees with this rank.
        arrived = sent.clone() if length is None else sent.clone().resize_(length)
        sends, receives = {hop.peer: sent} if hop.sends else {}, {hop.peer: arrived} if hop.receives else {}
        Work(self._post(sends, receives)).wait()
        return arrived

    def _swap_pickled(self, value: Any, hop: Hop) -> Any:
        body = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        length = int(self._swap(torch.tensor([len(body)], device="cpu"), hop))
        return pickle.loads(self._swap(body, hop, length).numpy().tobytes())

    def _starts(self, name: str, tensor: torch.Tensor) -> bool:
        if self.size == 1:
            return False
        # gloo would silently use the wrong memory.
        assert tensor.is_contiguous(), f"{name} needs a contiguous tensor"
        self._traffic.add(name, tensor)
        return True

    def _parts_of_peers(self, whole: torch.Tensor, bounds: Sequence[int]) -> dict[int, torch.Tensor]:
        return {
            peer: whole[bounds[peer] : bounds[peer + 1]] for peer in range(self.size) if peer != self.rank
        }

    def _post(self, sends: dict[int, torch.Tensor], receives: dict[int, torch.Tensor]) -> list[Any]:
        group = self._group
        with unprofiled() if self._gloo and profiling() else nullcontext():
            posted = [dist.irecv(t, group=group, group_src=peer) for peer, t in receives.items() if t.numel()]
            posted += [dist.isend(t, group=group, group_dst=peer) for peer, t in sends.items() if t.numel()]
        return posted


def _even(bounds: Sequence[int]) -> bool:
    if isinstance(bounds, range):
        return True
    # Stops at the first part that is not of the mean length, so it is quick when few ranks own a part.
    return all((stop - start) * (len(bounds) - 1) == bounds[-1] for start, stop in pairwise(bounds))


def _owned_parts(whole: torch.Tensor, bounds: Sequence[int]) -> Iterator[tuple[int, torch.Tensor]]:
    """The non-empty parts with their ranks, in a time that does not grow with the empty ones."""
    start = 0
    while start < bounds[-1]:
        after = bisect_right(bounds, start)
        yield after - 1, whole[start : bounds[after]]
        start = bounds[after]
