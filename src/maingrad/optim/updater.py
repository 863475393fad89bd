"""Runs one of the user's optimizers on the masters."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from maingrad.errors import MaingradError
from maingrad.optim.adamw import FusedAdamW
from maingrad.optim.pieces import point_at_masters
from maingrad.optim.threads import host_threads
from maingrad.state.store import Store


class Updater:
    """AdamW takes the fused kernel. Anything else steps itself, on gradients that are already divided."""

    def __init__(self, optimizer: torch.optim.Optimizer, store: Store) -> None:
        self.optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.pieces = point_at_masters(optimizer, store)
        self._lengths = self._group_lengths()
        self._fused = (
            FusedAdamW(optimizer, self.pieces, store.world.device) if FusedAdamW.fits(optimizer) else None
        )
        self._threads = host_threads if any(piece.bucket.offloaded for piece in self.pieces) else nullcontext
        self._own_step: Callable[[], Any] = optimizer.step
        self._take_over_methods()

    @property
    def fused(self) -> FusedAdamW | None:
        """The fused kernel, if it does what the optimizer's settings say now."""
        return self._fused if FusedAdamW.fits(self.optimizer) else None

    def check(self) -> None:
        if self._group_lengths() != self._lengths:
            raise MaingradError(
                "the optimizer's parameter groups changed after the Engine was built: give it all groups "
                "from the start, and set requires_grad=False afterwards on what should wait"
            )

    def launch(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        """Starts what needs no decision from the host: a NaN divisor makes the kernel do nothing."""
        if (fused := self.fused) is not None:
            with self._threads():
                fused.update(used, divisor)

    def complete(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        """Once the step is known not to be skipped."""
        if (fused := self.fused) is not None:
            fused.count(used)
        else:
            with self._threads():
                self._step_itself(used, divisor)
        # A scheduler warns if it is stepped and this is not set.
        self.optimizer._opt_called = True  # type: ignore[attr-defined]

    def _step_itself(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        pieces = [piece for piece in self.pieces if used[piece.position]]
        if self._fused is not None:
            self._fused.hand_back()
            self._fused = None
        for piece in pieces:
            bucket, master = piece.bucket, piece.master
            bucket.masters.adopt_edits(piece.where)
            master.grad = bucket.grad_shard[piece.where].div_(divisor).to(master.device).view(master.shape)
        self._own_step()
        for piece in pieces:
            bucket, piece.master.grad = piece.bucket, None
            bucket.masters.keep(piece.master.view(-1), piece.where)

    def _group_lengths(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]

    def _take_over_methods(self) -> None:
        def step(closure: Any = None) -> None:
            raise MaingradError(
                "optimizer.step() would skip the reduction, the division by the number of targets and the "
                "16-bit weights: call engine.step()"
            )

        def zero_grad(set_to_none: bool = True) -> None:
            for parameter in self._parameters:
                parameter.grad = None

        # Without this mark a scheduler that is built later would wrap the method, and one built earlier warn.
        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        vars(self.optimizer).update(step=step, zero_grad=zero_grad)
