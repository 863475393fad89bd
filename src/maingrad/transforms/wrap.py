"""The one way in which a module is changed: a method is replaced on the instance."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Wrapper:
    """Takes the place of a module's method. Names, classes and hooks stay as they were.

    A copy or a pickle of the module gets the original method back, and so is a plain model again.
    """

    method = "forward"
    outside_graph = False
    """Whether a block's graph begins only within this wrapper."""

    def __init__(self, module: nn.Module) -> None:
        # By this name `inspect.signature` finds the arguments, which transformers reads.
        self.__wrapped__: Callable[..., Any] = getattr(module, self.method)
        vars(module)[self.method] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.__wrapped__,)


def _same(method: Any) -> Any:
    return method


def uncompiled(function: _Function) -> _Function:
    """torch.compile leaves this function alone, and all that it calls."""
    return cast(_Function, torch.compiler.disable(function))


def is_wrapped(module: nn.Module) -> bool:
    return any(isinstance(value, Wrapper) for value in vars(module).values())


def as_function(module: nn.Module) -> None:
    """Puts a function in front of a wrapped forward, for torch.compile.

    It tells functions apart by their code, but any other callable by its identity: each block would get a
    graph of its own.
    """
    wrapper = vars(module).get("forward")
    if not isinstance(wrapper, Wrapper):
        return

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    vars(module)["forward"] = forward
    _State(module, wrapper)


class _State(Wrapper):
    """A function would be copied by reference, and so still run the original module."""

    method = "__getstate__"

    def __init__(self, module: nn.Module, forward: Wrapper) -> None:
        super().__init__(module)
        self._forward = forward

    def __call__(self) -> dict[str, Any]:
        state = self.__wrapped__() | {"forward": self._forward}
        return {key: value for key, value in state.items() if key != self.method}
