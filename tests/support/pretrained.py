"""Tiny models of the families whose files differ, and the contents of a ``from_pretrained`` folder."""

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "llama": {**GROUPED, "tie_word_embeddings": True},
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "gemma3_text": GROUPED,
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    # More than ten experts, so that their order as text is wrong.
    "mixtral": {**GROUPED, "num_local_experts": 11},
    # Stores q, k and v fused, and holds them apart.
    "nomic_bert": {"head_dim": 8},
}
TOKENS = torch.arange(1, 13).view(2, 6)


def tiny_config(family, **changes):
    sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(family, **{**sizes, **counts, **tokens, **FAMILIES[family], **changes})


def auto_class(family):
    return transformers.AutoModelForMaskedLM if "bert" in family else AutoModelForCausalLM


def trained(family, **changes):
    """A model in which no two tensors are alike, norms and biases included."""
    torch.manual_seed(0)
    model = auto_class(family).from_config(tiny_config(family, **changes)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    return model


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def stored(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
