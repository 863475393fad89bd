"""Expert parallel's two all-to-alls: dispatch takes tokens to their experts, and combine brings results.

A token goes once to each rank that has some of its experts, and comes back as their weighted sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import Collective, apply
from maingrad.comm.group import Group, Work
from maingrad.compat import expect_any_length
from maingrad.parallel.expert.local import FusedExperts
from maingrad.parallel.expert.routes import sorted_slots, to_rows, to_tokens
from maingrad.transforms.wrap import Wrapper, uncompiled


class Dispatch(Wrapper):
    outside_graph = True

    def __init__(self, experts: FusedExperts, group: Group) -> None:
        super().__init__(experts.module)
        self._own, self._group = experts.own, group
        self.meanwhile: Callable[[], None] = lambda: None
        """Work for the time that the tokens travel."""

    @uncompiled
    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        group, own, (count, k) = self._group, self._own, top_k_index.shape
        ranks = (top_k_index.long() // len(own)).sort().values
        targets = ranks.masked_fill(F.pad(ranks[:, 1:] == ranks[:, :-1], (1, 0)), group.size)
        sent, arriving, slots = self._counts(targets, ranks)
        order = sorted_slots(targets)[: sum(sent)]
        routing = torch.cat([top_k_weights.float(), top_k_index.float()], 1)
        dispatch = _AllToAll(group, sent, arriving)
        in_flight = dispatch.start(to_rows(hidden_states, order, k), to_rows(routing, order, k))
        try:
            self.meanwhile()
        finally:  # a recomputation may stop in there
            tokens, routing = dispatch.finish(in_flight)

        index = routing[:, k:].long() - own.start
        index = index.masked_fill(index < 0, len(own))
        weights = routing[:, :k].to(top_k_weights.dtype, copy=True)
        inputs = tokens, index, weights, sorted_slots(index)[:slots].clone()
        for tensor in inputs:
            expect_any_length(tensor)
        combine = _AllToAll(group, arriving, sent)
        (sums,) = combine.finish(combine.start(self.__wrapped__(*inputs)))
        return to_tokens(sums, order, k, count)

    def _counts(self, targets: torch.Tensor, ranks: torch.Tensor) -> tuple[list[int], list[int], int]:
        """The tokens to and from each rank, and the slots that this rank's experts get. The host waits."""
        keys = torch.stack([targets.flatten(), ranks.flatten()], 1)
        leaving = keys.new_zeros(self._group.size + 1, 2).scatter_add_(0, keys, torch.ones_like(keys))[:-1]
        arriving = torch.empty_like(leaving)
        self._group.all_to_all(leaving, arriving).wait()
        sent, _, received, slots = torch.cat([leaving, arriving], 1).t().tolist()
        return sent, received, sum(slots)


class _AllToAll:
    """Of rows, in two halves. What is computed between them overlaps it, in backward too."""

    def __init__(self, group: Group, sent: Sequence[int], arriving: Sequence[int]) -> None:
        self._group, self._rows = group, (sent, arriving)
        self._work = Work()

    def start(self, *tensors: torch.Tensor) -> Any:
        return apply(_Start, self, *tensors)

    def finish(self, in_flight: Sequence[torch.Tensor]) -> Any:
        return apply(_Finish, self, *in_flight)

    def launch(self, tensors: Sequence[torch.Tensor], *, back: bool) -> list[torch.Tensor]:
        sent, arriving = self._rows[:: -1 if back else 1]
        results = [tensor.new_empty(sum(arriving), tensor.shape[1]) for tensor in tensors]
        pairs = zip(tensors, results, strict=True)
        works = [self._group.all_to_all(one.contiguous(), result, (sent, arriving)) for one, result in pairs]
        self._work = Work(works)
        return results

    def wait(self) -> None:
        self._work.wait()


class _Start(Collective):
    @staticmethod
    def forward(ctx: Any, transfer: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.transfer = transfer
        return tuple(transfer.launch(tensors, back=False))

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.transfer.wait()
        return None, *vars(ctx.transfer).pop("gradients")


class _Finish(Collective):
    @staticmethod
    def forward(ctx: Any, transfer: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.transfer = transfer
        transfer.wait()
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # Autograd expects the shapes of what arrived, so the gradients in flight go around it.
        ctx.transfer.gradients = ctx.transfer.launch(upstream, back=True)
        return None, *upstream
