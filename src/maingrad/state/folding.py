"""The reduction of ``reproducible=True``: a left fold over the micro-batches, in their global order.

Each micro-batch's gradient starts from zeros. An all-to-all takes each piece of it to one rank, which adds
what arrives in rank order. That sum has no number of ranks in it, and every later sum adds only zeros to it.
"""

from collections.abc import Iterator
from functools import cached_property

import torch

from maingrad.comm.group import Work
from maingrad.kernels.exact import add_in_order
from maingrad.plan.layout import Slot
from maingrad.plan.spec import Span
from maingrad.state.bucket import Bucket


class FoldingBucket(Bucket):
    """The pieces divide the bucket evenly among all ranks that compute its gradient, whatever ZeRO shards."""

    def allocate_gradients(self) -> None:
        super().allocate_gradients()
        start, stop = self._piece
        if self._apart:
            self._folded = self.grad_shard.new_zeros(stop - start)
        else:
            self._folded = self.grad_shard[start - self.span[0] : stop - self.span[0]]

    @cached_property
    def _apart(self) -> bool:
        """Whether the piece has a buffer of its own, and goes to the shards at the step's end."""
        return self.trainable and not self.layout.folds_in_place

    @cached_property
    def _piece(self) -> Span:
        return self.peers.folding.even_part(self.layout.size)

    @property
    def reducing_ranks(self) -> int:
        return self.peers.folding.size

    def reduce(self, *, final: bool) -> Work:
        """Only `seal` ends the fold: a backward that was promised to be the last may not be."""
        whole = self.collector()
        self.clear_stale()
        self.open, self.reduced = None, True
        arriving, terms = self.peers.folding.scatter_terms(whole)

        def fold() -> None:
            if not self._apart:
                self.clear_stale_shard()  # from +0, so that an idle rank's zeros change no sign
            add_in_order(self._folded, terms)

        return Work([arriving], fold)

    def seal(self) -> Work:
        return Work([], self._move_to_shards) if self._apart else super().seal()

    def _move_to_shards(self) -> None:
        self.open, self.stale = self.grad_shard.new_zeros(self.layout.size), set()
        self.open[slice(*self._piece)] = self._folded
        super().reduce(final=True).wait()

    def partial_sums(self) -> Iterator[tuple[Span, torch.Tensor]]:
        yield from super().partial_sums()
        if self._apart and self.peers.counts and not self.sealed:
            yield self._piece, self._folded

    def clear(self, slot: Slot) -> None:
        super().clear(slot)
        self._folded[slice(*slot.within(self._piece)[1])].zero_()

    def reset(self) -> None:
        super().reset()
        if self._apart:
            self._folded.zero_()
