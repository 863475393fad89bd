"""EnginePlan: all that follows from a model and a Strategy, with no process group and no change to either."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from maingrad.hf.structure import plan_model
from maingrad.optim.groups import Membership
from maingrad.parallel.context.plan import Stack
from maingrad.parallel.expert.plan import plan_expert_parallel
from maingrad.parallel.pipeline.plan import plan_stages
from maingrad.parallel.splitting import inseparable, plan_splits
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.plan.choices import Choices
from maingrad.plan.layout import BucketLayout, plan_layout
from maingrad.plan.mesh import Mesh
from maingrad.plan.model import ModelPlan
from maingrad.plan.policy import ShardPolicy, check_compact_masters
from maingrad.plan.spec import ParamSpec
from maingrad.plan.stages import Stages
from maingrad.runtime.reproducible import check_reproducible
from maingrad.runtime.specs import check_recompute, describe_parameters
from maingrad.strategy import Strategy
from maingrad.transforms.fuse import check_embeddings
from maingrad.transforms.precision import fp32_modules
from maingrad.transforms.recompute import check_activations


@dataclass(frozen=True)
class EnginePlan:
    strategy: Strategy
    mesh: Mesh
    policy: ShardPolicy
    plan: ModelPlan
    in_fp32: list[str]
    """The modules that compute in FP32."""
    specs: list[ParamSpec]
    stages: Stages
    splits: SplitPlan
    stack: Stack | None
    choices: Choices

    def layouts(self, rank: int) -> list[BucketLayout]:
        return plan_layout(self.specs, self.policy, rank=rank, bucket_mb=self.strategy.bucket_mb)

    def with_policy(self, strategy: Strategy, policy: ShardPolicy) -> "EnginePlan":
        """For a strategy that splits the model as this one does."""
        specs = self.mesh.with_ranks(self.specs, policy.shards)
        return replace(self, strategy=strategy, policy=policy, specs=specs)


def plan_engine(
    model: nn.Module,
    groups: Mapping[str, Membership],
    strategy: Strategy,
    world_size: int,
    dtype: torch.dtype,
    choices: Choices | None = None,
) -> EnginePlan:
    """Refuses what cannot work. `groups` has the parameters that are trained; `dtype` is the weights'.

    Without the `choices` of a proof, it takes the best split that each module offers for granted.
    """
    choices = choices or Choices()
    mesh = Mesh.of(strategy, world_size)
    policy = ShardPolicy.of(strategy, mesh.dp * mesh.cp)
    check_compact_masters(strategy, dtype, fused=all(one.fused for one in groups.values()))
    check_embeddings(model, world_size)
    plan = plan_model(model, strategy.blocks)
    check_recompute(strategy, plan.blocks)
    in_fp32 = fp32_modules(model, strategy.keep_fp32)
    specs = describe_parameters(
        model, plan, groups, dtype=dtype, in_fp32=in_fp32, keep_whole=strategy.keep_whole
    )
    splits, stack = plan_splits(model, plan, strategy, in_fp32, choices)
    check_activations(model, plan.blocks, strategy, inseparable(model, splits, stack))
    specs = [splits.apply_to(spec) for spec in specs]
    specs = plan_expert_parallel(model, plan, mesh, specs, groups)
    stages, specs = plan_stages(model, plan, strategy, specs)
    if strategy.reproducible:
        check_reproducible(model, plan.blocks, specs)
    specs = mesh.with_ranks(specs, policy.shards)
    return EnginePlan(strategy, mesh, policy, plan, in_fp32, specs, stages, splits, stack, choices)
