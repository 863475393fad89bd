"""This rank's term of a 16-bit product whose sum runs over several ranks.

DTensor would round each term to 16 bits and sum them so. One process rounds once, so these stay in FP32.
"""

from collections.abc import Callable
from typing import Any

import torch

from maingrad.kernels.linear import add_outer
from maingrad.kernels.matmul import product, wide_product
from maingrad.kernels.sink import Sink


def project_terms(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    reference: Sink | torch.Tensor | None,
    dtype: torch.dtype,
    widen: bool,
    wide_output: bool,
) -> torch.Tensor:
    """``F.linear`` of factors in `dtype`. FP32 inputs get a gradient that was never rounded."""
    with torch.autocast(inputs.device.type, enabled=False):
        result = _terms(
            inputs.reshape(-1, inputs.shape[-1]), weight, bias, reference, dtype, widen, wide_output
        )
    return result.view(*inputs.shape[:-1], result.shape[-1])


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        reference: Sink | torch.Tensor | None,
        dtype: torch.dtype,
        widen: bool,
        wide_output: bool,
    ) -> torch.Tensor:
        handle, ctx.sink = (reference, None) if isinstance(reference, torch.Tensor) else (None, reference)
        ctx.dtype, ctx.widen, ctx.wide_input = dtype, widen, rows.dtype != dtype
        rows, matrix, bias = rows.to(dtype), weight.to(dtype).t(), None if bias is None else bias.to(dtype)
        ctx.save_for_backward(handle, weight, rows if ctx.needs_input_grad[1] else None)
        if not wide_output:
            return product(rows, matrix, bias, widen=widen)
        return wide_product(rows, matrix) if bias is None else wide_product(rows, matrix) + bias

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (handle, weight, rows), upstream = ctx.saved_tensors, upstream.to(ctx.dtype)
        d_rows = d_weight = d_bias = d_handle = None
        if ctx.needs_input_grad[0]:
            matrix = weight.to(ctx.dtype)
            d_rows = (
                wide_product(upstream, matrix)
                if ctx.wide_input
                else product(upstream, matrix, widen=ctx.widen)
            )
        if ctx.needs_input_grad[1]:
            if handle is not None:
                d_handle = torch.ops.maingrad.add_outer(handle, upstream, rows)
            elif ctx.sink is not None and ctx.sink.open:
                add_outer(ctx.sink, upstream, rows)
            else:
                d_weight = wide_product(upstream.t(), rows)
        if ctx.needs_input_grad[2]:
            d_bias = upstream.sum(0, dtype=torch.float32)
        return d_rows, d_weight, d_bias, d_handle, None, None, None


_terms: Callable[..., torch.Tensor] = _Terms.apply
