"""Compiles each block, with the fused gradient kernels inside and all communication of buckets outside."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.exc import TorchDynamoException

from maingrad.kernels.merged import merge_projections
from maingrad.parallel.wrap import Wrapper, as_function
from maingrad.strategy import Strategy


def compiles(strategy: Strategy, device: torch.device) -> bool:
    return device.type == "cuda" if strategy.compile == "auto" else bool(strategy.compile)


def fall_back(path: str, reason: object) -> None:
    """The one line that says why a faster path is not taken."""
    line = next((line for line in str(reason).splitlines() if line.strip()), type(reason).__name__)
    warnings.warn(f"maingrad runs without {path}: {line.strip()}", stacklevel=1)


def backend(module: fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    if merge_projections(module.graph):
        module.recompile()
    # Backward is compiled now too, while a failure can still be answered by running the block uncompiled.
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled: Callable[..., Any] = torch._dynamo.lookup_backend("inductor")(module, inputs)
    return compiled


class Compiler:
    """Shared by a model's blocks, so that one failure is reported, and paid for, once."""

    def __init__(self) -> None:
        self.working = True


class Compiled(Wrapper):
    """Blocks of one class share a graph. A second shape compiles once more, for all shapes."""

    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        super().__init__(module)
        self._module, self._compiler = module, compiler
        for inner in list(module.modules())[1:]:
            as_function(inner)
        self._compiled = torch.compile(self.__wrapped__, backend=backend)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Generation, which runs without gradients, changes shapes at every token.
        if not self._compiler.working or not (torch.is_grad_enabled() or self._module.training):
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._compiled(*args, **kwargs)
        except TorchDynamoException as error:
            # A mistake in the model or the batch is raised here, as itself.
            result = self.__wrapped__(*args, **kwargs)
            self._compiler.working = False
            fall_back("torch.compile", getattr(error, "inner_exception", error))
            return result
