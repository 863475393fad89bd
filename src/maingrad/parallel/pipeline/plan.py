"""Cuts a model into pipeline chunks, and says which chunks use each parameter."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from torch import nn

from maingrad.errors import MaingradError
from maingrad.hf.model_info import config_of
from maingrad.hf.structure import find_routers
from maingrad.parallel.context.plan import FINAL_NORMS
from maingrad.plan.model import ModelPlan, inside, inside_any, matching
from maingrad.plan.schedule import Pipe
from maingrad.plan.spec import ParamSpec
from maingrad.plan.stages import PARTIAL_OUTPUTS, Stages, balanced_cuts
from maingrad.strategy import Strategy

_ATTENTIONS = "output_attentions"


def plan_stages(
    model: nn.Module, plan: ModelPlan, strategy: Strategy, specs: list[ParamSpec]
) -> tuple[Stages, list[ParamSpec]]:
    if strategy.pp == 1:
        return Stages(), specs
    pipe = Pipe.of(strategy)
    _check(model, plan, strategy, pipe)
    places = dict(_places(model, plan))
    cuts = tuple(strategy.pp_cuts) or balanced_cuts(_costs(model, plan, places), pipe.chunks)
    stages = Stages(pipe, cuts, (_ATTENTIONS,) * (plan.core is not None))
    shared = matching(model, "pp_shared", strategy.pp_shared)
    for name in shared:
        if any(inside(name, block) or inside(block, name) for block in plan.blocks):
            raise MaingradError(
                f"pp_shared names {name or 'the whole model'}, which is in a block or holds one: it is for "
                "the modules around the blocks, such as an embedding"
            )

    def placed(spec: ParamSpec) -> ParamSpec:
        names = (spec.name, *spec.aliases)
        chunks = {stages.chunk_of(block) for name in names for block in places[name]}
        if any(inside(name, module) for name in names for module in shared):
            chunks = set(range(pipe.chunks))
        return replace(spec, chunks=tuple(sorted(chunks)))

    return stages, [placed(spec) for spec in specs]


def _check(model: nn.Module, plan: ModelPlan, strategy: Strategy, pipe: Pipe) -> None:
    blocks, cuts = len(plan.blocks), list(strategy.pp_cuts)
    if blocks < pipe.chunks:
        asked = f"pp={pipe.stages}" + f" x pp_chunks={pipe.chunks_per_stage}" * (pipe.chunks_per_stage > 1)
        raise MaingradError(
            f"{asked} needs at least {pipe.chunks} blocks, and the model has {blocks}: lower it, or name "
            "smaller blocks with Strategy(blocks=...)"
        )
    if cuts and (len(cuts) != pipe.chunks - 1 or any(a >= b for a, b in pairwise([0, *cuts, blocks]))):
        even = [blocks * chunk // pipe.chunks for chunk in range(1, pipe.chunks)]
        raise MaingradError(
            f"pp_cuts={cuts} must give the first block of each of the {pipe.chunks} chunks but the first: "
            f"{pipe.chunks - 1} rising number(s) from 1 to {blocks - 1}, such as {even}"
        )
    whole = {kind for module in model.modules() for kind in getattr(module, "_no_split_modules", None) or ()}
    for name, module in model.named_modules() if strategy.blocks else ():
        if type(module).__name__ in whole and any(inside(b, name) and b != name for b in plan.blocks):
            raise MaingradError(
                f"pp cannot cut inside {name}, because its residual would have to go around the cut: name "
                f"whole layers, as in blocks=['{type(module).__name__}'], or leave blocks out"
            )
    if plan.core is not None and getattr(model.get_submodule(plan.core).config, _ATTENTIONS, False):
        raise MaingradError(PARTIAL_OUTPUTS.format(f"config.{_ATTENTIONS}"))
    if plan.outputs_router_logits and plan.balances_itself and find_routers(model):
        raise MaingradError(PARTIAL_OUTPUTS.format("config.output_router_logits"))
    if any(getattr(module, "gradient_checkpointing", False) is True for module in model.modules()):
        raise MaingradError(
            "the model's own gradient checkpointing cannot cross pipeline stages: call "
            "model.gradient_checkpointing_disable(), and use Strategy(recompute=True)"
        )


def _places(model: nn.Module, plan: ModelPlan) -> Iterator[tuple[str, set[int]]]:
    """For each name of a parameter, the blocks whose chunks hold it.

    Only a forward would show when a parameter outside the blocks is used, and there is no batch yet. Where
    its type and its place in the declaration do not tell, both ends of the pipeline hold it.
    """
    blocks = {name: block for block, name in enumerate(plan.blocks)}
    final = len(blocks) - 1
    modules = dict(model.named_modules(remove_duplicate=False))
    head = plan.head or _likely_head(modules, plan)
    in_order = type(model).forward is nn.Sequential.forward
    passed, within = -1, None
    for path, module in modules.items():
        if within is None or not inside(path, within):
            within = path if path in blocks else None
        if within is not None:
            passed = blocks[within]
            users = {passed}
        elif in_order:
            users = {max(passed, 0)}
        elif head is not None and inside(path, head):
            users = {final}
        elif head is not None and (isinstance(module, nn.Embedding) or inside_any(path, plan.towers)):
            users = {0}
        elif plan.core is not None and passed == final and set(path.split(".")) & set(FINAL_NORMS):
            users = {final}
        else:
            users = {0, max(passed, 0), final}
        for key, _ in module.named_parameters(recurse=False, remove_duplicate=False):
            yield f"{path}.{key}".lstrip("."), users


def _likely_head(modules: dict[str, nn.Module], plan: ModelPlan) -> str | None:
    """A linear layer with an output for each row of the largest embedding."""
    outside = {n: m for n, m in modules.items() if not any(inside(n, block) for block in plan.blocks)}
    rows = max((m.num_embeddings for m in outside.values() if isinstance(m, nn.Embedding)), default=None)
    found = [n for n, m in outside.items() if isinstance(m, nn.Linear) and m.out_features == rows]
    return found[0] if len(found) == 1 else None


def _costs(model: nn.Module, plan: ModelPlan, places: dict[str, set[int]]) -> list[int]:
    """Multiplications per token, by block. A layer outside the blocks is charged to the nearest one."""
    active = getattr(config_of(model.get_submodule(plan.core or "")), "num_experts_per_tok", None)
    costs = [1] * len(plan.blocks)
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) or inside_any(path, plan.towers):
            continue
        for name, parameter in module.named_parameters(path, recurse=False):
            stacked_experts = isinstance(active, int) and parameter.dim() == 3 and "experts" in name
            cost = parameter.numel() // len(parameter) * active if stacked_experts else parameter.numel()
            costs[max(places[name])] += cost
    return costs
