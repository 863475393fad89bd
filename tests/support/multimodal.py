"""Small multimodal checkpoints, saved as their publishers save them."""

import json

import torch
from runs import TEXTS
from transformers import AutoConfig, AutoModelForMultimodalLM

from maingrad.data import byte_tokenizer

PROCESSOR = {
    "preprocessor_config.json": b'{"image_processor_type": "CLIPImageProcessor"}',
    "video_preprocessor_config.json": b'{"fps": 2}',
    "processor_config.json": b'{"patch_size": 4}',
}
_TEXT = {"vocab_size": 272, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_TEXT |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 255, "max_position_embeddings": 64}
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_PATCHES = _VIT | {"image_size": 8, "patch_size": 4}
_QWEN = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN3 = _QWEN | {"num_position_embeddings": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
_LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_EXPERTS |= {"shared_expert_intermediate_size": 16, "router_aux_loss_coef": 0.0}
_GEMMA4 = {"vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
_PROJECTED = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
# By family: the text config's settings, the vision config's, and the whole one's.
FAMILIES = {
    "qwen3_5": (_LINEAR, _QWEN3, {}),
    "qwen3_5_moe": (_LINEAR | _EXPERTS, _QWEN3, {}),
    "qwen3_vl": (_MROPE, _QWEN3 | {"deepstack_visual_indexes": [1]}, {}),
    "qwen2_5_vl": (_MROPE, _QWEN, {}),
    "gemma3": ({}, _PATCHES, {"mm_tokens_per_image": 4}),
    "gemma4": (_GEMMA4, _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}, {}),
    "llama4": (
        {"num_local_experts": 4, "intermediate_size_mlp": 48, "router_aux_loss_coef": 0.0},
        _PATCHES | _PROJECTED,
        {},
    ),
    "mistral3": ({"model_type": "mistral"}, _PATCHES | {"model_type": "pixtral"}, {}),
    "llava": (
        {"model_type": "llama"},
        _PATCHES | {"model_type": "clip_vision_model"},
        {"image_token_id": 270},
    ),
}


def config(family):
    text, vision, whole = FAMILIES[family]
    return AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=dict(vision), **whole)


def save(family, folder, dtype=torch.float32):
    """Writes folder/model and folder/data.jsonl, and returns the flags that train the one on the other."""
    torch.manual_seed(0)
    model = AutoModelForMultimodalLM.from_config(config(family))
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.05)  # zeros and ones survive any rounding
    model.to(dtype).save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")
    for name, content in PROCESSOR.items():
        (folder / "model" / name).write_bytes(content)
    (folder / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    places = {"model": "model", "data": "data.jsonl", "data_cache_dir": "cache"}
    return [*(f"--{flag}={folder / name}" for flag, name in places.items()), "--device=cpu"]
