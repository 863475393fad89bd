"""Puts a transformers or TRL trainer on the engine. Its modules need accelerate, as such a trainer does."""

import sys
from typing import TYPE_CHECKING, Any

from maingrad.errors import MaingradError, check_type
from maingrad.strategy import Strategy

if TYPE_CHECKING:
    from maingrad.train.attach.attachment import Attachment


def attach(trainer: Any, strategy: Strategy | None = None) -> "Attachment":
    """Has a ``transformers.Trainer``, or one of TRL's, train, evaluate and save through an Engine.

    Every rank calls it, before ``trainer.train()``. The trainer then takes each replica for one process.
    The result's `engine` is the Engine, once training or an evaluation has begun.
    """
    check_type("strategy", strategy, Strategy | None, "a maingrad.Strategy")
    if not isinstance(trainer, getattr(sys.modules.get("transformers.trainer"), "Trainer", ())):
        kind = type(trainer)
        raise MaingradError(
            f"attach takes a transformers.Trainer or a subclass, not a {kind.__module__}.{kind.__name__}"
        )
    from maingrad.train.attach.attachment import Attachment

    return Attachment(trainer, strategy or Strategy())
