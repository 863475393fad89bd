"""Linear layers and embeddings whose weight gradient goes straight into FP32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import apply
from maingrad.kernels.matmul import add_product, product, wide_product
from maingrad.kernels.sink import Sink

Reference = Sink | torch.Tensor | None
"""Where a weight's gradient goes: into a sink, in compiled code by its handle; or else to autograd."""


def linear(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    sink: Sink | None,
    *,
    transposed: bool,
    emulate: bool,
) -> torch.Tensor:
    """``F.linear``, or with `transposed` GPT-2's ``Conv1D``. A frozen or hooked weight has no sink."""
    result: torch.Tensor = project(inputs, weight, bias, reference_to(sink), transposed, emulate)
    return result


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def project(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    reference: Reference,
    transposed: bool,
    emulate: bool,
) -> torch.Tensor:
    """One node of a compiled graph, so that `merge_projections` can find those that share an input."""
    with as_rows(inputs, weight) as rows:
        how = _Product(rows.dtype, transposed, emulate)
        result: torch.Tensor = apply(_Linear, rows, weight, bias, reference, how)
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
    """This rank's term of a 16-bit ``F.linear`` whose sum runs over several ranks, and is rounded after that.

    With `wide_output` the result is FP32. FP32 inputs get a gradient that was never rounded.
    """
    rows = inputs.reshape(-1, inputs.shape[-1])
    how = _Product(product_dtype(weight), False, emulate, wide_output)
    with torch.autocast(inputs.device.type, enabled=False):
        result: torch.Tensor = apply(_Linear, rows, weight, bias, reference, how)
    return result.view(*inputs.shape[:-1], result.shape[-1])


def product_dtype(weight: torch.Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


@contextmanager
def as_rows(inputs: torch.Tensor, weight: torch.Tensor) -> Iterator[torch.Tensor]:
    """The inputs as a matrix in the dtype of the product, with autocast set aside."""
    device, rows = inputs.device.type, inputs.reshape(-1, inputs.shape[-1])
    if not torch.is_autocast_enabled(device):
        yield rows.to(weight.dtype)
        return
    with torch.autocast(device, enabled=False):
        yield rows.to(torch.get_autocast_dtype(device))


def embedding(
    ids: torch.Tensor, weight: torch.Tensor, padding: int | None, sink: Sink | None
) -> torch.Tensor:
    """``F.embedding``, whose own backward would sum the repeats of a token in 16 bits."""
    return look_up(ids, weight, reference_to(sink), -1 if padding is None else padding)


def look_up(ids: torch.Tensor, weight: torch.Tensor, reference: Reference, padding: int) -> torch.Tensor:
    result: torch.Tensor = apply(_Embedding, ids, weight, reference, padding)
    return result


def reference_to(sink: Sink | None) -> Reference:
    if sink is None or sink.hooked:
        return None
    return sink.handle if torch.compiler.is_compiling() else sink


def _save(ctx: Any, reference: Reference, *tensors: torch.Tensor) -> None:
    handle = reference if isinstance(reference, torch.Tensor) else None
    ctx.sink = reference if handle is None else None
    ctx.save_for_backward(handle, *tensors)


@dataclass(frozen=True)
class _Product:
    dtype: torch.dtype
    """Of the factors."""
    transposed: bool
    emulate: bool
    wide_output: bool = False

    def matrix(self, weight: torch.Tensor) -> torch.Tensor:
        """As (in, out)."""
        return weight.to(self.dtype) if self.transposed else weight.to(self.dtype).t()

    def of(
        self, left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None, *, wide: bool
    ) -> torch.Tensor:
        if not wide:
            return product(left, right, bias, emulate=self.emulate)
        return wide_product(left, right) if bias is None else wide_product(left, right) + bias


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        reference: Reference,
        how: _Product,
    ) -> torch.Tensor:
        ctx.how, ctx.wide_input = how, rows.dtype != how.dtype
        rows, bias = rows.to(how.dtype), None if bias is None else bias.to(how.dtype)
        # Under autocast the weight is cast again in backward: a saved copy would outlive its release.
        _save(ctx, reference, weight, *([rows] if ctx.needs_input_grad[1] else []))
        return how.of(rows, how.matrix(weight), bias, wide=how.wide_output)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        how: _Product = ctx.how
        handle, weight, *rows = ctx.saved_tensors
        upstream = upstream.to(how.dtype)
        d_rows = d_weight = d_bias = d_handle = None
        if ctx.needs_input_grad[0]:
            d_rows = how.of(upstream, how.matrix(weight).t(), None, wide=ctx.wide_input)
        if ctx.needs_input_grad[1]:
            left, right = (rows[0], upstream) if how.transposed else (upstream, rows[0])
            if handle is not None:
                d_handle = add_outer_op(handle, left, right)
            elif ctx.sink is not None and ctx.sink.open:
                add_outer(ctx.sink, left, right)
            else:
                # Not `wide_product`, which on a GPU has no derivative for ``create_graph``.
                d_weight = left.t().float() @ right.float()
        if ctx.needs_input_grad[2]:
            d_bias = upstream.sum(0, dtype=torch.float32)
        return d_rows, d_weight, d_bias, d_handle, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ids: torch.Tensor, weight: torch.Tensor, reference: Reference, padding: int
    ) -> torch.Tensor:
        _save(ctx, reference, ids)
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


def add_outer(sink: Sink, left: torch.Tensor, right: torch.Tensor, following: Sequence[Sink] = ()) -> None:
    """Adds ``left.t() @ right``, whose last rows belong to the `following` sinks."""

    def write(target: torch.Tensor, overwrite: bool = False) -> None:
        target = extended(target, left.shape[1]) if following else target
        add_product(target, left.t(), right, overwrite=overwrite)

    sink.write(write, partial(write, overwrite=True), following)


def extended(matrix: torch.Tensor, rows: int) -> torch.Tensor:
    """A contiguous matrix together with what follows it in memory."""
    return matrix.as_strided((rows, matrix.shape[1]), (matrix.shape[1], 1))


def _add_rows(sink: Sink, ids: torch.Tensor, rows: torch.Tensor) -> None:
    sink.write(lambda target: target.index_add_(0, ids, rows))


@torch.library.custom_op("maingrad::add_outer", mutates_args=())
def add_outer_op(handle: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    sink = Sink.of(handle)
    if sink.open:
        left, right = sink.keep(left, right)
        add_outer(sink, left, right)
    return torch.zeros_like(handle)


@torch.library.custom_op("maingrad::add_rows", mutates_args=())
def _add_rows_op(handle: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    sink = Sink.of(handle)
    if sink.open:
        _add_rows(sink, *sink.keep(ids, rows))
    return torch.zeros_like(handle)


for _op in (add_outer_op, _add_rows_op):
    _op.register_fake(lambda handle, *operands: torch.empty_like(handle))
