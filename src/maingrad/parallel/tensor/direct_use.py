"""Refuses code that would take this rank's shard of a weight, under tp or ep, for the whole."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from maingrad.comm.autograd import Collective
from maingrad.comm.group import Group
from maingrad.compat import (
    FUNCTION_OF_NODE,
    MODULE_CALL,
    after_backward,
    never_compile_alone,
    own_parameters,
    tree_leaves,
    tree_map_only,
)
from maingrad.errors import MaingradError
from maingrad.parallel.tensor.splits import SplitPlan
from maingrad.plan.model import inside, inside_any
from maingrad.plan.spec import ParamSpec
from maingrad.state.guards import WITHOUT_VALUES
from maingrad.transforms.wrap import Wrapper, uncompiled

_T = torch.Tensor
_ALIASES = frozenset({_T.data.__get__, _T.detach})  # type: ignore[attr-defined]
_EDITS = frozenset({_T.add_, _T.sub_, _T.mul_, _T.div_, _T.clamp_, _T.fill_, _T.zero_})
# Not data_ptr, by which a Triton kernel reads the values.
_AS_TEMPLATE = frozenset(
    {_T.new_empty, _T.new_zeros, _T.new_ones, _T.new_full, _T.new_tensor}
    | {torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like}
)
_CASTS = frozenset({_T.to, _T.type_as})


class SplitWeight(nn.Parameter):
    """What ``module.weight`` gives outside the calls that know of the split. It has all but the values."""

    shard: torch.Tensor
    label: str

    @staticmethod
    def of(shard: torch.Tensor, label: str) -> "SplitWeight":
        # On the meta device, so that code which passes this class by, as torch.tensor does, gets no values.
        weight = SplitWeight(torch.empty(1, device="meta"), requires_grad=False)
        weight.shard, weight.label = shard, label
        return weight

    @classmethod
    @never_compile_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        first = next(one for one in tensors if isinstance(one, SplitWeight))
        if func in _ALIASES:
            return SplitWeight.of(func(first.shard), first.label)
        edits = func in _EDITS and all(isinstance(one, SplitWeight) for one in tensors)
        template = func in _AS_TEMPLATE and len(tensors) == 1
        template |= func in _CASTS and not isinstance(args[0], SplitWeight)
        if not (edits or template or func in WITHOUT_VALUES):
            raise MaingradError(
                f"this code reads {first.label} directly, but tp or ep divides it among the ranks. Call "
                "the model, a block or the head instead, or read engine.full_parameters(); for a penalty on "
                "weights, use the optimizer's weight_decay"
            )
        args, kwargs = tree_map_only(SplitWeight, shard_of, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return first if result is first.shard else result

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["shard"], name)

    def __hash__(self) -> int:
        return id(self.shard)

    def __eq__(self, other: Any) -> Any:
        """Sets and dicts of parameters find it."""
        return shard_of(other) is self.shard or super().__eq__(other)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SplitWeight({self.label})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.shard, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return shard_of, (self.shard,)


def shard_of(weight: Any) -> Any:
    return weight.shard if isinstance(weight, SplitWeight) else weight


_Guard = tuple[nn.Module, str, SplitWeight | Wrapper]


@uncompiled
def _place(guards: Sequence[_Guard]) -> None:
    for owner, key, guard in guards:
        vars(owner)[key] = guard  # found before the parameter, which only `__getattr__` gives


@uncompiled
def _lift(guards: Sequence[_Guard]) -> list[_Guard]:
    """Returns those that were in place."""
    return [guard for guard in guards if vars(guard[0]).pop(guard[1], None) is not None]


def _register_shard(owner: nn.Module, register: Callable[..., None], /, name: str, param: Any) -> None:
    """``tie_weights`` assigns one layer's weight to another."""
    register(name, shard_of(param))
    if isinstance(param, SplitWeight):
        vars(owner)[name] = param


class _Unguarded(Wrapper):
    """Lifts the guards within a module for its forward, and for a backward that may recompute parts of it."""

    outside_graph = True

    def __init__(self, module: nn.Module, guards: Sequence[_Guard], method: str = "forward") -> None:
        super().__init__(module, method=method)
        self._guards = guards
        _place(guards)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        lifted = _lift(self._guards)
        try:
            output = self.__wrapped__(*args, **kwargs)
        finally:
            _place(lifted)
        self._follow(output)
        return output

    def _enter_backward(self, _: Any) -> None:
        after_backward(partial(_place, _lift(self._guards)))

    @uncompiled
    def _follow(self, output: Any) -> None:
        for leaf in tree_leaves(output):
            if type(leaf) is torch.Tensor and leaf.grad_fn is not None:
                leaf.grad_fn.register_prehook(self._enter_backward)


def guard_split_weights(
    model: nn.Module, names: Collection[str], blocks: Sequence[str], splits: SplitPlan
) -> None:
    """A weight can then be read only within a call of its layer, or of its block or a part of that."""
    guards = {id(p): SplitWeight.of(p, name) for name, p in model.named_parameters() if name in names}
    found: list[tuple[str, _Guard]] = [
        (name, (module, key, guards[id(parameter)]))
        for name, module in model.named_modules()
        for key, parameter in own_parameters(module).items()
        if id(parameter) in guards
    ]
    # The first sibling to be called computes for all.
    callers = [name for name, sublayer in splits.sublayers.items() if len(sublayer.siblings) > 1]
    others = [name for name in (*dict(found), *callers) if not inside_any(name, blocks)]
    for owner in map(model.get_submodule, dict.fromkeys(others)):
        Wrapper(owner, partial(_register_shard, owner), "register_parameter")
    for unit in dict.fromkeys([*blocks, *others]):
        within = [(name, guard) for name, guard in found if inside(name, unit)]
        # For a part that is called by itself. The block lifts these too, so that no graph has them.
        for path, part in reversed(list(model.get_submodule(unit).named_modules(prefix=unit))[1:]):
            if unit in blocks and (own := [guard for name, guard in within if inside(name, path)]):
                within.append((path, (part, MODULE_CALL, _Unguarded(part, own, MODULE_CALL))))
        if within:
            _Unguarded(model.get_submodule(unit), [guard for _, guard in within])


def direct_use_check(model: nn.Module, specs: Sequence[ParamSpec], group: Group) -> Callable[[Any], None]:
    """It refuses a user's loss that reads a parameter which is sharded, or has a partial gradient."""
    pairs = zip(model.parameters(), specs, strict=True)
    return partial(_refuse_direct_use, {id(p): s.name for p, s in pairs if s.boxes or s.partial}, group)


def _refuse_direct_use(divided: Mapping[int, str], group: Group, loss: torch.Tensor) -> None:
    seen: set[Any] = set()
    nodes: list[Any] = [loss.grad_fn] if divided else []
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or issubclass(getattr(node, FUNCTION_OF_NODE, object), Collective):
            continue
        seen.add(node)
        if name := divided.get(id(getattr(node, "variable", None))):
            raise MaingradError(
                f"the loss uses {name} directly, but tp or ep divides it, or its work, among the ranks. "
                "Call its module instead; for a penalty on weights, use the optimizer's weight_decay"
            )
        children = [child for child, _ in node.next_functions]
        # A compiled block that takes the group's handle runs its collectives inside.
        if not any(getattr(child, "variable", None) is group.handle for child in children):
            nodes += children
