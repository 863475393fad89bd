"""Every causal family of the installed transformers, built small with its own mechanisms on."""

import dataclasses
import inspect
import re
from itertools import cycle, islice

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from zoo import VOCABULARY

OLDER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
"""In 5.17 Doge does not run, and the balancing losses of DBRX and JetMoE are faulty."""
NAMED = (
    "qwen3_next",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gpt_oss",
    "deepseek_v3",
    "glm4_moe_lite",
    "llama4_text",
    "gemma4_text",
    "nemotron_h",
    "granitemoehybrid",
)
LAYERS = 4

# A config's field of one of these names gets the value, unless the family leaves it unset or at zero.
_SIZES = {
    VOCABULARY: "vocab_size unpadded_vocab_size decoder_vocab_size vocab_size_per_layer_input"
    " pronunciation_vocab_size shape_vocab_size encoder_hash_byte_group_vocab ngram_vocab_size_base",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"
    " mlp_only_intermediate_size ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dff d_inner dim_ff"
    " feed_forward_size",
    32: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size"
    " output_embedding_size word_embed_proj_dim",
    24: "shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size"
    " moe_shared_expert_intermediate_size",
    16: "moe_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank o_lora_rank mamba_d_head"
    " mamba_head_dim mamba_headdim index_head_dim indexer_head_dim router_hidden_size ple_embed_dim"
    " pronunciation_embed_dim shape_embed_dim prompt_mid_dim",
    8: "head_dim swa_head_dim global_head_dim kv_channels d_head dim_head attention_head_size v_head_dim"
    " qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim state_size ssm_state_size"
    " mamba_d_state hidden_size_per_layer_input laurel_rank adapter_rank gated_norm_rank hc_lowrank"
    " query_pre_attn_scalar rel_extent index_topk",
    5: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads"
    " decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads"
    " linear_num_heads linear_num_value_heads mamba_n_heads mamba_num_heads num_experts num_local_experts"
    " n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim chunk_size mamba_chunk_size"
    " index_n_heads indexer_n_heads",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok"
    " num_experts_per_token moe_k moe_topk n_groups o_groups zero_expert_num",
    1: "first_k_dense_replace n_group topk_group num_expert_group",
}
_DEPTHS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks"}
_DEPTHS |= {"encoder_layers", "decoder_layers", "num_encoder_layers", "num_decoder_layers"}
_SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
_SHRUNK |= dict.fromkeys(_DEPTHS, LAYERS)
_ZERO = re.compile(r"dropout(_prob|_rate|_p)?$|pdrop$|layerdrop$|jitter")
_ALWAYS = {"initializer_range": 0.1, "is_decoder": True, "bos_token_id": 1, "eos_token_id": 2}

_HYBRID = ["linear_attention", "full_attention"] * 2
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    # With four layers, one lambda has a gradient that nearly cancels, and rounding alone is 1e-5 of it.
    "diffllama": {"num_hidden_layers": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_top_k": 2, "moe_loss_weight": 0.0},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v3": {"n_group": 2},
    "doge": {"is_moe": True},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"head_dim": 12, "per_layer_config": {}},
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "gemma3n_text": {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]}
    | {"initializer_range": 0.02},
    "gemma4_text": {"num_kv_shared_layers": 2, "global_head_dim": 16}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": {"num_kv_shared_layers": 2, "global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 4, "moe_topk": 2},
    # With the weights that an older transformers draws at the usual width, a scale's gradient nearly cancels.
    "hy_v4": {"intermediate_size": 64} if OLDER else {},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"floor_scale": 4, "no_rope_layers": [1, 0, 1, 0], "moe_layers": [1, 2]},
    "longcat_flash": {"head_dim": 4},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "xmod": {"default_language": "en_XX"},
}


def names():
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _fields(kind):
    """The arguments of a config class, with their defaults."""
    arguments = inspect.signature(kind.__init__).parameters.values()
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    return {argument.name: argument.default for argument in arguments} | declared


def _settings(full):
    """The arguments that make a small config of the kind of `full`."""
    fields, settings = _fields(type(full)), {}
    depth = getattr(full, "num_hidden_layers", None)
    for name, default in fields.items():
        value = vars(full).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | _settings(value)
        elif name in _ALWAYS:
            settings[name] = _ALWAYS[name]
        elif name in _SHRUNK and default and isinstance(default, int):
            settings[name] = _SHRUNK[name] if default > 1 else default
        elif _ZERO.search(name) and value:
            settings[name] = 0.0
        elif name.endswith("_token_id") and isinstance(value, int) and value >= VOCABULARY:
            settings[name] = 0 if name == "pad_token_id" else VOCABULARY + 1
        elif isinstance(value, list) and len(value) == depth and isinstance(value[0], str):
            settings[name] = list(islice(cycle(dict.fromkeys(value)), LAYERS))  # a layer of each kind
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    return settings | _EXCEPTIONS.get(full.model_type, {})


def config(family, **changes):
    full = transformers.AutoConfig.for_model(family)
    return type(full)(**_settings(full) | changes)


def build(family, **changes):
    """The same model on every rank. `attn` names the attention's implementation."""
    attention = {"attn_implementation": changes.pop("attn")} if "attn" in changes else {}
    small = config(family, **changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small, **attention)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.is_meta or not parameter.is_floating_point():
                continue
            if parameter.dim() <= 1 or parameter.min() == parameter.max():  # constants would hide mistakes
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            # These do not scale attention's scores. So sharp a softmax puts plain fp32 3e-5 from float64.
            if family.startswith(("gemma3n", "gemma4")) and name.endswith("q_norm.weight"):
                parameter.mul_(0.25)
    return model.train()
