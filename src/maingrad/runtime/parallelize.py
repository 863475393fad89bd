"""The transforms that the Engine applies to a model, in their order."""

import warnings
from functools import partial

from torch import nn

from maingrad.comm.same_batches import SameBatches
from maingrad.comm.world import World
from maingrad.errors import fall_back, listed
from maingrad.hf.eager_masks import install_eager_masks
from maingrad.hf.structure import install_host_masks
from maingrad.loss.head import defer_head
from maingrad.loss.objective import LossFunction, Objective, TokenLoss
from maingrad.optim.loads import Loads
from maingrad.parallel.context.apply import cut_at_entry
from maingrad.parallel.context.slices import Slicer
from maingrad.parallel.expert.apply import fuse_experts, wrap_layers
from maingrad.parallel.expert.balance import Balancer, Notes, note_routers
from maingrad.parallel.pipeline.apply import Chunks
from maingrad.parallel.proof.search import prove
from maingrad.parallel.proof.specimen import left_out
from maingrad.parallel.splitting import apply_splits, what_stays_whole
from maingrad.parallel.tensor.direct_use import direct_use_check, guard_split_weights
from maingrad.parallel.tensor.rng import TensorRng, rewrite_dropout
from maingrad.plan.choices import Choices
from maingrad.runtime.assembly import with_weights
from maingrad.runtime.cuda_graphs import Graphs
from maingrad.runtime.engine_plan import EnginePlan
from maingrad.runtime.executor import Executor
from maingrad.runtime.fast_paths import FROZEN, NO_GPU, FastPaths, why_no_graphs, why_uncompiled
from maingrad.runtime.model_runner import ModelRunner
from maingrad.runtime.pipeline_runner import OneStage, Pipeline
from maingrad.runtime.reproducible import guard_buffers
from maingrad.state.store import Store
from maingrad.transforms.compile import Compiled, Compiler, compiles
from maingrad.transforms.fuse import fuse
from maingrad.transforms.offload import ActivationOffload
from maingrad.transforms.precision import Precision, apply_precision
from maingrad.transforms.recompute import Recomputed, recomputed_modules
from maingrad.transforms.rng import key_block
from maingrad.transforms.state_dict import guard_state_dict
from maingrad.transforms.wrap import Wrapper


def proved_choices(model: nn.Module, estimate: EnginePlan, precision: Precision, world: World) -> Choices:
    """The first rank proves the splits for all."""
    choices = None
    with world.together():
        if world.rank == 0:
            choices = prove(
                model, estimate.plan, estimate.strategy, estimate.choices, precision.device, precision.compute
            )
            remarks = {
                "cannot prove its split of this model": choices.unproved,
                "keeps whole what would compute something else if split": what_stays_whole(
                    choices, failures=True
                ),
                "has not proved the hooks or patches, which may see only a shard, on": listed(
                    left_out(model, estimate.plan.blocks)
                ),
            }
            for remark, subject in remarks.items():
                if subject:
                    warnings.warn(f"maingrad {remark}: {subject}", stacklevel=1)
    first: Choices = world.first(choices)
    return first


def parallelize(
    model: nn.Module,
    engine_plan: EnginePlan,
    precision: Precision,
    executor: Executor,
    loss_fn: LossFunction | None,
    token_loss_fn: TokenLoss | None,
    loads: Loads,
) -> tuple[ModelRunner, FastPaths]:
    """Changes the model's modules, from the inside out."""
    plan, mesh, strategy, store = engine_plan.plan, engine_plan.mesh, engine_plan.strategy, executor.store
    splits, stack, device = engine_plan.splits, engine_plan.stack, precision.device
    tp, cp = (store.world.group(mesh.along(axis), "activations") for axis in ("tp", "cp"))
    ep = store.world.group(mesh.expert_groups(), "activations of experts")
    rng = TensorRng(device, tp.rank, store.comms.in_pass, compiled=compiles(strategy, device))

    sinks = {id(sink.parameter): sink for sink in store.gradients.sinks.values()}
    fused = fuse(model, plan, sinks, emulate=precision.emulate)
    layers = [*fused.values(), *fuse_experts(model, plan, sinks, ep, emulate=precision.emulate)]
    slicer = apply_splits(model, splits, stack, fused, (tp, cp), rng)
    guard_split_weights(model, {spec.name for spec in engine_plan.specs if spec.boxes}, plan.blocks, splits)
    head = defer_head(plan, fused, engine_plan.in_fp32, splits.rows_of(plan.head, tp))
    apply_precision(model, precision, engine_plan.in_fp32, plan.head)
    notes = note_routers(model, plan, splits.summed)
    stages = engine_plan.stages
    pipeline = Pipeline(model, plan, stages, mesh, store, strategy.overlap) if mesh.pp > 1 else OneStage()
    compiler = _wrap_blocks(model, engine_plan, store, pipeline.chunks, slicer, notes)
    cut_at_entry(model, stack, slicer)
    guard_state_dict(model, store)
    if strategy.reproducible:
        guard_buffers(model)
    annotate = install_host_masks(model, plan)
    install_eager_masks(model, plan, device, mesh.cp)
    balancer = Balancer(model, plan, strategy, notes, loads, (tp, cp))

    check_loss = direct_use_check(model, engine_plan.specs, tp)
    objective = Objective(plan, loss_fn, device, cp, check_loss, annotate, mesh.size > mesh.dp, token_loss_fn)
    no_graphs = why_no_graphs(model, engine_plan, device, objective)
    if no_graphs not in (None, NO_GPU, FROZEN) and compiler is not None and store.world.rank == 0:
        fall_back("CUDA graphs", str(no_graphs))
    graphs = None if no_graphs else Graphs(model, store, executor.stepper)
    same = SameBatches(mesh, store.world)
    runner = ModelRunner(model, executor, objective, precision, same, head, pipeline, balancer, graphs)
    return runner, FastPaths(runner, engine_plan, layers, compiler, no_graphs)


def _wrap_blocks(
    model: nn.Module,
    engine_plan: EnginePlan,
    store: Store,
    chunks: Chunks | None,
    slicer: Slicer,
    notes: Notes,
) -> Compiler | None:
    """Returns the blocks' compiler, if the strategy asks for one."""
    plan, strategy, device = engine_plan.plan, engine_plan.strategy, store.world.device
    compiler = None
    if compiles(strategy, device):
        compiler = Compiler(
            communicates=strategy.tp * strategy.cp * strategy.ep > 1,
            graph_pass=rewrite_dropout,
            reproducible=strategy.reproducible,
        )
        if reason := why_uncompiled(model, plan):
            fall_back("torch.compile", reason)
    names = recomputed_modules(model, plan.blocks, strategy)
    recomputed = list(map(model.get_submodule, names))
    # A recomputed part of a block has a graph of its own, which backward can run again.
    parts = {*recomputed, *wrap_layers(model, plan, names)}
    weights = [bucket.weight for bucket in store.buckets]
    offload = ActivationOffload(device, weights) if strategy.offload_activations else None
    for block, module in enumerate([model.get_submodule(name) for name in plan.blocks]):
        for part in reversed([one for one in module.modules() if one is module or one in parts]):
            if compiler is not None:
                Compiled(part, compiler)
            if part in recomputed:
                Recomputed(part, slicer, notes)
        if offload is not None:
            Wrapper(module, partial(offload.call, module))
        with_weights(module, partial(store.weights.block, block))
        if chunks is not None:
            Wrapper(module, partial(chunks.call, block))
        # Another stage's block moves the keys on too, so that they do not depend on pp.
        key_block(module, block, device, store.comms.in_pass)
    return compiler
