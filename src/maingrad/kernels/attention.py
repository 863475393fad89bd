"""Causal attention within the documents of packed rows."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import varlen

from maingrad.comm.autograd import apply
from maingrad.compat import force_stride_order
from maingrad.kernels.matmul import HALF_TYPES

_FEWEST_BOUNDS = 64
_NOT_IN_KERNEL = ("position_bias", "softcap", "s_aux")
# The kernel always supports grouped-query attention, but after torch 2.11 it must be asked to.
_ASKS_FOR_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


class Documents(NamedTuple):
    bounds: torch.Tensor
    """Where each document starts among the flattened tokens, then the end; int32."""
    window: int | None = None
    """How many tokens a token sees, itself included."""

    def __getitem__(self, key: Any) -> Any:
        """Gemma 4 slices its mask down to the queries that it keeps, which in training are all."""
        whole = isinstance(key, tuple) and all(part in (slice(None), slice(0, None)) for part in key)
        return self if whole else (self.bounds, self.window)[key]


def document_bounds(position_ids: torch.Tensor) -> torch.Tensor:
    """A document starts wherever the position does not go up by one. On the host.

    Empty documents pad the list to a power of two, so that nearly all batches have one shape.
    """
    starts = F.pad(position_ids.diff(dim=1) != 1, (1, 0), value=True).flatten().nonzero()[:, 0]
    length = max(_FEWEST_BOUNDS, 1 << len(starts).bit_length())
    return F.pad(starts, (0, length - len(starts)), value=position_ids.numel()).int()


def whole_rows(rows: int, length: int, device: torch.device, window: int | None = None) -> Documents:
    return Documents(torch.arange(0, rows * length + 1, length, dtype=torch.int32, device=device), window)


def dense_mask(documents: Documents, rows: int, length: int) -> torch.Tensor:
    """The same attention as a boolean mask of shape (rows, 1, length, length)."""
    tokens = torch.arange(rows * length, dtype=torch.int32, device=documents.bounds.device)
    ids = torch.searchsorted(documents.bounds, tokens, right=True).view(rows, 1, length)
    distance = tokens[:length, None] - tokens[None, :length]
    seen = (distance >= 0) & (distance < (documents.window or length))
    return seen & (ids[..., None] == ids[..., None, :])


def has_varlen(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def fits_varlen(query: torch.Tensor, value: torch.Tensor, options: Mapping[str, Any]) -> bool:
    """`options` are the keywords of a call of transformers' attention function."""
    width = query.shape[-1]
    extras = options.get("dropout") or any(options.get(name) is not None for name in _NOT_IN_KERNEL)
    fits = value.dtype in HALF_TYPES and width == value.shape[-1] and width <= 256 and width % 8 == 0
    return fits and not extras and has_varlen(query.device)


def varlen_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, documents: Documents, scale: float | None
) -> torch.Tensor:
    """From (rows, heads, length, width) to (rows, length, heads, width), with no mask in memory."""
    rows, _, length, _ = query.shape
    # Under autocast, rotary positions leave the query and the key in FP32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if torch.compiler.is_compiling():
        query, key = apply(_TokensFirst, query), apply(_TokensFirst, key)
    query, key, value = (part.transpose(1, 2).flatten(0, 1) for part in (query, key, value))
    result = _varlen(query, key, value, documents.bounds, documents, (length, length), scale)
    return torch.unflatten(result, 0, (rows, length))


def varlen_part(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    documents: Documents,
    scale: float | None,
    start: int,
) -> torch.Tensor:
    """The same for the queries from `start` on. The kernel aligns a document's last query and last key."""
    count, results = query.shape[2], []
    for row, parts in enumerate(
        zip(query, key[:, :, : start + count], value[:, :, : start + count], strict=True)
    ):
        bounds = (documents.bounds - row * key.shape[2]).clamp(0, start + count)
        queries, keys, values = (part.transpose(0, 1).to(value.dtype) for part in parts)
        seen, longest = documents._replace(bounds=bounds), (count, start + count)
        results.append(_varlen(queries, keys, values, (bounds - start).clamp(min=0), seen, longest, scale))
    return torch.stack(results)


def _varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_bounds: torch.Tensor,
    documents: Documents,
    longest: tuple[int, int],
    scale: float | None,
) -> torch.Tensor:
    grouped: dict[str, Any] = {"enable_gqa": True} if _ASKS_FOR_GQA else {}
    window = (-1 if documents.window is None else documents.window - 1, 0)
    result = varlen.varlen_attn(
        query,
        key,
        value,
        query_bounds,
        documents.bounds,
        *longest,
        scale=scale,
        window_size=window,
        **grouped,
    )
    assert isinstance(result, torch.Tensor)
    return result


class _TokensFirst(torch.autograd.Function):
    """Makes Inductor write the rotary embedding's output token-major, instead of head-major plus a copy."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor) -> Any:
        _, count, length, width = heads.shape
        return force_stride_order(heads, (length * count * width, width, count * width, 1))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> torch.Tensor:
        return upstream
