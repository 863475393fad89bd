"""The layers around each block's forward."""

from typing import Any

from torch import nn

from maingrad.errors import fall_back
from maingrad.parallel.pipeline.apply import Chunks, Staged
from maingrad.parallel.tensor.rng import rewrite_dropout
from maingrad.plan.comm_order import Pass
from maingrad.plan.model import ModelPlan
from maingrad.state.store import Store
from maingrad.strategy import Strategy
from maingrad.transforms.compile import Compiled, Compiler, compiles
from maingrad.transforms.recompute import Recomputed, recomputed_blocks
from maingrad.transforms.rng import KeyedBlock
from maingrad.transforms.wrap import Wrapper


class WithWeights(Wrapper):
    def __init__(self, module: nn.Module, block: int, store: Store) -> None:
        super().__init__(module)
        self._block, self._weights = block, store.weights

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights.block(self._block) as outputs:
            outputs.append(self.__wrapped__(*args, **kwargs))
        return outputs[0]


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


def wrap_blocks(
    model: nn.Module, plan: ModelPlan, strategy: Strategy, store: Store, chunks: Chunks | None
) -> Compiler | None:
    """From the inside out. Communication and seeding stay outside of what is recomputed.

    Returns the blocks' compiler, if the strategy asks for one.
    """
    again = recomputed_blocks(len(plan.blocks), float(strategy.recompute))
    communicates = strategy.tp * strategy.cp > 1
    compiler = (
        Compiler(communicates=communicates, graph_pass=rewrite_dropout)
        if compiles(strategy, store.world.device)
        else None
    )
    if compiler is not None and (reason := why_uncompiled(model, plan)):
        fall_back("torch.compile", reason)
    for block, name in enumerate(plan.blocks):
        module = model.get_submodule(name)
        if compiler is not None:
            Compiled(module, compiler)
        if block in again:
            Recomputed(module)
        WithWeights(module, block, store)
        if chunks is not None:
            Staged(module, block, chunks)
        # Another stage's block moves the keys on too, so that they do not depend on pp.
        KeyedBlock(module, block, store.world.device, lambda: store.comms.kind is not Pass.NOTHING)
    return compiler
