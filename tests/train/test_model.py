"""The context that a model's config allows."""

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from maingrad import MaingradError, empty_weights
from maingrad.train.model import sample_length

FROM_32K = {"factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
CONTEXTS = {
    "unscaled": ("qwen3", 40960, None, 40960),
    "yarn": ("qwen3", 40960, {"rope_type": "yarn"} | FROM_32K, 131072),
    "yarn, in the old spelling": ("qwen3", 32768, {"type": "yarn", "factor": 4.0}, 131072),
    "yarn, already in the context": ("qwen3", 131072, {"rope_type": "yarn"} | FROM_32K, 131072),
    "yarn on the full-attention layers": ("olmo3", 32768, {"rope_type": "yarn"} | FROM_32K, 131072),
    "longrope": ("llama", 32768, LONG | FROM_32K, 131072),
    "linear": ("llama", 4096, {"rope_type": "linear", "factor": 2.0}, 8192),
    "dynamic": ("llama", 4096, {"rope_type": "dynamic", "factor": 2.0}, 8192),
    "llama 3.2": ("llama", 131072, LLAMA3 | {"original_max_position_embeddings": 8192}, 131072),
    "gemma 3": ("gemma3_text", 131072, {"rope_type": "linear", "factor": 8.0}, 131072),
}


@pytest.mark.parametrize(("family", "stated", "scaling", "context"), CONTEXTS.values(), ids=CONTEXTS)
def test_rope_scaling_extends_the_context_once(family, stated, scaling, context):
    sizes = {"num_hidden_layers": 6, "max_position_embeddings": stated}
    config = AutoConfig.for_model(family, **sizes, rope_scaling=scaling and dict(scaling))
    with empty_weights():
        model = AutoModelForCausalLM.from_config(config)
    assert sample_length(model, context) == context
    with pytest.raises(MaingradError, match=f"context of {context} tokens"):
        sample_length(model, context + 1)
