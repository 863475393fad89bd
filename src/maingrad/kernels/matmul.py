"""Matrix products in 16 bits, and their accumulation into FP32."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

HALF_TYPES = (torch.bfloat16, torch.float16)


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has instructions for products in this dtype."""
    if dtype not in HALF_TYPES:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
    # oneDNN also says yes where it only emulates, and obeys ONEDNN_MAX_CPU_ISA, so both must agree.
    return (
        dtype == torch.bfloat16
        and torch.backends.mkldnn.is_available()
        and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        and torch.cpu._is_avx512_bf16_supported()
    )


def product(
    left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None = None, *, widen: bool
) -> torch.Tensor:
    """``left @ right + bias`` for matrices, in the dtype of `left`.

    With `widen` it multiplies in FP32 and rounds once: the same arithmetic, and up to 70 times faster than
    what torch does on a CPU without 16-bit instructions.
    """
    dtype = left.dtype
    if widen:
        left, right = left.float(), right.float()
    result = left @ right if bias is None else torch.addmm(bias.to(left.dtype), left, right)
    return result.to(dtype)


def wide_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """``left @ right`` in FP32, never rounded to 16 bits."""
    if left.is_cuda and left.dtype in HALF_TYPES:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def add_product(target: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """``target += left @ right`` in FP32. The product of 16-bit factors is never rounded to 16 bits."""
    if left.is_cuda and left.dtype in HALF_TYPES:
        torch.addmm(target, left, right, out_dtype=torch.float32, out=target)
    else:
        target.addmm_(left.float(), right.float())


_PRODUCTS = frozenset(
    {
        *(F.scaled_dot_product_attention, F.linear, F.conv1d, F.conv2d, F.conv3d),
        *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum),
        *(torch.Tensor.matmul, torch.Tensor.mm, torch.Tensor.bmm, torch.Tensor.__matmul__),
    }
)


class WidenProducts(TorchFunctionMode):
    """Does as `product` does with `widen`, for the products that a model makes itself on a CPU."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or "out" in kwargs:
            return func(*args, **kwargs)
        autocast = torch.is_autocast_enabled("cpu")
        if not autocast and not any(getattr(value, "dtype", None) == self._dtype for value in args):
            return func(*args, **kwargs)

        def wide(value: Any) -> Any:
            if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
                return value
            return (value.to(self._dtype) if autocast else value).float()

        with torch.autocast("cpu", enabled=False):
            return func(*map(wide, args), **{key: wide(kwargs[key]) for key in kwargs}).to(self._dtype)
