"""Bucket: one flat buffer of parameters, with its all-gather, gradient accumulation and reduction."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from maingrad.comm.group import Group, Work
from maingrad.compat import foreach_zero
from maingrad.kernels.masters import Remainder
from maingrad.plan.layout import BucketLayout, Slot
from maingrad.plan.policy import ShardPolicy
from maingrad.plan.spec import Span
from maingrad.state.masters import Masters
from maingrad.state.offload import host_zeros, side_stream

GRAPHS_AWAIT_GATHERS = torch.version.hip is None
"""Whether a graph can wait for the latest gather itself. That takes external events, which ROCm may lack."""


@dataclass(frozen=True)
class Peers:
    """This rank's process groups for a bucket: its view of the specs' `RankGroups`."""

    sharing: Group
    """The ranks whose shards together are the bucket."""
    summing: Group
    """The ranks that hold this rank's shard, and all-reduce its gradient."""
    counts: bool = True
    """False where this rank's gradients only repeat another's. It takes theirs all the same: kernels that are
    not deterministic would otherwise let the copies of a weight drift apart."""
    folding: Group = field(default_factory=Group)
    """Under `reproducible`, the ranks whose terms of the gradient are added in rank order."""

    @property
    def holders(self) -> int:
        return self.summing.size

    @property
    def first(self) -> bool:
        """Of the holders, the first alone contributes to a result what they all have."""
        return self.summing.rank == 0


class Bucket:
    """`weight` and `grad` span the bucket; `weight_shard`, `masters` and `grad_shard` this rank's shard.

    Wherever the policy allows it, a shard is a view of the whole, and the master is the weight itself.
    """

    def __init__(
        self, layout: BucketLayout, policy: ShardPolicy, peers: Peers, device: torch.device, *, exact: bool
    ) -> None:
        """`exact` says that the compute dtype loses nothing of the initial values."""
        self.layout, self.peers = layout, peers
        self.trainable = layout.like.trainable
        self.span = layout.shard(peers.sharing.rank)
        self._own = slice(*self.span)
        length, dtype = self.span[1] - self.span[0], layout.like.dtype

        make = torch.empty if layout.transient else torch.zeros
        self.weight = make(layout.size, dtype=dtype, device=device)
        self.present = True
        """Whether `weight` has memory."""
        self._gathering = Work()
        self._gathered = torch.cuda.Event(external=GRAPHS_AWAIT_GATHERS) if device.type == "cuda" else None
        if not layout.transient:
            self.weight_shard = self.weight[self._own]
        elif policy.offload_weights:
            self.weight_shard = host_zeros(length, dtype, pinned=device.type == "cuda")
        else:
            self.weight_shard = self.weight.new_zeros(length)
        self.release()

        self.offloaded = self.trainable and policy.offload_state
        held: torch.Tensor | Remainder = self.weight_shard
        if self.offloaded or (not self.trainable and not exact):
            # A frozen weight's master is only for export and checkpoints, so it stays off the device.
            held = torch.zeros(length, dtype=torch.float32, device="cpu")
        elif self.trainable and dtype == torch.bfloat16 and policy.compact_masters:
            held = Remainder.zeros(length, device)
        elif self.trainable and dtype != torch.float32:
            held = torch.zeros(length, dtype=torch.float32, device=device)
        self.masters = Masters(self.weight_shard, held)

        self._whole_gradient = not policy.shard_gradients
        self.grad: torch.Tensor | None = None
        """The whole gradient, where the policy keeps one."""
        self.grad_shard = torch.zeros(0, dtype=torch.float32, device=device)
        self.open: torch.Tensor | None = None
        """The whole buffer of gradients whose reduction has not begun."""
        self.stale: set[int] = set()
        """By position, the slots of `open` that count as zero, but hold anything until their first write."""
        self._shard_is_stale = False
        """The same for a `grad_shard` that is no view of `grad`."""
        self._exposed: dict[int, Slot] = {}
        self.reduced = False
        """Whether any reduction has begun in this step."""
        self.sealed = False
        """Whether the step's final reduction has begun."""
        self._summing = Work()

    def allocate_gradients(self) -> None:
        if self._whole_gradient:
            self.grad = self.open = self.grad_shard.new_zeros(self.layout.size)
            self.grad_shard = self.grad[self._own]
        else:
            self.grad_shard = self.grad_shard.new_zeros(len(self.weight_shard))

    def pieces(self) -> Iterator[tuple[Slot, Span, slice]]:
        """What the shard holds of each parameter: as a range of the parameter, and a slice of the shard."""
        for slot in self.layout.slots:
            span, (start, stop) = slot.within(self.span)
            if start < stop:
                yield slot, span, slice(start, stop)

    def view(self, slot: Slot, shape: tuple[int, ...]) -> torch.Tensor:
        """A parameter's part of `weight`."""
        absent = not self.present
        self._allocate()  # a view can be made only while there is memory under it
        view = self.weight[slot.offset : slot.stop].view(shape)
        if absent:
            self.release()
        return view

    def _allocate(self) -> None:
        if not self.present:
            self.weight.untyped_storage().resize_(self.weight.nbytes)
            self.present = True

    def gather(self) -> None:
        """Starts the all-gather of `weight` from the shards."""
        self.await_weights()
        self._allocate()
        if self._gathered is None:
            self._gathering = self._start_gather()
            return
        stream = side_stream(self.weight.device)
        stream.wait_stream(torch.cuda.current_stream())  # which wrote the shard, and last had this memory
        with torch.cuda.stream(stream):
            self._start_gather().wait()
            self._gathered.record()
        self.expect_weights()

    def _start_gather(self) -> Work:
        if self.layout.transient:
            self.weight[self._own].copy_(self.weight_shard, non_blocking=True)
        return self.peers.sharing.all_gather(self.weight, self.layout.bounds)

    def expect_weights(self) -> None:
        """On a GPU, makes `await_weights` wait for the latest gather, even if it has done so before."""
        if self._gathered is not None:
            self._gathering = Work([self._gathered])

    def await_weights(self) -> None:
        self._gathering.wait()

    def release(self) -> None:
        if self.layout.transient and self.present:
            self.await_weights()
            # Tensors that autograd saved share this storage, so they are freed and come back with it.
            self.weight.untyped_storage().resize_(0)
            self.present = False

    def keep_edits(self) -> None:
        """Before a release: a forward may have changed the gathered weights in place, as clamping does."""
        if self.weight_shard.device == self.weight.device:
            self.await_weights()
            self.weight_shard.copy_(self.weight[self._own])

    def adopt_edits(self) -> None:
        """Brings the masters up to date with weights that the user's code changed."""
        if self.masters.apart:
            self.await_weights()
            self.masters.adopt_edits()

    def collector(self) -> torch.Tensor:
        """The whole FP32 buffer that gradients go into now. Some of its slots may be `stale`."""
        if self.open is None:
            self.open = self.grad_shard.new_empty(self.layout.size)
            self.stale = {slot.position for slot in self.layout.slots}
            _zero(self.open, self._padding)
        return self.open

    def overwritten(self, slots: Iterable[Slot]) -> None:
        self.stale.difference_update(slot.position for slot in slots)

    def clear_stale(self, slots: Sequence[Slot] | None = None) -> None:
        """Before gradients are read or added to: zeroes those not yet written, by default all of them."""
        if self.stale and self.open is not None:
            slots = [slot for slot in slots or self.layout.slots if slot.position in self.stale]
            _zero(self.open, [(slot.offset, slot.stop) for slot in slots])
            self.overwritten(slots)

    def clear(self, slot: Slot) -> None:
        """Zeroes one parameter's gradient so far."""
        self.grad_shard[slice(*slot.within(self.span)[1])].zero_()
        if self.open is not None:
            self.open[slot.offset : slot.stop].zero_()

    def expose(self, slot: Slot) -> None:
        """The user's code has this gradient, and may keep a view of it: from now on it is never stale."""
        self._exposed[slot.position] = slot
        self.clear_stale([slot])

    def clear_stale_shard(self) -> None:
        if self._shard_is_stale:
            self.grad_shard.zero_()
            self._shard_is_stale = False

    @cached_property
    def _padding(self) -> list[Span]:
        ends = [end for slot in self.layout.slots for end in (slot.offset, slot.stop)]
        ends = [0, *sorted(ends), self.layout.size]
        return [span for span in zip(ends[::2], ends[1::2], strict=True) if span[0] < span[1]]

    @property
    def late(self) -> bool:
        """Whether gradients came after the reduction that should have taken them."""
        return self.open is not None and self.open is not self.grad

    @property
    def scattered(self) -> bool:
        """Whether `grad` lacks some of this rank's gradients, or has been reduce-scattered."""
        return self.late or (self.sealed and self.peers.sharing.size > 1)

    @property
    def reducing_ranks(self) -> int:
        """How many ranks take part in `reduce`."""
        return self.peers.sharing.size

    def reduce(self, *, final: bool) -> Work:
        """Starts the reduce-scatter of the collected gradients. A rank that has none joins with zeros."""
        whole = self.collector()
        self.clear_stale()
        self.open = None
        scatter = self.peers.sharing.reduce_scatter(whole, self.layout.bounds)
        retire = partial(self._retire, whole, sealed=self.sealed, final=final)
        self.reduced, self.sealed = True, self.sealed or final
        return Work([scatter], retire)

    def seal(self) -> Work:
        """Starts the step's final reduction, on a rank that ran no last backward."""
        if self.open is self.grad and self.grad is not None:
            return self.reduce(final=True)
        self.reduced = self.sealed = True
        return Work([], self._start_sum)

    def _retire(self, whole: torch.Tensor, *, sealed: bool, final: bool) -> None:
        own = whole[self._own]
        if sealed:
            self.await_sum()
            self._sum(own).wait()
        if whole is not self.grad:
            (self.grad_shard.copy_ if self._shard_is_stale else self.grad_shard.add_)(own)
            self._shard_is_stale = False
        if final and not sealed:
            self._start_sum()

    def _start_sum(self) -> None:
        self.clear_stale_shard()
        if len(self.grad_shard):
            self._summing = self._sum(self.grad_shard)

    def _sum(self, gradients: torch.Tensor) -> Work:
        if not self.peers.counts:
            gradients.mul_(0)  # what is not finite stays so
        return self.peers.summing.all_reduce(gradients)

    def await_sum(self) -> None:
        self._summing.wait()

    def partial_sums(self) -> Iterator[tuple[Span, torch.Tensor]]:
        """Ranges of the bucket with gradients that, added up over the whole job, are the total so far."""
        self.clear_stale()
        self.clear_stale_shard()
        if self.peers.counts and self.open is not None:
            yield (0, self.layout.size), self.open
        if self.peers.first if self.sealed else self.peers.counts and self.grad is None:
            yield self.span, self.grad_shard

    def reset(self) -> None:
        """Readies the gradients for the next step. Only those that were exposed are cleared."""
        self.stale = set() if self.grad is None else {slot.position for slot in self.layout.slots}
        self._shard_is_stale = self.grad is None
        self.open, self.reduced, self.sealed = self.grad, False, False
        if self._exposed:
            self.clear_stale(list(self._exposed.values()))

    def carry_over(self, divisor: float | torch.Tensor) -> None:
        """Undoes `reset` for the summed shard. One holder keeps it, so that the next sum counts it once."""
        self.stale, self._shard_is_stale = set(), False
        if self.grad is not None:
            _zero(self.grad, [(0, self.span[0]), (self.span[1], self.layout.size)])
        if not self.peers.first:
            self.grad_shard.zero_()
        elif isinstance(divisor, torch.Tensor) or divisor != 1:
            self.grad_shard.div_(divisor)


def _zero(flat: torch.Tensor, spans: Sequence[Span]) -> None:
    if spans:
        foreach_zero([flat[start:stop] for start, stop in spans])
