"""Linear layers whose weight is split over the tensor-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from maingrad.comm.autograd import Collective, Cut, start_sum
from maingrad.comm.group import Group
from maingrad.kernels.linear import add_outer
from maingrad.kernels.matmul import product
from maingrad.kernels.sink import Sink


@dataclass(frozen=True)
class Columns:
    """This rank's output features of a linear layer."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    sink: Sink | None
    transposed: bool


@dataclass(frozen=True)
class Gathered:
    """An input that was put together from the ranks' slices of the sequence."""

    whole: torch.Tensor
    part: torch.Tensor
    cut: Cut


def columns(
    inputs: torch.Tensor | Gathered, layers: Sequence[Columns], group: Group, *, widen: bool
) -> list[torch.Tensor]:
    """Applies layers that share an input, so that its gradient is summed over the ranks just once.

    That sum runs behind the products for the weights' gradients. Of a gathered input only this rank's slice
    is kept for backward, which gathers it again behind the products for the input's gradient.
    """
    source = inputs.part if isinstance(inputs, Gathered) else inputs
    device = source.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else layers[0].weight.dtype
    source = source.to(dtype)
    whole, cut = (inputs.whole, inputs.cut) if isinstance(inputs, Gathered) else (source, None)
    setup = _Setup([(layer.sink, layer.transposed) for layer in layers], group, cut, whole.shape, widen)
    parameters = [layer.weight for layer in layers] + [layer.bias for layer in layers]
    with torch.autocast(device, enabled=False):
        results = _Columns.apply(source, whole.detach().to(dtype), setup, *parameters)
    return [result.view(*whole.shape[:-1], result.shape[-1]) for result in results]


@dataclass(frozen=True)
class _Setup:
    layers: list[tuple[Sink | None, bool]]
    group: Group
    cut: Cut | None
    shape: torch.Size
    widen: bool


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
        rows = whole.reshape(-1, whole.shape[-1])
        results = []
        for weight, bias, (_, transposed) in zip(weights, biases, setup.layers, strict=True):
            matrix, offset = weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype)
            results.append(product(rows, matrix if transposed else matrix.t(), offset, widen=setup.widen))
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
            pairs = [(used[at], weights[at].t() if setup.layers[at][1] else weights[at]) for at in used]
            terms = _sum_of_products(pairs, widen=setup.widen).view(setup.shape)
            summing = start_sum(setup.group, terms) if cut is None else cut.start_reduce(terms)

        whole = source if gathering is None else gathering()
        rows: Any = None if whole is None else whole.reshape(-1, whole.shape[-1])
        for at, upstream in used.items():
            sink, transposed = setup.layers[at]
            if ctx.needs_input_grad[3 + at]:
                left, right = (rows, upstream) if transposed else (upstream, rows)
                if sink is not None and sink.open:
                    add_outer(sink, left, right)
                else:
                    gradients[at] = left.t().float() @ right.float()
            if ctx.needs_input_grad[3 + count + at]:
                gradients[count + at] = upstream.sum(0, dtype=torch.float32)
        return None if summing is None else summing(), None, None, *gradients


def _sum_of_products(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], *, widen: bool) -> torch.Tensor:
    dtype = pairs[0][0].dtype
    working = torch.float32 if widen else dtype
    operands = ((left.to(working), right.to(dtype).to(working)) for left, right in pairs)
    left, right = next(operands)
    total = left.new_empty(len(left), right.shape[1])
    torch.mm(left, right, out=total)
    for left, right in operands:
        total.addmm_(left, right)
    return total.to(dtype)


def add_up(terms: torch.Tensor, bias: torch.Tensor | None, group: Group, cut: Cut | None) -> torch.Tensor:
    """The sum over the ranks, or with `cut` this rank's slice of it, and then the bias. Spoils `terms`."""
    result: torch.Tensor = _AddUp.apply(terms, bias, group, cut)
    return result


class _AddUp(Collective):
    @staticmethod
    def forward(
        ctx: Any, terms: torch.Tensor, bias: torch.Tensor | None, group: Group, cut: Cut | None
    ) -> torch.Tensor:
        ctx.cut = cut
        # Detached, because autograd would forbid changing in place an input that is handed back.
        total = (start_sum(group, terms.detach()) if cut is None else cut.start_reduce(terms))()
        return total if bias is None else total.add_(bias.to(total.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gathering = None
        if ctx.cut is not None and ctx.needs_input_grad[0]:
            gathering = ctx.cut.start_gather(upstream)
        d_bias = None
        if ctx.needs_input_grad[1]:
            d_bias = upstream.reshape(-1, upstream.shape[-1]).sum(0, dtype=torch.float32)
        d_terms = upstream if ctx.cut is None else None if gathering is None else gathering()
        return d_terms, d_bias, None, None
