"""Column-parallel and row-parallel linear layers.

Partial sums are all-reduced in FP32 and rounded once, as in one process. Rounding them first would halve the
traffic, but made the worst gradient error up to 1.4 times that of one process, on four ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from maingrad.comm.autograd import ROUTE, Collective, Cut, Route, moved, resized
from maingrad.comm.group import Group
from maingrad.comm.opaque import in_graph, ordered
from maingrad.kernels.linear import (
    Reference,
    add_outer,
    add_outer_op,
    flat,
    matrix,
    product_dtype,
    without_autocast,
)
from maingrad.kernels.matmul import add_product, fp32_product, product
from maingrad.kernels.merged import add_outers_op, merged_products, stacked
from maingrad.kernels.sink import Sink
from maingrad.transforms.fuse import FusedLinear


@dataclass(frozen=True)
class ColumnInput:
    """Under sequence parallel, `whole` is the all-gather of each rank's `part`. Else both are the input."""

    whole: torch.Tensor
    part: torch.Tensor
    cut: Cut


def column_parallel(inputs: ColumnInput, layers: Sequence[FusedLinear]) -> list[torch.Tensor]:
    """Applies layers that share an input, so that its gradient is all-reduced just once.

    That all-reduce overlaps the weight-gradient GEMMs. Under sequence parallel only this rank's slice of the
    input is saved for backward, where its all-gather overlaps the input-gradient GEMMs.
    """
    return _columns(
        inputs.part,
        inputs.whole if inputs.cut.sizes else None,
        [layer.module.weight for layer in layers],
        [layer.module.bias for layer in layers],
        [layer.reference(layer.module.weight) for layer in layers],
        [layer.transposed for layer in layers],
        inputs.cut.route(),
        layers[0].emulates(),
    )


def row_parallel(inputs: torch.Tensor, layer: FusedLinear, cut: Cut) -> torch.Tensor:
    """Applies a layer to this rank's input features, then all-reduces, or reduce-scatters along `cut`."""
    weight, size = layer.module.weight, cut.size if cut.sizes else None
    bias, sink = layer.module.bias, layer.reference(weight)
    return _rows(inputs, weight, bias, sink, layer.transposed, cut.route(), size, layer.emulates())


class _Setup(NamedTuple):
    route: Route
    sinks: Sequence[Reference]
    transposed: Sequence[bool]
    emulate: bool

    def open_sinks(self) -> list[Reference]:
        """Handles stay: whether their sinks are open is known only when the compiled code runs."""
        return [None if isinstance(sink, Sink) and not sink.open else sink for sink in self.sinks]


@in_graph
def _columns(
    source: torch.Tensor,
    whole: torch.Tensor | None,
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor | None],
    sinks: Sequence[Reference],
    transposed: Sequence[bool],
    route: Route,
    emulate: bool,
) -> list[torch.Tensor]:
    source = source.to(product_dtype(weights[0]))
    whole = source.detach() if whole is None else whole.detach().to(source.dtype)
    # Only compiled code can split a merged GEMM's output, and concatenate its gradient, without a copy.
    merged = (
        isinstance(route[0], torch.Tensor)
        and len(weights) > 1
        and not any(transposed)
        and len({(weight.dtype, bias is None) for weight, bias in zip(weights, biases, strict=True)}) == 1
        and (all(sink is not None for sink in sinks) or not any(weight.requires_grad for weight in weights))
    )
    setup = _Setup(route, sinks, transposed, emulate)
    results = without_autocast(_Columns, source, whole, setup, merged, *weights, *biases, *sinks)
    return [result.view(*whole.shape[:-1], result.shape[-1]) for result in results]


class _Columns(Collective):
    @staticmethod
    def forward(
        ctx: Any, source: torch.Tensor, whole: torch.Tensor, setup: _Setup, merged: bool, *parameters: Any
    ) -> tuple[torch.Tensor, ...]:
        count, rows = len(setup.sinks), flat(whole)
        weights = parameters[:count]
        biases = [None if bias is None else bias.to(rows.dtype) for bias in parameters[count : 2 * count]]
        ctx.setup, ctx.merged, ctx.shape, ctx.dtype = setup, merged, source.shape, source.dtype
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(source if any(ctx.needs_input_grad[4 : 4 + count]) else None, *weights)
        if merged:
            return tuple(merged_products(rows, weights, biases, setup.emulate))
        return tuple(
            product(rows, matrix(weight, flipped, rows.dtype), bias, emulate=setup.emulate)
            for weight, bias, flipped in zip(weights, biases, setup.transposed, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        setup: _Setup = ctx.setup
        source, *weights = ctx.saved_tensors
        count, needs = len(weights), ctx.needs_input_grad
        used = {at: upstream for at, upstream in enumerate(given) if upstream is not None}
        gradients: list[torch.Tensor | None] = [None] * (3 * count)
        if not used:
            return None, None, None, None, *gradients
        upstreams = [torch.cat(list(used.values()), 1)] if ctx.merged else list(used.values())
        sinks, wanted = setup.open_sinks(), needs[4 : 4 + count]
        by_layer = [[values[at] for at in used] for values in (weights, setup.transposed, sinks, wanted)]
        d_source, *returned = _gradients(*setup.route, upstreams, source, *by_layer, ctx.shape, needs[0])
        for at, upstream in used.items():
            if wanted[at] and not isinstance(sinks[at], Sink):
                gradients[at if sinks[at] is None else 2 * count + at] = returned.pop(0)
            if needs[4 + count + at]:
                gradients[count + at] = upstream.sum(0, dtype=torch.float32)
        return d_source.to(ctx.dtype) if needs[0] else None, None, None, None, *gradients


def _gradient_shapes(*arguments: Any) -> list[torch.Tensor]:
    *_, weights, _, sinks, wanted, shape, summed = arguments
    layers = zip(weights, sinks, wanted, strict=True)
    like = [weight if sink is None else sink for weight, sink, needs in layers if needs]
    first = weights[0].new_empty(shape if summed else [0], dtype=torch.float32)
    return [first, *(tensor.new_empty(tensor.shape, dtype=torch.float32) for tensor in like)]


@ordered(
    f"{ROUTE}, Tensor[] upstreams, Tensor? source, Tensor[] weights, bool[] transposed, Tensor?[] sinks, "
    "bool[] wanted, SymInt[] shape, bool summed",
    "Tensor[]",
    _gradient_shapes,
)
def _gradients(
    group: Group,
    dim: int,
    sizes: Sequence[int],
    length: int,
    upstreams: Sequence[torch.Tensor],
    source: torch.Tensor | None,
    weights: list[torch.Tensor],
    transposed: Sequence[bool],
    sinks: Sequence[Reference],
    wanted: Sequence[bool],
    shape: Sequence[int],
    summed: bool,
) -> list[torch.Tensor]:
    """The reduced input gradient if `summed`, then a gradient for each `wanted` weight or its sink's handle.

    It is one op, so that the compiler cannot undo the overlap. Merged layers share one upstream gradient.
    """
    cut = Cut(group, dim, sizes, length)
    gathering = cut.start_gather(source) if sizes and source is not None else None
    merged, dtype = len(upstreams) < len(weights), upstreams[0].dtype

    summing = None
    if summed:
        factors = zip(upstreams, [stacked(weights)] if merged else weights, transposed, strict=False)
        pairs = ((upstream, matrix(weight, flipped, dtype).t()) for upstream, weight, flipped in factors)
        terms = fp32_product(*next(pairs))
        for pair in pairs:
            add_product(terms, *pair)
        summing = cut.start_reduce(terms.view(resized(shape, dim, length) if sizes else shape))

    whole, returned = source if gathering is None else gathering(), []
    inputs: Any = None if whole is None else flat(whole)
    if merged and wanted[0]:
        returned = add_outers_op(sinks, [len(weight) for weight in weights], upstreams[0], inputs)
    elif not merged:
        for upstream, flipped, sink, needs in zip(upstreams, transposed, sinks, wanted, strict=True):
            left, right = (inputs, upstream) if flipped else (upstream, inputs)
            if needs and sink is None:
                returned.append(fp32_product(left.t(), right))
            elif needs and isinstance(sink, Sink):
                add_outer(sink, left, right)
            elif needs:
                returned.append(add_outer_op(sink, left, right))
    return [upstreams[0].new_empty(0, dtype=torch.float32) if summing is None else summing(), *returned]


@in_graph
def _rows(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    sink: Reference,
    transposed: bool,
    route: Route,
    size: int | None,
    emulate: bool,
) -> torch.Tensor:
    inputs, setup = inputs.to(product_dtype(weight)), _Setup(route, [sink], [transposed], emulate)
    result: torch.Tensor = without_autocast(_Rows, inputs, weight, bias, sink, setup, size)
    return result


class _Rows(Collective):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        sink: Reference,
        setup: _Setup,
        size: int | None,
    ) -> torch.Tensor:
        ctx.setup, ctx.shape, ctx.sliced = setup, inputs.shape, size is not None
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        shape = [*inputs.shape[:-1], weight.shape[int(setup.transposed[0])]]
        own = shape if size is None else resized(shape, setup.route[1], size)
        total = _summed_product(*setup.route, inputs, weight, setup.transposed[0], own)
        if bias is not None:
            total += bias.to(inputs.dtype)
        # Detached, because autograd would forbid changing a view in place.
        return total.to(inputs.dtype).detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        setup: _Setup = ctx.setup
        (inputs, weight), (group, dim, _, _) = ctx.saved_tensors, setup.route
        whole = flat(moved(setup.route, upstream, "gather", ctx.shape[dim]) if ctx.sliced else upstream)
        d_inputs = d_weight = d_bias = d_handle = None
        if ctx.needs_input_grad[0]:
            right = matrix(weight, setup.transposed[0], whole.dtype).t()
            d_inputs = product(whole, right, emulate=setup.emulate).view(ctx.shape)
        if ctx.needs_input_grad[1]:
            (sink,) = setup.open_sinks()
            layer = [weight], setup.transposed, [sink], [True]
            _, *returned = _gradients(group, 0, (), 0, [whole], inputs, *layer, ctx.shape, False)
            if not isinstance(sink, Sink):
                d_weight, d_handle = (returned[0], None) if sink is None else (None, returned[0])
        if ctx.needs_input_grad[2]:
            d_bias = flat(upstream).sum(0, dtype=torch.float32)
        return d_inputs, d_weight, d_bias, d_handle, None, None


@ordered(
    f"{ROUTE}, Tensor inputs, Tensor weight, bool transposed, SymInt[] shape",
    "Tensor",
    lambda *arguments: arguments[-3].new_empty(arguments[-1], dtype=torch.float32),
)
def _summed_product(
    group: Group,
    dim: int,
    sizes: Sequence[int],
    length: int,
    inputs: torch.Tensor,
    weight: torch.Tensor,
    transposed: bool,
    shape: Sequence[int],
) -> torch.Tensor:
    """One op, so that the all-reduce runs in place on the GEMM's output."""
    terms = fp32_product(flat(inputs), matrix(weight, transposed, inputs.dtype))
    return Cut(group, dim, sizes, length).reduce(terms.view(*inputs.shape[:-1], shape[-1]))
