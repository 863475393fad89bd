"""Tracks data flow in the code around a model's blocks, to learn which tensors are valid on this chunk."""

import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from maingrad.comm.group import Group
from maingrad.compat import function_modes, never_compile_alone, no_subclass_dispatch, set_function_modes
from maingrad.errors import MaingradError
from maingrad.state.guards import WITHOUT_VALUES

_T = torch.Tensor
_FROM_FIRST_ALONE = frozenset({_T.to, _T.type_as, _T.expand_as, _T.view_as, _T.reshape_as})
_NOT_FROM_FIRST = frozenset(
    {getattr(_T, f"new_{name}") for name in ("zeros", "ones", "empty", "full", "tensor")}
    | {getattr(torch, f"{name}_like") for name in ("zeros", "ones", "empty", "full", "rand", "randn")}
    | {_T.new}
)
_TO_PYTHON = frozenset({_T.item, _T.tolist, _T.numpy, _T.__bool__, _T.__int__, _T.__float__, _T.__index__})
_OPAQUE = (nn.Module, Group, type, FunctionType, MethodType, ModuleType)
_PLAIN = frozenset({type(None), bool, int, float, str, slice, torch.dtype, torch.device, torch.Size})
_DEPTH = 6


class Origin(NamedTuple):
    """A parameter or block on which a tensor depends."""

    name: str
    absent: bool
    """Whether that is on another chunk, so that the tensor has the right shape and meaningless values."""


class StageDependencies(TorchFunctionMode):
    """For one forward. A tensor with no origin derives from the batch and buffers, which every stage has."""

    def __init__(self, parameters: Mapping[int, Origin]) -> None:
        """`parameters` is keyed by id."""
        super().__init__()
        self.started = False
        """Whether the chunk's own part has begun."""
        self.active = True
        self.pending_error: MaingradError | None = None
        """The first use of an absent tensor since the last call of a block. If a block comes next, its
        arguments show whether the result matters; if the loss comes next, it is assumed to."""
        self.slices: dict[int, tuple[torch.Tensor, ...]] = {}
        """By id: a slice, the whole tensor and the key. Gemma's blocks each take a slice of one tensor."""
        self._parameters = parameters
        # By storage, which covers views and in-place writes.
        self._marks: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()
        self._received: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def of(self, tensor: torch.Tensor) -> Origin | None:
        if id(tensor) in self._parameters:
            return self._parameters[id(tensor)]
        storage = _storage(tensor)
        return None if storage is None else self._marks.get(storage)

    def mark(self, value: Any, origin: Origin) -> None:
        for tensor in tensors_in(value):
            if id(tensor) not in self._parameters and (storage := _storage(tensor)) is not None:
                self._marks[storage] = origin

    def replace(self, local: torch.Tensor, received: torch.Tensor) -> None:
        """From now on, whatever is given `local` gets `received`."""
        self._received[id(local)] = local, received

    def arguments(self, value: Any, block: str) -> Any:
        """A block's arguments, with the received tensors substituted."""

        def check(tensor: torch.Tensor) -> torch.Tensor:
            tensor = self._look_up(tensor)
            if (origin := self.of(tensor)) is not None and origin.absent:
                raise _missing(origin, block)
            return tensor

        self.pending_error = None
        return map_tensors(check, value)

    def valid(self, output: Any) -> Any:
        """The model's output, with the received tensors substituted, and None for the absent ones."""

        def check(tensor: torch.Tensor) -> Any:
            tensor = self._look_up(tensor)
            if (origin := self.of(tensor)) is None or not origin.absent:
                return tensor
            message = "predict gives None for the outputs that only an earlier pipeline stage has"
            warnings.warn(f"{message}, such as what comes from {origin.name}", stacklevel=1)
            return None

        with self.suspended():
            return map_tensors(check, output)

    def _look_up(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._received.get(id(tensor), (tensor, tensor))[1]

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Takes this mode off torch's stack, wherever it lies: it would slow blocks down, and be traced."""
        modes = function_modes()
        set_function_modes([mode for mode in modes if mode is not self])
        self.active = False
        try:
            yield
        finally:
            self.active = True
            set_function_modes(modes)

    @never_compile_alone
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in WITHOUT_VALUES or (func in _NOT_FROM_FIRST and not tensors_in((args[1:], kwargs))):
            return func(*args, **kwargs)
        read = 1 if func in _FROM_FIRST_ALONE else len(args)
        tensors = tensors_in([*args[:read], *kwargs.values()])
        if any(id(tensor) in self._received for tensor in tensors):
            first, kwargs = map_tensors(self._look_up, (args[:read], kwargs))
            args, tensors = (*first, *args[read:]), tensors_in((first, kwargs))
        found = [origin for tensor in tensors if (origin := self.of(tensor))]
        if not found:
            return func(*args, **kwargs)
        origin = max(found, key=lambda origin: origin.absent)
        if origin.absent and (self.started or func in _TO_PYTHON):
            error = _missing(origin, f"{getattr(func, '__name__', func)}(), outside the blocks,")
            if func in _TO_PYTHON:
                raise error
            self.pending_error = self.pending_error or error
        result = func(*args, **kwargs)
        self.mark(args[0] if func is _T.__setitem__ else result, origin)
        selects = func is _T.__getitem__ and len(tensors) == 1 and result.dim() < args[0].dim()
        if selects and id(args[0]) not in self._parameters:
            self.slices[id(result)] = result, *args
        return result


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any, depth: int = _DEPTH) -> Any:
    """Reaches into the user's own objects too. What is mutable is changed in place: others hold it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in _PLAIN or not depth or isinstance(value, _OPAQUE):
        return value
    if isinstance(value, tuple):
        items = [map_tensors(change, item, depth - 1) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, list | dict):
        for key, item in entries(value).items():
            if (new := map_tensors(change, item, depth - 1)) is not item:
                value[key] = new
    else:
        for key in (*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())):
            item = getattr(value, key, None)
            if (new := map_tensors(change, item, depth - 1)) is not item:
                object.__setattr__(value, key, new)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def containers_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """The tuples, lists, dicts and objects' attributes at any depth, each after its path of keys."""
    if type(value) not in _PLAIN and len(path) < _DEPTH and not isinstance(value, (torch.Tensor, *_OPAQUE)):
        own = value if isinstance(value, tuple | list | dict) else getattr(value, "__dict__", ())
        yield path, own
        for key, item in entries(own).items():
            yield from containers_in(item, (*path, key))


def entries(container: Any) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _storage(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with no_subclass_dispatch():
        tensor = torch.func.debug_unwrap(tensor)  # transformers makes some masks under vmap
        return tensor.untyped_storage() if tensor.layout is torch.strided else None


def _missing(origin: Origin, user: str) -> MaingradError:
    return MaingradError(
        f"{user} needs a value that comes from {origin.name} on another pipeline stage. A stage is sent only "
        "the arguments of its first block. If that is a parameter outside the blocks, name its module in "
        "Strategy(pp_shared=...); else choose blocks or pp_cuts that keep the two together"
    )
