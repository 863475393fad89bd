"""Plans context and sequence parallel: where the sequence is sharded, and which models are refused."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch import nn

from maingrad.compat import ConvBase, NormBase, own_children
from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_attention, names_used
from maingrad.parallel.tensor.partition import divisors
from maingrad.parallel.tensor.plan import Heads
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.parallel.tensor.styles import REPLICATED, SUMMED, pattern_for
from maingrad.plan.model import ModelPlan, inside
from maingrad.strategy import Strategy

FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
_ACROSS_POSITIONS = (ConvBase, NormBase, nn.RNNBase, nn.GroupNorm)


@dataclass(frozen=True)
class Stack:
    """Where each rank holds a slice of the sequence: from the first block to the end of `last`."""

    trunk: str
    """The module that calls the blocks, and passes its keywords on to them."""
    blocks: tuple[str, ...]
    last: str
    """The final norm, or else the last block."""
    attentions: tuple[str, ...]
    """The only modules in the blocks that mix positions."""


def plan_sequence(
    model: nn.Module, plan: ModelPlan, splits: SplitPlan, strategy: Strategy
) -> tuple[SplitPlan, Stack | None]:
    """Also returns `splits`: sequence parallel sums more of the gradients over tp."""
    if strategy.cp == 1 and not strategy.sequence_parallel:
        return splits, None

    def refuse(reason: str) -> NoReturn:
        option = f"cp={strategy.cp}" if strategy.cp > 1 else "sequence_parallel"
        raise MaingradError(f"{option} cannot split the sequence: {reason}. Use tp alone, zero or pp instead")

    trunks = {block.rpartition(".")[0].rpartition(".")[0] for block in plan.blocks}
    if plan.core is None or len(trunks) != 1:
        refuse(f"it needs a transformers model with one list of blocks, which {type(model).__name__} is not")
    name = trunks.pop()
    trunk: Any = model.get_submodule(name)
    if not hasattr(trunk, "config") or not _takes_keywords(trunk, "input_ids"):
        refuse(
            f"{type(trunk).__name__}, which holds the blocks, does not take input_ids and pass keywords on"
        )
    if plan.auxiliary_coefficient:
        refuse("the routers' auxiliary loss needs all its tokens (router_aux_loss_coef=0 leaves it out)")
    for kind in getattr(trunk.config, "layer_types", None) or ():
        if kind not in _ATTENTION_LAYERS:
            refuse(f"the model has layers of type {kind}")
    if getattr(trunk.config, "hidden_size_per_layer_input", 0):
        refuse("each block takes a second input for every token (hidden_size_per_layer_input)")

    attentions = []
    for block in plan.blocks:
        within = dict(model.get_submodule(block).named_modules(prefix=block))
        for key, module in within.items():
            if isinstance(module, _ACROSS_POSITIONS):
                refuse(f"{key} is a {type(module).__name__}, which looks across positions")
        found = [key for key, module in within.items() if is_attention(module)]
        if len(found) != 1 or found == [block] or not _takes_keywords(within[block]):
            refuse(f"{block} has no single attention that goes through transformers' attention interface")
        attentions += found
    if len(plan.blocks) != len(own_children(model.get_submodule(plan.blocks[0].rpartition(".")[0]))):
        refuse("Strategy(blocks=...) leaves out some of the model's layers")

    if strategy.cp > 1:
        for key in attentions:
            attention = model.get_submodule(key)
            if list(attention.parameters(recurse=False)) or "arange" in names_used(attention):
                refuse(f"{key} has parameters or positions of its own, beside those of its layers")
            _check_heads(key, attention, splits, strategy)
    # A norm without parameters may be in use before the blocks too.
    weighted = [key for key, child in trunk.named_children() if next(child.parameters(), None) is not None]
    norms = [f"{name}.{key}".lstrip(".") for key in weighted if key in FINAL_NORMS]
    stack = Stack(name, plan.blocks, norms[0] if len(norms) == 1 else plan.blocks[-1], tuple(attentions))
    if not strategy.sequence_parallel:
        return splits, stack
    if reason := _why_not_gathered(splits, plan.blocks, attentions):
        refuse(reason)
    _check_trunk(trunk, name, [*plan.blocks, *norms, *splits.styled, *filter(None, [plan.head])])
    return replace(splits, summed=(*splits.summed, *plan.blocks, stack.last)), stack


def _check_trunk(trunk: nn.Module, prefix: str, known: Sequence[str]) -> None:
    """A parameter that is used between the blocks sees one slice, and only a forward would show that."""
    embeddings = [
        f"{prefix}.{key}".lstrip(".")
        for key, child in trunk.named_children()
        if any(isinstance(module, nn.Embedding) for module in child.modules())
    ]
    for name, parameter in trunk.named_parameters(prefix):
        if parameter.requires_grad and not any(inside(name, module) for module in (*known, *embeddings)):
            owner = name.rpartition(".")[0]
            first, pattern = "", pattern_for(owner)
            if owner == prefix:
                first, pattern = "Put it in a module of its own, NAME. ", "NAME"
            raise MaingradError(
                f"sequence_parallel cannot tell where {name} is used. {first}If it acts on each token alone "
                f"between the blocks, add '{pattern}={SUMMED}' to tp_plan; if before them or after the "
                f"final norm, add '{pattern}={REPLICATED}'. Or use tp alone"
            )


def _takes_keywords(module: nn.Module, *names: str) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return parameters.keys() >= set(names) and any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _check_heads(name: str, attention: nn.Module, splits: SplitPlan, strategy: Strategy) -> None:
    heads = Heads.of(attention)
    total = attention.config.num_attention_heads if heads is None else heads.queries  # type: ignore[union-attr]
    assert isinstance(total, int)
    sublayer = splits.sublayers.get(name)
    tp = strategy.tp if sublayer is not None and (sublayer.attributes or sublayer.settings) else 1
    if total // tp % strategy.cp:
        each = f" on each of tp={tp} ranks" * (tp > 1)
        raise MaingradError(
            f"cp={strategy.cp} cannot split {name}, which has {total // tp} heads{each}: use "
            f"{divisors(total // tp)}"
        )


def _why_not_gathered(splits: SplitPlan, blocks: Sequence[str], attentions: Sequence[str]) -> str | None:
    """Each sublayer must all-gather its input, and reduce-scatter its output in one row-parallel layer."""
    for name in attentions:
        if name not in splits.sublayers:
            return f"tp does not split {name}"
    for name, sublayer in splits.sublayers.items():
        if not any(inside(name, block) for block in blocks):
            continue
        layers = [splits.layers[member] for member in sublayer.layers]
        rows = {layer.owner for layer in layers if layer.kind == "row"}
        nested = any(inside(name, other) and other != name for other in attentions)
        if name in blocks or nested or len(rows) != 1 or all(layer.kind == "row" for layer in layers):
            return f"the split layers of {name} are not columns and one row in a module of their own"
    return None
