"""Small mixtures of experts, as cases for `reference`."""

from functools import partial

import families
import zoo
from reference import Case

NAMED = ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss")


def moe(family="qwen3_moe", lengths=(9, 5, 12, 7), **changes):
    model = partial(families.build, family, **{"num_hidden_layers": 2} | _FAMILIES.get(family, {}) | changes)
    return Case(model=model, batches=partial(zoo.token_batches, lengths=lengths))


_FAMILIES = {
    "gpt_oss": {"layer_types": ["sliding_attention", "full_attention"]},
    "deepseek_v3": {"first_k_dense_replace": 0},
    "llama4_text": {"no_rope_layers": [1, 0], "moe_layers": [0, 1], "layer_types": None},
    "qwen2_moe": {"layer_types": None},
}
