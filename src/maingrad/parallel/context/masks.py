"""Attention masks that take memory linear in the length, and are written out for some queries at a time.

Under a causal mask, a window, chunks, documents and padding, each query sees one range of keys. A *compact*
mask has those ranges: int32, of shape (rows, 1, length, 2). It is on the host, which picks each tile's keys.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from maingrad.hf.registry import register
from maingrad.kernels.attention import Documents
from maingrad.transforms.wrap import Overlay, Wrapper, shadowed

_NAME = "maingrad_compact"


def is_compact(mask: Any) -> bool:
    return isinstance(mask, torch.Tensor) and mask.dtype == torch.int32 and mask.dim() == 4


class CompactMasks(Wrapper):
    """During its forward, the models that make masks for the blocks make compact ones."""

    def __init__(self, core: nn.Module, makers: Sequence[str], tile: int) -> None:
        """`makers` are named from `core` down. A mask of at most `tile` queries is the stock one."""
        from transformers import AttentionMaskInterface

        super().__init__(core)
        self._makers, self._tile = makers, tile
        register(AttentionMaskInterface, _NAME, _compact_mask, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        configs = {
            f"{name}.config".lstrip("."): self.module.get_submodule(name).config for name in self._makers
        }
        with shadowed(self.module, {name: self._overlay(config) for name, config in configs.items()}):
            return self.__wrapped__(*args, **kwargs)

    def _overlay(self, config: Any) -> Any:
        from maingrad.hf.masks import takes_dense_masks

        if not takes_dense_masks(config):
            return config
        text = config.get_text_config()
        overlay: Any = Overlay(config, {"_attn_implementation": _NAME, "tile": self._tile})
        inner = overlay if text is config else self._overlay(text)
        overlay.get_text_config = lambda *args, **kwargs: inner
        if text is not config:
            overlay.text_config = inner
        return overlay


def _compact_mask(**given: Any) -> Any:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

    from maingrad.hf import masks

    tile, length, config = given["config"].tile, given["kv_length"], given["config"]._original
    given["config"], stock = config, ALL_MASK_ATTENTION_FUNCTIONS[config._attn_implementation]
    cached = given["q_length"] != length or given.get("q_offset", 0) != 0
    if length <= tile or cached or given.get("allow_is_bidirectional_skip"):
        return stock(**given)
    if masks.knows_the_batch():
        return masks.host_mask(**given, as_documents=True)
    padding, window = given.get("attention_mask"), given.get("local_size") or length + 1
    skips = config._attn_implementation != "eager" and given.get("allow_is_causal_skip", True)
    if skips and window > length and (padding is None or padding.all()):
        return None
    tiles = []
    for start in range(0, length, tile):
        part = {"q_length": min(tile, length - start), "q_offset": start, "allow_is_causal_skip": False}
        seen: Any = sdpa_mask(**given | part)
        first, after = (side.to(torch.uint8).argmax(-1) for side in (seen, seen.flip(-1)))
        tiles.append(torch.stack([first, first + seen.count_nonzero(-1), length - after], -1))
    first, stop, end = torch.cat(tiles, 2).int().cpu().unbind(-1)
    if ((stop != end) & (stop != first)).any():  # such as padding within a row
        return stock(**given)
    compact = torch.stack([first, stop], -1)
    return compact if seen.is_cpu else compact.pin_memory()


class Tiles:
    """Any mask of the whole sequence: compact, `Documents`, dense, or None."""

    def __init__(self, mask: Any, like: torch.Tensor, *, causal: bool, additive: bool) -> None:
        """`like` is (rows, ..., length, width). `causal` is what None means; eager masks are `additive`."""
        rows, length, device = like.shape[0], like.shape[-2], like.device
        self._mask, self._length, self._dtype = mask, length, like.dtype if additive else None
        self._ranges = self._on_host = None
        if is_compact(mask):
            self._ranges, self._on_host = mask.to(device, non_blocking=True), mask
        elif isinstance(mask, Documents) or (mask is None and causal):
            window = (mask and mask.window) or length
            self._on_host, self._ranges = (_causal_ranges(length, window, one) for one in ("cpu", device))
            if mask is not None:
                tokens = torch.arange(rows * length, dtype=torch.int32, device=device)
                starts = mask.bounds[torch.searchsorted(mask.bounds, tokens, right=True) - 1] % length
                self._ranges = torch.maximum(self._ranges, starts.view(rows, 1, length, 1))

    def keys(self, queries: slice) -> slice:
        """Those that the queries may see. In eager attention, one that sees none averages all values."""
        if self._on_host is None:
            return slice(0, self._length)
        first, stop = self._on_host[:, :, queries].unbind(-1)
        return slice(int(first.min()), int(stop.max())) if (first < stop).all() else slice(0, self._length)

    def dense(self, queries: slice, keys: slice) -> Any:
        if self._ranges is None:
            return None if self._mask is None else self._mask[:, :, queries, keys]
        ranges = self._ranges[:, :, queries]
        places = torch.arange(keys.start, keys.stop, device=ranges.device)
        seen = (places >= ranges[..., :1]) & (places < ranges[..., 1:])
        if self._dtype is None:
            return seen
        return torch.zeros_like(seen, dtype=self._dtype).masked_fill_(~seen, torch.finfo(self._dtype).min)


def _causal_ranges(length: int, window: int, device: torch.device | str) -> torch.Tensor:
    stop = torch.arange(1, length + 1, dtype=torch.int32, device=device)
    return torch.stack([(stop - window).clamp(min=0), stop], -1)[None, None]
