"""Linear layers that share an input (q, k and v; gate and up) as one GEMM in each direction."""

import operator
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import fx

from maingrad.compat import VARLEN_OPERATOR
from maingrad.kernels.linear import add_outer, extended, flat, product_dtype, project, without_autocast
from maingrad.kernels.matmul import product
from maingrad.kernels.sink import Sink

_IN_PLACE = frozenset(
    getattr(operator, name) for name in ("setitem", "iadd", "isub", "imul", "itruediv", "ipow", "imatmul")
)
_VIEWS = frozenset({"view", "reshape", "transpose", "permute", "flatten", "unflatten", "contiguous", "to"})
_ATTENTIONS = ("scaled_dot_product_attention", VARLEN_OPERATOR)


def merge_projections(graph: fx.Graph) -> None:
    """Rewrites a graph from Dynamo."""
    groups: list[list[fx.Node]] = []
    waiting: dict[tuple[Any, ...], list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target is project and (kind := _kind(node)) is not None:
            if kind not in waiting:
                groups.append(waiting.setdefault(kind, []))
            waiting[kind].append(node)
        elif _has_effects(node):
            waiting.clear()
    for group in (group for group in groups if len(group) > 1):
        inputs, weights, biases, handles, _, emulate = zip(*(node.args for node in group), strict=True)
        apart = tuple(map(_is_attended, group))
        with graph.inserting_before(group[0]):
            arguments = (inputs[0], weights, biases, handles, emulate[0], apart)
            merged = graph.call_function(project_together, arguments)
            parts = [graph.call_function(operator.getitem, (merged, at)) for at in range(len(group))]
        for node, part in zip(group, parts, strict=True):
            part.meta = node.meta
            node.replace_all_uses_with(part)
            graph.erase_node(node)
    # Dynamo declares an input where it is first used, which may now be too late.
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in graph.find_nodes(op="placeholder"):
        first.prepend(node)


def _kind(node: fx.Node) -> tuple[Any, ...] | None:
    """What projections must have in common to be merged, or None for one that cannot be."""
    arguments: Any = node.args
    inputs, weight, bias, handle, transposed, emulate = arguments
    if transposed or any(part is not None and part.op != "placeholder" for part in (weight, bias, handle)):
        return None
    example = weight.meta["example_value"]
    if example.requires_grad and handle is None:  # it has the user's hook
        return None
    return inputs, example.dtype, bias is None, handle is None, emulate


def _is_attended(node: fx.Node) -> bool:
    """Whether attention takes this value unchanged, as it does v."""
    return any(
        _is_attended(user) if user.target in _VIEWS else any(name in str(user.target) for name in _ATTENTIONS)
        for user in node.users
    )


def _has_effects(node: fx.Node) -> bool:
    """Whether it may mutate a tensor or switch a mode, so that no GEMM may move across it."""
    if node.op in ("placeholder", "get_attr"):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "_")
    changes = node.target in _IN_PLACE or "out" in node.kwargs or node.kwargs.get("inplace")
    # F.relu(x, True) has no telling name or keyword, but returns its own input.
    result = node.meta.get("example_value")
    same = isinstance(result, torch.Tensor) and any(value is True for value in node.args)
    same = same and any(result is source.meta.get("example_value") for source in node.all_input_nodes)
    return bool(changes or same or name.startswith("_") or name.endswith("_") or node.op == "call_module")


def project_together(
    inputs: torch.Tensor,
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor | None],
    handles: Sequence[torch.Tensor | None],
    emulate: bool,
    apart: tuple[bool, ...],
) -> list[torch.Tensor]:
    """A projection that is `apart` has its own GEMM in forward, though not in backward.

    Attention saves it for backward: a slice would keep the other outputs alive, or else need a copy.
    """
    rows = flat(inputs).to(product_dtype(weights[0]))
    parts = without_autocast(_Merged, rows, emulate, apart, *weights, *biases, *handles)
    return [part.view(*inputs.shape[:-1], part.shape[1]) for part in parts]


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, emulate: bool, apart: tuple[bool, ...], *tensors: Any) -> Any:
        count = len(apart)
        weights, biases, handles = tensors[:count], tensors[count : 2 * count], tensors[2 * count :]
        ctx.save_for_backward(None if handles[0] is None else rows, *weights, *handles)
        ctx.emulate, ctx.biased = emulate, biases[0] is not None
        parts: list[torch.Tensor] = []
        for _, members in groupby(range(count), key=lambda at: at if apart[at] else None):
            together = list(members)
            span = slice(together[0], together[-1] + 1)
            parts += merged_products(rows, weights[span], biases[span], emulate)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *parts: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        upstream, nothing = torch.cat(parts, 1), [None] * len(parts)
        rows, *saved = ctx.saved_tensors
        weights, handles = saved[: len(parts)], saved[len(parts) :]
        sizes = [weight.shape[0] for weight in weights]
        d_rows = _product_op(upstream, weights, None, False, ctx.emulate) if ctx.needs_input_grad[0] else None
        d_biases = upstream.sum(0, dtype=torch.float32).split(sizes) if ctx.biased else nothing
        d_handles = nothing if rows is None else add_outers_op(handles, sizes, upstream, rows)
        return d_rows, None, None, *nothing, *d_biases, *d_handles


def merged_products(
    rows: torch.Tensor, weights: Sequence[torch.Tensor], biases: Sequence[Any], emulate: bool
) -> list[torch.Tensor]:
    bias = None if biases[0] is None else torch.cat(list(biases)).to(rows.dtype)
    if len(weights) == 1:
        return [product(rows, weights[0].to(rows.dtype).t(), bias, emulate=emulate)]
    result = _product_op(rows, list(weights), bias, True, emulate)
    spans = pairwise(accumulate((weight.shape[0] for weight in weights), initial=0))
    # Copies, because the model may view or mutate each output. The compiler fuses copies of slices away, but
    # it does not recompute a `split` in backward, and would then materialise the copies and save them.
    return [result[:, slice(*span)].clone(memory_format=torch.contiguous_format) for span in spans]


def stacked(weights: list[torch.Tensor]) -> torch.Tensor:
    """A view if the weights are adjacent. All blocks share one graph, so that is known only at run time."""
    first = weights[0]
    storage = first.untyped_storage().data_ptr()
    within = all(
        weight.is_contiguous() and weight.untyped_storage().data_ptr() == storage for weight in weights
    )
    if within and all(one.data_ptr() + one.nbytes == two.data_ptr() for one, two in pairwise(weights)):
        return extended(first, sum(map(len, weights)))
    return torch.cat(weights)


@torch.library.custom_op("maingrad::merged_product", mutates_args=())
def _product_op(
    rows: torch.Tensor, weights: list[torch.Tensor], bias: torch.Tensor | None, forward: bool, emulate: bool
) -> torch.Tensor:
    matrix = stacked(weights).to(rows.dtype)
    return product(rows, matrix.t() if forward else matrix, bias, emulate=emulate)


@_product_op.register_fake
def _product_shape(
    rows: torch.Tensor, weights: list[torch.Tensor], bias: torch.Tensor | None, forward: bool, emulate: bool
) -> torch.Tensor:
    width = sum(weight.shape[0] for weight in weights) if forward else weights[0].shape[1]
    return rows.new_empty(rows.shape[0], width)


@torch.library.custom_op("maingrad::add_outers", mutates_args=())
def add_outers_op(
    handles: list[torch.Tensor], sizes: list[int], upstream: torch.Tensor, rows: torch.Tensor
) -> list[torch.Tensor]:
    sinks = [Sink.of(handle) for handle in handles]
    if all(sink.open for sink in sinks):
        upstream, rows = sinks[0].keep(upstream, rows)
        if all(one.precedes(two) for one, two in pairwise(sinks)):
            add_outer(sinks[0], upstream, rows, sinks[1:])
        else:
            for sink, part in zip(sinks, upstream.split(sizes, 1), strict=True):
                add_outer(sink, part, rows)
    return [torch.zeros_like(handle) for handle in handles]


add_outers_op.register_fake(lambda handles, *operands: [torch.empty_like(handle) for handle in handles])
