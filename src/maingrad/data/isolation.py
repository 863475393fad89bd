"""Tests whether a model attends across packed documents, by running it.

Families differ, and change between releases of transformers: some build their mask from `position_ids`, some
only take one that is given, and recurrent ones always carry their state across documents.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from maingrad.data.collate import Collator
from maingrad.errors import MaingradError

_HEAD_DIM = 16
_SMALL = {
    "vocab_size": 32,
    "vocab_size_per_layer_input": 32,
    "intermediate_size": 32,
    "intermediate_size_mlp": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "shared_intermediate_size": 16,
    "ffn_dim": 32,
    "n_inner": 32,
    "rotary_dim": 8,
}
_DOCUMENTS = ([5, 6, 7, 8], [9, 10, 11], [12, 13, 14, 15, 3])


def needs_document_mask(model: nn.Module, max_length: int) -> bool:
    """False if `position_ids` keep the documents apart; True if it needs `Collator(document_mask=True)`.

    It raises if neither does. Call it before building the engine. The model may be on the meta device.
    """
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    name, causes = type(inner or model).__name__, []
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            for masked in (False, True):
                try:
                    probe = (model if inner is None else _narrow_copy(inner)).eval()
                    if _isolates(probe, masked, {} if inner is None else {"use_cache": False}):
                        break
                    causes.append("its documents see each other")
                except Exception as error:
                    # Models raise anything for an input that they do not take.
                    causes.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}")
            else:
                raise MaingradError(
                    f"packing cannot keep documents apart in {name} (with position_ids, {causes[0]}; "
                    f"with a mask too, {causes[1]}). Turn packing off"
                )
    finally:
        for module, training in modes:
            module.training = training
    window = inner and getattr(inner.config.get_text_config(), "sliding_window", None)
    if masked and window and window < max_length:
        raise MaingradError(
            f"packing needs a mask for {name}, which would replace its sliding window of {window} tokens. "
            f"Turn packing off, or set max_length to {window}"
        )
    return masked


def _narrow_copy(model: PreTrainedModel) -> nn.Module:
    """The same architecture and layers, narrow enough to run quickly on the CPU whatever the real size."""
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):  # layers of different widths
        text.per_layer_config = None
    for tower in (getattr(config, name, None) for name in config.sub_configs):
        if tower is not None and tower is not text:
            vars(tower).update(dict.fromkeys(vars(tower).keys() & {"depth", "num_hidden_layers"}, 1))
    sizes = _SMALL | {"hidden_size": 2 * _HEAD_DIM}
    if isinstance(getattr(text, "num_attention_heads", None), int):
        sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_kv_heads"), 2)
        sizes["word_embed_proj_dim"] = 2 * _HEAD_DIM
        # Latent attention sizes its heads by other fields.
        sizes |= {} if hasattr(text, "kv_lora_rank") else {"head_dim": _HEAD_DIM}
    for name, size in sizes.items():
        derived = isinstance(getattr(type(text), name, None), property)
        if isinstance(getattr(text, name, None), int) and not derived:
            setattr(text, name, size)
    if "short_factor" in (rope := getattr(text, "rope_parameters", None) or {}):
        # LongRoPE has a factor for each pair of a head's dimensions.
        kept = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        text.rope_parameters = kept | {"rope_type": "default"}
    if "mrope_section" in rope:  # it divides a head's pairs between time, height and width
        rope["mrope_section"] = [int(_HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 2, 0, 0]
    text.pad_token_id = text.bos_token_id = text.eos_token_id = 0
    if config._attn_implementation != "sdpa":
        config._attn_implementation = "eager"
    with torch.device("cpu"):
        narrow: nn.Module = type(model)(config).float()
    # Noise makes any leak visible, even behind a gate that is initialised to zero.
    for parameter in narrow.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return narrow


def _isolates(model: nn.Module, masked: bool, extra: dict[str, Any]) -> bool:
    device = next(model.parameters(), torch.empty(0)).device

    def logits(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        inputs = {name: value.to(device) for name, value in batch.items() if name != "labels"}
        output = model(**inputs, **extra)
        if isinstance(output, Mapping):
            output = tuple(output.values())
        result: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
        return result[0]

    packed = {
        "input_ids": [token for ids in _DOCUMENTS for token in ids],
        "position_ids": [at for ids in _DOCUMENTS for at in range(len(ids))],
    }
    together = logits(Collator(document_mask=masked)([packed]))
    alone = torch.cat([logits(Collator()([{"input_ids": ids}])) for ids in _DOCUMENTS])
    bound = max(1e-4, 4 * torch.finfo(alone.dtype).eps)
    return together.shape == alone.shape and bool((together - alone).norm() <= bound * alone.norm())
