"""What the tests of tensor and context parallel share."""

import warnings
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import torch
import torch.nn.functional as F
import zoo
from reference import Case

from maingrad.kernels import attention

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox"]
_SPECIAL = {
    "mistral": {"sliding_window": 4},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
}


def small(family="llama", **changes):
    return zoo.causal_lm(family, **{"num_hidden_layers": 2} | _SPECIAL.get(family, {}) | changes)


def lm(family="llama", **changes):
    """Lengths that no number of ranks divides, one of them below that number."""
    batches = partial(zoo.token_batches, lengths=(11, 3))
    return Case(model=partial(small, family, **changes), batches=batches, steps=1)


TIED = replace(lm(tie_word_embeddings=True, pad_token_id=70), steps=2).using(bucket_mb=0.01)


def padded_and_packed(step):
    left, right, packed = zoo.token_batches(step, lengths=(10, 7, 13))
    left["attention_mask"] = (torch.arange(10) >= torch.tensor([[0], [6]])).long()
    right["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [2]])).long()
    for batch in (left, right):
        mask = batch["attention_mask"]
        batch["labels"] = batch["labels"].masked_fill(mask * mask.roll(1, 1) == 0, -100)
    documents = [(5, 2, 6), (1, 12)]
    packed["position_ids"] = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in documents])
    packed["labels"] = packed["labels"].masked_fill(packed["position_ids"] == 0, -100)
    return [left, right, packed]


def with_lora(family="llama", *, dropout=0.0, **settings):
    import peft

    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": dropout}
    return peft.get_peft_model(small(family), peft.LoraConfig(**options | settings)).train()


def if_peft(cases):
    return cases if find_spec("peft") else {}


def varlen_by_hand(
    query,
    key,
    value,
    bounds,
    key_bounds,
    *lengths,
    scale,
    window_size,
    enable_gqa=not attention._ASKS_FOR_GQA,
):
    """What torch documents for its variable-length kernel, which exists only on CUDA."""
    parts = []
    for (start, stop), keys in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        earlier = keys[1] - keys[0] - (stop - start)
        seen = torch.ones(stop - start, keys[1] - keys[0], dtype=torch.bool).tril(earlier + window_size[1])
        seen = seen if window_size[0] < 0 else seen.triu(earlier - window_size[0])
        parts_of = query[start:stop], key[slice(*keys)], value[slice(*keys)]
        inputs = (part.transpose(0, 1)[None] for part in parts_of)
        if stop > start:
            result = F.scaled_dot_product_attention(*inputs, seen, scale=scale, enable_gqa=enable_gqa)
            parts.append(result[0].transpose(0, 1))
    return torch.cat(parts)


def force_varlen(patch):
    """Takes the variable-length route on a CPU. Returns a list that gets an entry for each call."""
    calls = []
    patch.setattr(attention, "has_varlen", lambda device: True)
    patch.setattr(attention, "HALF_TYPES", (*attention.HALF_TYPES, torch.float32))
    patch.setattr(
        attention.varlen, "varlen_attn", lambda *a, **k: (calls.append(1), varlen_by_hand(*a, **k))[1]
    )
    return calls


def compile_with(backend, declined=False):
    """In Inductor's place. The default has its choice of what to save, without the slow C++ compiler."""
    lookup = torch._dynamo.lookup_backend
    torch._dynamo.lookup_backend = lambda name: lookup(backend if name == "inductor" else name)
    warnings.filterwarnings("error", r"maingrad runs without torch\.compile")
    if declined:
        warnings.filterwarnings("ignore", r"maingrad runs without torch\.compile: .*gradient checkpointing")


def checkpointed(reentrant):
    model = small()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def partly_frozen():
    model = small("qwen2")
    for name, parameter in model.named_parameters():
        frozen = ("embed_tokens", "0.input_layernorm", "k_proj.weight", "1.mlp", "lm_head")
        parameter.requires_grad_(not any(part in name for part in frozen))
    return model


def sequence_loss(output, labels):
    """No sum over tokens, and so right only with all logits at hand."""
    scores = output.logits.float().log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])
    return scores.mean((1, 2)).square().sum(), len(labels)
