"""torch's Adam and AdamW, in as few launches of the fused kernel per bucket as possible."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from maingrad.compat import has_step_hooks
from maingrad.kernels.adamw import AdamRange, AdamSettings, adamw
from maingrad.optim.pieces import Piece
from maingrad.plan.layout import aligned
from maingrad.state.bucket import Bucket
from maingrad.state.offload import HostUpdate, OffloadPipeline

_MOMENTS = ("exp_avg", "exp_avg_sq")
_VISITING = 2**22
"""Elements of offloaded state that are on the device at once: 64 MiB in all."""


class _Span(NamedTuple):
    """Adjacent parameters of a shard that have the same hyperparameters and step count."""

    bucket: Bucket
    settings: AdamSettings
    start: int
    stop: int


class FusedAdamW:
    """The moments are flat like the masters. ``optimizer.state`` holds views of them, under torch's keys."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        pieces: Sequence[Piece],
        device: torch.device,
        *,
        on_host: bool,
    ) -> None:
        """Without `on_host`, state that is offloaded visits the device for its update."""
        self._optimizer, self._pieces = optimizer, pieces
        # Where a bucket is shared with another optimizer, only our range of it needs moments.
        self._first: dict[Bucket, int] = {}
        ends: dict[Bucket, int] = {}
        for piece in pieces:
            self._first.setdefault(piece.bucket, piece.where.start)
            ends[piece.bucket] = aligned(piece.where.stop)
        self._moments = {
            bucket: [_zeros(bucket, ends[bucket] - first) for _ in _MOMENTS]
            for bucket, first in self._first.items()
        }
        self.steps = torch.zeros(len(pieces), dtype=torch.float32, device="cpu")
        self._states = [self._views(piece, step) for piece, step in zip(pieces, self.steps, strict=True)]
        offloaded = [len(bucket.weight_shard) for bucket in self._first if bucket.offloaded]
        self._staging = OffloadPipeline(device, max(offloaded)) if offloaded and on_host else None
        self.adopt_state()

    @staticmethod
    def fits(optimizer: torch.optim.Optimizer) -> bool:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        if has_step_hooks(optimizer):
            return False
        return all(
            not group["amsgrad"]
            and not group["maximize"]
            and (group["decoupled_weight_decay"] or not group["weight_decay"])
            for group in optimizer.param_groups
        )

    def adopt_state(self) -> None:
        """Copies into the flat moments any state from before, from ``load_state_dict`` or set by the user."""
        for piece, views in zip(self._pieces, self._states, strict=True):
            state = self._optimizer.state[piece.master]
            for key, view in views.items():
                if state.get(key) is not view:
                    state[key] = view.copy_(torch.as_tensor(state.get(key, 0.0)))

    def restore_torch_state(self) -> None:
        """Converts the state to what torch's own step expects."""
        self.adopt_state()
        for piece in self._pieces:
            state, group = self._optimizer.state[piece.master], self._optimizer.param_groups[piece.group]
            if group["fused"] or group["capturable"]:
                state["step"] = state["step"].to(piece.master.device)
            if group["amsgrad"]:
                state.setdefault("max_exp_avg_sq", state["exp_avg_sq"].clone())

    def update(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        self.adopt_state()
        if self._staging is None:
            for span in self._spans(used):
                if span.bucket.offloaded:
                    self._update_on_device(span, divisor)
                    continue
                bucket, where = span.bucket, slice(span.start, span.stop)
                weight = bucket.weight_shard[where] if bucket.masters.apart else None
                self._update(span, divisor, bucket.grad_shard[where], weight)
        elif not (divisor := divisor.cpu()).isnan():
            self._staging.run(self._jobs(used, divisor, self._staging.size))

    def count_step(self, used: Sequence[bool]) -> None:
        self.steps += torch.tensor([used[piece.position] for piece in self._pieces], device="cpu")

    def _jobs(self, used: Sequence[bool], divisor: torch.Tensor, size: int) -> Iterator[HostUpdate]:
        for span in self._spans(used):
            for start in range(span.start, span.stop, size):
                chunk = span._replace(start=start, stop=min(start + size, span.stop))
                grad, weight = (
                    t[start : chunk.stop] for t in (span.bucket.grad_shard, span.bucket.weight_shard)
                )
                yield HostUpdate(grad, weight, partial(self._update, chunk, divisor))

    def _update(
        self, span: _Span, divisor: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor | None
    ) -> None:
        adamw(self._range(span, grad, weight), span.settings, divisor)

    def _update_on_device(self, span: _Span, divisor: torch.Tensor) -> None:
        bucket, where = span.bucket, slice(span.start, span.stop)
        whole = self._range(span, bucket.grad_shard[where], bucket.weight_shard[where])
        for start in range(0, span.stop - span.start, _VISITING):
            homes: Any = whole.part(start, start + _VISITING)
            visitors = AdamRange._make(home.to(divisor.device) for home in homes)
            adamw(visitors, span.settings, divisor)
            for home, visitor in zip(homes, visitors, strict=True):
                home.copy_(visitor)

    def _range(self, span: _Span, grad: torch.Tensor, weight: torch.Tensor | None) -> AdamRange:
        first = self._first[span.bucket]
        exp_avg, exp_avg_sq = (
            flat[span.start - first : span.stop - first] for flat in self._moments[span.bucket]
        )
        return AdamRange(span.bucket.masters.held[span.start : span.stop], grad, exp_avg, exp_avg_sq, weight)

    def _spans(self, used: Sequence[bool]) -> list[_Span]:
        groups = [
            tuple(map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])))
            for group in self._optimizer.param_groups
        ]
        spans: list[_Span] = []
        for piece, step in zip(self._pieces, self.steps.tolist(), strict=True):
            if used[piece.position]:
                settings = AdamSettings._make((*groups[piece.group], step + 1))
                span = _Span(piece.bucket, settings, piece.where.start, aligned(piece.where.stop))
                if spans and spans[-1][:2] == span[:2] and spans[-1].stop == span.start:
                    span = span._replace(start=spans.pop().start)
                spans.append(span)
        return spans

    def _views(self, piece: Piece, step: torch.Tensor) -> dict[str, torch.Tensor]:
        start, count = piece.where.start - self._first[piece.bucket], piece.master.numel()
        views = (flat[start : start + count].view(piece.master.shape) for flat in self._moments[piece.bucket])
        return {"step": step, **dict(zip(_MOMENTS, views, strict=True))}


def _zeros(bucket: Bucket, count: int) -> torch.Tensor:
    return bucket.grad_shard.new_zeros(count, device="cpu" if bucket.offloaded else None)
