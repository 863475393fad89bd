"""Copies each token to the rows that it is routed to, and sums them again, with no atomics or host sync."""

from typing import Any

import torch
import torch.nn.functional as F

from maingrad.comm.autograd import apply
from maingrad.comm.opaque import in_graph


def sorted_slots(keys: torch.Tensor) -> torch.Tensor:
    """A token has k slots, each with a key in ``keys[token]``. The slots' flat indices, ordered by key.

    Row i then belongs to slot ``order[i]``. To leave slots out, give them the highest key and cut the order.
    """
    return keys.flatten().argsort(stable=True)


@in_graph
def to_rows(tokens: torch.Tensor, order: torch.Tensor, k: int) -> torch.Tensor:
    result: torch.Tensor = apply(_ToRows, tokens, order, k)
    return result


@in_graph
def to_tokens(rows: torch.Tensor, order: torch.Tensor, k: int, count: int) -> torch.Tensor:
    """For each of the `count` tokens the sum of its rows, accumulated in FP32."""
    result: torch.Tensor = apply(_ToTokens, rows, order, k, count)
    return result


class _ToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, order: torch.Tensor, k: int) -> torch.Tensor:
        ctx.save_for_backward(order)
        ctx.k, ctx.count = k, tokens.shape[0]
        return tokens.index_select(0, order // k)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return to_tokens(upstream, ctx.saved_tensors[0], ctx.k, ctx.count), None, None


class _ToTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, k: int, count: int) -> torch.Tensor:
        ctx.save_for_backward(order)
        ctx.k = k
        if rows.shape[0] == 0:
            return rows.new_zeros(count, rows.shape[1])
        numbers = torch.arange(order.shape[0], device=order.device)
        places = order.new_full((count * k,), -1).scatter(0, order, numbers).view(count, k)
        filled, places = places >= 0, places.clamp(min=0)
        if torch.compiler.is_compiling():  # which fuses the gather, the sum, and whatever made the rows
            return rows[places].where(filled[..., None], 0).sum(1, dtype=torch.float32).to(rows.dtype)
        terms = rows.detach().float() if rows.is_cpu else rows.detach()  # a CPU's bf16 kernel rounds ties up
        sums = F.embedding_bag(places, terms, per_sample_weights=filled.to(terms.dtype), mode="sum")
        return sums.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return to_rows(upstream, ctx.saved_tensors[0], ctx.k), None, None, None
