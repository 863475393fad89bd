"""A copy of a model with one block of each kind, and random weights in the memory of its largest matrix."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from types import FunctionType
from typing import Any

import torch
from torch import nn

from maingrad.compat import hook_tables
from maingrad.hf.model_info import config_of, copy_of, is_transformers_model, turn_off_dropout
from maingrad.parallel.context.slices import with_first
from maingrad.plan.model import ModelPlan

_INDEX = re.compile(r"idx|index|layer_(id|num)")
# Tensors of more elements than this are views of one pool.
_SCANNED = 2**28
_SMALL = 2**20


def find_twins(model: nn.Module, plan: ModelPlan, marks: Mapping[str, str]) -> dict[str, str]:
    """For each block, the first with the same modules, shapes, settings, and `marks` on its modules."""

    def describe(name: str, module: nn.Module) -> object:
        settings = {
            key: bool(value) if isinstance(value, float) else value
            for key, value in vars(module).items()
            if isinstance(value, int | float | str | None) and not _INDEX.search(key)
        }
        return type(module), marks.get(name), settings, [p.shape for p in module.parameters(recurse=False)]

    # Of a module of the user's own it is not known that its blocks keep their input's shape.
    if plan.core is None:
        return {}
    settings = vars(config_of(model.get_submodule(plan.core))).values()
    by_layer = [one for one in settings if isinstance(one, list) and len(one) == len(plan.blocks)]
    by_layer = [one for one in by_layer if one != list(range(len(one)))]  # a list of all layers is no setting
    firsts: dict[str, str] = {}
    twins = {}
    for number, block in enumerate(plan.blocks):
        modules = [describe(*entry) for entry in model.get_submodule(block).named_modules(prefix=block)]
        twins[block] = firsts.setdefault(repr((modules, [one[number] for one in by_layer])), block)
    return twins


class _Skipped(nn.Module):
    """In the place of a block whose twin has run: it returns what that did, but with its own input."""

    def __init__(self, twin: nn.Module) -> None:
        super().__init__()
        vars(self)["twin"] = twin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "twin":
            raise AttributeError(name)
        return getattr(self.twin, name)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return with_first(lambda _: hidden_states, self.twin.last_output)


def _keep_output(module: nn.Module, inputs: Any, output: Any) -> None:
    vars(module)["last_output"] = output


def _has_closure(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), FunctionType)


def left_out(model: nn.Module, blocks: Sequence[str]) -> list[str]:
    """The modules in the blocks that have code of the user's which a specimen lacks."""

    def is_hooked(module: nn.Module) -> bool:
        hooks = (hook for table in hook_tables([module]) for hook in table.values())
        return any(
            not getattr(hook, "__module__", "").startswith(("transformers.", "torch.")) for hook in hooks
        )

    modules = (entry for block in blocks for entry in model.get_submodule(block).named_modules(prefix=block))
    return [name for name, module in modules if _has_closure(module) or is_hooked(module)]


class Specimen:
    """It has none of the user's hooks and closures, which would reach the model itself."""

    def __init__(
        self,
        model: nn.Module,
        head: str | None,
        twins: Mapping[str, str],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        memo: dict[int, Any] = {id(table): type(table)() for table in hook_tables(list(model.modules()))}
        memo |= {
            id(model.get_submodule(block)): nn.Identity() for block, twin in twins.items() if twin != block
        }
        memo |= {id(p): nn.Parameter(torch.empty_like(p, device="meta"), False) for p in model.parameters()}
        self.model = copy_of(model, memo)
        turn_off_dropout(self.model)
        for module in filter(_has_closure, self.model.modules()):
            del module.forward
        for block, twin in twins.items():
            if twin == block:
                self.model.get_submodule(block).register_forward_hook(_keep_output)
            else:
                self.model.set_submodule(block, _Skipped(self.model.get_submodule(twin)))
        for module in filter(is_transformers_model, self.model.modules()):
            _use_plain_kernels(module)
        self._buffers = {id(buffer): buffer.to(device) for buffer in self.model.buffers()}
        self.weights = _random_weights(
            self.model, [self.model.get_submodule(head)] if head else [], device, dtype
        )

    def copy(self, weight_of: Callable[[str, torch.Tensor], nn.Parameter]) -> nn.Module:
        """A model that can run, with a parameter for each of the `weights`."""
        memo = {id(p): weight_of(name, self.weights[name]) for name, p in self.model.named_parameters()}
        return copy.deepcopy(self.model, memo | {key: value.clone() for key, value in self._buffers.items()})


def _use_plain_kernels(model: Any) -> None:
    """The others take neither FP32 nor weights that overlap in memory."""
    config = model.config
    config._experts_implementation = "eager"
    if config._attn_implementation != "eager":
        config._attn_implementation = "sdpa" if model._supports_sdpa else "eager"
    # An older transformers' Mamba 2 scan pads to a chunk, and holds chunk x chunk x heads x state values.
    for mixer in model.modules():
        if all(hasattr(mixer, name) for name in ("chunk_size", "num_heads", "ssm_state_size")):
            longest = math.isqrt(_SCANNED // (mixer.num_heads * mixer.ssm_state_size))
            mixer.chunk_size = min(mixer.chunk_size, longest)


def is_pooled(weight: torch.Tensor) -> bool:
    return weight.dim() > 1 and weight.numel() > _SMALL


def _random_weights(
    model: nn.Module, head: list[nn.Module], device: torch.device, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Unlike trained or initial values, none is so near zero that it would hide a part of the block."""
    generator = torch.Generator().manual_seed(0)
    shapes = dict(model.named_parameters())
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    of_vocabulary = {id(p) for module in (*tables, *head) for p in module.parameters()}

    def strides(name: str, like: torch.Tensor) -> list[int]:
        # The rows of a vocabulary overlap, and so do stacked experts. Their fused halves are even the same,
        # or a shard could be no view. In their other matrix they must differ, else routing would not matter.
        rows = 1 if id(like) in of_vocabulary else like.shape[-1]
        return [*[0 if name.endswith("gate_up_proj") else 8] * (like.dim() - 2), rows, 1]

    pooled = {name: like for name, like in shapes.items() if is_pooled(like)}
    spans = [sum(map(int.__mul__, like.shape, strides(name, like))) for name, like in pooled.items()]
    scale = median([min(like.shape[-2:]) for like in pooled.values()] or [1]) ** -0.5
    period = (torch.randn(_SMALL - 3 if pooled else 1, generator=generator, device="cpu") * scale).to(
        device, dtype
    )
    pool = period.repeat(-(-(max(spans, default=0) + 8 * len(shapes)) // len(period)))

    weights = {}
    for number, (name, like) in enumerate(shapes.items()):
        if name in pooled:
            weights[name] = pool.as_strided(like.shape, strides(name, like), 8 * number)
            continue
        noise = torch.randn(like.shape, generator=generator, device="cpu", dtype=torch.float32)
        values = noise * max(like.shape[-1], 1) ** -0.5 if like.dim() > 1 else 0.5 + 0.2 * noise
        weights[name] = values.to(device, dtype)
    return weights
