"""Plans tensor parallel: takes the user's styles as they are, and offers ways to split the other modules."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from torch import nn

from maingrad.errors import MaingradError
from maingrad.hf.model_info import config_of, in_tower, lineage
from maingrad.parallel.tensor import styles as style_of
from maingrad.parallel.tensor.experts import plan_experts
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.parallel.tensor.styles import parent_of, pattern_for
from maingrad.parallel.tensor.sublayer import NoSuchSplit, plan_sublayer
from maingrad.parallel.tensor.ways import Styles, ways_to_split
from maingrad.plan.choices import HINTED, WHOLE, Choices
from maingrad.plan.model import ModelPlan, inside
from maingrad.strategy import Strategy


def plan_tensor(
    model: nn.Module, plan: ModelPlan, strategy: Strategy, in_fp32: Sequence[str], choices: Choices
) -> SplitPlan:
    tp = strategy.tp
    if tp == 1:
        return SplitPlan()
    given = style_of.given_styles(model, strategy.tp_plan)
    if given.get(plan.head or "") not in (None, style_of.GATHERED_COLUMN, style_of.REPLICATED):
        raise MaingradError(
            f"{plan.head} makes the logits: its style is {style_of.GATHERED_COLUMN} or replicated"
        )

    def is_free(name: str) -> bool:
        return given.keys().isdisjoint(lineage(name))

    vocabulary = {name: s for name, s in style_of.vocabulary_styles(model, plan).items() if is_free(name)}
    taken = {*vocabulary, *map(parent_of, vocabulary)}
    if vocabulary and choices.choose("tp", next(iter(vocabulary)), (HINTED, WHOLE)) == WHOLE:
        vocabulary = {}
    hints = by_parent({name: style for name, style in style_of.hinted_styles(model).items() if is_free(name)})
    # A module of which the user has named a layer keeps its hints, and nothing about it is guessed.
    fixed = {name: style for parent in by_parent(given) for name, style in hints[parent].items()} | given
    styles = by_parent(vocabulary | fixed)
    parts = [plan_sublayer(model, plan, name, own, tp, in_fp32) for name, own in styles.items()]
    _check_pairs(model, fixed)

    taken |= {parent_of(name) for name, style in fixed.items() if style in style_of.LINEAR}
    # A block's own layers have no module around them that could gather their sequence.
    taken |= set(plan.blocks if strategy.sequence_parallel else ())
    # An adapter's own layers are split with its base, if at all.
    adapters = [name for name, module in model.named_modules() if hasattr(module, "base_layer")]
    could_split, blocks, left_alone = bool(given), set(plan.blocks), {*adapters, *plan.towers}
    for name, _ in model.named_modules() if plan.core is not None else ():
        barred = set(plan.towers) if name in plan.experts else left_alone
        if name in taken or not is_free(name) or not barred.isdisjoint(lineage(name)):
            continue
        if hints[name] or not blocks.isdisjoint(lineage(name)):
            ways = dict(_possible(model, plan, name, hints[name], tp, in_fp32))
            could_split |= bool(ways)
        else:
            ways = dict(_other_table(model, plan, name, tp))
        if ways and (way := choices.choose("tp", name, (*ways, WHOLE))) != WHOLE:
            parts.append(ways[way])
    splits = SplitPlan.union([*parts, SplitPlan(styled=tuple(given))])
    if not could_split:
        raise MaingradError(
            f"tp finds no layers to split in {type(model).__name__}: name them, as in "
            "tp_plan=['*.up=colwise', '*.down=rowwise'], or use zero 3 instead of tp"
        )
    if not splits.splits and "tp" in choices.hopeful:
        raise MaingradError("tp_plan leaves nothing to split: give some layers another style, or set tp=1")
    return splits


def by_parent(styles: Mapping[str, str]) -> dict[str, Styles]:
    found: dict[str, Styles] = defaultdict(dict)
    for name, style in styles.items():
        found[parent_of(name)][name] = style
    return found


def _possible(
    model: nn.Module, plan: ModelPlan, name: str, hints: Styles, tp: int, in_fp32: Sequence[str]
) -> Iterator[tuple[str, SplitPlan]]:
    if experts := plan_experts(name, model, plan.experts.get(name), tp):
        yield "by width", experts
    for way, styles in ways_to_split(model, plan, name, hints).items():
        try:
            yield way, plan_sublayer(model, plan, name, styles, tp, in_fp32)
        except MaingradError as error:
            if way == HINTED and isinstance(error, NoSuchSplit) and not in_tower(model, plan.core, name):
                raise


def _other_table(model: nn.Module, plan: ModelPlan, name: str, tp: int) -> Iterator[tuple[str, SplitPlan]]:
    """A further embedding of the whole vocabulary, such as that of the inputs for each layer."""
    table = model.get_submodule(name)
    size = getattr(config_of(model.get_submodule(plan.core or "")), "vocab_size", None)
    if isinstance(table, nn.Embedding) and isinstance(size, int) and size / 2 < table.num_embeddings <= size:
        uses = sum(p is table.weight for _, p in model.named_parameters(remove_duplicate=False))
        with suppress(MaingradError):
            if uses == 1:
                yield "by rows", plan_sublayer(model, plan, name, {name: style_of.EMBEDDING}, tp)


def _check_pairs(model: nn.Module, styles: Mapping[str, str]) -> None:
    """Column layers need a row layer, and each parameter nearby must be known to lie between them or not."""
    loose = {name: style for name, style in styles.items() if style in (*style_of.COLUMNS, style_of.ROW)}
    holders = {ancestor for name in loose for ancestor in lineage(parent_of(name))}
    for holder in sorted(holders, key=lambda name: -len(lineage(name))):
        within = {name: style for name, style in loose.items() if inside(name, holder)}
        if len({style == style_of.ROW for style in within.values()}) == 2:
            _check_neighbours(model.get_submodule(holder), holder, styles)
            loose = {name: style for name, style in loose.items() if name not in within}
    for name, style in loose.items():
        partner, alone = ("colwise", style_of.SPLITTING_ROW)
        if style != style_of.ROW:
            partner, alone = style_of.ROW, style_of.GATHERED_COLUMN
        raise MaingradError(
            f"{name} is {style}, but no {partner} layer goes with it: add one, or use {alone}"
        )


def _check_neighbours(module: nn.Module, holder: str, styles: Mapping[str, str]) -> None:
    between = False
    for key, _ in module.named_parameters():
        name = f"{holder}.{key}".lstrip(".")
        style = next((styles[owner] for owner in lineage(parent_of(name)) if owner in styles), None)
        if style in (*style_of.COLUMNS, style_of.ROW):
            between = style != style_of.ROW
        # Only a Sequential is sure to run in its declared order.
        elif style is None and (between or type(module).forward is not nn.Sequential.forward):
            near, whole = pattern_for(parent_of(name)), pattern_for(holder) or "*"
            remedy = (
                f"If it acts on each head or feature alone between them, add '{near}={style_of.SUMMED}' to "
                f"tp_plan; if it acts before or after them, add '{near}=replicated'. "
            )
            raise MaingradError(
                f"{name} lies beside colwise and rowwise layers, and has no style. "
                f"{remedy * (parent_of(name) != holder)}To split nothing there, add '{whole}=replicated'"
            )
