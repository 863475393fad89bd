"""Collectives over one group of ranks, each by the fastest route that its backend has."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist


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


class Group:
    """Ranks that communicate. In a group of one, every collective is already done."""

    def __init__(
        self,
        process_group: "dist.ProcessGroup | None" = None,
        traffic: Traffic | None = None,
    ) -> None:
        self._group = process_group
        self._traffic = traffic or Traffic()
        self.rank = dist.get_rank(process_group) if process_group else 0
        self.size = dist.get_world_size(process_group) if process_group else 1
        self._gloo = process_group is not None and dist.get_backend(process_group) == "gloo"

    def connect(self, device: torch.device, *, all_to_all: bool = False) -> None:
        """Makes now what the first collective would. NCCL blocks for that, and takes memory of its own."""
        if self.size > 1:
            dist.all_reduce(torch.zeros(1, device=device), group=self._group, async_op=True).wait()
        if self.size > 1 and all_to_all:
            sent, arrived = torch.zeros(2, self.size, device=device)
            dist.all_to_all_single(arrived, sent, group=self._group, async_op=True).wait()

    def connect_neighbours(self, device: torch.device, *, ring: bool = False) -> None:
        """Makes now, in both directions, the links that the first messages between neighbours would."""
        links = range(self.size if ring and self.size > 2 else self.size - 1)
        # Connecting blocks both ends, so all ranks keep one order. Even links first make it two rounds.
        for first in (*links[::2], *links[1::2]):
            ends = first, (first + 1) % self.size
            for sender, receiver in (ends, ends[::-1]) if self.rank in ends else ():
                word = torch.zeros(1, device=device)
                posted = (
                    self._post({receiver: word}, {})
                    if self.rank == sender
                    else self._post({}, {sender: word})
                )
                Work(posted).wait()

    def all_reduce(self, tensor: torch.Tensor) -> Work:
        """Sums in place."""
        if not self._starts("all_reduce", tensor):
            return Work()
        return Work([dist.all_reduce(tensor, group=self._group, async_op=True)])

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> Work:
        if not self._starts("broadcast", tensor):
            return Work()
        raw = tensor.view(-1).view(torch.uint8)  # not every dtype has a collective
        return Work([dist.broadcast(raw, group=self._group, group_src=source, async_op=True)])

    def reduce_scatter(self, whole: torch.Tensor, bounds: Sequence[int]) -> Work:
        """Leaves the sum of this rank's part of a flat tensor in its place. The other parts are spoilt."""
        if not self._starts("reduce_scatter", whole):
            return Work()
        parts = [whole[start:stop] for start, stop in pairwise(bounds)]
        own = parts[self.rank]
        if self._gloo:
            # gloo's reduce-scatter is slower than its all-reduce; sends and a local sum are 2.5 times faster.
            arrived = {peer: torch.empty_like(own) for peer in self._peers()}
            sends = {peer: parts[peer] for peer in self._peers()}
            return Work(self._post(sends, arrived), lambda: [own.add_(part) for part in arrived.values()])
        if _even(parts):
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            return Work([scatter(own, whole, group=self._group, async_op=True)])
        return self._by_owner(
            parts, lambda part, owner: dist.reduce(part, group=self._group, group_dst=owner, async_op=True)
        )

    def all_gather(self, whole: torch.Tensor, bounds: Sequence[int]) -> Work:
        """Fills the other ranks' parts of a flat tensor that holds this rank's part in its place."""
        if not self._starts("all_gather", whole):
            return Work()
        parts = [whole[start:stop] for start, stop in pairwise(bounds)]
        own = parts[self.rank]
        if self._gloo:
            # Three times faster than gloo's all-gather.
            return Work(self._post(dict.fromkeys(self._peers(), own), {p: parts[p] for p in self._peers()}))
        if _even(parts):
            gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
            return Work([gather(whole, own, group=self._group, async_op=True)])
        return self._by_owner(
            parts, lambda part, owner: dist.broadcast(part, group=self._group, group_src=owner, async_op=True)
        )

    def send(self, tensor: torch.Tensor, peer: int) -> Work:
        self._starts("send", tensor)
        return Work(self._post({peer: tensor}, {}))

    def receive(self, tensor: torch.Tensor, peer: int) -> Work:
        return Work(self._post({}, {peer: tensor}))

    def all_to_all(self, sent: torch.Tensor, arrived: torch.Tensor) -> Work:
        """Rank r gets ``sent[r]``, and what it sends here goes into ``arrived[r]``."""
        if not self._starts("all_to_all", sent):
            return Work([], lambda: arrived.copy_(sent))
        return Work([dist.all_to_all_single(arrived, sent, group=self._group, async_op=True)])

    def maximum(self, values: torch.Tensor) -> torch.Tensor:
        """The elementwise maximum of small host tensors, in log2(size) hops; gloo's ring takes 2 x size."""
        self._starts("agreement", values)
        distance = 1
        while distance < self.size:
            arrived = torch.empty_like(values)
            ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
            Work(self._post({ahead: values}, {behind: arrived})).wait()
            values = torch.maximum(values, arrived)
            distance *= 2
        return values

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's small Python value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def _starts(self, name: str, tensor: torch.Tensor) -> bool:
        if self.size == 1:
            return False
        # gloo would silently use the wrong memory.
        assert tensor.is_contiguous(), f"{name} needs a contiguous tensor"
        self._traffic.add(name, tensor)
        return True

    def _peers(self) -> list[int]:
        return [peer for peer in range(self.size) if peer != self.rank]

    def _post(self, sends: dict[int, torch.Tensor], receives: dict[int, torch.Tensor]) -> list[Any]:
        group = self._group
        with _unprofiled() if self._gloo and torch.autograd.profiler._is_profiler_enabled else nullcontext():
            posted = [dist.irecv(t, group=group, group_src=peer) for peer, t in receives.items() if t.numel()]
            posted += [dist.isend(t, group=group, group_dst=peer) for peer, t in sends.items() if t.numel()]
        return posted

    @staticmethod
    def _by_owner(parts: list[torch.Tensor], start: Callable[[torch.Tensor, int], Any]) -> Work:
        return Work([start(part, owner) for owner, part in enumerate(parts) if part.numel()])


def _even(parts: list[torch.Tensor]) -> bool:
    return len({part.numel() for part in parts}) == 1


@contextmanager
def _unprofiled() -> Iterator[None]:
    """torch's profiler corrupts its own memory over gloo messages that stay in flight, and crashes later."""
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch._C._autograd._enable_record_function(True)
