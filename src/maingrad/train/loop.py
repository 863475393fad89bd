"""The training loop. It never asks which layout it runs."""

import time
from collections.abc import Iterator

import torch

from maingrad.data.batches import StepBatches
from maingrad.engine import Engine
from maingrad.train.metrics import Step


def run_steps(
    engine: Engine, optimizer: torch.optim.Optimizer, batches: StepBatches, numbers: range
) -> Iterator[Step]:
    """Run the steps with these numbers, and yield after each: there the caller may log, save or stop."""
    for number in numbers:
        start = time.perf_counter()
        # Read before the step, which moves both on to the next one's.
        learning_rate, loss_scale = float(optimizer.param_groups[0]["lr"]), float(engine.loss_scale)
        result = engine.train_step(batches.take())
        yield Step(
            number=number,
            epoch=batches.order.epoch,
            loss=result.loss,
            grad_norm=result.grad_norm,
            count=result.count,
            skipped=result.skipped,
            learning_rate=learning_rate,
            loss_scale=loss_scale,
            seconds=time.perf_counter() - start,
        )
