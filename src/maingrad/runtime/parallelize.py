"""The transforms that the Engine applies to a model, in their order."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from maingrad.errors import fall_back
from maingrad.hf.structure import install_host_masks, why_no_graph
from maingrad.loss.head import defer_head
from maingrad.loss.objective import LossFunction, Objective
from maingrad.parallel.pipeline.apply import Chunks, Staged
from maingrad.parallel.tensor.rng import rewrite_dropout
from maingrad.plan.comm_order import Pass
from maingrad.runtime.assembly import WithWeights
from maingrad.runtime.cuda_graphs import Graphs
from maingrad.runtime.engine_plan import EnginePlan
from maingrad.runtime.executor import Executor
from maingrad.runtime.fast_paths import NO_GPU, why_uncompiled
from maingrad.runtime.model_runner import ModelRunner
from maingrad.runtime.pipeline_runner import OneStage, Pipeline
from maingrad.runtime.splitting import Splitter
from maingrad.state.store import Store
from maingrad.transforms.compile import Compiled, Compiler, compiles
from maingrad.transforms.fuse import Fused, fuse
from maingrad.transforms.precision import Precision, apply_precision
from maingrad.transforms.recompute import Recomputed, recomputed_blocks
from maingrad.transforms.rng import KeyedBlock
from maingrad.transforms.state_dict import guard_state_dict


class Parallelized(NamedTuple):
    runner: ModelRunner
    fused: Mapping[str, Fused]
    compiler: Compiler | None
    no_graphs: str | None
    """Why no CUDA graph will be captured."""


def parallelize(
    model: nn.Module,
    engine_plan: EnginePlan,
    precision: Precision,
    executor: Executor,
    loss_fn: LossFunction | None,
) -> Parallelized:
    """Changes the model's modules, from the inside out."""
    plan, mesh, strategy, store = engine_plan.plan, engine_plan.mesh, engine_plan.strategy, executor.store
    splitter = Splitter(model, engine_plan, store.world)
    sinks = {id(sink.parameter): sink for sink in store.gradients.sinks.values()}

    fused = fuse(model, plan, sinks, emulate=precision.emulate)
    splitter.split(fused, lambda: store.comms.kind is not Pass.NOTHING)
    head = defer_head(plan, fused, engine_plan.in_fp32, splitter.rows_of(plan.head))
    apply_precision(model, precision, engine_plan.in_fp32, plan.head)
    stages = engine_plan.stages
    pipeline = Pipeline(model, plan, stages, mesh, store, strategy.overlap) if mesh.pp > 1 else OneStage()
    compiler = _wrap_blocks(model, engine_plan, store, pipeline.chunks)
    splitter.cut_at_entry()
    guard_state_dict(model, store)
    annotate = install_host_masks(model, plan)

    objective = Objective(plan, loss_fn, precision.device, splitter, annotate, digests=mesh.size > mesh.dp)
    no_graphs = _why_no_graphs(model, engine_plan, precision, loss_fn)
    if no_graphs not in (None, NO_GPU) and compiler is not None and store.world.rank == 0:
        fall_back("CUDA graphs", str(no_graphs))
    graphs = None if no_graphs else Graphs(model, store, executor.stepper)
    runner = ModelRunner(model, plan, mesh, executor, objective, precision, head, pipeline, graphs)
    return Parallelized(runner, fused, compiler, no_graphs)


def _wrap_blocks(
    model: nn.Module, engine_plan: EnginePlan, store: Store, chunks: Chunks | None
) -> Compiler | None:
    """Returns the blocks' compiler, if the strategy asks for one."""
    plan, strategy, device = engine_plan.plan, engine_plan.strategy, store.world.device
    compiler = None
    if compiles(strategy, device):
        compiler = Compiler(communicates=strategy.tp * strategy.cp > 1, graph_pass=rewrite_dropout)
        if reason := why_uncompiled(model, plan):
            fall_back("torch.compile", reason)
    recomputed = recomputed_blocks(len(plan.blocks), float(strategy.recompute))
    for block, module in enumerate([model.get_submodule(name) for name in plan.blocks]):
        if compiler is not None:
            Compiled(module, compiler)
        if block in recomputed:
            Recomputed(module)
        WithWeights(module, block, store.weights.block)
        if chunks is not None:
            Staged(module, block, chunks)
        # Another stage's block moves the keys on too, so that they do not depend on pp.
        KeyedBlock(module, block, device, lambda: store.comms.kind is not Pass.NOTHING)
    return compiler


def _why_no_graphs(
    model: nn.Module, engine_plan: EnginePlan, precision: Precision, loss_fn: LossFunction | None
) -> str | None:
    mesh, policy = engine_plan.mesh, engine_plan.policy
    if precision.device.type != "cuda":
        return NO_GPU
    if not compiles(engine_plan.strategy, precision.device):
        return "compile is off"
    if mesh.size > mesh.dp or policy.shard_gradients or policy.shard_weights:
        return "on this layout every micro-batch communicates"
    if loss_fn is not None:
        return "a graph would freeze the Python in loss_fn"
    return why_no_graph(model)
