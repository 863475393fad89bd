"""Describes a model's parameters as specs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

import torch
from torch import nn

from maingrad.compat import COMPILED_MODULE, own_children, own_parameters
from maingrad.errors import MaingradError, check_type
from maingrad.hf.model_info import lineage
from maingrad.hf.structure import kept_in_fp32
from maingrad.kernels.matmul import HALF_TYPES
from maingrad.optim.groups import Membership
from maingrad.plan.model import ModelPlan, matching
from maingrad.plan.spec import ParamSpec
from maingrad.strategy import Strategy
from maingrad.transforms.wrap import is_wrapped

# Gathering a vector of this size costs more in latency than keeping it costs in memory.
_SMALL_VECTOR = 2**16


def check_model(model: nn.Module) -> None:
    check_type("model", model, nn.Module, "a torch.nn.Module")
    for module in model.modules():
        if is_wrapped(module):
            raise MaingradError(
                "this model already belongs to an Engine that cannot give it back: load it anew"
            )
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel | torch.jit.ScriptModule):
            raise MaingradError(
                f"the model is or holds a {type(module).__name__}: give the Engine the plain model"
            )
        if hasattr(module, COMPILED_MODULE):
            raise MaingradError(
                "the model is already compiled: give the plain one, with Strategy(compile=True)"
            )
    places: dict[tuple[torch.device, int], str] = {}
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise MaingradError(f"{name} has no shape yet: call the model once before building the Engine")
        if type(parameter) is not nn.Parameter:
            raise MaingradError(
                f"{name} is a {type(parameter).__name__}: the Engine needs plain nn.Parameters"
            )
        if not parameter.is_floating_point() or parameter.is_sparse:
            raise MaingradError(
                f"{name} is {parameter.dtype}, and the Engine takes dense, real, floating-point parameters: "
                "register it as a buffer if it is not trained"
            )
        if not parameter.is_meta and parameter.numel():
            other = places.setdefault((parameter.device, parameter.data_ptr()), name)
            if other != name:
                raise MaingradError(
                    f"{name} and {other} are two parameters on the same memory: tie them by giving both "
                    "modules the same Parameter, as in head.weight = embedding.weight"
                )


def check_recompute(strategy: Strategy, blocks: Sequence[str]) -> None:
    if strategy.recompute and not blocks:
        raise MaingradError("recompute finds no blocks in this model: name them with Strategy(blocks=...)")


def members(model: nn.Module, modules: Sequence[str]) -> list[list[int]]:
    """For each module, the positions of the parameters within it."""
    positions = {id(parameter): position for position, parameter in enumerate(model.parameters())}
    return [
        [positions[id(parameter)] for parameter in model.get_submodule(name).parameters()] for name in modules
    ]


def fp32_members(model: nn.Module, in_fp32: Sequence[str], dtype: torch.dtype) -> set[int]:
    """The positions of the parameters that stay in FP32 when the others are `dtype`."""
    kept = kept_in_fp32(model, dtype)
    return {at for at, p in enumerate(model.parameters()) if id(p) in kept}.union(*members(model, in_fp32))


def upcast_kept_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    """Before their values load: in a model that was built in 16 bits, a router's bias would be rounded."""
    if rounded := [buffer for buffer in model.buffers() if buffer.dtype in HALF_TYPES]:
        kept = kept_in_fp32(model, dtype)
        for buffer in rounded:
            buffer.data = buffer.data.float() if id(buffer) in kept else buffer.data


def describe_parameters(
    model: nn.Module,
    plan: ModelPlan,
    groups: Mapping[str, Membership],
    *,
    dtype: torch.dtype,
    in_fp32: Sequence[str],
    keep_whole: Sequence[str],
) -> list[ParamSpec]:
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    fp32 = fp32_members(model, in_fp32, dtype)
    whole = set(chain(*members(model, matching(model, "keep_whole", keep_whole))))
    blocks = {name: block for block, name in enumerate(plan.blocks)}

    specs = []
    for position, (name, parameter) in enumerate(model.named_parameters()):
        users = {_block_of(alias, blocks) for alias in names[id(parameter)]}
        membership = groups.get(name)
        small = parameter.dim() <= 1 and parameter.numel() <= _SMALL_VECTOR
        specs.append(
            ParamSpec(
                name,
                tuple(parameter.shape),
                torch.float32 if position in fp32 else dtype,
                aliases=tuple(alias for alias in names[id(parameter)] if alias != name),
                group=None if membership is None else membership.group,
                indivisible=membership is not None and membership.indivisible,
                block=users.pop() if len(users) == 1 else None,
                resident=small or position in whole,
            )
        )
    return specs


def _block_of(name: str, blocks: Mapping[str, int]) -> int | None:
    return next((blocks[path] for path in lineage(name) if path in blocks), None)


class Structure:
    """Notices when a model gains, loses or swaps a parameter."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._named = model, dict(model.named_parameters(remove_duplicate=False))
        self._outline = _outline(model)

    def check(self) -> None:
        if (outline := _outline(self._model)) == self._outline:
            return
        now = dict(self._model.named_parameters(remove_duplicate=False))
        for name in self._named | now:
            if now.get(name) is not self._named.get(name):
                raise MaingradError(
                    f"{name} was replaced, added or removed after the Engine was built: resize, tie, "
                    "parametrise, prune or add adapters before building it"
                )
        self._outline = outline


def _outline(module: nn.Module) -> list[int]:
    """The parameters' ids, many times faster than by their names."""
    ids = [id(parameter) for parameter in own_parameters(module).values()]
    for child in own_children(module).values():
        ids += () if child is None else _outline(child)
    return ids
