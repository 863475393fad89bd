"""Compiles each block, with the fused gradient kernels inside and all communication of buckets outside."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx, nn

from maingrad.compat import (
    RETRACE,
    TracingError,
    autograd_compiler_settings,
    lookup_backend,
    oldest_graph_first,
)
from maingrad.errors import MaingradError, fall_back, first_line
from maingrad.kernels.merged import merge_projections
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import Wrapper, as_function

Run = Callable[..., Any]
GraphPass = Callable[[fx.GraphModule], Callable[[Run], Run]]
"""Rewrites a traced graph in place, and returns a decorator for the compiled function."""


def compiles(strategy: Strategy, device: torch.device) -> bool:
    return device.type == "cuda" if strategy.compile == "auto" else bool(strategy.compile)


class Compiler:
    """Shared by a model's blocks, so that one failure is reported, and paid for, once."""

    def __init__(self, *, communicates: bool, graph_pass: GraphPass) -> None:
        self.graph_pass = graph_pass
        self.communicates = communicates
        """Whether there are collectives within a block."""
        self.traces = True
        self.failure: BaseException | None = None


# With a backend of its own, each engine would compile the same block again.
_COMPILER: ContextVar[Compiler] = ContextVar("the running block's compiler")


def backend(module: fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """A graph that cannot be compiled runs as it was traced, so no part of the block runs twice."""
    compiler = _COMPILER.get()
    merge_projections(module.graph)
    try:
        # Even after a failure: this rank must draw the masks of those that compile.
        with_streams = compiler.graph_pass(module)
    except Exception as error:
        compiler.failure, with_streams = compiler.failure or error, lambda run: run
    module.recompile()
    return with_streams(_lowered(module, inputs, compiler))


def _lowered(module: fx.GraphModule, inputs: list[torch.Tensor], compiler: Compiler) -> Callable[..., Any]:
    if compiler.failure is not None:
        return module.forward
    try:
        # Backward is compiled now too, while a failure can still be answered.
        settings: dict[str, object] = {"force_non_lazy_backward_lowering": True}
        if compiler.communicates:  # under a smaller budget, each rank would choose collectives to repeat
            settings["activation_memory_budget"] = 1.0
        with autograd_compiler_settings(settings):
            compiled: Callable[..., Any] = lookup_backend("inductor")(module, inputs)
    except RETRACE:
        raise  # these tell torch.compile to trace in another way
    except Exception as error:
        compiler.failure = getattr(error, "inner_exception", error)
        return module.forward
    return compiled


def _wrappers(forward: Callable[..., Any]) -> list[Wrapper]:
    return [forward, *_wrappers(forward.__wrapped__)] if isinstance(forward, Wrapper) else []


class Compiled(Wrapper):
    """Blocks of one class share a graph. A second shape compiles once more, for all shapes."""

    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        super().__init__(module)
        self._module, self._compiler = module, compiler
        if outside := [wrapper for wrapper in _wrappers(self.__wrapped__) if wrapper.outside_graph]:
            # This one moves in beneath the innermost of them.
            vars(module)["forward"], self.__wrapped__ = self.__wrapped__, outside[-1].__wrapped__
            outside[-1].__wrapped__ = self
        for child in list(module.modules())[1:]:
            as_function(child)
        self._compiled = torch.compile(self.__wrapped__, backend=backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Generation, which runs without gradients, changes shapes at every token.
        compiler = self._compiler
        if not compiler.traces or not (torch.is_grad_enabled() or self._module.training):
            return self.__wrapped__(*args, **kwargs)
        worked, token = compiler.failure is None, _COMPILER.set(compiler)
        try:
            with oldest_graph_first():
                result = self._compiled(*args, **kwargs)
        except TracingError as error:
            if compiler.communicates:
                # Its collectives may have begun, and a second run would meet the other ranks' later ones.
                raise MaingradError(
                    f"torch.compile cannot trace {type(self._module).__name__}: {first_line(error)}. "
                    "Under tp and cp a block cannot start again uncompiled: use compile=False"
                ) from error
            # A mistake in the model or the batch is raised here, as itself.
            result = self.__wrapped__(*args, **kwargs)
            compiler.traces, compiler.failure = False, getattr(error, "inner_exception", error)
        finally:
            _COMPILER.reset(token)
        if worked and compiler.failure is not None:
            fall_back("torch.compile", compiler.failure)
        return result
