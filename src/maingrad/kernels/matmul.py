"""16-bit GEMMs, and their accumulation into FP32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from maingrad.compat import cpu_has_bf16, never_compile_alone

HALF_TYPES = (torch.bfloat16, torch.float16)

_ALIGNMENT = 8
# Up to this width a GEMM is memory-bound, and padding would only add a copy.
_NARROW = 64
# The size of an FP32 temporary on the CPU. A much larger one is mapped afresh, and page-faults throughout.
_HOST_ELEMENTS = 2**21


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has matmul instructions for this dtype."""
    if dtype not in HALF_TYPES:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
    return dtype == torch.bfloat16 and cpu_has_bf16()


def product(
    left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None, *, emulate: bool
) -> torch.Tensor:
    """``left @ right + bias`` for matrices, in the dtype of `left`.

    With `emulate` it multiplies in FP32 and rounds once: the same arithmetic, and up to 70 times faster than
    what torch does on a CPU without 16-bit instructions.
    """
    dtype, width = left.dtype, right.shape[1]
    if emulate:
        left, right = left.float(), right.float()
    left, right = aligned(left, 1), aligned(right, 0, 1)
    result = left @ right if bias is None else torch.addmm(aligned(bias.to(left.dtype), 0), left, right)
    if result.shape[1] == width:
        return result.to(dtype)
    return result[:, :width].clone(memory_format=torch.contiguous_format)


def fp32_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """``left @ right`` in FP32, never rounded to 16 bits."""
    if left.is_cuda and left.dtype in HALF_TYPES:
        return torch.mm(aligned(left, 1), aligned(right, 0), out_dtype=torch.float32)
    return left.float() @ right.float()


def add_product(
    target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, overwrite: bool = False
) -> None:
    """``target += left @ right`` in FP32. The product of 16-bit factors is never rounded to 16 bits.

    With `overwrite` the target is not read.
    """
    beta = int(not overwrite)
    if left.dtype not in HALF_TYPES:
        target.addmm_(left.float(), right.float(), beta=beta)
    elif left.is_cuda:
        rows = len(target)
        spans = [slice(None)]
        if left.stride(0) == 1 and _padding(left, 0):
            # The target cannot be padded, so its last few rows get a GEMM of their own.
            left = aligned(left, 0)[:rows] if left.stride(1) % _ALIGNMENT else left
            spans = [slice(rows - rows % _ALIGNMENT), slice(rows - rows % _ALIGNMENT, None)]
        for span in spans:
            part = target[span]
            torch.addmm(part, left[span], right, beta=beta, out_dtype=torch.float32, out=part)
    else:
        rows, upcast = max(_HOST_ELEMENTS // max(left.shape[1], 1), 512), right.float()
        with exact_instructions(left):
            for part, factor in zip(target.split(rows), left.split(rows), strict=True):
                part.addmm_(factor.float(), upcast, beta=beta)


def aligned(tensor: torch.Tensor, *dims: int) -> torch.Tensor:
    """Zero-padded along these dimensions, where cuBLAS would otherwise take its slow, unaligned kernels."""
    pads = [_padding(tensor, dim) if dim in dims else 0 for dim in range(tensor.dim())]
    if not any(pads):
        return tensor
    if tensor.dim() == 2 and tensor.stride(0) < tensor.stride(1):
        return F.pad(tensor.t(), (0, pads[0], 0, pads[1])).t()
    return F.pad(tensor, [end for pad in reversed(pads) for end in (0, pad)])


def _padding(tensor: torch.Tensor, dim: int) -> int:
    size = tensor.shape[dim]
    return -size % _ALIGNMENT if tensor.is_cuda and tensor.dtype in HALF_TYPES and size > _NARROW else 0


def exact_instructions(operand: torch.Tensor) -> AbstractContextManager[None]:
    """For FP32 GEMMs of factors that were upcast from the dtype of this one."""
    native = operand.is_cpu and operand.dtype == torch.bfloat16 and is_native(operand.device, operand.dtype)
    return _exact_bf16_instructions() if native else nullcontext()


@contextmanager
def _exact_bf16_instructions() -> Iterator[None]:
    """oneDNN then rounds FP32 operands to bf16, which is exact for upcast ones, and accumulates in FP32."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


_PRODUCTS = frozenset(
    {
        *(F.scaled_dot_product_attention, F.linear, F.conv1d, F.conv2d, F.conv3d),
        *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
        *(torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.bmm, torch.Tensor.__matmul__),
    }
)


class EmulatedMatmuls(TorchFunctionMode):
    """Runs a model's own 16-bit matmuls on a CPU in FP32, as `product` does with `emulate`.

    Operands of mixed dtypes are left to torch, which refuses them as it would on a GPU. With `mixed` it
    handles only those, on any device.
    """

    def __init__(self, dtype: torch.dtype, *, mixed: bool = False) -> None:
        super().__init__()
        self._dtype, self._mixed = dtype, mixed

    @never_compile_alone
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        attends = self._mixed and func is F.multi_head_attention_forward  # a mode cannot see into it
        if not (func in _PRODUCTS or attends) or "out" in kwargs:
            return func(*args, **kwargs)
        autocast = not self._mixed and torch.is_autocast_enabled("cpu")
        # A mask may be FP32 beside 16-bit factors.
        factors = [*(args[:3] if func is F.scaled_dot_product_attention else args)]
        factors += [kwargs[key] for key in kwargs if key != "attn_mask"]
        is_half = [value.dtype == self._dtype for value in factors if _is_float(value)]
        if not autocast and (not any(is_half) or all(is_half) == self._mixed):
            return func(*args, **kwargs)

        def upcast(value: Any) -> Any:
            return (value.to(self._dtype) if autocast else value).float() if _is_float(value) else value

        with torch.autocast("cpu", enabled=False):
            result = func(*map(upcast, args), **{key: upcast(kwargs[key]) for key in kwargs})
        return (result[0].to(self._dtype), *result[1:]) if attends else result.to(self._dtype)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
