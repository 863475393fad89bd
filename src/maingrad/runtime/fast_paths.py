"""Which fast paths an engine uses, and why it does not use the others."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import nn

from maingrad.errors import first_line
from maingrad.kernels.attention import has_varlen
from maingrad.kernels.triton_support import why_no_triton
from maingrad.loss.objective import Objective
from maingrad.optim.updater import Updater
from maingrad.plan.model import ModelPlan
from maingrad.strategy import Strategy
from maingrad.transforms.compile import Compiler
from maingrad.transforms.fuse import Fused, FusedLinear
from maingrad.transforms.precision import Precision

NO_GPU = "no GPU"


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


def describe_paths(
    model: nn.Module,
    strategy: Strategy,
    precision: Precision,
    plan: ModelPlan,
    *,
    layers: Iterable[Fused],
    has_head: bool,
    objective: Objective,
    updaters: Sequence[Updater],
    compiler: Compiler | None,
    no_graphs: str | None,
) -> dict[str, str]:
    """As far as is known now: compiling and capturing can still fail at a step, and then warn."""
    device = precision.device
    no_gpu = _unless(device.type == "cuda", NO_GPU)
    no_triton = no_gpu or why_no_triton(device)
    trained = any(isinstance(layer, FusedLinear) and layer.sink for layer in layers)
    no_loss = _unless(objective.loss_fn is None, "a loss_fn needs the whole logits") or _unless(
        has_head, "the model has no plain linear head in the compute dtype"
    )
    no_adamw = _unless(any(updater.fused for updater in updaters), "the optimizer is no plain AdamW")
    if compiler is None:
        not_compiled: str | None = NO_GPU + ", and compile is auto" if strategy.compile else "compile is off"
    else:
        failure = None if compiler.failure is None else first_line(compiler.failure)
        not_compiled = why_uncompiled(model, plan) or failure
    reasons = {
        "fused gradient GEMMs": _unless(trained, "no plain linear layer is trained"),
        "chunked loss": no_loss,
        "fused AdamW": no_adamw,
        "Triton loss": no_triton or no_loss,
        "Triton AdamW": no_triton or no_adamw or _unless(not strategy.offload, "offload updates on the host"),
        "variable-length attention": no_gpu
        or _unless(has_varlen(device) and precision.name != "fp32", "it needs 16 bits, and Ampere or later")
        or _unless(objective.annotate is not None, "the model is no causal transformers decoder with sdpa"),
        "compiled blocks": not_compiled,
        "CUDA graphs": no_graphs,
    }
    paths = defaultdict(list)
    for path, reason in reasons.items():
        paths[reason].append(path)
    rows = {"fast paths": ", ".join(paths.pop(None, ["none"]))}
    if paths:
        rows["not in use"] = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in paths.items())
    return rows


def _unless(condition: bool, reason: str) -> str | None:
    return None if condition else reason
