"""How compiled code runs what torch.compile cannot trace, such as a collective on a `Group`.

A graph holds no Python object. It takes the object's *handle* as an input, a host scalar that an opaque op
turns back into the object. So no graph, and no cache of graphs, is tied to one rank's or one engine's group.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

_Owner = TypeVar("_Owner")
_Result = TypeVar("_Result")


def give_handle(owner: _Owner) -> _Owner:
    if not hasattr(owner, "handle"):
        # It gets no gradient. Asking for one shows in the autograd graph which compiled nodes use it.
        handle = torch.zeros((), device="cpu", dtype=torch.float32, requires_grad=True)
        # On the storage, because autograd returns detached copies of a saved tensor, which share only that.
        storage: Any = handle.untyped_storage()
        storage.owner = weakref.ref(owner)
        vars(owner)["handle"] = handle
    return owner


def handle_of(owner: Any) -> torch.Tensor:
    handle: torch.Tensor = owner.handle
    return handle


def owner_of(handle: torch.Tensor) -> Any:
    storage: Any = handle.untyped_storage()
    return storage.owner()


def reference(owner: _Owner) -> _Owner | torch.Tensor:
    """The first argument of an `ordered` function."""
    return handle_of(owner) if torch.compiler.is_compiling() else owner


def ordered(
    arguments: str, returns: str, fake: Callable[..., object]
) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    """Lets a function take a handle for its first argument. It then runs as an opaque op without a gradient.

    Each such op takes a token from the one before it, so the compiler can neither reorder nor merge them, and
    all ranks issue collectives in the order of uncompiled code, however their graphs differ. torch's ordered
    effects would not do: Inductor's scheduler loses their order (2.13).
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
            # One trace goes through a graph's forward and then its backward.
            trace, handle = get_proxy_mode(), owner.detach()
            state = {} if trace is None else vars(trace)
            result: _Result
            result, state["maingrad_token"] = op(state.get("maingrad_token", handle), handle, *rest)
            return result

        return call

    return decorate
