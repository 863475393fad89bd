"""Compiles each block, with the fused gradient kernels inside the graph and ZeRO's collectives outside."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from maingrad.compat import (
    RETRACE,
    TooManyGraphs,
    TracingError,
    autograd_compiler_settings,
    dynamo_settings,
    inductor_settings,
    lookup_backend,
    oldest_graph_first,
)
from maingrad.errors import MaingradError, fall_back, first_line
from maingrad.kernels.merged import merge_projections
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import Method, Wrapper, as_function

Run = Callable[..., Any]
GraphPass = Callable[[fx.GraphModule], Callable[[Run], Run]]
"""Rewrites a traced graph in place, and returns a decorator for the compiled function."""
_EVERY_SHAPE = {"recompile_limit": 128, "fail_on_recompile_limit_hit": True}


def compiles(strategy: Strategy, device: torch.device) -> bool:
    if strategy.compile == "auto":
        return device.type == "cuda" and not strategy.reproducible
    return bool(strategy.compile)


@dataclass
class Compiler:
    """Shared by a model's blocks, so that a failure is reported, and paid for, only once."""

    communicates: bool
    """Whether there are collectives within a block."""
    graph_pass: GraphPass
    reproducible: bool = False
    """Whether a kernel may depend on nothing but its shapes: not on timings, nor on the shapes before."""
    traces: bool = True
    failure: str | None = None
    """Not the exception, whose frames would keep an autograd graph alive, and so break a capture."""

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or first_line(getattr(error, "inner_exception", error))


# One backend function for all engines: with one each, they would not share compiled graphs.
_COMPILER: ContextVar[Compiler] = ContextVar("the running block's compiler")


def backend(module: fx.GraphModule, inputs: list[torch.Tensor]) -> Method:
    """A graph that cannot be compiled runs as it was traced, so no part of the block runs twice."""
    compiler, decorate = _COMPILER.get(), None
    merge_projections(module.graph)
    try:
        # Even after a failure: this rank's dropout masks must match those of the ranks that compile.
        decorate = compiler.graph_pass(module)
    except Exception as error:
        compiler.fail(error)
    module.recompile()
    return module.forward if decorate is None else decorate(_lowered(module, inputs, compiler))


def _lowered(module: fx.GraphModule, inputs: list[torch.Tensor], compiler: Compiler) -> Callable[..., Any]:
    if compiler.failure is not None:
        return module.forward
    try:
        # Backward is compiled now too, while a fallback is still possible.
        settings: dict[str, object] = {"force_non_lazy_backward_lowering": True}
        if compiler.communicates:  # under a smaller budget, ranks might recompute different collectives
            settings["activation_memory_budget"] = 1.0
        with (
            autograd_compiler_settings(settings),
            inductor_settings({"deterministic": True} if compiler.reproducible else {}),
        ):
            compiled: Callable[..., Any] = lookup_backend("inductor")(module, inputs)
    except RETRACE:
        raise  # these tell torch.compile to trace in another way
    except Exception as error:
        compiler.fail(error)
        return module.forward
    return compiled


def _wrappers(forward: Callable[..., Any]) -> list[Wrapper]:
    return [forward, *_wrappers(forward.__wrapped__)] if isinstance(forward, Wrapper) else []


class Compiled(Wrapper):
    """Blocks of one class share a graph. A second shape compiles once more, for all shapes."""

    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        super().__init__(module)
        self._compiler = compiler
        if outside := [wrapper for wrapper in _wrappers(self.__wrapped__) if wrapper.outside_graph]:
            # Move this wrapper inside the innermost of them.
            vars(module)["forward"], self.__wrapped__ = self.__wrapped__, outside[-1].__wrapped__
            outside[-1].__wrapped__ = self
        for child in list(module.modules())[1:]:
            as_function(child)
        self._compiled = torch.compile(
            self.__wrapped__, backend=backend, dynamic=False if compiler.reproducible else None
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Generation, which runs without gradients, changes shapes at every token.
        compiler = self._compiler
        if not compiler.traces or not (torch.is_grad_enabled() or self.module.training):
            return self.__wrapped__(*args, **kwargs)
        worked, token = compiler.failure is None, _COMPILER.set(compiler)
        try:
            with (
                oldest_graph_first(),
                dynamo_settings(_EVERY_SHAPE) if compiler.reproducible else nullcontext(),
            ):
                result = self._compiled(*args, **kwargs)
        except TooManyGraphs as error:
            raise MaingradError(
                "reproducible=True compiles each shape of a micro-batch by itself, and these have too many: "
                "pack or pad them to a few shapes, or leave compile out"
            ) from error
        except TracingError as error:
            if compiler.communicates:
                # Its collectives may have begun, and a second run would mismatch the other ranks' order.
                raise MaingradError(
                    f"torch.compile cannot trace {type(self.module).__name__}: {first_line(error)}. "
                    "Under tp, cp and ep a block cannot start again uncompiled: use compile=False"
                ) from error
            # A mistake in the model or the batch raises its own error here.
            result = self.__wrapped__(*args, **kwargs)
            compiler.traces = False
            compiler.fail(error)
        finally:
            _COMPILER.reset(token)
        if compiler.reproducible and compiler.failure is not None:
            raise MaingradError(
                f"torch.compile failed ({compiler.failure}), and under reproducible=True a rank cannot go on "
                "uncompiled, which rounds differently: leave compile out"
            )
        if worked and compiler.failure is not None:
            fall_back("torch.compile", compiler.failure)
        return result
