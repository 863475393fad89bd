"""The grouped GEMM of stacked experts, which accumulates their weight gradient directly in FP32.

The rows are sorted by expert, and `ends` is an int32 tensor on their device: expert e has the rows
``ends[e - 1]:ends[e]``, which may be none. Only the loops, for a CPU and a GPU without Triton, read it.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import apply
from maingrad.comm.opaque import in_graph
from maingrad.kernels.linear import Reference, save, sink_op, without_autocast
from maingrad.kernels.matmul import add_product, exact_instructions
from maingrad.kernels.sink import Sink
from maingrad.kernels.triton_support import why_no_triton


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
    """``F.linear`` in the dtype of `rows`. Each weight is (out, in), or with `transposed` (in, out)."""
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
            d_rows = apply(_Grouped, upstream, weight, None, ends, None, not ctx.transposed, ctx.emulate)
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


@torch.library.custom_op("maingrad::grouped_product", mutates_args=())
def _grouped_product(
    rows: torch.Tensor, matrices: torch.Tensor, bias: torch.Tensor | None, ends: torch.Tensor, emulate: bool
) -> torch.Tensor:
    if bias is None and _has_native_kernel(rows, matrices):
        return F.grouped_mm(rows, matrices, offs=ends)
    result = rows.new_empty(len(rows), matrices.shape[2])
    if kernels := _triton_kernels(rows):
        kernels.multiply(result, rows, matrices, bias, ends)
    else:
        multiply(result, rows, matrices, bias, ends, emulate=emulate)
    return result


def _has_native_kernel(rows: torch.Tensor, matrices: torch.Tensor) -> bool:
    """Whether torch has a kernel for these. For others it loops on the host, fails, or overflows an index."""
    if not rows.is_cuda or rows.dtype != torch.bfloat16 or torch.version.hip:
        return False
    experts, inputs, outputs = matrices.shape
    dense = rows.is_contiguous() and (matrices.is_contiguous() or matrices.mT.is_contiguous())
    aligned = not (inputs % 8 or outputs % 8 or rows.data_ptr() % 16 or matrices.data_ptr() % 16)
    fits = 0 < len(rows) * max(inputs, outputs) < 2**31 and matrices.numel() < 2**31 and experts < 1024
    return dense and aligned and fits and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


def why_no_triton_gemm(device: torch.device) -> str | None:
    """For a GPU. Before Ampere, Triton uses no tensor cores."""
    return (
        why_no_triton(device)
        if torch.cuda.get_device_capability(device) >= (8, 0)
        else "they need Ampere or later"
    )


def _triton_kernels(operand: torch.Tensor) -> Any:
    """Not on a CPU under Triton's interpreter, which cannot multiply bf16."""
    if not operand.is_cuda or why_no_triton_gemm(operand.device):
        return None
    from maingrad.kernels import triton_grouped

    return triton_grouped


def _loads(ends: torch.Tensor) -> list[int]:
    return [stop - start for start, stop in pairwise([0, *ends.tolist()])]


def multiply(
    result: torch.Tensor,
    rows: torch.Tensor,
    matrices: torch.Tensor,
    bias: torch.Tensor | None,
    ends: torch.Tensor,
    *,
    emulate: bool = True,
) -> None:
    """``result[rows of e] = rows[rows of e] @ matrices[e] + bias[e]``. `emulate` is as in `product`."""
    loads = _loads(ends)
    for expert, (own, part) in enumerate(zip(rows.split(loads), result.split(loads), strict=True)):
        if not loads[expert]:
            continue
        operands = (own, matrices[expert]) if bias is None else (bias[expert], own, matrices[expert])
        gemm: Any = torch.mm if bias is None else torch.addmm
        if emulate:
            part.copy_(gemm(*(operand.float() for operand in operands)))
        else:
            gemm(*operands, out=part)


def write_outers(
    target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, overwrite: bool
) -> None:
    """``target[e] += left[rows of e].t() @ right[rows of e]`` in FP32."""
    loads, on_host = _loads(ends), target.is_cpu
    groups = zip(loads, target.unbind(), left.t().split(loads, 1), right.split(loads), strict=True)
    with exact_instructions(left):
        for load, matrix, first, second in groups:
            if load and on_host:  # where the set-up of `add_product` takes as long as a small expert's GEMM
                matrix.addmm_(first.float(), second.float(), beta=int(not overwrite))
            elif load:
                add_product(matrix, first, second, overwrite=overwrite)
            elif overwrite:
                matrix.zero_()


def _write_outers(
    target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor, overwrite: bool
) -> None:
    kernels = _triton_kernels(target)
    (kernels.write_outers if kernels else write_outers)(target, left, right, ends, overwrite)


def _add_outers(sink: Sink, left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> None:
    write = partial(_write_outers, left=left, right=right, ends=ends)
    sink.write(partial(write, overwrite=False), partial(write, overwrite=True))


@torch.library.custom_op("maingrad::grouped_outers", mutates_args=())
def _outers(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    _write_outers(result := _empty_outers(left, right, ends), left, right, ends, overwrite=True)
    return result


def _empty_outers(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    return left.new_empty((ends.shape[0], left.shape[1], right.shape[1]), dtype=torch.float32)


def _outers_backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """For ``create_graph``."""
    left, right, ends = ctx.saved_tensors
    d_left = project_groups(right, upstream, None, ends, None, transposed=False, emulate=left.is_cpu)
    return (
        d_left,
        project_groups(left, upstream, None, ends, None, transposed=True, emulate=left.is_cpu),
        None,
    )


_outers.register_autograd(
    _outers_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
_outers.register_fake(_empty_outers)
_grouped_product.register_fake(lambda rows, matrices, *_: rows.new_empty(rows.shape[0], matrices.shape[2]))
_add_outers_op = sink_op("add_grouped_outers", _add_outers, operands=3)
