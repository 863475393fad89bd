"""The tensor-parallel styles that are known for modules: from the config, by names, or the user's."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from maingrad.errors import MaingradError
from maingrad.hf.model_info import is_attention, is_transformers_model
from maingrad.plan.model import ModelPlan, inside, matching
from maingrad.transforms.fuse import can_fuse_embedding

COLUMNS = ("colwise", "packed_colwise", "qkv_colwise")
ROW = "rowwise"
GATHERED_COLUMN = "colwise_gather_output"
SPLITTING_ROW = "rowwise_split_input"
EMBEDDING = "embedding_rowwise"
SUMMED = "replicated_with_grad_allreduce"
REPLICATED = "replicated"
LINEAR = (*COLUMNS, ROW, GATHERED_COLUMN, SPLITTING_ROW)
STYLES = (*LINEAR, EMBEDDING, SUMMED, REPLICATED)
# Not for tp_plan: a replicated layer that feeds the heads, and a parameter with a row for each head.
LATENT, BY_HEADS = "latent", "by_heads"

# The order within a fused weight shows in no name or size, so these are listed by family.
_FUSED = {
    "gpt2": {
        "h.*.attn.c_attn": "qkv_colwise",
        "h.*.attn.c_proj": ROW,
        "h.*.mlp.c_fc": "colwise",
        "h.*.mlp.c_proj": ROW,
    },
    "gpt_neox": {
        "layers.*.attention.query_key_value": "colwise",
        "layers.*.attention.dense": ROW,
        "layers.*.mlp.dense_h_to_4h": "colwise",
        "layers.*.mlp.dense_4h_to_h": ROW,
    },
    "phi3": {
        "layers.*.self_attn.qkv_proj": "qkv_colwise",
        "layers.*.self_attn.o_proj": ROW,
        "layers.*.mlp.gate_up_proj": "packed_colwise",
        "layers.*.mlp.down_proj": ROW,
    },
}
# Where a config has no plan: modules with just these layers, of which the last is row-parallel.
_USUAL_ATTENTIONS = [("q_proj", "k_proj", "v_proj", last) for last in ("o_proj", "out_proj", "dense")]
_USUAL_NETWORKS = [("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj"), ("fc1", "fc2")]


def hinted_styles(model: nn.Module) -> dict[str, str]:
    """By the name of a module. A style that is unknown here is left out."""
    styles: dict[str, str] = {}
    for name, module in model.named_modules():
        if is_transformers_model(module) and module.base_model is module:
            styles |= _of_family(name, module)
    return styles


def given_styles(model: nn.Module, entries: Sequence[str]) -> dict[str, str]:
    """`entries` are the user's ``pattern=style``, and the last to match wins."""
    styles: dict[str, str] = {}
    for entry in entries:
        pattern, _, style = entry.rpartition("=")
        if style not in STYLES:
            raise MaingradError(
                f"tp_plan has {entry!r}, which tp does not know. The styles are {', '.join(STYLES)}"
            )
        for name in matching(model, "tp_plan", [pattern]):
            styles = {other: kept for other, kept in styles.items() if not inside(other, name)}
            styles[name] = style
    return styles


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def pattern_for(name: str) -> str:
    """Matches this module in every block."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def is_plain_linear(name: str, module: nn.Module, plan: ModelPlan) -> bool:
    return _is_plain(module) and (type(module).forward is nn.Linear.forward or name in plan.transposed)


def is_plain_embedding(module: nn.Module) -> bool:
    return can_fuse_embedding(module) and _is_plain(module)


def _is_plain(module: nn.Module) -> bool:
    own = {key for key, _ in module.named_parameters()}
    return "weight" in own and own <= {"weight", "bias"} and "forward" not in vars(module)


def vocabulary_styles(model: nn.Module, plan: ModelPlan) -> dict[str, str]:
    """The token embedding and the head, unless one of them is tied to something that cannot be split."""
    if plan.core is None:
        return {}
    core: Any = model.get_submodule(plan.core)
    try:
        table = core.get_input_embeddings()
    except NotImplementedError:
        table = None
    styles = {}
    for name, module in model.named_modules():
        if module is table and is_plain_embedding(module):
            styles[name] = EMBEDDING
        elif name == plan.head and is_plain_linear(name, module, plan) and name not in plan.transposed:
            styles[name] = GATHERED_COLUMN
    users: dict[int, set[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        users.setdefault(id(parameter), set()).add(name.rpartition(".")[0])
    tied_elsewhere = any(names & styles.keys() and names - styles.keys() for names in users.values())
    return {} if tied_elsewhere else styles


def _of_family(prefix: str, base: Any) -> dict[str, str]:
    given: Mapping[str, str] = (
        _FUSED.get(base.config.model_type) or getattr(base.config, "base_model_tp_plan", None) or {}
    )
    names = [name for name, _ in base.named_modules()]
    given = {pattern: style for pattern, style in given.items() if style in (*LINEAR, SUMMED)}
    depths = {pattern: pattern.count(".") for pattern in given}
    found = {
        name: style
        for name in names
        for pattern, style in given.items()
        # Here a * stands for one part of a name.
        if name.count(".") == depths[pattern] and fnmatchcase(name, pattern)
    }
    return {f"{prefix}.{name}".lstrip("."): style for name, style in (dict(_usual(base)) | found).items()}


def _is_fused(network: nn.Module, names: Sequence[str]) -> bool:
    """Whether a column layer is wider than the row layer. Only the user knows the order in such a weight."""
    *columns, row = (network.get_submodule(name) for name in names)
    return any(getattr(one, "out_features", None) != getattr(row, "in_features", None) for one in columns)


def _usual(base: nn.Module) -> Iterator[tuple[str, str]]:
    for name, module in base.named_modules():
        if next(module.parameters(recurse=False), None) is not None:
            continue
        layers = {key for key, child in module.named_children() if next(child.parameters(), None) is not None}
        # An older attention reshapes to the model's width, and cannot be told that it has fewer heads.
        attends = is_attention(module) and hasattr(module, "head_dim")
        for names in _USUAL_NETWORKS + _USUAL_ATTENTIONS * attends:
            if layers == set(names) and not (names in _USUAL_NETWORKS and _is_fused(module, names)):
                yield from ((f"{name}.{key}", ROW if key == names[-1] else "colwise") for key in names)
