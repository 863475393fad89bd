"""Undoes the host's step counting and scheduling for a step that the GPU turns out to have skipped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from maingrad.compat import INNER_SCHEDULERS
from maingrad.optim.updater import Updater


def can_rewind(updaters: Sequence[Updater], schedulers: Sequence[Any]) -> bool:
    """The fused update skips by itself, and torch's schedulers only ever rebind plain attributes."""
    stock = all(type(one).__module__ == "torch.optim.lr_scheduler" for one in _nested(schedulers))
    in_place = any(torch.is_tensor(group["lr"]) for group in _groups(updaters))
    return stock and not in_place and all(updater.fused for updater in updaters)


@contextmanager
def rewindable(updaters: Sequence[Updater], schedulers: Sequence[Any]) -> Iterator[Callable[[], None]]:
    """Yields a function that undoes the body's counting and scheduling. Later changes by the user stay."""
    counts = [(fused.steps, fused.steps.clone()) for one in updaters if (fused := one.fused) is not None]
    settings: list[dict[str, Any]] = [*_groups(updaters), *(one.__dict__ for one in _nested(schedulers))]
    before, after = [dict(one) for one in settings], list[dict[str, Any]]()

    def rewind() -> None:
        for steps, old_steps in counts:
            steps.copy_(old_steps)
        for now, old, new in zip(settings, before, after, strict=True):
            now.update({key: value for key, value in old.items() if now.get(key) is new.get(key)})

    yield rewind
    after += map(dict, settings)


def _groups(updaters: Sequence[Updater]) -> list[dict[str, Any]]:
    return [group for updater in updaters for group in updater.optimizer.param_groups]


def _nested(schedulers: Sequence[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _nested(getattr(scheduler, INNER_SCHEDULERS, ()))
