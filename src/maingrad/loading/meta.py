"""Building a model without memory for its parameters."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from maingrad.compat import make_subclass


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
            data = torch.empty_like(parameter, device="meta")
            replacements[parameter] = make_subclass(type(parameter), data, parameter.requires_grad)
            vars(replacements[parameter]).update(vars(parameter))
        replacement: nn.Parameter = replacements[parameter]
        return replacement

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]  # it may return one
        yield
