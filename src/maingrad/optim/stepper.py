"""The end of a step: the gradient norm, the decision to skip and the update, the same on every rank."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from maingrad.errors import DivergenceError
from maingrad.kernels.exact import LIMBS, Sum, limbs_of_squares, value_of
from maingrad.kernels.norm import sum_of_squares
from maingrad.optim.loads import Loads
from maingrad.optim.results import HostCopy, StepResult, lazy_result, mean_loss
from maingrad.optim.rewind import can_rewind, rewindable
from maingrad.optim.scaler import LossScaler
from maingrad.optim.updater import Updater
from maingrad.state.store import Store


class LossSums:
    """This rank's sum of losses and of counts. Adding causes no device sync."""

    def __init__(
        self, device: torch.device, *, contributes: bool, loads: Loads | None = None, exact: bool = False
    ) -> None:
        """`contributes` is false on a rank that duplicates another's loss, as under tensor parallel."""
        self._loss, self._count = Sum(device, exact=exact), Sum(device, exact=exact)
        self.contributes, self.loads, self.empty = contributes, loads, True
        if loads is not None:
            loads.losses.exact = exact

    @property
    def loss(self) -> torch.Tensor:
        """The float64 scalar that one micro-batch's loss is added to, in place."""
        return self._loss.target()

    def add(self, loss: torch.Tensor | None, count: float | torch.Tensor) -> None:
        self.empty = False
        if loss is not None:
            self._loss.add(loss)
        self._count.add(count if isinstance(count, torch.Tensor) and not count.is_cpu else float(count))

    def clear(self) -> None:
        self._loss.clear()
        self._count.clear()
        if self.loads is not None:
            self.loads.clear()
        self.empty = True

    def over_all_ranks(self, store: Store, squares: torch.Tensor | None = None) -> torch.Tensor:
        """Loss and count in one all-reduce. A step gives its `squares`, and gets them and the loads too."""
        own = [self._loss.part(), self._count.part()]
        parts = own if self.contributes else [torch.zeros_like(part) for part in own]
        if squares is not None:
            parts += [
                squares,
                *(() if self.loads is None else (self.loads.losses.part(), self.loads.by_layer)),
            ]
        sums = torch.cat([part.reshape(-1) for part in parts])
        store.world.group(store.world.everyone).all_reduce(sums).wait()
        if not self._loss.exact:
            return sums
        count = min(len(parts), 4)  # the loads are whole numbers, and need no limbs
        return torch.cat([value_of(sums[: count * LIMBS].view(count, LIMBS)), sums[count * LIMBS :]])


@dataclass(eq=False)
class Stepper:
    store: Store
    updaters: Sequence[Updater]
    schedulers: Sequence[Any]
    scaler: LossScaler
    sums: LossSums
    max_grad_norm: float | None
    max_skipped_steps: int
    steps: int = 0
    """Steps so far, including skipped ones."""

    def __post_init__(self) -> None:
        self.divisor = torch.ones((), device=self.store.world.device)
        """What the last update divided the summed gradients by: the count, the loss scale and clipping."""
        self.before_update: Callable[[], None] = lambda: None
        """Waits for a background save that still reads the masters and the optimizer state."""
        self._non_finite = ""
        self._pending: StepResult | None = None
        for updater in self.updaters:
            updater.optimizer.register_state_dict_pre_hook(lambda _: self.settle())
            updater.optimizer.register_load_state_dict_pre_hook(lambda *_: self.settle())

    def step(self) -> StepResult:
        store = self.store
        for updater in self.updaters:
            updater.check()
        with store.world.phases("reduction"):
            store.rest()
            used = store.gradients.finish(store.world.host)
            store.weights.await_all()  # a gather that is still in flight reads the shards
            sums = self.sums.over_all_ranks(store, self._sum_of_squares())
        with store.world.phases("update"), store.kernels():
            return self._update(used, sums)

    def _update(self, used: Sequence[bool], sums: torch.Tensor) -> StepResult:
        (loss, count, squares), loads = sums[:3], self.sums.loads
        self.settle()  # this step's backward is already queued, so the wait does not idle the GPU
        norm = squares.sqrt() / (count * self.scaler.scale)
        divisor = self.divisor = self._divisor(count, norm)
        self.before_update()
        balance = [] if loads is None else loads.finish(sums[3:], divisor.isfinite(), self.store)
        reading = HostCopy(torch.stack([loss, count, norm, divisor.double(), *balance]))
        for updater in self.updaters:
            updater.launch(used, divisor)
        late = self._skip_may_be_found_late()
        if late and can_rewind(self.updaters, self.schedulers):
            with rewindable(self.updaters, self.schedulers) as rewind:
                self._complete(used, divisor)
            result = self._pending = lazy_result(partial(self._correct, reading, rewind))
        else:
            result = self._read(reading)
            if not result.skipped:
                self._complete(used, divisor)
            elif late:
                self.store.weights.publish()  # matches the all-gather of the ranks that ran ahead
            elif result.count and self.scaler.hopeless_steps and not self._non_finite:
                self._non_finite = self._find_non_finite(result.loss)
        self.steps += 1
        self.discard()
        self._stop_if_diverged()
        return result

    def _complete(self, used: Sequence[bool], divisor: torch.Tensor) -> None:
        for updater in self.updaters:
            updater.complete(used, divisor)
        self.store.weights.publish()
        for scheduler in self.schedulers:
            scheduler.step()

    def _skip_may_be_found_late(self) -> bool:
        """Whether the host may run ahead as if the step were not skipped. The same on all ranks.

        A skip that is found late must need no collective and raise nothing: perhaps only one rank reads it.
        """
        scaler = self.scaler
        return (
            self.store.world.device.type == "cuda"
            and not (scaler.growth_interval or scaler.hopeless_steps)
            and self.max_skipped_steps > 1
        )

    def _read(self, reading: HostCopy) -> StepResult:
        total, targets, grad_norm, divisor, *balance = reading.values()
        aux_loss, imbalance = balance or (0.0, 0.0)
        skipped, mean = math.isnan(divisor), mean_loss(total, targets)
        if targets:
            self.scaler.update(overflow=skipped)
        grad_norm, aux_loss = (grad_norm, aux_loss / targets) if targets else (0.0, 0.0)
        return StepResult(mean.loss, grad_norm, mean.count, skipped, aux_loss, imbalance)

    def _correct(self, reading: HostCopy, rewind: Callable[[], None]) -> StepResult:
        result = self._read(reading)
        if result.skipped:
            rewind()
        return result

    def settle(self) -> None:
        """Waits for the last step's result, if it is unread. Step counts and schedules are then exact."""
        if self._pending is not None:
            _ = self._pending.skipped
            self._pending = None

    def discard(self) -> None:
        """Forgets the gradients, losses and counts so far."""
        self.store.gradients.reset()
        self.sums.clear()

    def _sum_of_squares(self) -> torch.Tensor:
        buckets = [bucket for bucket in self.store.buckets if bucket.trainable]
        device = self.store.world.device
        if self.store.reproducible:  # all holders of a shard have the same bits
            return limbs_of_squares((bucket.grad_shard for bucket in buckets if bucket.peers.first), device)
        total = torch.zeros((), dtype=torch.float64, device=device)
        # Each of the k ranks that hold a shard counts a k-th of it, so a NaN on any of them is seen.
        for holders in sorted({bucket.peers.holders for bucket in buckets}):
            shards = [bucket.grad_shard for bucket in buckets if bucket.peers.holders == holders]
            total += sum_of_squares(shards, device) / holders
        return total

    def _divisor(self, count: torch.Tensor, norm: torch.Tensor) -> torch.Tensor:
        """Averages, unscales and clips the gradient in one division. NaN means that the step is skipped."""
        divisor = count * self.scaler.scale
        if self.max_grad_norm is not None:
            divisor = divisor * ((norm + 1e-6) / self.max_grad_norm).clamp(min=1)  # as clip_grad_norm_
        divisor = divisor.float()
        return divisor.where(norm.isfinite() & divisor.isfinite() & (divisor > 0), torch.nan)

    def _find_non_finite(self, loss: float) -> str:
        """Names the last parameter with a non-finite gradient: backward reaches it first."""
        store = self.store
        broken = [
            slot.position
            for bucket in store.buckets
            if bucket.trainable
            for slot, _, where in bucket.pieces()
            if not bucket.grad_shard[where].isfinite().all()
        ]
        last = int(store.world.host.maximum(torch.tensor([max(broken, default=-1)], device="cpu")))
        found = "the gradient norm" if last < 0 else f"the gradient of {store.specs[last].name}"
        found += "" if math.isfinite(loss) else f", with a loss of {loss}"
        return f"In step {self.steps + 1}, the first value that was not finite was {found}"

    def _stop_if_diverged(self) -> None:
        scaler = self.scaler
        if not scaler.hopeless_steps:
            self._non_finite = ""
        elif scaler.hopeless_steps >= self.max_skipped_steps:
            floor = f" at the lowest loss scale, {scaler.floor:g}" if scaler.growth_interval else ""
            raise DivergenceError(
                f"{scaler.hopeless_steps} steps in a row were skipped{floor}. {self._non_finite}. Check the "
                "data and lower the learning rate" + (", or use precision bf16" if floor else "")
            )
