"""Runs one of the user's optimizers on the masters."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from maingrad.compat import HAS_STEPPED, STEP_IS_WRAPPED
from maingrad.errors import MaingradError
from maingrad.kernels.triton_support import runs_triton
from maingrad.optim.adamw import FusedAdamW
from maingrad.optim.muon import step_stacks
from maingrad.optim.pieces import point_at_masters
from maingrad.optim.threads import host_threads
from maingrad.plan.policy import check_update_on_device
from maingrad.state.store import Store


class Updater:
    """AdamW uses the fused kernel. Any other optimizer runs its own step, on gradients already unscaled."""

    def __init__(self, optimizer: torch.optim.Optimizer, store: Store) -> None:
        self.optimizer = optimizer
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.pieces = point_at_masters(optimizer, store)
        self._lengths = self._group_lengths()
        self._device, self._offloaded = store.world.device, any(p.bucket.offloaded for p in self.pieces)
        # The host's kernels round differently from a GPU's.
        self._on_host = not (
            store.reproducible and store.comms.policy.offload_state and self._device.type == "cuda"
        )
        fits = FusedAdamW.fits(optimizer)
        self._fused = (
            FusedAdamW(optimizer, self.pieces, self._device, on_host=self._on_host) if fits else None
        )
        self._threads = host_threads if self._offloaded and not store.reproducible else nullcontext
        self._own_step: Callable[[], Any] = optimizer.step
        self._replace_methods()

    @property
    def fused(self) -> FusedAdamW | None:
        """The fused AdamW, if it supports the optimizer's current settings."""
        return self._fused if FusedAdamW.fits(self.optimizer) else None

    @property
    def divides_gradients(self) -> bool:
        """Whether an update leaves the gradients divided. Triton's kernel and offload only read them."""
        return self.fused is None or not (self._offloaded or runs_triton(self._device))

    def check(self) -> None:
        if not self._on_host:  # its settings may have changed
            check_update_on_device(fused=self.fused is not None)
        if self._group_lengths() != self._lengths:
            raise MaingradError(
                "the optimizer's parameter groups changed after the Engine was built: give it all groups "
                "from the start, and set requires_grad=False afterwards on what should wait"
            )

    def launch(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        """Launches the fused update without a host sync: a NaN divisor turns the kernel into a no-op."""
        if (fused := self.fused) is not None:
            with self._threads():
                fused.update(used, divisor)

    def complete(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        """The part of the update that must not run for a skipped step."""
        if (fused := self.fused) is not None:
            fused.count_step(used)
        else:
            with self._threads():
                self._step_unfused(used, divisor)
        setattr(self.optimizer, HAS_STEPPED, True)

    def _step_unfused(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        pieces = [piece for piece in self.pieces if used[piece.position]]
        if self._fused is not None:
            self._fused.restore_torch_state()
            self._fused = None
        for piece in pieces:
            bucket, master = piece.bucket, piece.master
            bucket.masters.adopt_edits(piece.where)
            master.grad = bucket.grad_shard[piece.where].div_(divisor).to(master.device).view(master.shape)
        if type(self.optimizer) is torch.optim.Muon:
            step_stacks(self.optimizer)
        self._own_step()
        for piece in pieces:
            bucket, piece.master.grad = piece.bucket, None
            bucket.masters.keep(piece.master.view(-1), piece.where)

    def _group_lengths(self) -> list[int]:
        return [len(group["params"]) for group in self.optimizer.param_groups]

    def _replace_methods(self) -> None:
        def step(closure: Any = None) -> None:
            raise MaingradError(
                "optimizer.step() would skip the reduction, the division by the number of targets and the "
                "16-bit weights: call engine.step()"
            )

        def zero_grad(set_to_none: bool = True) -> None:
            for parameter in self._parameters:
                parameter.grad = None

        # Without this mark a scheduler that is built later would wrap the method, and one built earlier warn.
        setattr(step, STEP_IS_WRAPPED, True)
        vars(self.optimizer).update(step=step, zero_grad=zero_grad)
