"""The one way in which a module is changed: an attribute is replaced on the instance."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import nn

Method = Callable[..., Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]
_Function = TypeVar("_Function", bound=Method)
_Wrapper = TypeVar("_Wrapper", bound="Wrapper")


class Wrapper:
    """Takes the place of a module's method. Names, classes and hooks stay as they were.

    It calls ``around(original, *args, **kwargs)``; a subclass overrides `__call__` instead. A copy or a
    pickle of the module gets the original method back, and so is a plain model again.
    """

    outside_graph = False
    """Whether this wrapper must stay outside a block's compiled graph."""

    def __init__(self, module: nn.Module, around: Any = None, method: str = "forward") -> None:
        # Under this name `inspect.signature` finds the original's parameters, which transformers reads.
        self.__wrapped__: Method = getattr(module, method)
        self.module: Any = module
        self._around = around
        vars(module)[method] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.__wrapped__,)


class ByName(Wrapper):
    """Reaches a forward's arguments by name, however they were passed. The first is the hidden state."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        parameters = inspect.signature(self.__wrapped__).parameters.values()
        self._names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False)) | kwargs

    def _changed(self, args: tuple[Any, ...], kwargs: dict[str, Any], changes: dict[str, Any]) -> Call:
        # A reentrant checkpoint follows only what is passed by position.
        first = [changes.pop(name, value) for name, value in zip(self._names, args, strict=False)]
        return (*first, *args[len(first) :]), kwargs | changes


@contextmanager
def shadowed(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Within the body, these attributes or parameters, named from `module` down, have other values."""
    with ExitStack() as restore:
        for name, value in values.items():
            path, _, key = name.rpartition(".")
            own = vars(module.get_submodule(path))
            restore.callback(partial(own.__setitem__, key, own[key]) if key in own else partial(own.pop, key))
            own[key] = value
        yield


class Overlay:
    """A proxy for an object, such as a config, with some attributes overridden.

    A copy or a pickle is of the original, and the model's config, which is exported, never changes.
    """

    def __init__(self, original: Any, changes: Mapping[str, Any]) -> None:
        self._original = original
        for name, value in changes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self._original,)


def _same(original: Any) -> Any:
    return original


def uncompiled(function: _Function) -> _Function:
    """``torch.compiler.disable``, with types."""
    return cast(_Function, torch.compiler.disable(function))


def is_wrapped(module: nn.Module) -> bool:
    return any(isinstance(value, Wrapper) for value in vars(module).values())


def wrapper_of(module: nn.Module, kind: type[_Wrapper]) -> _Wrapper | None:
    """Among the wrappers of its forward."""
    found = inspect.unwrap(module.forward, stop=lambda forward: isinstance(forward, kind))
    return found if isinstance(found, kind) else None


def as_function(module: nn.Module) -> None:
    """Puts a plain function in front of a wrapped forward, so that all blocks share one compiled graph.

    torch.compile guards on a function's code, but on any other callable's identity.
    """
    wrapper = vars(module).get("forward")
    if not isinstance(wrapper, Wrapper):
        return

    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    def state(original: Method) -> dict[str, Any]:
        """A function would be copied by reference, and so still run the original module."""
        return {k: v for k, v in original().items() if k != "__getstate__"} | {"forward": wrapper}

    vars(forward)["wrapper"] = wrapper
    vars(module)["forward"] = forward
    Wrapper(module, state, "__getstate__")
