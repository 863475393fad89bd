"""Which engine a model belongs to, and how it becomes a plain model again for the next one."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn

from maingrad.errors import MaingradError
from maingrad.loading.open import GIVEN_DTYPE
from maingrad.state.module_buffers import move_buffers

_OWNER = "_maingrad_owner"


@dataclass
class _Attached:
    value: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def attach(module: nn.Module, name: str, value: Any) -> None:
    """Keeps a value on a module, but not on its copies and pickles."""
    vars(module)[name] = _Attached(value)


def attached(module: Any, name: str) -> Any:
    return getattr(vars(module).get(name), "value", None) if isinstance(module, nn.Module) else None


def take_back(model: Any) -> None:
    """Ends any engine that has the model, which is then whole and on the CPU, as trained. Collective."""
    for module in list(model.modules()) if isinstance(model, nn.Module) else ():
        if release := attached(module, _OWNER):
            release()


def was_taken_back(model: nn.Module) -> bool:
    return any(GIVEN_DTYPE in vars(parameter) for parameter in model.parameters())


class Ownership:
    """Made before an engine changes the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._parameters = model, dict(model.named_parameters())
        self._before = [(name, module, dict(vars(module))) for name, module in model.named_modules()]
        self._changes: list[tuple[str, nn.Module, dict[str, Any], dict[str, Any]]] = []
        if was_taken_back(model):
            gc.collect()  # the earlier engine's buckets are in reference cycles

    def claim(self, release: Callable[[], None]) -> None:
        """Once the engine is built. `take_back` will call `release`."""
        for name, module, before in self._before:
            attach(module, _OWNER, release)
            ours = {key: now for key, now in vars(module).items() if before.get(key, before) is not now}
            self._changes.append((name, module, ours, {key: before[key] for key in ours if key in before}))
        self._before = []

    def add(self, module: nn.Module, key: str) -> None:
        """An attribute that a front end has set since, and that must go with the engine."""
        self._changes.append(("", module, {key: vars(module)[key]}, {}))

    def check(self) -> None:
        for name, module, ours, _ in self._changes:
            now = vars(module).get("forward", ours.get("forward"))
            if "forward" in ours and now is not ours["forward"] and not _is_own_forward(module, now):
                raise MaingradError(
                    f"the forward of {name or 'the model'} was replaced after its Engine was built, so it "
                    "cannot pass to another. Export the model, and load that"
                )

    def restore(self, values: Iterable[tuple[str, torch.Tensor]], dtypes: dict[str, torch.dtype]) -> None:
        """`values` are the whole masters, and `dtypes` those in which the weights were given."""
        for name, value in list(values):
            parameter = self._parameters[name]
            parameter.__class__, parameter.grad = nn.Parameter, None
            parameter.data = value
            for key in ("main_grad", "__getstate__"):
                vars(parameter).pop(key, None)
            vars(parameter)[GIVEN_DTYPE] = dtypes[name]
        for _, module, ours, before in self._changes:
            for key in ours:
                vars(module).pop(key, None)
            vars(module).update(before)
        move_buffers(self._model, torch.device("cpu"))


def _is_own_forward(module: nn.Module, forward: Any) -> bool:
    return isinstance(forward, MethodType) and forward.__func__ is type(module).forward


class Released:
    """What an engine becomes."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise MaingradError("this engine's model has passed to a later Engine or Trainer: use that one")
