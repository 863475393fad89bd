"""transformers' sdpa attention, with its mask decided on the host.

The stock mask code reads device tensors to learn whether a batch is padded or packed. That is a host sync,
cannot be captured in a CUDA graph, and gives packed rows a dense mask. The engine inspects the batch before
it is copied to the device instead. Any other call gets the stock mask.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from maingrad.hf.registry import register
from maingrad.kernels import attention
from maingrad.kernels.attention import Documents
from maingrad.kernels.cross_entropy import IGNORED
from maingrad.transforms.wrap import Wrapper

_NAME = "maingrad"
_KEYWORD = "maingrad_documents"
_BOUNDS: ContextVar[tuple[torch.Tensor, ...] | None] = ContextVar("document bounds", default=None)
"""During a forward whose batch the engine has seen: the documents' bounds, or () if each row is one."""


def fits(core: Any) -> bool:
    """Whether all of the model's masks are causal, with or without a sliding window."""
    config = core.config
    kinds = set(getattr(config, "layer_types", None) or ())
    return bool(
        config._attn_implementation == "sdpa"
        and config.get_text_config() is config
        and core.is_backend_compatible()
        and core.can_generate()
        and not config.is_encoder_decoder
        and getattr(config, "is_causal", True)
        and kinds <= {"full_attention", "sliding_attention"}
        and not getattr(config, "attention_chunk_size", None)
        # These kernels take no dense mask either, so such a model passes its mask on without reading it.
        and core._supports_flash_attn
        and (core._supports_flex_attn or config.model_type == "gpt2")
    )


class HostMasks(Wrapper):
    def __init__(self, core: nn.Module) -> None:
        super().__init__(core)
        self._config: Any = core.config
        _registered(self.__wrapped__, self._config)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy's config names this attention too, and may outlive this one or be in another process.
        return _registered, (self.__wrapped__, self._config)

    @staticmethod
    def annotate(kwargs: dict[str, Any], targets: torch.Tensor | None) -> dict[str, Any]:
        """Adds the documents' bounds, if CPU tensors show them. `targets` are the default loss's."""
        ids, mask, positions = (kwargs.get(key) for key in ("input_ids", "attention_mask", "position_ids"))
        others = kwargs.keys() - {"input_ids", "attention_mask", "position_ids"}
        others -= {"use_cache"} if kwargs.get("use_cache") is False else set()
        if others or not isinstance(ids, torch.Tensor) or ids.dim() != 2:
            return kwargs
        if mask is not None:
            return kwargs | {_KEYWORD: ()} if _changes_nothing(mask, ids, targets) else kwargs
        bounds: tuple[torch.Tensor, ...] = ()
        if positions is not None:
            if not _on_host(positions) or positions.shape not in (ids.shape, (1, ids.shape[1])):
                return kwargs
            bounds = (attention.document_bounds(positions.expand_as(ids)),)
            bounds = bounds if (positions.diff(dim=1) != 1).any() else ()
        return kwargs | {_KEYWORD: bounds}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bounds = kwargs.pop(_KEYWORD, None)
        if bounds is None or self._config._attn_implementation not in ("sdpa", _NAME):
            return self.__wrapped__(*args, **kwargs)
        # It stays set, because recomputation in backward must find it. Other calls then get stock masks.
        self._config._attn_implementation = _NAME
        if kwargs.get("attention_mask") is None:
            # Given any mask, transformers skips its host sync to detect packing.
            kwargs["attention_mask"] = torch.ones_like(kwargs["input_ids"], dtype=torch.bool)
        token = _BOUNDS.set(bounds)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _BOUNDS.reset(token)


def _registered(forward: Any, config: Any) -> Any:
    register(AttentionInterface, _NAME, _attend, config)
    register(AttentionMaskInterface, _NAME, host_mask, config)
    return forward


def _on_host(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def _changes_nothing(mask: Any, ids: torch.Tensor, targets: torch.Tensor | None) -> bool:
    """Under a causal mask, padding at the right is seen only by padding, which may have no targets."""
    if not _on_host(mask) or mask.shape != ids.shape:
        return False
    real = mask != 0
    if targets is None or not targets.is_cpu or targets.shape != ids.shape:
        return bool(real.all())
    return bool((real[:, 1:] <= real[:, :-1]).all() and (real | (targets == IGNORED)).all())


def takes_dense_masks(config: Any) -> bool:
    return config._attn_implementation in ("sdpa", "eager", _NAME)


def knows_the_batch() -> bool:
    return _BOUNDS.get() is not None


def host_mask(*, as_documents: bool = False, **given: Any) -> Any:
    """`as_documents` is for a caller that needs no dense mask even without the variable-length kernel."""
    bounds = _BOUNDS.get()
    if bounds is None or "allow_is_bidirectional_skip" in given:
        return sdpa_mask(**given)
    rows, length, device = given["batch_size"], given["kv_length"], given["attention_mask"].device
    window = given.get("local_size")
    window = window if window is not None and window < length else None
    plain = not given.get("use_vmap") and given.get("allow_is_causal_skip", True)
    if plain and not bounds and window is None:
        return None
    documents = Documents(bounds[0], window) if bounds else attention.whole_rows(rows, length, device, window)
    if not plain:  # the model has a mask of its own on top
        given["allow_is_causal_skip"] = False
        stock: Any = sdpa_mask(**given)
        same = attention.dense_mask(documents._replace(window=None), rows, length)
        return stock & (same | same.mT)
    compact = as_documents or attention.has_varlen(device)
    return documents if compact else attention.dense_mask(documents, rows, length)


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    if isinstance(attention_mask, Documents):
        if attention.fits_varlen(query, value, kwargs):
            return attention.varlen_attention(query, key, value, attention_mask, kwargs.get("scaling")), None
        attention_mask = attention.dense_mask(attention_mask, query.shape[0], query.shape[2])
    return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
