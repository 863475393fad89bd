"""The seam: an Accelerator and an optimizer that call the engine."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.optimizer import AcceleratedOptimizer

from maingrad.engine import Engine
from maingrad.errors import MaingradError
from maingrad.train.attach.replicas import ReplicaView
from maingrad.transforms.wrap import Overlay


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """The trainer's loss is a replica's share of a mean over replicas, so each counts once in a step."""

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, device_placement=False)
        self.engine, self._counted, self._skipped = engine, False, False
        self._norm = torch.full((), torch.nan, device="cpu")

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        self.engine.backward(loss, int(not self._counted), last=last)
        self._counted = True

    def clip(self, max_norm: float) -> torch.Tensor:
        """The engine clips within its step, which then fills in the norm that this returns."""
        self.engine._stepper.max_grad_norm = max_norm
        self._norm = torch.full((), torch.nan, device="cpu")
        return self._norm

    def step(self, closure: Any = None) -> None:
        if closure is not None or not self._counted:
            raise MaingradError(
                "under attach, each step needs trainer.accelerator.backward(loss), and takes no closure"
            )
        result = self.engine.step()
        self._counted, self._skipped = False, result.skipped
        self._norm.fill_(result.grad_norm)

    @property
    def step_was_skipped(self) -> bool:
        return self._skipped


class EngineAccelerator(Accelerator):  # type: ignore[misc]
    """The class that the trainer's accelerator takes on: callbacks already hold that object."""

    view: ReplicaView
    trainer: Any
    start: Callable[[], EngineOptimizer | None]
    """Builds the engines, unless they exist."""

    @classmethod
    def take_over(cls, trainer: Any, view: ReplicaView, start: Callable[[], EngineOptimizer | None]) -> None:
        self = trainer.accelerator
        self.__class__ = cls
        self.view, self.trainer, self.start = view, trainer, start
        self.native_amp, self.scaler = False, None  # the engine casts, and scales the loss
        if view.size > 1:  # rank 0 would deal its batches out to every rank
            self.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return self.view.count

    @property
    def process_index(self) -> int:
        return self.view.index

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return bool(self.trainer.optimizer.step_was_skipped)

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        trainer, prepared = self.trainer, []
        optimizer = trainer.optimizer
        for at, one in enumerate(objects):
            if one is trainer.model:
                prepared.append(self.prepare_model(one))
            elif one is optimizer:
                prepared.append(self.start())
            else:
                placement = device_placement and device_placement[at : at + 1]
                prepared.append(super().prepare(one, device_placement=placement))
        return prepared[0] if len(prepared) == 1 else tuple(prepared)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if model is self.trainer.model:
            self.start()
            return model
        if not evaluation_mode:
            raise MaingradError(
                f"attach trains the trainer's own model, and cannot also train a {type(model).__name__}: "
                "make that a submodule of the first"
            )
        return super().prepare_model(model, device_placement, evaluation_mode)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, partial) and "rank" in seeding.keywords:
            data_loader.worker_init_fn = partial(seeding, rank=self.view.index)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def backward(self, loss: torch.Tensor, **_: Any) -> None:
        self.trainer.optimizer.backward(loss, last=self.sync_gradients)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        if norm_type != 2:
            raise MaingradError(f"the engine clips by the 2-norm, not by norm_type={norm_type}")
        optimizer: EngineOptimizer = self.trainer.optimizer
        return optimizer.clip(max_norm)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        raise MaingradError("the engine clips by the global norm, not by value: set max_grad_norm")

    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Any:
        state = Overlay(PartialState(), {"num_processes": self.view.count, "process_index": self.view.index})
        return PartialState.split_between_processes(state, inputs, apply_padding)

    def gather(self, tensor: Any) -> Any:
        return self.view.gather(tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return self.view.reduce(tensor, reduction, scale)
