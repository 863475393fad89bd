"""Linear layers whose weight is split over the tensor-parallel ranks.

The ranks' terms of a product are summed in FP32 and rounded once, as one process's are. Rounding each first
halves the traffic, but made the worst gradient's error up to 1.4 times that of one process on four ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from maingrad.comm.autograd import Collective, Cut, Pending, apply, start_sum
from maingrad.comm.group import Group
from maingrad.kernels.linear import add_outer, product_dtype
from maingrad.kernels.matmul import add_product, product, wide_product
from maingrad.kernels.sink import Sink


@dataclass(frozen=True)
class Part:
    """What this rank has of a linear layer."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    sink: Sink | None
    transposed: bool

    def forward_matrix(self, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """As (in, out)."""
        return weight.to(dtype) if self.transposed else weight.to(dtype).t()

    def weight_gradient(self, inputs: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor | None:
        """None if it went into the sink."""
        left, right = (inputs, upstream) if self.transposed else (upstream, inputs)
        if self.sink is None or not self.sink.open:
            return wide_product(left.t(), right)
        add_outer(self.sink, left, right)
        return None


@dataclass(frozen=True)
class Gathered:
    """An input that was put together from the ranks' slices of the sequence."""

    whole: torch.Tensor
    part: torch.Tensor
    cut: Cut


def columns(
    inputs: torch.Tensor | Gathered, layers: Sequence[Part], group: Group, *, widen: bool
) -> list[torch.Tensor]:
    """Applies layers that share an input, so that its gradient is summed over the ranks just once.

    That sum runs behind the products for the weights' gradients. Of a gathered input only this rank's slice
    is kept for backward, which gathers it again behind the products for the input's gradient.
    """
    source = inputs.part if isinstance(inputs, Gathered) else inputs
    dtype = product_dtype(layers[0].weight)
    source = source.to(dtype)
    whole, cut = (inputs.whole, inputs.cut) if isinstance(inputs, Gathered) else (source, None)
    setup = _Setup(layers, group, cut, whole.shape, widen)
    parameters = [layer.weight for layer in layers] + [layer.bias for layer in layers]
    with torch.autocast(source.device.type, enabled=False):
        results = apply(_Columns, source, whole.detach().to(dtype), setup, *parameters)
    return [result.view(*whole.shape[:-1], result.shape[-1]) for result in results]


@dataclass(frozen=True)
class _Setup:
    layers: Sequence[Part]
    group: Group
    cut: Cut | None
    shape: torch.Size
    widen: bool

    def start_sum(self, terms: torch.Tensor) -> Pending:
        return start_sum(self.group, terms) if self.cut is None else self.cut.start_reduce(terms)


class _Columns(Collective):
    @staticmethod
    def forward(
        ctx: Any, source: torch.Tensor, whole: torch.Tensor, setup: _Setup, *parameters: Any
    ) -> tuple[torch.Tensor, ...]:
        count = len(setup.layers)
        weights, biases = parameters[:count], parameters[count:]
        ctx.setup = setup
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(source if any(ctx.needs_input_grad[3 : 3 + count]) else None, *weights)
        flat, ctx.dtype = _flat(whole), whole.dtype
        results = []
        for weight, bias, layer in zip(weights, biases, setup.layers, strict=True):
            offset = None if bias is None else bias.to(flat.dtype)
            results.append(product(flat, layer.forward_matrix(weight, flat.dtype), offset, widen=setup.widen))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        setup: _Setup = ctx.setup
        source, *weights = ctx.saved_tensors
        cut, count = setup.cut, len(weights)
        used = {at: upstream for at, upstream in enumerate(upstreams) if upstream is not None}
        gradients: list[torch.Tensor | None] = [None] * (2 * count)
        gathering = None if cut is None or source is None else cut.start_gather(source)

        summing = None
        if ctx.needs_input_grad[0] and used:
            pairs = ((used[at], setup.layers[at].forward_matrix(weights[at], ctx.dtype).t()) for at in used)
            terms = wide_product(*next(pairs))
            for pair in pairs:
                add_product(terms, *pair)
            summing = setup.start_sum(terms.view(setup.shape))

        whole = source if gathering is None else gathering()
        flat: Any = None if whole is None else _flat(whole)
        for at, upstream in used.items():
            if ctx.needs_input_grad[3 + at]:
                gradients[at] = setup.layers[at].weight_gradient(flat, upstream)
            if ctx.needs_input_grad[3 + count + at]:
                gradients[count + at] = upstream.sum(0, dtype=torch.float32)
        return None if summing is None else summing().to(ctx.dtype), None, None, *gradients


def rows(inputs: torch.Tensor, layer: Part, group: Group, cut: Cut | None, *, widen: bool) -> torch.Tensor:
    """Applies a layer to this rank's input features, and sums over the ranks; with `cut`, for this slice."""
    inputs = inputs.to(product_dtype(layer.weight))
    setup = _Setup([layer], group, cut, inputs.shape, widen)
    with torch.autocast(inputs.device.type, enabled=False):
        result: torch.Tensor = apply(_Rows, inputs, layer.weight, layer.bias, setup)
    return result


class _Rows(Collective):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, setup: _Setup
    ) -> torch.Tensor:
        ctx.setup = setup
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        matrix = setup.layers[0].forward_matrix(weight, inputs.dtype)
        terms = wide_product(_flat(inputs), matrix).view(*inputs.shape[:-1], matrix.shape[1])
        total = setup.start_sum(terms)()
        if bias is not None:
            total += bias.to(inputs.dtype)
        # Detached, because autograd would forbid changing a view in place.
        return total.to(inputs.dtype).detach()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        setup: _Setup = ctx.setup
        (inputs, weight), (layer,) = ctx.saved_tensors, setup.layers
        whole = _flat(upstream if setup.cut is None else setup.cut.start_gather(upstream)())
        d_inputs = d_weight = d_bias = None
        if ctx.needs_input_grad[0]:
            matrix = layer.forward_matrix(weight, whole.dtype).t()
            d_inputs = product(whole, matrix, widen=setup.widen).view(setup.shape)
        if ctx.needs_input_grad[1]:
            d_weight = layer.weight_gradient(_flat(inputs), whole)
        if ctx.needs_input_grad[2]:
            d_bias = _flat(upstream).sum(0, dtype=torch.float32)
        return d_inputs, d_weight, d_bias, None


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
