"""The dtype that each module computes in."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.compat import BatchNormBase, own_children, tree_map_only
from maingrad.errors import MaingradError
from maingrad.kernels.matmul import EmulatedMatmuls, is_native
from maingrad.plan.model import inside, matching, outermost
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import Wrapper

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device
    autocast: bool
    emulate: bool
    """Whether 16-bit matmuls are emulated in FP32, because the CPU has no instructions for them."""

    @classmethod
    def of(cls, strategy: Strategy, device: torch.device) -> "Precision":
        name: str = strategy.precision
        if name == "auto":
            without_bf16 = "fp16" if device.type == "cuda" else "fp32"
            name = "bf16" if is_native(device, torch.bfloat16) else without_bf16
        native = is_native(device, DTYPES[name])
        if device.type == "cuda" and not native:
            gpu = torch.cuda.get_device_name(device)
            raise MaingradError(f"{gpu} has no bf16 arithmetic: use precision fp16")
        return cls(name, device, autocast=strategy.amp_level == "O1" and name != "fp32", emulate=not native)

    @property
    def compute(self) -> torch.dtype:
        return DTYPES[self.name]

    @property
    def weights(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.compute

    @contextmanager
    def forward(self) -> Iterator[None]:
        # Autocast's cache would sum the gradients of a weight's uses in 16 bits.
        autocast = partial(torch.autocast, self.device.type, self.compute, cache_enabled=False)
        with self.backward(), autocast() if self.autocast else nullcontext():
            yield

    def backward(self) -> AbstractContextManager[Any]:
        """Recomputation must use the same matmuls as the forward did."""
        return EmulatedMatmuls(self.compute) if self.emulate else nullcontext()


def fp32_modules(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    chosen = set(matching(model, "keep_fp32", patterns))
    chosen |= {name for name, module in model.named_modules() if isinstance(module, BatchNormBase)}
    return outermost([name for name, _ in model.named_modules() if name in chosen])


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts the floating-point tensors in any nest of containers."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    return tree_map_only(torch.Tensor, lambda tensor: cast(tensor, dtype), value)


class InFP32(Wrapper):
    def __init__(self, module: nn.Module, precision: Precision, *, is_head: bool) -> None:
        super().__init__(module)
        self._device = precision.device.type
        # Rounding the logits would undo what an FP32 head is for, and autocast takes either dtype.
        self._result = torch.float32 if is_head else precision.weights

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else None
        # A caller that works in FP32 itself, as some routers do, expects FP32 back.
        keeps_fp32 = isinstance(first, torch.Tensor) and first.dtype == torch.float32
        with torch.autocast(self._device, enabled=False):
            result = self.__wrapped__(*cast(args, torch.float32), **cast(kwargs, torch.float32))
        return result if keeps_fp32 else cast(result, self._result)


class CastInputs(Wrapper):
    """Buffers keep their dtype, so FP32 activations may reach a torch.nn layer with 16-bit weights."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(module)
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(cast(value, self._dtype) for value in args)
        return self.__wrapped__(*args, **{key: cast(value, self._dtype) for key, value in kwargs.items()})


class MixedProducts(Wrapper):
    """The parent of a layer in FP32 may multiply its weight, or its FP32 result, with a 16-bit tensor."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(module)
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with EmulatedMatmuls(self._dtype, mixed=True):
            return self.__wrapped__(*args, **kwargs)


def _tied_to(model: nn.Module, in_fp32: Sequence[str]) -> list[str]:
    """The other layers that have one of these modules' weights, which is FP32 for them too."""
    fp32_weights = {id(weight) for name in in_fp32 for weight in model.get_submodule(name).parameters()}
    return [
        name
        for name, module in model.named_modules()
        if not own_children(module)
        and not fp32_weights.isdisjoint(map(id, module.parameters()))
        and not any(inside(name, kept) for kept in in_fp32)
    ]


def _callers(model: nn.Module, names: Sequence[str]) -> list[str]:
    """The parents of those modules that have a matrix of their own."""
    found = {}
    for name in names:
        if name and any(weight.dim() > 1 for weight in model.get_submodule(name).parameters(recurse=False)):
            parent = name.rpartition(".")[0]
            while parent and isinstance(model.get_submodule(parent), nn.ModuleList | nn.ModuleDict):
                parent = parent.rpartition(".")[0]
            found[parent] = True
    return list(found)


def apply_precision(model: nn.Module, precision: Precision, in_fp32: Sequence[str], head: str | None) -> None:
    if precision.name == "fp32":
        return
    tied = [] if precision.autocast else [name for name in _tied_to(model, in_fp32) if name != head]
    for name in (*in_fp32, *tied):
        InFP32(model.get_submodule(name), precision, is_head=name == head)
    for module in model.modules():
        own = next(module.parameters(recurse=False), None)
        stock = type(module).forward.__module__.startswith("torch.nn.modules")
        if own is not None and own.dtype != torch.float32 and stock and "forward" not in vars(module):
            CastInputs(module, own.dtype)
    if not precision.autocast:
        for name in _callers(model, [name for name in in_fp32 if name != head]):
            MixedProducts(model.get_submodule(name), precision.compute)
