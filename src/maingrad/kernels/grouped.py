"""The grouped GEMM of stacked experts, which accumulates their weight gradient directly in FP32.

The rows are sorted by expert, and `ends` is an int32 tensor on their device: expert e has the rows
``ends[e - 1]:ends[e]``, which may be none.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from maingrad.comm.opaque import in_graph
from maingrad.kernels.linear import Reference, product_dtype, save, sink_op, without_autocast
from maingrad.kernels.matmul import add_product, product
from maingrad.kernels.sink import Sink


@in_graph
def project_groups(
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    ends: torch.Tensor,
    reference: Reference,
    transposed: bool,
    emulate: bool,
) -> torch.Tensor:
    """``F.linear`` with each expert's own weight, which is (out, in), or with `transposed` (in, out)."""
    rows = rows.to(product_dtype(weight))
    result: torch.Tensor = without_autocast(
        _Grouped, rows, weight, bias, ends, reference, transposed, emulate
    )
    return result


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        ends: torch.Tensor,
        reference: Reference,
        transposed: bool,
        emulate: bool,
    ) -> Any:
        ctx.transposed, ctx.emulate = transposed, emulate
        save(ctx, reference, weight, ends, *([rows] if ctx.needs_input_grad[1] else []))
        matrices = weight.to(rows.dtype) if transposed else weight.to(rows.dtype).mT
        return _grouped_product(rows, matrices, None if bias is None else bias.to(rows.dtype), ends, emulate)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        handle, weight, ends, *rows = ctx.saved_tensors
        d_rows = d_weight = d_bias = d_handle = None
        if ctx.needs_input_grad[0]:
            matrices = weight.to(upstream.dtype).mT if ctx.transposed else weight.to(upstream.dtype)
            d_rows = _grouped_product(upstream, matrices, None, ends, ctx.emulate)
        if ctx.needs_input_grad[1]:
            left, right = (rows[0], upstream) if ctx.transposed else (upstream, rows[0])
            if handle is not None:
                d_handle = _add_outers_op(handle, left, right, ends)
            elif ctx.sink is not None and ctx.sink.open:
                _add_outers(ctx.sink, left, right, ends)
            else:
                d_weight = _outers(left, right, ends)
        if ctx.needs_input_grad[2]:
            d_bias = _outers(upstream, upstream.new_ones(upstream.shape[0], 1), ends).squeeze(-1)
        return d_rows, d_weight, d_bias, None, d_handle, None, None


def _groups(ends: torch.Tensor) -> Iterator[tuple[int, slice]]:
    return enumerate(slice(*span) for span in pairwise([0, *ends.tolist()]))


@torch.library.custom_op("maingrad::grouped_product", mutates_args=())
def _grouped_product(
    rows: torch.Tensor, matrices: torch.Tensor, bias: torch.Tensor | None, ends: torch.Tensor, emulate: bool
) -> torch.Tensor:
    result = rows.new_empty(len(rows), matrices.shape[2])
    for expert, own in _groups(ends):
        if own.start < own.stop:
            term = None if bias is None else bias[expert]
            result[own] = product(rows[own], matrices[expert], term, emulate=emulate)
    return result


def _write_outers(
    target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, overwrite: bool
) -> None:
    """``target[e] += left[rows of e].t() @ right[rows of e]`` in FP32."""
    for expert, own in _groups(ends):
        if own.start < own.stop:
            add_product(target[expert], left[own].t(), right[own], overwrite=overwrite)
        elif overwrite:
            target[expert].zero_()


def _add_outers(sink: Sink, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> None:
    write = partial(_write_outers, left=left, right=right, ends=ends)
    sink.write(partial(write, overwrite=False), partial(write, overwrite=True))


@torch.library.custom_op("maingrad::grouped_outers", mutates_args=())
def _outers(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    _write_outers(result := _empty_outers(left, right, ends), left, right, ends, overwrite=True)
    return result


def _empty_outers(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return left.new_empty((ends.shape[0], left.shape[1], right.shape[1]), dtype=torch.float32)


_outers.register_fake(_empty_outers)
_grouped_product.register_fake(lambda rows, matrices, *_: rows.new_empty(rows.shape[0], matrices.shape[2]))
_add_outers_op = sink_op("add_grouped_outers", _add_outers, operands=3)
