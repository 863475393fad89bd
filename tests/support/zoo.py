"""Small models and batches. Everything is seeded, so every rank and the reference build the same."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn

VOCABULARY = 101

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_FAMILIES = {
    "gpt2": {"n_inner": 48, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 2.0, "attn": "eager"},
    "gemma3_text": {"head_dim": 8, "sliding_window": 4},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "qwen2_moe": {
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 24,
    },
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.1, "output_router_logits": True},
}


def causal_lm(family="llama", **changes):
    settings = _SHAPE | _FAMILIES.get(family, {}) | changes
    attention = settings.pop("attn", None)
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1 and not parameter.is_meta:  # ones and zeros would hide mistakes
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.train()


def token_batches(step, lengths=(9, 5, 12, 7, 3), rows=2):
    """Micro-batches that differ in length and in their number of targets."""
    generator = torch.Generator().manual_seed(step)
    batches = []
    for length in lengths:
        ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
        ignored = torch.rand(ids.shape, generator=generator) < 0.2
        batches.append({"input_ids": ids, "labels": ids.masked_fill(ignored, -100)})
    return batches


def mlp(width=12, depth=3):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(6, width), *blocks, nn.Linear(width, 3))


def vector_batches(step, sizes=(4, 2, 5, 3, 6)):
    generator = torch.Generator().manual_seed(step)
    return [
        (torch.randn(size, 6, generator=generator), torch.randn(size, 3, generator=generator))
        for size in sizes
    ]


def squared_error(output, labels):
    return F.mse_loss(output.float(), labels, reduction="sum"), len(labels)


def next_token_loss(output, labels):
    logits = getattr(output, "logits", output)[:, :-1].flatten(0, 1).float()
    targets = labels[:, 1:].flatten()
    return F.cross_entropy(logits, targets, reduction="sum"), int((targets != -100).sum())


def adamw(model):
    """Two groups whose parameters alternate within a bucket."""
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0, "lr": 3e-3}]
    return torch.optim.AdamW([group for group in groups if group["params"]], lr=1e-2)


def muon_and_adamw(model):
    matrices = [p for name, p in model.named_parameters() if p.dim() == 2 and "layers" in name]
    rest = [p for name, p in model.named_parameters() if not (p.dim() == 2 and "layers" in name)]
    return [torch.optim.Muon(matrices, lr=1e-2), torch.optim.AdamW(rest, lr=1e-2)]


def named(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


class Unruly(nn.Module):
    """Calls its blocks in an unusual way."""

    def __init__(self, way):
        super().__init__()
        self.way, (self.first, *layers, self.last) = way, mlp()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        x, checkpoint = self.first(x), torch.utils.checkpoint.checkpoint
        match self.way:
            case "twice" | "reversed":
                for index in (0, 1, 0, 2, 2) if self.way == "twice" else (2, 1, 0):
                    x = self.layers[index](x)
            case "borrowed":
                for layer in self.layers:
                    x = layer(x) @ self.layers[1][0].weight
            case _:
                reentrant = self.way == "reentrant"
                x = checkpoint(lambda x: self.layers[1](self.layers[0](x)), x, use_reentrant=reentrant)
                x = checkpoint(lambda x: self.layers[0](self.layers[2](x)), x, use_reentrant=reentrant)
        return self.last(x)
