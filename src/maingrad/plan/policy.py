"""ShardPolicy: which state is sharded, and where it lives. The only place that knows the ZeRO stages."""

import math
from dataclasses import dataclass, replace

import torch

from maingrad.errors import MaingradError
from maingrad.plan.spec import ParamSpec
from maingrad.strategy import Strategy


@dataclass(frozen=True)
class ShardPolicy:
    shards: int = 1
    """How many ranks share one set of masters and optimizer state."""
    shard_gradients: bool = False
    """Whether every backward reduces its gradients, so that a rank keeps only its shard of them."""
    shard_weights: bool = False
    offload_state: bool = False
    offload_weights: bool = False
    compact_masters: bool = False
    """Whether a bf16 weight doubles as the high half of its master."""
    reproducible: bool = False
    """Whether each micro-batch's gradient is reduced by itself, and added in the global order."""

    @classmethod
    def of(cls, strategy: Strategy, data_ranks: int) -> "ShardPolicy":
        """The policy for `data_ranks` ranks (dp x cp) that hold the same parameters."""
        shards = (strategy.zero_group or data_ranks) if strategy.zero else 1
        if data_ranks % shards:
            sizes = ", ".join(str(n) for n in range(1, data_ranks + 1) if data_ranks % n == 0)
            raise MaingradError(
                f"zero_group={shards} does not divide the {data_ranks} data-parallel ranks: use {sizes}"
            )
        return cls(
            shards=shards,
            # One shard is the whole: releasing and gathering it would only cost time.
            shard_gradients=strategy.reproducible or (strategy.zero >= 2 and shards > 1),
            shard_weights=strategy.zero >= 3 and (shards > 1 or strategy.offload_weights),
            offload_state=strategy.offload,
            offload_weights=strategy.offload_weights,
            compact_masters=strategy.compact_masters,
            reproducible=strategy.reproducible,
        )

    def of_spec(self, spec: ParamSpec) -> "ShardPolicy":
        """Under ep, fewer ranks have the same experts to share."""
        if spec.ep == 1:
            return self
        shards = self.shards // math.gcd(self.shards, spec.ep)
        return replace(
            self,
            shards=shards,
            shard_gradients=self.shard_gradients and (shards > 1 or self.reproducible),
            shard_weights=self.shard_weights and (shards > 1 or self.offload_weights),
        )


def check_compact_masters(strategy: Strategy, weights: torch.dtype, *, fused: bool) -> None:
    """`fused` says that the fused AdamW makes every update: no other optimizer can read such masters."""
    needs = {
        "precision=bf16 and amp_level=O2": weights == torch.bfloat16,
        "torch's AdamW, without amsgrad, maximize or step hooks": fused,
    }
    for need, met in needs.items():
        if strategy.compact_masters and not met:
            raise MaingradError(f"compact_masters=True needs {need}. Set that, or leave compact_masters out")


def check_update_on_device(*, fused: bool) -> None:
    """For `reproducible` with `offload` on a GPU, where only the fused AdamW updates on the device."""
    if not fused:
        raise MaingradError(
            "reproducible=True with offload needs torch's AdamW, without amsgrad, maximize or step hooks: "
            "any other optimizer would run on the host, which rounds differently from a GPU. Leave one of "
            "the two out"
        )
