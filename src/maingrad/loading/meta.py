"""Building a model without memory for its parameters."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from maingrad.compat import make_subclass, own_buffers
from maingrad.errors import MaingradError
from maingrad.hf.model_info import listed
from maingrad.loading.pretrained import PretrainedWeights
from maingrad.loading.scratch import Initialiser
from maingrad.plan.weight_source import WeightSource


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


def fill_buffers(model: nn.Module, source: WeightSource | None, seed: int = 0) -> None:
    """Loads the buffers that a pretrained source has, and initialises the other meta buffers."""
    initialiser = cache(lambda: Initialiser(model, seed))
    initial = cache(lambda path: initialiser().buffers(path))
    values: dict[int, torch.Tensor] = {}
    unknown = [
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for key, value in vars(module).items()
        if torch.is_tensor(value) and value.is_meta and not isinstance(value, nn.Parameter)
    ]
    for name, buffer in model.named_buffers():
        value = source.read_buffer(name) if isinstance(source, PretrainedWeights) else None
        if value is None and buffer.is_meta:
            path, _, key = name.rpartition(".")
            value = initial(path).get(key)
            if value is None:
                unknown.append(name)
        if value is not None:
            values[id(buffer)] = value.to("cpu" if buffer.is_meta else buffer.device, buffer.dtype)
    if unknown:
        raise MaingradError(
            f"The values of {listed(unknown)} were lost on the meta device. Build the model under "
            "maingrad.empty_weights(), which keeps everything but the parameters real."
        )
    for module in model.modules():
        own_buffers(module).update(
            {key: values[id(old)] for key, old in own_buffers(module).items() if id(old) in values}
        )
