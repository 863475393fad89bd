"""Which fast paths an engine uses, and why it does not use the others."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from maingrad.hf.structure import why_no_graph
from maingrad.kernels.attention import has_varlen
from maingrad.kernels.grouped import why_no_triton_gemm
from maingrad.kernels.triton_support import why_no_triton
from maingrad.loss.objective import Objective
from maingrad.optim.updater import Updater
from maingrad.plan.model import ModelPlan
from maingrad.runtime.engine_plan import EnginePlan
from maingrad.runtime.model_runner import ModelRunner
from maingrad.transforms.compile import Compiler, compiles
from maingrad.transforms.fuse import FusedLinear, FusedWeight

NO_GPU = "no GPU"
FROZEN = "nothing is trained"
REPRODUCIBLE = "reproducible is on"


def why_uncompiled(model: nn.Module, plan: ModelPlan) -> str | None:
    """What is known to keep the compiler from the blocks, before it has been tried."""
    if not plan.blocks:
        return "it finds no blocks in this model; name them with Strategy(blocks=...)"
    for block in map(model.get_submodule, plan.blocks):
        # Newer transformers checkpoint within a block's forward, where torch.compile gives up without a word.
        names = getattr(getattr(type(block).forward, "__code__", None), "co_names", ())
        if getattr(block, "gradient_checkpointing", False) and "gradient_checkpointing" in names:
            return "it cannot trace the model's own gradient checkpointing; use recompute instead"
    return None


def why_no_graphs(
    model: nn.Module, engine_plan: EnginePlan, device: torch.device, objective: Objective
) -> str | None:
    mesh, policy = engine_plan.mesh, engine_plan.policy
    if device.type != "cuda":
        return NO_GPU
    if not any(spec.trainable for spec in engine_plan.specs):
        return FROZEN
    if policy.reproducible:
        return REPRODUCIBLE
    if not compiles(engine_plan.strategy, device):
        return "compile is off"
    if engine_plan.strategy.offload_activations:
        return "a graph's memory and host addresses are fixed, and offload_activations reuses both"
    if mesh.size * mesh.ep > mesh.dp or policy.shard_gradients or policy.shard_weights:
        return "on this layout every micro-batch communicates"
    if objective.token_loss_fn is not None:
        return "a graph would freeze the Python in token_loss_fn, and the number of labels"
    return why_no_graph(model) if objective.loss_fn is None else "a graph would freeze the Python in loss_fn"


class FastPaths(NamedTuple):
    runner: ModelRunner
    engine_plan: EnginePlan
    layers: Sequence[FusedWeight]
    compiler: Compiler | None
    no_graphs: str | None


def describe_paths(paths: FastPaths, updaters: Sequence[Updater]) -> dict[str, str]:
    """As far as is known now: compiling and capturing can still fail at a step, and then warn."""
    runner, engine_plan, layers, compiler, no_graphs = paths
    precision, objective, strategy = runner.precision, runner.objective, engine_plan.strategy
    device = precision.device
    no_gpu = _unless(device.type == "cuda", NO_GPU)
    no_triton = no_gpu or why_no_triton(device)
    trained = any(isinstance(layer, FusedLinear) and layer.sink for layer in layers)
    no_loss = _unless(objective.loss_fn is None, "a loss_fn needs the whole logits") or _unless(
        runner.head is not None, "the model has no plain linear head in the compute dtype"
    )
    no_adamw = _unless(any(updater.fused for updater in updaters), "the optimizer is no plain AdamW")
    if compiler is None:
        not_compiled: str | None = NO_GPU + ", and compile is auto" if strategy.compile else "compile is off"
        if strategy.compile and strategy.reproducible:
            not_compiled = REPRODUCIBLE + ", and compile is auto"
    else:
        not_compiled = why_uncompiled(runner.module, engine_plan.plan) or compiler.failure
    reasons = {
        "fused gradient GEMMs": _unless(trained, "no plain linear layer is trained"),
        **_expert_paths(runner.module, engine_plan.plan, layers, no_gpu or why_no_triton_gemm(device)),
        "chunked loss": no_loss,
        "fused AdamW": no_adamw,
        "Triton loss": no_triton or no_loss,
        "Triton AdamW": no_triton
        or no_adamw
        or _unless(strategy.reproducible or not strategy.offload, "offload updates on the host"),
        "variable-length attention": no_gpu
        or _unless(has_varlen(device) and precision.name != "fp32", "it needs 16 bits, and Ampere or later")
        or _unless(objective.annotate is not None, "the model is no causal transformers decoder with sdpa"),
        "compiled blocks": not_compiled,
        "CUDA graphs": no_graphs if runner.graphs is None else runner.graphs.refusal,
    }
    names = defaultdict(list)
    for name, reason in reasons.items():
        names[reason].append(name)
    rows = {"fast paths": ", ".join(names.pop(None, ["none"]))}
    if names:
        rows["not in use"] = "; ".join(f"{', '.join(some)} ({reason})" for reason, some in names.items())
    return rows


def _expert_paths(
    model: nn.Module, plan: ModelPlan, layers: Sequence[FusedWeight], no_triton: str | None
) -> dict[str, str | None]:
    """Nothing for a model without stacked experts."""
    fused = {id(layer.weight) for layer in layers}
    paths: dict[str, str | None] = {}
    for name, module in model.named_modules():
        kind, known = type(module).__name__, name in plan.experts
        weights = set(map(id, module.parameters())) if known or "Experts" in kind else set()
        if known and weights & fused:
            paths |= {"grouped GEMMs": None, "Triton grouped GEMMs": no_triton}
        elif weights and not weights & fused:
            cause = "its forward was replaced" if known else "its form is unknown"
            paths[f"grouped GEMMs for {kind}"] = f"{cause}, so autograd rounds its gradients"
    return paths


def _unless(condition: bool, reason: str) -> str | None:
    return None if condition else reason
