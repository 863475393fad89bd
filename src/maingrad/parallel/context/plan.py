"""Plans context and sequence parallel: where the sequence is sharded, and how each module gets to see it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

from torch import nn

from maingrad.compat import ConvBase, NormBase, own_children
from maingrad.errors import MaingradError
from maingrad.hf.model_info import in_tower, is_attention, is_transformers_model, lineage, names_reached
from maingrad.parallel.tensor.partition import divisors
from maingrad.parallel.tensor.plan import by_parent
from maingrad.parallel.tensor.recurrent import Recurrence
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.parallel.tensor.styles import REPLICATED, SUMMED, hinted_styles, parent_of, pattern_for
from maingrad.parallel.tensor.sublayer import Heads, plan_sublayer
from maingrad.parallel.tensor.ways import ways_to_split
from maingrad.plan.choices import GATHERED, Choices
from maingrad.plan.model import ModelPlan, inside
from maingrad.strategy import Strategy

FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layer_norm", "final_layernorm")
_SLICED, _COMPACT = "sliced", "compact masks"
_ACROSS_POSITIONS = (ConvBase, NormBase, nn.RNNBase, nn.GroupNorm)


class HeadShares(NamedTuple):
    """A module's heads, split as tensor parallel would split them over tp x cp ranks."""

    fine: SplitPlan
    coarse: SplitPlan | None
    """tp's own split of them, if it has one."""


@dataclass
class Stack:
    """Where each rank holds a slice of the sequence: from the first block to the end of `last`."""

    trunk: str
    """The transformers model that holds the blocks."""
    blocks: tuple[str, ...]
    last: str
    """The final norm, or else the last block."""
    sequence_parallel: bool
    inputs: Mapping[str, bool]
    """As in `Choices`."""
    streams_last: bool
    compact_masks: bool = False
    across: list[str] = field(default_factory=list)
    """Attentions that cp leaves their slices, because only their attention function mixes positions."""
    by_heads: dict[str, HeadShares] = field(default_factory=dict)
    """Modules that cp gives the whole sequence of some heads."""
    gathered: dict[str, bool] = field(default_factory=dict)
    """Modules that see the sequence gathered from the tp ranks, and whether from the cp ranks too."""
    mixers: set[str] = field(default_factory=set)
    """Modules that are known to mix positions, and so must see no padding."""

    def is_sliced(self, name: str) -> bool:
        """Whether the tp ranks have different tokens there."""
        above = lineage(name)
        within = self.sequence_parallel and any(path in self.blocks for path in above)
        return within and self.gathered.keys().isdisjoint(above)


def plan_sequence(
    model: nn.Module, plan: ModelPlan, splits: SplitPlan, strategy: Strategy, choices: Choices
) -> tuple[SplitPlan, Stack | None]:
    """Also returns `splits`: sequence parallel sums more of the gradients over tp."""
    if strategy.cp == 1 and not strategy.sequence_parallel:
        return splits, None
    stack = _find_stack(model, plan, strategy, choices)
    planner = _StackPlanner(model, plan, splits, strategy, choices, stack)
    for block in stack.blocks:
        planner.add_block(block)
    if strategy.cp > 1 and any(is_attention(model.get_submodule(name)) for name in stack.mixers):
        stack.compact_masks = choices.choose("cp", stack.trunk, (_COMPACT, "dense masks")) == _COMPACT
    if choices.proved and all(block in stack.gathered for block in stack.blocks):
        refuse(strategy, f"{pattern_for(stack.blocks[0])} gives another result on a slice of it")
    if not strategy.sequence_parallel:
        return splits, stack
    if choices.proved:
        _check_trunk(model, stack, [*splits.styled, *splits.layers, *choices.summed, plan.head or stack.last])
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    sliced = [name for name in names if stack.is_sliced(name)]
    sliced += [name for name in names if inside(name, stack.last) and stack.last not in stack.blocks]
    return replace(splits, summed=splits.summed.union(sliced)), stack


def refuse(strategy: Strategy, reason: str) -> NoReturn:
    option = f"cp={strategy.cp}" if strategy.cp > 1 else "sequence_parallel"
    raise MaingradError(f"{option} cannot split the sequence: {reason}. Use tp alone, zero or pp instead")


def _find_stack(model: nn.Module, plan: ModelPlan, strategy: Strategy, choices: Choices) -> Stack:
    blocks = tuple(block for block in plan.blocks if not in_tower(model, plan.core, block))
    lists = {parent_of(block) for block in blocks}
    if plan.core is None or len(lists) != 1:
        kind = type(model).__name__
        refuse(strategy, f"it needs a transformers model with one list of blocks, which {kind} is not")
    if len(blocks) != len(own_children(model.get_submodule(listed := lists.pop()))):
        refuse(strategy, "Strategy(blocks=...) leaves out some of the model's layers")
    if plan.outputs_router_logits and plan.balances_itself:
        refuse(
            strategy, "output_router_logits asks for a balancing loss, and the model's routers are not known"
        )
    owners = (path for path in lineage(listed) if is_transformers_model(model.get_submodule(path)))
    trunk = next((path for path in owners if "input_ids" in parameters_of(model.get_submodule(path))), None)
    if trunk is None:
        refuse(strategy, f"the model that holds {listed} does not take input_ids")
    # A norm without parameters may be in use before the blocks too.
    siblings = model.get_submodule(parent_of(listed)).named_children()
    norms = [
        key for key, child in siblings if key in FINAL_NORMS and next(child.parameters(), None) is not None
    ]
    last = f"{parent_of(listed)}.{norms[0]}".lstrip(".") if len(norms) == 1 else blocks[-1]
    return Stack(trunk, blocks, last, strategy.sequence_parallel, choices.inputs, choices.streams_last)


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


@dataclass
class _StackPlanner:
    model: nn.Module
    plan: ModelPlan
    splits: SplitPlan
    strategy: Strategy
    choices: Choices
    stack: Stack

    def __post_init__(self) -> None:
        self._hints = by_parent(hinted_styles(self.model))

    def add_block(self, block: str) -> None:
        if self._choose("cp", block, [_SLICED]) == GATHERED:
            self.stack.gathered[block] = True
            return
        # A block's own split layers have no module around them that could gather their input.
        if (
            self._choose("sequence_parallel", block, [_SLICED] * (block not in self.splits.sublayers))
            == GATHERED
        ):
            self.stack.gathered[block] = False
        for name, part in _parts(block, self.model.get_submodule(block)):
            self._add_part(name, dict(part.named_modules(prefix=name)))

    def _add_part(self, name: str, modules: Mapping[str, nn.Module]) -> None:
        stack = self.stack
        with_heads = [key for key, module in modules.items() if _has_heads(module)]
        mixers = [key for key, module in modules.items() if key in with_heads or _looks_across(module)]
        stack.mixers.update(mixers)
        attentions = [key for key in with_heads if is_attention(modules[key])]
        # Positions of its own, or an indexer's choice of keys, may only matter beyond the proof's few tokens.
        placed = any("arange" in names_reached(one) or hasattr(one, "rope_type") for one in modules.values())
        placed |= any(self.choices.twin(key) in self.choices.idle for key in modules)
        sliceable = mixers == attentions and not (mixers and placed)
        shares = dict(self._head_shares(with_heads[0])) if with_heads and self.strategy.cp > 1 else {}
        way = self._choose("cp", name, [*[_SLICED] * sliceable, *shares])
        if way == GATHERED:
            stack.gathered[name] = True
            return
        if way in shares:
            stack.by_heads[with_heads[0]] = shares[way]
        elif self.strategy.cp > 1:
            stack.across += attentions
            for key in attentions:
                self._check_kernel(key, modules[key])
        if stack.is_sliced(name):
            sublayers = [key for key in modules if key in self.splits.sublayers]
            covered = all(any(inside(mixer, key) for key in sublayers) for mixer in mixers)
            possible = covered and all(self._can_gather(key, sublayers) for key in sublayers)
            if self._choose("sequence_parallel", name, [_SLICED] * possible) == GATHERED:
                stack.gathered[name] = False

    def _choose(self, axis: str, name: str, ways: Sequence[str]) -> str:
        used = self.strategy.cp > 1 if axis == "cp" else self.strategy.sequence_parallel
        return self.choices.choose(axis, name, (*ways, GATHERED)) if used else _SLICED

    def _check_kernel(self, name: str, attention: Any) -> None:
        """Gathered keys need a mask for a part of the queries, which flash and flex attention do not take."""
        heads, sublayer = Heads.of(attention), self.splits.sublayers.get(name)
        if heads is None or attention.config._attn_implementation in ("sdpa", "eager"):
            return
        own = heads.queries // (self.strategy.tp if sublayer is not None and sublayer.settings else 1)
        if own % self.strategy.cp:
            raise MaingradError(
                f"cp={self.strategy.cp} does not divide a rank's {own} heads in {name}: load the model with "
                f"attn_implementation sdpa, or use {divisors(own)}"
            )

    def _can_gather(self, name: str, sublayers: Sequence[str]) -> bool:
        """It must all-gather its input, and reduce-scatter its output in one row-parallel layer."""
        layers = [self.splits.layers[member] for member in self.splits.sublayers[name].layers]
        rows = {layer.owner for layer in layers if layer.kind == "row"}
        nested = any(inside(name, other) and other != name for other in sublayers)
        return not nested and len(rows) == 1 and any(layer.kind == "column" for layer in layers)

    def _head_shares(self, name: str) -> Iterator[tuple[str, HeadShares]]:
        model, tp, cp = self.model, self.strategy.tp, self.strategy.cp
        own = self.splits.sublayers.get(name)
        sharded = own is not None and not all(self.splits.layers[layer].whole_outside for layer in own.layers)
        for way, styles in ways_to_split(model, self.plan, name, self._hints[name]).items():
            with suppress(MaingradError):
                coarse = plan_sublayer(model, self.plan, name, styles, tp) if sharded else None
                if way != GATHERED and (
                    coarse is None or coarse.layers.items() <= self.splits.layers.items()
                ):
                    fine = plan_sublayer(model, self.plan, name, styles, cp * tp if sharded else cp)
                    yield f"by heads, {way}", HeadShares(fine, coarse)


def _parts(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A block's sublayers. What has no layers within it, such as a norm, is taken to act on each token."""
    for key, child in module.named_children():
        layered = any(next(inner.parameters(), None) is not None for inner in child.children())
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(f"{name}.{key}", child)
        elif (layered and not hasattr(child, "base_layer")) or _looks_across(child):
            yield f"{name}.{key}", child


def _has_heads(module: Any) -> bool:
    return is_attention(module) or Recurrence.of(module) is not None or Heads.of(module) is not None


def _looks_across(module: nn.Module) -> bool:
    """A running sum over tokens may be an expert's capacity, which the proof's few tokens would not reach."""
    return isinstance(module, _ACROSS_POSITIONS) or "cumsum" in names_reached(module)


def _check_trunk(model: nn.Module, stack: Stack, known: Sequence[str]) -> None:
    """A parameter that is used between the blocks sees one slice. The proof has not seen these in use."""
    trunk = model.get_submodule(stack.trunk)
    tables = [name for name, module in model.named_modules() if isinstance(module, nn.Embedding)]
    passed = {*known, *tables, *stack.blocks}
    for name, parameter in trunk.named_parameters(stack.trunk):
        if parameter.requires_grad and passed.isdisjoint(lineage(name)):
            first, pattern = "", pattern_for(parent_of(name))
            if parent_of(name) == stack.trunk:
                first, pattern = "Put it in a module of its own, NAME. ", "NAME"
            raise MaingradError(
                f"sequence_parallel cannot tell where {name} is used. {first}If it acts on each token alone "
                f"between the blocks, add '{pattern}={SUMMED}' to tp_plan; if before them or after the "
                f"final norm, add '{pattern}={REPLICATED}'. Or use tp alone"
            )
