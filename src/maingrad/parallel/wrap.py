"""The one way in which a module is changed: a method is replaced on the instance."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Wrapper:
    """Takes the place of a module's method. Names, classes and hooks stay as they were.

    A copy or a pickle of the module gets the original method back, and so is a plain model again.
    """

    method = "forward"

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


def is_wrapped(module: nn.Module) -> bool:
    return any(isinstance(value, Wrapper) for value in vars(module).values())
