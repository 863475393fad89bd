"""Building a model without memory for its parameters."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from maingrad.compat import make_subclass, never_compile_alone, tree_leaves

_FILLS = (torch.empty, torch.zeros, torch.ones)
_LARGE = 2**20


class _LazyFills(TorchFunctionMode):
    """A large new tensor is one element, expanded, until it is used. A parameter's never is."""

    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[torch.Tensor]] = []

    @never_compile_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FILLS and kwargs.keys() <= {"dtype", "device"}:
            shape = func(*args, device="meta").shape
            if shape.numel() >= _LARGE and not (element := func((), **kwargs)).is_meta:
                self.made.append(weakref.ref(tensor := element.expand(shape).detach()))
                return tensor
        if getattr(func, "__name__", None) == "__get__" and not torch.is_tensor(attribute := func(*args)):
            return attribute
        for value in tree_leaves((args, kwargs)):
            _allocate(value)
        return func(*args, **kwargs)


def _allocate(value: Any) -> None:
    dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    if dense and value.numel() >= _LARGE and not any(value.stride()):
        value.data = value.data.contiguous()


@contextmanager
def empty_weights() -> Iterator[None]:
    """Modules built inside have their parameters on the meta device. Buffers are real, and ties hold."""
    thread = threading.get_ident()
    # One real parameter may be given to several modules.
    replacements = WeakIdKeyDictionary()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        if parameter not in replacements:
            data = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            replacements[parameter] = make_subclass(type(parameter), data, parameter.requires_grad)
            vars(replacements[parameter]).update(vars(parameter))
        replacement: nn.Parameter = replacements[parameter]
        return replacement

    hook = register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]  # it may return one
    with hook, _LazyFills() as fills:
        yield
    for tensor in fills.made:  # those that are still alive are buffers
        _allocate(tensor())
