"""torch's AdamW, as few passes of the fused kernel over each bucket."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from maingrad.kernels.adamw import AdamRange, AdamSettings, adamw
from maingrad.optim.pieces import Piece
from maingrad.plan.layout import aligned
from maingrad.state.bucket import Bucket
from maingrad.state.offload import HostUpdate, OffloadPipeline

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Span(NamedTuple):
    """Neighbours in a shard that have the same settings."""

    bucket: Bucket
    settings: AdamSettings
    start: int
    stop: int


class FusedAdamW:
    """The moments are flat like the masters. ``optimizer.state`` holds views of them, under torch's keys."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, pieces: Sequence[Piece], device: torch.device
    ) -> None:
        self._optimizer, self._pieces = optimizer, pieces
        # Where a bucket is shared with another optimizer, only our stretch of it needs moments.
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
        self._staging = OffloadPipeline(device, max(offloaded)) if offloaded else None
        self.adopt_state()

    @staticmethod
    def fits(optimizer: torch.optim.Optimizer) -> bool:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return False
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return False
        return all(
            not group["amsgrad"]
            and not group["maximize"]
            and (group["decoupled_weight_decay"] or not group["weight_decay"])
            for group in optimizer.param_groups
        )

    def adopt_state(self) -> None:
        """Takes in state that was there before, or that ``load_state_dict`` or the user has put there."""
        for piece, views in zip(self._pieces, self._states, strict=True):
            state = self._optimizer.state[piece.master]
            for key, view in views.items():
                if state.get(key) is not view:
                    state[key] = view.copy_(torch.as_tensor(state.get(key, 0.0)))

    def hand_back(self) -> None:
        """Leaves the state as torch's own step expects it."""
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
            for run in self._runs(used):
                bucket, where = run.bucket, slice(run.start, run.stop)
                weight = bucket.weight_shard[where] if bucket.masters.apart else None
                self._update(run, divisor, bucket.grad_shard[where], weight)
        elif not (divisor := divisor.cpu()).isnan():
            self._staging.run(self._jobs(used, divisor, self._staging.size))

    def count(self, used: Sequence[bool]) -> None:
        self.steps += torch.tensor([used[piece.position] for piece in self._pieces], device="cpu")

    def _jobs(self, used: Sequence[bool], divisor: torch.Tensor, size: int) -> Iterator[HostUpdate]:
        for run in self._runs(used):
            for start in range(run.start, run.stop, size):
                chunk = run._replace(start=start, stop=min(start + size, run.stop))
                grad, weight = (
                    t[start : chunk.stop] for t in (run.bucket.grad_shard, run.bucket.weight_shard)
                )
                yield HostUpdate(grad, weight, partial(self._update, chunk, divisor))

    def _update(
        self, run: _Span, divisor: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor | None
    ) -> None:
        first = self._first[run.bucket]
        exp_avg, exp_avg_sq = (
            flat[run.start - first : run.stop - first] for flat in self._moments[run.bucket]
        )
        master = run.bucket.masters.held[run.start : run.stop]
        adamw(AdamRange(master, grad, exp_avg, exp_avg_sq, weight), run.settings, divisor)

    def _runs(self, used: Sequence[bool]) -> list[_Span]:
        groups = [
            tuple(map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])))
            for group in self._optimizer.param_groups
        ]
        runs: list[_Span] = []
        for piece, step in zip(self._pieces, self.steps.tolist(), strict=True):
            if used[piece.position]:
                settings = AdamSettings._make((*groups[piece.group], step + 1))
                run = _Span(piece.bucket, settings, piece.where.start, aligned(piece.where.stop))
                if runs and runs[-1][:2] == run[:2] and runs[-1].stop == run.start:
                    run = run._replace(start=runs.pop().start)
                runs.append(run)
        return runs

    def _views(self, piece: Piece, step: torch.Tensor) -> dict[str, torch.Tensor]:
        start, count = piece.where.start - self._first[piece.bucket], piece.master.numel()
        views = (flat[start : start + count].view(piece.master.shape) for flat in self._moments[piece.bucket])
        return {"step": step, **dict(zip(_MOMENTS, views, strict=True))}


def _zeros(bucket: Bucket, count: int) -> torch.Tensor:
    return bucket.grad_shard.new_zeros(count, device="cpu" if bucket.offloaded else None)
