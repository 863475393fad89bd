"""The dtype that each module computes in."""

import re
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
from maingrad.state.module_buffers import head_tables
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import Method, Wrapper

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MIXED = re.compile(r"(?=.*\b(float|float32)\b)(?=.*\b(bfloat16|half|float16)\b).*type", re.IGNORECASE)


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

    def cast_inputs(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        dtype = self.compute
        return cast(args, dtype), {k: v if k == "labels" else cast(v, dtype) for k, v in kwargs.items()}

    def autocasting(self) -> AbstractContextManager[Any]:
        if self.autocast:  # its cache would sum the gradients of a weight's uses in 16 bits
            return torch.autocast(self.device.type, self.compute, cache_enabled=False)
        return nullcontext() if self.name == "fp32" else _advice_on_mixed_dtypes(self.name)

    def emulating(self) -> AbstractContextManager[Any]:
        """Around backward too: recomputation must use the same matmuls as the forward did."""
        return EmulatedMatmuls(self.compute) if self.emulate else nullcontext()


@contextmanager
def _advice_on_mixed_dtypes(name: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _MIXED.search(str(error)):
            raise
        raise MaingradError(
            f"the model's own code mixes FP32 tensors with its {name} weights ({error}): use amp_level O1, "
            "or precision fp32"
        ) from error


def fp32_modules(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    chosen = set(matching(model, "keep_fp32", patterns))
    chosen |= {name for name, module in model.named_modules() if isinstance(module, BatchNormBase)}
    return outermost([name for name, _ in model.named_modules() if name in chosen])


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts the floating-point tensors in any nest of containers."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    return tree_map_only(torch.Tensor, lambda tensor: cast(tensor, dtype), value)


def _in_fp32(device: str, dtype: torch.dtype, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    # A caller that works in FP32 itself, as some routers do, expects FP32 back, and not `dtype`.
    keeps_fp32 = len(args) > 0 and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.float32
    with torch.autocast(device, enabled=False):
        result = forward(*cast(args, torch.float32), **cast(kwargs, torch.float32))
    return result if keeps_fp32 else cast(result, dtype)


def _cast_inputs(dtype: torch.dtype, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Buffers keep their dtype, so FP32 activations may reach a torch.nn layer with 16-bit weights."""
    args = tuple(cast(value, dtype) for value in args)
    return forward(*args, **{key: cast(value, dtype) for key, value in kwargs.items()})


def _mixed_products(dtype: torch.dtype, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """The parent of a layer in FP32 may multiply its weight, or its FP32 result, with a 16-bit tensor."""
    with EmulatedMatmuls(dtype, mixed=True):
        return forward(*args, **kwargs)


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
        # Rounding the logits would undo what an FP32 head is for, and autocast takes either dtype.
        result = torch.float32 if name == head else precision.weights
        Wrapper(model.get_submodule(name), partial(_in_fp32, precision.device.type, result))
    for module in model.modules():
        own = next(module.parameters(recurse=False), None)
        stock = type(module).forward.__module__.startswith("torch.nn.modules")
        if own is not None and own.dtype != torch.float32 and stock and "forward" not in vars(module):
            Wrapper(module, partial(_cast_inputs, own.dtype))
    if not precision.autocast:
        with_tables = [name for name, module in model.named_modules() if head_tables(module)]
        for name in dict.fromkeys([*_callers(model, [one for one in in_fp32 if one != head]), *with_tables]):
            Wrapper(model.get_submodule(name), partial(_mixed_products, precision.compute))
