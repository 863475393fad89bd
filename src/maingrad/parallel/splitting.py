"""Tensor, sequence and context parallel together: one plan, and its application."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import nn

from maingrad.comm.group import Group
from maingrad.hf.model_info import config_of
from maingrad.parallel.context.apply import slice_blocks
from maingrad.parallel.context.plan import Stack, plan_sequence
from maingrad.parallel.context.slices import Slicer
from maingrad.parallel.tensor.apply import split_layers
from maingrad.parallel.tensor.plan import plan_tensor
from maingrad.parallel.tensor.rng import TensorRng
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.parallel.tensor.styles import parent_of, pattern_for
from maingrad.plan.choices import GATHERED, WHOLE, Choices
from maingrad.plan.model import ModelPlan, inside_any
from maingrad.plan.spec import ParamSpec
from maingrad.strategy import Strategy
from maingrad.transforms.fuse import Fused

_WHAT = {
    ("tp", WHOLE): "{} under tp",
    ("tp", GATHERED): "the activations of {} under tp",
    ("cp", GATHERED): "the sequence in {} under cp",
    ("sequence_parallel", GATHERED): "the sequence in {} under sequence parallel",
}
# The share of the blocks' weights from which a replicated module is worth a mention.
_LARGE = 0.05


def plan_splits(
    model: nn.Module, plan: ModelPlan, strategy: Strategy, in_fp32: Sequence[str], choices: Choices
) -> tuple[SplitPlan, Stack | None]:
    splits = plan_tensor(model, plan, strategy, in_fp32, choices)
    splits, stack = plan_sequence(model, plan, splits, strategy, choices)
    names = (name for name, _ in model.named_parameters(remove_duplicate=False)) if choices.summed else ()
    seen = {name: choices.summed[twin] for name in names if (twin := choices.twin(name)) in choices.summed}
    summed = splits.summed.difference(seen).union(name for name, partial in seen.items() if partial)
    return replace(splits, summed=summed), stack


def apply_splits(
    model: nn.Module,
    splits: SplitPlan,
    stack: Stack | None,
    fused: Mapping[str, Fused],
    groups: tuple[Group, Group],
    rng: TensorRng,
    tile: int | None = None,
) -> Slicer:
    """`groups` are tp's and cp's. `cut_at_entry` must follow, after the blocks' other wrappers."""
    tp, cp = groups
    scopes = split_layers(
        model, splits, fused, tp, rng, lambda name: stack is not None and stack.is_sliced(name)
    )
    sequence = tp if stack is not None and stack.sequence_parallel else Group()
    slicer = Slicer(cp, sequence, rng, stack and config_of(model.get_submodule(stack.trunk)), tile)
    if stack is not None:
        slice_blocks(model, stack, scopes, slicer, tp.rank)
    return slicer


def inseparable(model: nn.Module, splits: SplitPlan, stack: Stack | None) -> dict[str, Sequence[str]]:
    """For each module that is split, the modules in it that can run only within its forward."""
    found: dict[str, Sequence[str]] = {name: sublayer.layers for name, sublayer in splits.sublayers.items()}
    picking = [name for name, sublayer in splits.sublayers.items() if sublayer.picks]
    for name in (*picking, *(() if stack is None else stack.by_heads)):
        found[name] = [key for key, _ in model.get_submodule(name).named_modules(prefix=name)]
    return found


def what_stays_whole(choices: Choices, specs: Sequence[ParamSpec] = (), *, failures: bool = False) -> str:
    """For people. `specs` add large weights that tp cannot split. `failures` are those of the proof."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for (axis, name), way in choices.made.items():
        expected = way == choices.offered[axis, name][0]
        # A block's choice under tp is about its own layers alone, which their sizes bring up if they matter.
        silent = (failures and expected) or name in choices.idle or (axis == "tp" and name in choices.twins)
        if (axis, way) in _WHAT and not silent:
            found[_WHAT[axis, way]][pattern_for(name)] = None
    sizes: Counter[str] = Counter()
    for spec in specs:
        if spec.block is not None:
            sizes["" if spec.tp_parts > 1 else pattern_for(parent_of(spec.name))] += math.prod(spec.shape)
    for name, size in sizes.items():
        if name and size > _LARGE * sizes.total() and not inside_any(name, list(found[_WHAT["tp", WHOLE]])):
            found[_WHAT["tp", WHOLE]][name] = None
    return "; ".join(what.format(", ".join(map(_short, names))) for what, names in found.items() if names)


def _short(pattern: str) -> str:
    """Without the path to the blocks."""
    return pattern[pattern.index("*") :] if "*." in pattern else pattern
