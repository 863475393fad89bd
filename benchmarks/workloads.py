"""The models and batches that the benchmarks train."""

from dataclasses import dataclass, field, replace

import torch
import transformers

from maingrad.train.throughput import active_shares


def llama(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int) -> dict:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }


def with_experts(config: dict, count: int, per_token: int, inner: int) -> dict:
    """As a Qwen3-MoE."""
    return config | {
        "model_type": "qwen3_moe",
        "num_experts": count,
        "num_experts_per_tok": per_token,
        "moe_intermediate_size": inner,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
    }


@dataclass(frozen=True)
class Workload:
    title: str
    config: dict
    rows: int
    length: int
    peers: tuple[str, ...]
    micro_batches: int = 8
    """For each rank and step."""
    packed: bool = False
    """Whether a row holds several documents, of 512 tokens on average."""
    ranks: int = 1
    device: str = "cuda"
    strategy: dict = field(default_factory=lambda: {"precision": "bf16"})
    env: dict = field(default_factory=dict)

    def __str__(self):
        tokens = f"{self.micro_batches} x {self.rows} x {self.length} tokens"
        options = ", ".join(f"{name}={value}" for name, value in self.strategy.items())
        return f"{self.title}, {tokens} on {self.ranks} rank(s), {options}"

    def model(self) -> torch.nn.Module:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**self.config, use_cache=False)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()

    def batches(self, step: int, rank: int) -> list[dict[str, torch.Tensor]]:
        """Token ids from a skewed distribution, so that the loss falls, and a wrong update shows in it."""
        generator = torch.Generator().manual_seed(step * self.ranks + rank)
        draws = torch.rand(self.micro_batches, self.rows, self.length, generator=generator)
        ids = (self.config["vocab_size"] ** draws).long() - 1
        if not self.packed:
            return [{"input_ids": rows} for rows in ids]
        places = torch.arange(self.length)
        starts = torch.rand(ids.shape, generator=generator) < 1 / 512
        positions = places - (places * starts).cummax(-1).values
        return [{"input_ids": rows, "position_ids": at} for rows, at in zip(ids, positions, strict=True)]

    def flops_per_token(self, model: torch.nn.Module) -> float:
        """Six for each weight that a token meets, and causal attention. Recomputation does not count."""
        shares = active_shares(model)
        matrices = sum(p.numel() * shares.get(name, 1) for name, p in model.named_parameters() if p.dim() > 1)
        config = model.config
        matrices -= 0 if config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
        width = config.num_attention_heads * config.head_dim if "head_dim" in config else config.hidden_size
        return 6 * matrices + 6 * config.num_hidden_layers * width * self.length


ON_A_GPU = ("autocast", "autocast-graphs", "fsdp2", "plain-bf16", "maingrad-compact")
LLAMA_1B, SMOL = llama(2048, 8192, 16, 32, 8, 128256), llama(576, 1536, 30, 9, 3, 49152)
LLAMA_8B = llama(4096, 14336, 32, 32, 8, 128256) | {"tie_word_embeddings": False}
QWEN3 = llama(1024, 3072, 28, 16, 8, 151936) | {"model_type": "qwen3", "head_dim": 128}
# A twelfth of the blocks, for 43 GiB of state, and of the vocabulary, so that the head keeps its share.
QWEN3_MOE = with_experts(llama(2048, 6144, 4, 32, 4, 12672), 128, 8, 768) | {"head_dim": 128}
GPT2 = {"model_type": "gpt2", "vocab_size": 50257}
ON_A_CPU = Workload(
    "Llama, 30M parameters", llama(512, 1408, 8, 8, 4, 12288), 2, 128, (), micro_batches=2, device="cpu"
)
# With few tokens for each weight, the engine's own work shows, and not the matrix library's.
SHORT = replace(ON_A_CPU, rows=1, length=32)
WITHOUT_BF16 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}

WORKLOADS = {
    "A": Workload("Llama-3.2-1B's shape", LLAMA_1B, 4, 2048, ON_A_GPU),
    "B": Workload("Llama-3.2-1B's shape", LLAMA_1B, 1, 2048, ON_A_GPU),
    "C": Workload("SmolLM2-135M's shape", SMOL, 4, 1024, ON_A_GPU),
    "D": Workload(
        "Llama-3-8B's shape, offloaded",
        LLAMA_8B,
        2,
        4096,
        ("fsdp2",),
        strategy={"precision": "bf16", "offload": True, "recompute": True},
    ),
    "L": Workload("Llama-3.2-1B's shape", LLAMA_1B | {"max_position_embeddings": 2**17}, 1, 32768, (), 1),
    "Q": Workload("Qwen3-0.6B's shape", QWEN3, 4, 2048, ON_A_GPU),
    "G": Workload("GPT-2, with its stock dropout", GPT2, 4, 1024, ON_A_GPU),
    "M": Workload(
        "a twelfth of Qwen3-30B-A3B's shape", QWEN3_MOE, 4, 2048, ("fsdp2", "autocast", "plain-bf16")
    ),
    "dp": replace(ON_A_CPU, peers=("ddp",), ranks=2, strategy={"precision": "fp32"}),
    "zero3": replace(ON_A_CPU, peers=("fsdp2",), ranks=2, strategy={"precision": "fp32", "zero": 3}),
    "dp-short": replace(SHORT, peers=("ddp",), ranks=2, strategy={"precision": "fp32"}),
    "zero3-short": replace(SHORT, peers=("fsdp2",), ranks=2, strategy={"precision": "fp32", "zero": 3}),
    "dp-96": replace(SHORT, length=96, peers=("ddp",), ranks=2, strategy={"precision": "fp32"}),
    "bf16": Workload(
        "SmolLM2's shape with 8 blocks, for a CPU with bf16 instructions",
        SMOL | {"num_hidden_layers": 8},
        2,
        256,
        ("autocast",),
        micro_batches=4,
        device="cpu",
    ),
    "widened": replace(ON_A_CPU, peers=("maingrad-fp32",), env=WITHOUT_BF16),
}
