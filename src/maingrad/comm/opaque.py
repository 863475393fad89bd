"""How compiled code calls what torch.compile cannot trace, such as a collective on a `Group`.

A graph cannot hold a Python object. It takes the object's *handle* as an input: a CPU scalar that an opaque
op maps back to the object. So no graph, and no compile cache, is tied to one rank, engine or block.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")


def in_graph(function: _Function) -> _Function:
    """``torch.compiler.allow_in_graph``, with types."""
    return cast(_Function, torch.compiler.allow_in_graph(function))


def new_handle(owner: object) -> torch.Tensor:
    # With requires_grad, the autograd graph shows which compiled nodes use it.
    handle = torch.zeros((), device="cpu", dtype=torch.float32, requires_grad=True)
    # On the storage, because autograd returns detached copies of a saved tensor, which share only that.
    storage: Any = handle.untyped_storage()
    storage.owner = weakref.ref(owner)
    return handle


def owner_of(handle: torch.Tensor) -> Any:
    storage: Any = handle.untyped_storage()
    return storage.owner()


def ordered(
    arguments: str, returns: str, fake: Callable[..., object]
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Lets a function take a handle as its first argument. It then runs as an opaque op without a gradient.

    Each such op depends on a token from the previous one, so the compiler can neither reorder nor merge them,
    and all ranks issue collectives in eager order, however their graphs differ. torch's ordered effects are
    not enough: Inductor's scheduler loses their order (2.13).
    """

    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        def run(after: torch.Tensor, handle: torch.Tensor, *rest: Any) -> tuple[_Result, torch.Tensor]:
            return function(owner_of(handle), *rest), torch.empty_like(after)

        name = f"maingrad::{function.__name__.lstrip('_')}"
        schema = f"(Tensor after, {arguments}) -> ({returns}, Tensor)"
        op = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
        op.register_fake(lambda after, *rest: (fake(*rest), torch.empty_like(after)))

        def call(owner: Any, *rest: Any) -> _Result:
            if not isinstance(owner, torch.Tensor):
                return function(owner, *rest)
            # One trace covers a graph's forward and then its backward.
            trace, handle = get_proxy_mode(), owner.detach()
            state = {} if trace is None else vars(trace)
            result: _Result
            result, state["maingrad_token"] = op(state.get("maingrad_token", handle), handle, *rest)
            return result

        return call

    return decorate
