"""16-bit training with FP32 master weights and FP32 master gradients, on any parallel layout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maingrad.errors import DivergenceError, MaingradError
from maingrad.strategy import Strategy

if TYPE_CHECKING:
    from maingrad import auto
    from maingrad.engine import Engine
    from maingrad.loading.meta import empty_weights
    from maingrad.train.arguments import TrainingArguments
    from maingrad.train.attach import attach
    from maingrad.train.callbacks import Callback
    from maingrad.train.trainer import Trainer
    from maingrad.verification.run import verify

__all__ = [
    "Callback",
    "DivergenceError",
    "Engine",
    "MaingradError",
    "Strategy",
    "Trainer",
    "TrainingArguments",
    "attach",
    "auto",
    "empty_weights",
    "verify",
]


def __getattr__(name: str) -> Any:
    # These import torch, which takes seconds that `maingrad --help` should not pay.
    if name == "auto":
        return import_module("maingrad.auto")
    home = {
        "Callback": "maingrad.train.callbacks",
        "Trainer": "maingrad.train.trainer",
        "TrainingArguments": "maingrad.train.arguments",
        "Engine": "maingrad.engine",
        "attach": "maingrad.train.attach",
        "empty_weights": "maingrad.loading.meta",
        "verify": "maingrad.verification.run",
    }.get(name)
    if home is None:
        raise AttributeError(f"module 'maingrad' has no attribute {name!r}")
    return getattr(import_module(home), name)
