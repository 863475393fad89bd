"""What the loop and the checkpoints know of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from maingrad.comm.group import added
from maingrad.comm.world import World
from maingrad.data import SampleOrder
from maingrad.engine import Engine
from maingrad.train.arguments import TrainingArguments
from maingrad.train.callbacks import Callback, Control, TrainerState
from maingrad.train.losses import TaskLoss
from maingrad.train.metrics import Meter, Step
from maingrad.train.watch import Watch

T = TypeVar("T")


class CallbackHost(Protocol):
    """The object that callbacks receive, and the attributes through which they talk to the loop."""

    callbacks: list[Callback]
    control: Control
    last_step: Step | None
    tokenizer: Any


@dataclass(frozen=True)
class RunState:
    args: TrainingArguments
    progress: TrainerState
    order: SampleOrder
    micro_batch: int
    engine: Engine
    world: World
    watch: Watch
    host: CallbackHost
    loss: TaskLoss
    frozen_digest: Callable[[], dict[str, str]]
    """Of the reference or teacher. Collective on first use."""
    meter: Meter = field(default_factory=Meter)

    def gather_scores(self) -> None:
        """Adds the objective's metrics of the latest steps to the meter. Collective."""
        if self.args.ranks_answers:
            self.meter.scores = added(self.meter.scores, self.world.host.fold(self.loss.take(), added))

    def notify(self, event: str, *details: Any) -> None:
        for callback in self.host.callbacks:
            getattr(callback, event)(self.host, *details)


def on_main(world: World, action: Callable[[], T]) -> T:
    """Runs `action` on rank 0. Every rank gets its result, or raises its MaingradError."""
    with world.together():
        own = action() if world.rank == 0 else None
    result: T = world.first(own)
    return result
