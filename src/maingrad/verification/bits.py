"""Under ``reproducible=True``: whether a layout has the very bits of the fewest ranks that could run it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from maingrad.engine import Engine
from maingrad.runtime.reproducible import LAYOUT
from maingrad.state.whole import digests
from maingrad.strategy import Strategy
from maingrad.verification.report import Check
from maingrad.verification.watched import ObservedEngine, SingleProcessEngine

Build = Callable[[type[ObservedEngine], Strategy], ObservedEngine]
"""Makes an engine of this class, with a new copy of the model, dropout and all."""


def same_bits(build: Build, strategy: Strategy, batches: Sequence[Sequence[Any]]) -> Check:
    """Every rank calls it. Only rank 0's result counts."""
    engine = build(ObservedEngine, strategy)
    world, found = engine.world, _trace(engine, batches, engine.dp_size)
    del engine
    plain = replace(strategy, **{name: getattr(Strategy(), name) for name in LAYOUT.split()})
    replicas = math.lcm(plain.cp, plain.ep) // plain.cp
    if (ranks := plain.tp * plain.cp * replicas) > 1:
        expected = _trace(build(ObservedEngine, plain), batches, replicas)
    else:
        with world.together():
            expected = found if world.rank else _trace(build(SingleProcessEngine, plain), batches, 1)
    errors = {name: float(found.get(name) != expected.get(name)) for name in found | expected}
    against = "one process" if ranks == 1 else f"{ranks} ranks at zero 0"
    return Check(
        "same bits",
        f"the losses, norms, weights and optimizer state of {against}, with dropout",
        0.0,
        dict(sorted(errors.items(), key=lambda item: -item[1])),
    )


def _trace(engine: ObservedEngine, batches: Sequence[Sequence[Any]], replicas: int) -> dict[str, object]:
    """Only the first `replicas` get micro-batches, and number them as if they were all."""
    engine._executor.replica = engine.dp_rank, replicas
    engine.model.train()
    found: dict[str, object] = {}
    for number, step in enumerate(batches, 1):
        own = step[engine.dp_rank :: replicas] if engine.dp_rank < replicas else []
        found[f"step {number}"] = repr(engine.train_step(engine.prepared(own)))
    return found | state_digests(engine)


def state_digests(engine: Engine) -> dict[str, int]:
    """Of the trained weights, and of what the optimizers keep for each of their elements."""
    state = [
        (f"{key} of {piece.spec.name}", piece.bucket, piece.spec, piece.span, value.reshape(-1))
        for updater in engine._stepper.updaters
        for piece in updater.pieces
        for key, value in updater.optimizer.state[piece.master].items()
        if key != "step" and getattr(value, "shape", None) == piece.master.shape
    ]
    return digests(engine._store, state)
