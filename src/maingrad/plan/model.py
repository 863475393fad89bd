"""ModelPlan: what the transforms are told about a model, so that they need know no model family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from maingrad.errors import MaingradError


@dataclass(frozen=True)
class Experts:
    """A module with the stacked weights of a layer's experts: `first` and ``down_proj``, perhaps biased."""

    count: int
    first: str
    transposed: bool
    """Whether an expert's matrices are (in, out)."""
    interleaved: bool
    """Whether the gate's outputs alternate with the others, and are not the first half."""
    caller: str
    shared: str | None
    """The caller's MLP for all tokens."""
    dense_top_k: int | None
    """The experts for each token, if the module is given a copy of every token for every expert."""
    router: str | None
    """The caller's module that scores the experts."""
    adapters: Mapping[str, str]
    """By stacked weight, the PEFT wrapper around the module that has LoRA adapters for it."""

    @property
    def parameters(self) -> tuple[str, ...]:
        return self.first, f"{self.first}_bias", "down_proj", "down_proj_bias"


@dataclass(frozen=True)
class Router:
    """A module that scores a layer's experts for each token. It may also return the indices that it chose."""

    experts: int
    top_k: int
    scores_last: bool
    """Whether the scores are the last of its results, though the first is no index."""
    probabilities: bool
    """Whether they are the softmax of the logits."""
    product_keys: bool
    """Whether they are two sets of keys, with an expert for each pair."""
    bias: str | None
    """The buffer or parameter that is added to the scores only to choose."""


@dataclass(frozen=True)
class ModelPlan:
    """Modules are given by their names in ``named_modules()``."""

    blocks: tuple[str, ...] = ()
    """The repeated units: of sharding, recomputation, compilation and pipeline stages."""
    head: str | None = None
    """The linear layer that makes a language model's logits."""
    transposed: frozenset[str] = frozenset()
    """Linear layers that store their weight as (in, out)."""
    experts: Mapping[str, Experts] = field(default_factory=dict)
    routers: Mapping[str, Router] = field(default_factory=dict)
    towers: tuple[str, ...] = ()
    """A multimodal model's frozen towers and projectors. They hold no blocks, since text never calls them."""
    core: str | None = None
    """The transformers model, inside any PEFT wrapper."""
    call_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `core` in training, such as ``use_cache=False``."""
    auxiliary_coefficient: float = 0.0
    """The weight that the model's class gives its balancing loss, once that is switched on."""
    outputs_router_logits: bool = False
    """The config's switch."""
    shifts_labels: bool = False
    """Whether it has a decoder whose inputs it makes of the labels, as T5 and Whisper do."""
    not_causal: str | None = None
    """The name of the model's class, if it is known not to predict the next token."""

    @property
    def balances_itself(self) -> bool:
        """Whether it has a balancing loss that only its own code can compute, from all routers' logits."""
        return self.shifts_labels if self.routers else bool(self.auxiliary_coefficient)


def matching(model: nn.Module, option: str, patterns: Sequence[str]) -> list[str]:
    """The names of the modules that match a pattern, by their own name or their class's."""
    modules = list(model.named_modules())
    found: set[str] = set()
    for pattern in patterns:
        names = {
            name
            for name, module in modules
            if fnmatchcase(name, pattern) or fnmatchcase(type(module).__name__, pattern)
        }
        if not names:
            name, module = modules[-1]
            raise MaingradError(
                f"{option}: no module matches {pattern!r}. A pattern is for a module's full name, such as "
                f"{name!r}, or for its class, such as {type(module).__name__!r}; * stands for any text"
            )
        found |= names
    return [name for name, _ in modules if name in found]


def inside(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def inside_any(name: str, ancestors: Sequence[str]) -> bool:
    return any(inside(name, ancestor) for ancestor in ancestors)


def outermost(names: Sequence[str]) -> list[str]:
    """Of names in the order of ``named_modules()``, those that lie within no other."""
    kept: list[str] = []
    for name in names:
        if not kept or not inside(name, kept[-1]):
            kept.append(name)
    return kept
