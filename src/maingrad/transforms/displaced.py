"""Notices when other code has put something else in a wrapper's place."""

import warnings
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from maingrad.errors import MaingradError
from maingrad.transforms.wrap import Method, Wrapper, is_wrapped, uncompiled


class Installed:
    """Every module's wrapped forward, as the engine left it."""

    def __init__(self, model: nn.Module, *, essential: bool) -> None:
        """The wrappers are `essential` if the result, and not only the speed, depends on them."""
        self._essential = essential
        self._entries = [
            [name, module, vars(module)["forward"]]
            for name, module in model.named_modules()
            if "forward" in vars(module) and is_wrapped(module)
        ]
        for module in model.modules():
            if type(module).train is not nn.Module.train:
                Wrapper(module, self._change_mode, "train")

    def _change_mode(self, train: Method, /, *args: Any, **kwargs: Any) -> Any:
        """transformers then gives some modules another forward: their class's, or a kernel from the Hub."""
        self.restore()
        try:
            return train(*args, **kwargs)
        finally:
            for _, module, ours in self._entries:
                vars(module)["forward"] = ours

    def restore(self) -> None:
        for entry in self._entries:
            name, module, ours = entry
            if (found := vars(module).get("forward")) is ours:
                continue
            if found is None or (isinstance(found, MethodType) and found.__func__ is type(module).forward):
                vars(module)["forward"] = ours
            else:
                entry[2] = vars(module)["forward"] = _Watched(found, ours, partial(self._bypassed, name))

    def _bypassed(self, name: str) -> None:
        what = f"the forward of {name or 'the model'} was replaced after the Engine was built"
        if self._essential:
            raise MaingradError(
                f"{what}, and with it the engine's own. Replace it before that, or call the one that was "
                "there from the new one"
            )
        warnings.warn(f"{what}, so it runs without the engine's kernels and options", stacklevel=1)


class _Watched:
    """A forward that has taken a wrapper's place, and must call that wrapper."""

    def __init__(self, forward: Method, ours: Any, bypassed: Callable[[], None]) -> None:
        self.__wrapped__, self._ours, self._bypassed = forward, getattr(ours, "wrapper", ours), bypassed
        self._checked = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.__wrapped__ if self._checked else self._check)(*args, **kwargs)

    @uncompiled
    def _check(self, *args: Any, **kwargs: Any) -> Any:
        ours, kind, entered = self._ours, type(self._ours), []

        def call(*args: Any, **kwargs: Any) -> Any:
            entered.append(True)
            return kind.__call__(*args, **kwargs)

        ours.__class__ = type(kind.__name__, (kind,), {"__call__": call})
        try:
            result = self.__wrapped__(*args, **kwargs)
        finally:
            ours.__class__ = kind
        if not entered:
            self._bypassed()
        self._checked = True
        return result
