"""Tensors that notice being used: weights that are not there yet, and gradients that are not whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from maingrad.compat import METADATA_ATTRIBUTES, never_compile_alone, no_subclass_dispatch, tree_leaves
from maingrad.errors import MaingradError

_ATTRIBUTES = (
    "shape dtype device layout ndim requires_grad grad grad_dtype grad_fn is_leaf is_cuda is_cpu is_meta "
    "is_sparse is_nested is_quantized itemsize nbytes"
)
_METHODS = (
    "size dim numel nelement stride element_size is_floating_point is_complex is_contiguous get_device "
    "requires_grad_ register_hook register_post_accumulate_grad_hook __len__ __hash__"
)
WITHOUT_VALUES = frozenset(
    {getattr(torch.Tensor, name) for name in _METHODS.split()}
    | {
        getattr(getattr(torch.Tensor, name), access)
        for name in (*_ATTRIBUTES.split(), *METADATA_ATTRIBUTES)
        for access in ("__get__", "__set__")
    }
    | {torch.numel, torch.is_floating_point, torch.is_complex}
)


class GuardedParameter(nn.Parameter):
    """The class of a parameter while its values are missing. Its first real use calls `materialize`."""

    materialize: Callable[[nn.Parameter], None]
    """Brings the values and restores the class, or raises."""

    @classmethod
    @never_compile_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in WITHOUT_VALUES:
            _materialize_all((args, kwargs))
        with no_subclass_dispatch():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _materialize_all(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _materialize_all(self)
        return self.__reduce_ex__(protocol)


def _materialize_all(value: Any) -> None:
    if isinstance(value, GuardedParameter):
        type(value).materialize(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _materialize_all(item)


def guarded_class(materialize: Callable[[nn.Parameter], None]) -> type[nn.Parameter]:
    return type("Parameter", (GuardedParameter,), {"materialize": staticmethod(materialize)})


class LazyGradient(torch.Tensor):
    """A parameter's ``main_grad``. No step clears its memory, until its first use says that one must."""

    expose: Callable[[], None]

    @staticmethod
    def of(view: torch.Tensor, expose: Callable[[], None]) -> "LazyGradient":
        gradient = view.as_subclass(LazyGradient)
        gradient.expose = expose
        return gradient

    @classmethod
    @never_compile_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        for value in () if func in WITHOUT_VALUES else tree_leaves((args, kwargs)):
            if isinstance(value, LazyGradient):
                value.expose()
        with no_subclass_dispatch():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class ShardedGradient(torch.Tensor):
    """Stands for a gradient of which no rank has the whole. It can be cleared, and nothing else."""

    cleared = False

    @staticmethod
    def like(parameter: torch.Tensor) -> "ShardedGradient":
        nothing = torch.empty((), dtype=torch.float32, device=parameter.device).expand(parameter.shape)
        return nothing.as_subclass(ShardedGradient)

    @classmethod
    @never_compile_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.zero_:
            args[0].cleared = True
            return args[0]
        if func not in WITHOUT_VALUES:
            raise MaingradError(
                "this gradient is sharded over the ranks, so it cannot be read or changed here. Read "
                "engine.full_gradients(), and clip with Engine(max_grad_norm=...)"
            )
        with no_subclass_dispatch():
            return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={tuple(self.shape)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()
