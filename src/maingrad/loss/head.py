"""Defers a language model's logits, so that the loss can compute them chunk by chunk."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from maingrad.comm.autograd import Cut
from maingrad.comm.group import Group
from maingrad.compat import never_compile_alone, no_subclass_dispatch, own_parameters, tree_map_only
from maingrad.errors import MaingradError
from maingrad.kernels.head import Head, Transform
from maingrad.kernels.linear import product_dtype
from maingrad.plan.model import ModelPlan, inside
from maingrad.transforms.fuse import Fused, FusedLinear
from maingrad.transforms.wrap import Wrapper

_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)$")
_T = torch.Tensor
_PRODUCTS = frozenset({_T.mul, _T.__mul__, _T.__rmul__, torch.mul})
_SCALINGS = _PRODUCTS | frozenset({_T.div, _T.__truediv__, torch.div})
_TANH = frozenset({_T.tanh, torch.tanh, torch.nn.functional.tanh})
_WITHOUT_EFFECT = frozenset({_T.float, _T.contiguous})
_WITHOUT_VALUES = frozenset(
    {_T.size, _T.dim, _T.numel, _T.is_floating_point, _T.__len__, _T.__hash__}
    | {getattr(_T, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")}
)


@dataclass
class HeadCall:
    """The head's input, shared by all tensors that the model derives from its output."""

    hidden: torch.Tensor
    head: Head
    materialized: bool = False
    """Whether the model needed real values. It may have changed them in place, so the loss must use them."""


class DeferredLogits(torch.Tensor):
    """Lazy logits. Scaling and soft-capping are folded into `transform`; any other use computes them."""

    call: HeadCall
    transform: Transform
    _make: Callable[[], torch.Tensor]
    _value: torch.Tensor | None

    @staticmethod
    def create(
        call: HeadCall, transform: Transform, dtype: torch.dtype, make: Callable[[], torch.Tensor]
    ) -> "DeferredLogits":
        hidden = call.hidden
        nothing = hidden.new_empty((), dtype=dtype).expand(*hidden.shape[:-1], call.head.vocabulary)
        logits = nothing.as_subclass(DeferredLogits)
        logits.call, logits.transform, logits._make, logits._value = call, transform, make, None
        if torch.is_grad_enabled():
            with no_subclass_dispatch():
                logits.requires_grad_().register_hook(_refuse_gradient)
        return logits

    def value(self) -> torch.Tensor:
        if self._value is None:
            self.call.materialized = True
            with no_subclass_dispatch():
                tracked = self.requires_grad
            with torch.set_grad_enabled(tracked):
                self._value = self._make()
        return self._value

    @classmethod
    @never_compile_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _WITHOUT_VALUES:
            with no_subclass_dispatch():
                return func(*args, **kwargs)

        def compute() -> Any:
            real_args, real_kwargs = tree_map_only(DeferredLogits, DeferredLogits.value, (args, kwargs))
            return func(*real_args, **real_kwargs)

        first = args[0] if args else None
        if isinstance(first, DeferredLogits) and not kwargs and not first.call.materialized:
            transform = _folded(first.transform, func, args[1:])
            if transform is not None:
                dtype = torch.float32 if func is _T.float else first.dtype
                return DeferredLogits.create(first.call, transform, dtype, compute)
        return compute()


def _folded(transform: Transform, func: Callable[..., Any], rest: tuple[Any, ...]) -> Transform | None:
    if not rest:
        if func in _TANH and transform.cap is None:
            return transform._replace(cap=1.0)
        return transform if func in _WITHOUT_EFFECT else None
    if func not in _SCALINGS or len(rest) > 1 or not isinstance(rest[0], int | float) or not rest[0]:
        return None
    return transform.times(rest[0] if func in _PRODUCTS else 1 / rest[0])


def _refuse_gradient(gradient: torch.Tensor) -> None:
    raise MaingradError(
        "the model passes its logits to an autograd Function of its own, which the fused loss cannot follow: "
        "give the Engine a loss_fn"
    )


class DeferringHead(Wrapper):
    """While `deferring` says so, the head's forward computes nothing."""

    def __init__(self, layer: FusedLinear, rows: Cut | None) -> None:
        super().__init__(layer.module)
        self.deferring: Callable[[], bool] = lambda: False
        self._layer, self._rows = layer, rows

    def __call__(self, input: torch.Tensor) -> Any:
        if not self.deferring():
            return self.__wrapped__(input)
        head = head_of(self._layer, self._rows)
        call = HeadCall(input.to(product_dtype(head.weight)), head)
        return DeferredLogits.create(
            call, Transform(), call.hidden.dtype, lambda: self.__wrapped__(call.hidden)
        )


def head_of(layer: FusedLinear, rows: Cut | None) -> Head:
    """`rows` is how tensor parallel splits the vocabulary."""
    if rows is None:
        weight, bias = layer.module.weight, layer.module.bias
        return Head(weight, bias, layer.sink_of(weight), len(weight), layer.emulate, Group())
    own: Any = own_parameters(layer.module)  # its attributes refuse to be read
    weight, first = own["weight"], sum(rows.sizes[: rows.group.rank])
    return Head(weight, own.get("bias"), layer.sink_of(weight), rows.length, layer.emulate, rows.group, first)


def defer_head(
    plan: ModelPlan, fused: Mapping[str, Fused], in_fp32: Sequence[str], rows: Cut | None = None
) -> DeferringHead | None:
    """None where the model has no plain linear head. PEFT's `modules_to_save` calls one of its copies."""
    heads = [
        DeferringHead(layer, rows)
        for name, layer in fused.items()
        # A copy that tp_plan splits has another forward.
        if name == plan.head or (_COPY.sub("", name) == plan.head and layer.module.forward is layer)
        if isinstance(layer, FusedLinear) and not layer.transposed
        if not any(inside(name, kept) for kept in in_fp32)
    ]
    for other in heads[1:]:
        other.deferring = lambda: heads[0].deferring()
    return heads[0] if heads else None
