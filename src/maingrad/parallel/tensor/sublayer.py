"""Plans the split of one sublayer: turns its layers' styles into shards, or says why it cannot."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from maingrad.errors import MaingradError
from maingrad.parallel.tensor import styles as style_of
from maingrad.parallel.tensor.partition import divisors, key_value_heads, side_by_side
from maingrad.parallel.tensor.recurrent import Recurrence
from maingrad.parallel.tensor.splits import Layer, Parts, Split, SplitPlan, Sublayer
from maingrad.parallel.tensor.styles import is_plain_embedding, is_plain_linear, parent_of, pattern_for
from maingrad.plan.model import ModelPlan, inside

_HEADS = ("num_heads", "num_attention_heads", "n_head", "n_heads")
_KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size")
_GROUPS = ("num_key_value_groups", "n_rep")
_WIDTHS = ("split_size", "all_head_size")
_KEYS_AND_VALUES = ("k_proj", "v_proj", "key", "value", "wk", "wv")


class NoSuchSplit(MaingradError):
    """The user had better choose another layout than train with this module unsplit."""


@dataclass(frozen=True)
class Heads:
    queries: int
    key_values: int

    @classmethod
    def of(cls, module: nn.Module) -> "Heads | None":
        """None unless the module looks like an attention."""
        if _number(module, _HEADS + _HEAD_WIDTHS) is None:
            return None
        config = getattr(module, "config", None)
        queries = _number(module, _HEADS) or _number(config, _HEADS)
        if queries is None:
            return None
        groups = _number(module, _GROUPS)
        shared = _number(module, _KEY_VALUE_HEADS) or (groups and queries // groups)
        return cls(queries, shared or queries)


def plan_sublayer(
    model: nn.Module,
    plan: ModelPlan,
    name: str,
    styles: Mapping[str, str],
    ranks: int,
    in_fp32: Sequence[str] = (),
) -> SplitPlan:
    """`styles` are those of the children of the module `name`."""
    planner = _Planner(model, plan, ranks)
    members = {member: style for member, style in styles.items() if style in style_of.LINEAR}
    sublayers = {name: planner.add_sublayer(name, members, in_fp32)} if members else {}
    for member, style in styles.items():
        if style == style_of.EMBEDDING:
            planner.add_embedding(member)
        elif style == style_of.BY_HEADS:
            planner.add_head_parameter(member)
    summed = [member for member, style in styles.items() if style in (style_of.SUMMED, style_of.LATENT)]
    if style_of.LATENT in styles.values():
        sublayers[name] = replace(sublayers[name], latent=True)
        summed += [member for member, style in members.items() if style != style_of.ROW]
    parameters = model.get_submodule(name).named_parameters(name, remove_duplicate=False) if summed else ()
    partial = frozenset(key for key, _ in parameters if any(inside(key, member) for member in summed))
    return SplitPlan(planner.layers, sublayers, planner.splits, partial)


class _Planner:
    def __init__(self, model: nn.Module, plan: ModelPlan, tp: int) -> None:
        self.layers: dict[str, Layer] = {}
        self.splits: dict[str, Split] = {}
        self._model, self._plan, self._tp = model, plan, tp

    def add_embedding(self, name: str) -> None:
        module: Any = self._model.get_submodule(name)
        if not is_plain_embedding(module):
            raise MaingradError(
                f"{name} is a {type(module).__name__}, not a plain embedding that tp can split"
            )
        split = self.splits[f"{name}.weight"] = Split(0, self._evenly(name, [len(module.weight)]))
        self.layers[name] = Layer("embedding", split, name)

    def add_head_parameter(self, name: str) -> None:
        heads = len(self._model.get_parameter(name))
        _share(name, heads, self._tp, "ranks")
        self.splits[name] = Split(0, self._evenly(name, [heads]))

    def add_sublayer(self, name: str, members: Mapping[str, str], in_fp32: Sequence[str]) -> Sublayer:
        module = self._model.get_submodule(name)
        splits_heads = any(style in style_of.COLUMNS for style in members.values())
        heads = (Recurrence.of(module) or Heads.of(module)) if splits_heads else None
        if isinstance(heads, Heads):
            self._check_heads(name, heads, members)
        elif heads is not None:
            heads.check(name, self._tp)
        linears = {member: self._add_linear(member, style, heads) for member, style in members.items()}
        if heads is None:
            self._check_widths(members, linears)
        # An adapter's own layers get inputs of their own, and so does a layer that works in FP32.
        columns = [
            names[0]
            for member, names in linears.items()
            if self.layers[names[0]].kind == "column" and not any(inside(kept, member) for kept in in_fp32)
        ]
        rows = sum(style in (style_of.ROW, style_of.SPLITTING_ROW) for style in members.values())
        alike = rows <= 1 and splits_heads + rows > 0 and len({self._features(c)[0] for c in columns}) == 1
        sublayer = Sublayer(
            tuple(name for names in linears.values() for name in names), tuple(columns) * alike
        )
        if isinstance(heads, Recurrence):
            return heads.with_fewer_heads(sublayer, module, self._tp)
        return sublayer if heads is None else self._with_fewer_heads(sublayer, module, heads)

    def _check_widths(self, members: Mapping[str, str], linears: Mapping[str, Sequence[str]]) -> None:
        """Else a rank's column outputs are not its row inputs, though the shapes may fit."""
        rows = [member for member, style in members.items() if style == style_of.ROW]
        if len(rows) != 1:
            return
        inputs = self._features(linears[rows[0]][0])[0]
        for member, style in members.items():
            outputs = self._features(linears[member][0])[1]
            if style == "colwise" and outputs != inputs and member.rpartition(".")[2] not in _KEYS_AND_VALUES:
                raise MaingradError(
                    f"{member} is colwise, but has {outputs} outputs where {rows[0]} takes {inputs}. If it "
                    f"holds gate and up in one weight, add '{pattern_for(member)}=packed_colwise' to "
                    "tp_plan; if queries, keys and values, qkv_colwise. To split nothing there, add "
                    f"'{pattern_for(parent_of(member)) or '*'}=replicated'"
                )

    def _check_heads(self, name: str, heads: Heads, members: Mapping[str, str]) -> None:
        tp = self._tp
        if heads.queries % tp:
            raise NoSuchSplit(
                f"tp={tp} cannot split {name}, which has {heads.queries} heads: use {divisors(heads.queries)}"
            )
        known = sum(
            2 if style == "qkv_colwise" else member.rpartition(".")[2] in _KEYS_AND_VALUES
            for member, style in members.items()
        )
        # A layer that reuses another's keys and values has only its queries and its output.
        if heads.key_values % tp and not known and len(members) > 2:
            raise MaingradError(
                f"tp={tp} cannot tell which layers of {name} make its {heads.key_values} key-value heads: "
                f"use {divisors(heads.key_values)}, or call them k_proj and v_proj"
            )

    def _with_fewer_heads(self, sublayer: Sublayer, module: nn.Module, heads: Heads) -> Sublayer:
        queries = heads.queries // self._tp
        key_values = len(key_value_heads(heads.queries, heads.key_values, self._tp)[0])
        counts = dict.fromkeys(_HEADS, queries) | dict.fromkeys(_KEY_VALUE_HEADS, key_values)
        widths = {key: width // self._tp for key in _WIDTHS if (width := _number(module, [key]))}
        values = counts | dict.fromkeys(_GROUPS, queries // key_values) | widths
        config = getattr(module, "config", None)
        return replace(
            sublayer,
            attributes={key: value for key, value in values.items() if _number(module, [key])},
            settings={key: value for key, value in counts.items() if _number(config, [key])},
        )

    def _add_linear(self, owner: str, style: str, heads: Heads | Recurrence | None) -> list[str]:
        kind = "row" if style in (style_of.ROW, style_of.SPLITTING_ROW) else "column"
        names = self._linears_of(owner, kind)
        inputs, outputs = self._features(names[0])
        parts, needed = (
            (self._evenly(owner, [inputs]), ())
            if kind == "row"
            else self._columns(owner, style, outputs, heads)
        )
        whole_outside = style in (style_of.GATHERED_COLUMN, style_of.SPLITTING_ROW)
        for name in names:
            split = Split(int((kind == "row") != (name in self._plan.transposed)), parts)
            self.layers[name] = Layer(kind, split, owner, whole_outside, needed if needed != parts else ())
            self.splits[f"{name}.weight"] = split
            if kind == "column":
                self.splits[f"{name}.bias"] = Split(0, parts)
        return names

    def _linears_of(self, name: str, kind: str) -> list[str]:
        """The layer itself; or of a LoRA layer, its base and the factors that have the split dimension."""
        module: Any = self._model.get_submodule(name)
        names = [name]
        lora = sys.modules.get("peft.tuners.lora")
        if lora is not None and type(module) is lora.Linear:
            if getattr(module, "lora_variant", None) or any(module.use_dora.values()):
                raise NoSuchSplit(
                    f"{name} has a variant of LoRA, such as DoRA, that needs the whole weight: use plain "
                    "LoRA with tp, or use zero, cp or pp instead"
                )
            factor = "lora_B" if kind == "column" else "lora_A"
            names = [f"{name}.base_layer", *(f"{name}.{factor}.{key}" for key in getattr(module, factor))]
        for part in names:
            if not is_plain_linear(part, layer := self._model.get_submodule(part), self._plan):
                raise MaingradError(
                    f"{part} is a {type(layer).__name__}, not a plain linear layer that tp can split. Keep "
                    f"it whole with tp_plan=['{pattern_for(parent_of(name))}=replicated'], or use zero 3"
                )
        return names

    def _features(self, name: str) -> tuple[int, int]:
        """(in, out)."""
        first, second = self._model.get_parameter(f"{name}.weight").shape
        return (first, second) if name in self._plan.transposed else (second, first)

    def _columns(
        self, name: str, style: str, size: int, heads: Heads | Recurrence | None
    ) -> tuple[Parts, Parts]:
        """The outputs that each rank computes, and those that it needs if they are others."""
        if style == "packed_colwise":
            return self._evenly(name, [_share(name, size, 2, "halves")] * 2), ()
        if heads is None or style == style_of.GATHERED_COLUMN:
            sizes = [_share(name, size, 3, "thirds")] * 3 if style == "qkv_colwise" else [size]
            return self._evenly(name, sizes), ()
        if isinstance(heads, Recurrence):
            return self._evenly(name, [width for width, _ in heads.segments(size)]), heads.needed(
                size, self._tp
            )
        if style == "qkv_colwise":
            width = _share(name, size, heads.queries + 2 * heads.key_values, "query, key and value heads")
            return self._with_key_values(name, heads, width, queries=heads.queries * width, projections=2)
        if name.rpartition(".")[2] in _KEYS_AND_VALUES:
            width = _share(name, size, heads.key_values, "key-value heads")
            return self._with_key_values(name, heads, width, queries=0, projections=1)
        _share(name, size, self._tp, "ranks")
        return self._evenly(name, [size]), ()

    def _with_key_values(
        self, name: str, heads: Heads, width: int, *, queries: int, projections: int
    ) -> tuple[Parts, Parts]:
        tp, size = self._tp, heads.key_values * width
        starts = [queries + projection * size for projection in range(projections)]
        needed = tuple(
            tuple((start + head * width, start + (head + 1) * width) for start in starts for head in own)
            for own in key_value_heads(heads.queries, heads.key_values, tp)
        )
        if not queries and tp % heads.key_values == 0:
            return needed, ()
        parts = self._evenly(name, [queries] * bool(queries) + [size] * projections)
        if heads.key_values % tp == 0:
            return parts, ()
        # A spec can replicate a whole shard but not a part of one, so the ranks all-gather outputs instead.
        return parts, tuple(part[: bool(queries)] + own for part, own in zip(parts, needed, strict=True))

    def _evenly(self, name: str, sizes: Sequence[int]) -> Parts:
        if min(sizes) < self._tp:
            raise MaingradError(
                f"tp={self._tp} cannot split {name}, which has {min(sizes)} features: use at most that"
            )
        return side_by_side(sizes, self._tp)


def _share(name: str, size: int, count: int, what: str) -> int:
    if size % count:
        raise MaingradError(
            f"tp cannot divide the {size} outputs of {name} into {count} {what}: give it another style "
            "in tp_plan"
        )
    return size // count


def _number(owner: object, names: Sequence[str]) -> int | None:
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)
