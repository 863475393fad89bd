"""The ways in which a module's own linear layers might be split, from the best to the safest.

A config's plan may be absent, wrong or timid, so shapes suggest more ways. The proof says which of them hold.
"""

import re
from collections.abc import Mapping

from torch import nn

from maingrad.parallel.tensor import styles as style_of
from maingrad.parallel.tensor.recurrent import Recurrence
from maingrad.parallel.tensor.sublayer import Heads
from maingrad.plan.choices import GATHERED, HINTED
from maingrad.plan.model import ModelPlan, inside

_OUTPUT = re.compile(r"(o|out|output|down)(_.*)?|w[o2]")
_ROUTER = re.compile(r"gate|.*router.*")
# A layer that is this many times narrower than the hidden state would cost a collective for few weights.
_NARROWEST = 8

Styles = dict[str, str]


def ways_to_split(model: nn.Module, plan: ModelPlan, name: str, hints: Styles) -> dict[str, Styles]:
    """The styles of the children of the module `name`, by the name of each way."""
    module, kinds = model.get_submodule(name), set(hints.values())
    shapes = _linear_layers(module, name, plan)
    ways: dict[str, Styles] = {}
    if style_of.ROW in kinds and kinds.intersection(style_of.COLUMNS):
        ways[HINTED] = _with_the_rest(module, name, hints, shapes)
    routes = any("expert" in key for key, _ in module.named_children()) or _ROUTER.fullmatch(_leaf(name))
    if not shapes or routes:
        return ways
    width = shapes[min(shapes, key=lambda member: bool(_OUTPUT.fullmatch(_leaf(member))))][0]
    returning = [member for member, (_, outputs) in shapes.items() if outputs == width]
    row = max(reversed(returning), key=lambda member: bool(_OUTPUT.fullmatch(_leaf(member))), default=None)
    if row is not None and shapes[row][0] * _NARROWEST < width:
        return ways

    columns = [member for member in shapes if member != row and "_a_proj" not in _leaf(member)]
    recurrent = Recurrence.of(module) is not None
    # Where a config gathers the outputs, the module's other parameters are likely to be the reason.
    bare = all(any(inside(key, member) for member in shapes) for key, _ in module.named_parameters(name))
    if row is not None and columns and not ways and (bare or recurrent or not hints):
        fused = len(columns) == 1 and shapes[columns[0]][1] > shapes[row][0] and not recurrent
        for style in ["qkv_colwise" if Heads.of(module) else "packed_colwise"] * fused + ["colwise"]:
            styles = dict.fromkeys(columns, style) | {row: style_of.ROW}
            ways[style] = _with_the_rest(module, name, styles, shapes)
    gathered = {
        member: style_of.SPLITTING_ROW if member == row and columns else style_of.GATHERED_COLUMN
        for member, shape in shapes.items()
        if min(shape) * _NARROWEST >= width
    }
    return ways | {GATHERED: gathered} if gathered and name not in plan.blocks else ways


def _linear_layers(module: nn.Module, name: str, plan: ModelPlan) -> dict[str, tuple[int, int]]:
    """The children's (in, out) features. An adapter stands for its base."""
    found = {}
    for key, child in module.named_children():
        member = f"{name}.{key}".lstrip(".")
        path, base = (
            (f"{member}.base_layer", child.base_layer) if hasattr(child, "base_layer") else (member, child)
        )
        if isinstance(base, nn.Module) and style_of.is_plain_linear(path, base, plan):
            first, second = base.get_parameter("weight").shape
            found[member] = (first, second) if path in plan.transposed else (second, first)
    return found


def _with_the_rest(module: nn.Module, name: str, styles: Styles, linear: Mapping[str, object]) -> Styles:
    """Adds a style for each of the module's other parameters."""
    heads = None if Recurrence.of(module) else Heads.of(module)
    counts = () if heads is None else (heads.queries, heads.key_values)
    prefix = f"{name}." * bool(name)
    rest = {}
    for key, parameter in module.named_parameters():
        member = prefix + key.partition(".")[0]
        if styles.get(member) in style_of.LINEAR:
            continue
        if member in linear:
            rest[member] = style_of.LATENT
        elif key.count(".") < parameter.dim() and len(parameter) in counts:
            rest[prefix + key] = style_of.BY_HEADS
        else:
            rest[member] = style_of.SUMMED
    return styles | rest


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
