"""Linear layers and embeddings that accumulate their weight gradient directly in FP32."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import apply
from maingrad.comm.opaque import in_graph
from maingrad.kernels.matmul import add_product, fp32_product, product
from maingrad.kernels.sink import Sink

Reference = Sink | torch.Tensor | None
"""Where a weight's gradient goes: to a sink, to a sink's handle in compiled code, or else to autograd."""


@in_graph
def project(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    reference: Reference,
    transposed: bool,
    emulate: bool,
) -> torch.Tensor:
    """``F.linear``, or with `transposed` GPT-2's ``Conv1D``.

    It is one node of a traced graph, so that `merge_projections` can find those that share an input.
    """
    how = _Gemm(product_dtype(weight), transposed, emulate)
    result: torch.Tensor = without_autocast(_Linear, flat(inputs).to(how.dtype), weight, bias, reference, how)
    return result.view(*inputs.shape[:-1], result.shape[-1])


def project_terms(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    reference: Reference,
    *,
    emulate: bool,
    wide_output: bool,
) -> torch.Tensor:
    """This rank's partial sum of a 16-bit ``F.linear``, to be rounded only after the all-reduce.

    With `wide_output` the result is FP32. FP32 inputs get a gradient that was never rounded.
    """
    how = _Gemm(product_dtype(weight), False, emulate, wide_output)
    result: torch.Tensor = without_autocast(_Linear, flat(inputs), weight, bias, reference, how)
    return result.view(*inputs.shape[:-1], result.shape[-1])


def look_up(ids: torch.Tensor, weight: torch.Tensor, reference: Reference, padding: int) -> torch.Tensor:
    """``F.embedding``, whose own backward would sum a token's repeats in 16 bits. `padding` may be -1."""
    result: torch.Tensor = apply(_Embedding, ids, weight, reference, padding)
    return result


@in_graph
def upcast(weight: torch.Tensor, reference: Reference) -> torch.Tensor:
    """``weight.float()``, whose own backward would round the gradient to the weight's dtype."""
    result: torch.Tensor = apply(_Upcast, weight, reference)
    return result


def product_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def without_autocast(function: Any, inputs: torch.Tensor, *rest: Any) -> Any:
    """Applies an autograd Function that does its own casts."""
    device = inputs.device.type
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        return function.apply(inputs, *rest)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def matrix(weight: torch.Tensor, transposed: bool, dtype: torch.dtype) -> torch.Tensor:
    """The weight as (in, out)."""
    return weight.to(dtype) if transposed else weight.to(dtype).t()


def save(ctx: Any, reference: Reference, *tensors: torch.Tensor) -> None:
    handle = reference if isinstance(reference, torch.Tensor) else None
    ctx.sink = reference if handle is None else None
    ctx.save_for_backward(handle, *tensors)


@dataclass(frozen=True)
class _Gemm:
    dtype: torch.dtype
    """Of the operands."""
    transposed: bool
    emulate: bool
    fp32_output: bool = False

    def run(self, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None, fp32: bool) -> Any:
        if not fp32:
            return product(left, right, bias, emulate=self.emulate)
        return fp32_product(left, right) if bias is None else fp32_product(left, right) + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: Any, reference: Reference, how: _Gemm
    ) -> Any:
        ctx.how, ctx.fp32_input = how, rows.dtype != how.dtype
        rows, bias = rows.to(how.dtype), None if bias is None else bias.to(how.dtype)
        # Under autocast the weight is cast again in backward: a saved copy would outlive ZeRO 3's release.
        save(ctx, reference, weight, *([rows] if ctx.needs_input_grad[1] else []))
        return how.run(rows, matrix(weight, how.transposed, how.dtype), bias, how.fp32_output)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        how: _Gemm = ctx.how
        handle, weight, *rows = ctx.saved_tensors
        upstream = upstream.to(how.dtype)
        d_rows = d_weight = d_bias = d_handle = None
        if ctx.needs_input_grad[0]:
            d_rows = how.run(upstream, matrix(weight, how.transposed, how.dtype).t(), None, ctx.fp32_input)
        if ctx.needs_input_grad[1]:
            left, right = (rows[0], upstream) if how.transposed else (upstream, rows[0])
            if handle is not None:
                d_handle = add_outer_op(handle, left, right)
            elif ctx.sink is not None and ctx.sink.open:
                add_outer(ctx.sink, left, right)
            else:
                # Not `fp32_product`, which on a GPU has no derivative for ``create_graph``.
                d_weight = left.t().float() @ right.float()
        if ctx.needs_input_grad[2]:
            d_bias = upstream.sum(0, dtype=torch.float32)
        return d_rows, d_weight, d_bias, d_handle, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: torch.Tensor, weight: torch.Tensor, reference: Reference, padding: int
    ) -> torch.Tensor:
        save(ctx, reference, ids)
        ctx.padding, ctx.shape = padding, weight.shape
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        handle, ids = ctx.saved_tensors
        ids, rows = ids.reshape(-1), upstream.reshape(-1, ctx.shape[1]).float()
        if ctx.padding >= 0:
            rows = rows.masked_fill((ids == ctx.padding)[:, None], 0)
        if handle is not None:
            return None, None, _add_rows_op(handle, ids, rows), None
        if ctx.sink is not None and ctx.sink.open:
            _add_rows(ctx.sink, ids, rows)
            return None, None, None, None
        return None, rows.new_zeros(ctx.shape).index_add(0, ids, rows), None, None


class _Upcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, reference: Reference) -> torch.Tensor:
        save(ctx, reference)
        return weight.float()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if (handle := ctx.saved_tensors[0]) is not None:
            return None, add_whole_op(handle, upstream)
        if ctx.sink is not None and ctx.sink.open:
            _add_whole(ctx.sink, upstream)
            return None, None
        return upstream, None


def add_outer(sink: Sink, left: torch.Tensor, right: torch.Tensor, following: Sequence[Sink] = ()) -> None:
    """The weight-gradient GEMM: adds ``left.t() @ right``, whose last rows go to the `following` sinks."""

    def write(target: torch.Tensor, overwrite: bool = False) -> None:
        target = extended(target, left.shape[1]) if following else target
        add_product(target, left.t(), right, overwrite=overwrite)

    sink.write(write, partial(write, overwrite=True), following)


def extended(first: torch.Tensor, rows: int) -> torch.Tensor:
    """A contiguous matrix together with the rows that follow it in memory."""
    return first.as_strided((rows, first.shape[1]), (first.shape[1], 1))


def _add_rows(sink: Sink, ids: torch.Tensor, rows: torch.Tensor) -> None:
    def add_sums(target: torch.Tensor) -> None:
        """A token's repeats are summed first, so that it is all one if a tied head's term comes later."""
        before = target.index_select(0, ids)
        target.index_fill_(0, ids.long(), 0).index_add_(0, ids, rows)
        target.index_copy_(0, ids.long(), before.add_(target.index_select(0, ids)))

    sink.write(add_sums if sink.reproducible else lambda target: target.index_add_(0, ids, rows))


def _add_whole(sink: Sink, gradient: torch.Tensor) -> None:
    sink.write(lambda target: target.add_(gradient), lambda target: target.copy_(gradient))


def sink_op(name: str, add: Any, operands: int = 2) -> Any:
    """The opaque op through which compiled code calls ``add(sink, *tensors)``."""

    def run(handle: torch.Tensor, *tensors: torch.Tensor) -> torch.Tensor:
        if (sink := Sink.of(handle)).open:
            add(sink, *sink.keep(*tensors))
        return torch.zeros_like(handle)

    schema = f"(Tensor handle, {', '.join(f'Tensor operand{at}' for at in range(operands))}) -> Tensor"
    op = torch.library.custom_op(f"maingrad::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(lambda handle, *tensors: torch.empty_like(handle))
    return op


add_outer_op, _add_rows_op = sink_op("add_outer", add_outer), sink_op("add_rows", _add_rows)
add_whole_op = sink_op("add_whole", _add_whole, operands=1)
