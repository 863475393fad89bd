"""Makes transformers' ``generate`` work on any layout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from maingrad.engine import Engine
from maingrad.plan.comm_order import Pass
from maingrad.train.attach.replicas import compare_inputs, share_generators
from maingrad.transforms.rng import keyed
from maingrad.transforms.wrap import Method, Wrapper, shadowed


class Generation(Wrapper):
    """It wraps the transformers model's method, which PEFT calls, and so passes the engine's forward by."""

    def __init__(self, core: Any, engine: Engine, *, gathers_once: bool) -> None:
        """With `gathers_once`, ZeRO 3 keeps the whole weights for a generation, and not block by block."""
        super().__init__(core, method="generate")
        engine._ownership.add(core, "generate")
        self._engine, self._holds = engine, gathers_once or not engine._store.weights.cycles
        self._mesh = engine._engine_plan.mesh
        self._replica = engine._world.group(self._mesh.along("pp", "cp", "tp"), "host")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        if engine._store.comms.in_pass():
            return self.__wrapped__(*args, **kwargs)
        store, compiler = engine._store, engine._paths.compiler
        if self._replica.size > 1:
            compare_inputs(engine._runner.same, *args, **kwargs)
        share_generators(self._replica, engine.device)
        if self._mesh.lockstep or not self._holds:  # a replica that has finished must serve the others
            kwargs["synced_gpus"] = True
        with ExitStack() as stack:
            if compiler is not None:  # GRPO generates in training mode, with new shapes at every token
                stack.enter_context(patch.object(compiler, "traces", False))
            if self._holds:
                store.check()
                stack.enter_context(store.running(Pass.FORWARD))
                stack.enter_context(store.weights.whole())
            stack.enter_context(shadowed(self.module, {"forward": self.module.forward}))
            Wrapper(self.module, self._forward)
            return self.__wrapped__(*args, **kwargs)

    def _forward(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        precision, executor = self._engine._precision, self._engine._executor
        with self._seeded() if self._holds else executor.forward_pass():
            if self.module is self._engine.model:
                return forward(*args, **kwargs)
            args, kwargs = precision.cast_inputs(args, kwargs)
            with precision.emulating(), precision.autocasting():
                return forward(*args, **kwargs)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Blocks reseed the generators, which sampling must find as it left them."""
        executor = self._engine._executor
        with keyed(self._engine.device, executor.key(training=False)):
            executor.forwards[False, 0] += 1
            yield
