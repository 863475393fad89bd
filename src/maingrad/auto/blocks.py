"""What auto adds around a block that is recomputed, or whose weights are gathered."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn

from maingrad.auto.layers import call_within
from maingrad.auto.mesh_groups import Crossings, mesh_groups
from maingrad.state.plain_backward import PlainBackward
from maingrad.transforms.wrap import Wrapper

_CROSSINGS = "_maingrad_crossings"


class BlockOwner(Protocol):
    running: bool
    compile: Callable[[Any], Any] | None
    plain_backward: PlainBackward

    def forward(self) -> AbstractContextManager[None]: ...

    def scope(self) -> AbstractContextManager[None]: ...


class GraphBoundary(Wrapper):
    """The compiled step is cut here, and the block is compiled by itself."""

    def __init__(self, module: nn.Module, owner: BlockOwner) -> None:
        super().__init__(module)
        self._owner = owner

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs[_CROSSINGS] = Crossings()
        if self._owner.running:
            return self.__wrapped__(*args, **kwargs)
        outputs = call_within(self._owner.forward(), self.__wrapped__, args, kwargs)
        self._owner.plain_backward.watch(outputs)
        return outputs


class Repeatable(Wrapper):
    """Makes a block's second forward just like its first, and keeps it from sending anything again."""

    def __init__(self, module: nn.Module, owner: BlockOwner) -> None:
        super().__init__(module)
        self._owner = owner
        self._compiled: dict[Any, Any] = {None: self.__wrapped__}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compile, forward = self._owner.compile, self.__wrapped__
        if compile is not None and compile not in self._compiled:
            self._compiled[compile] = compile(lambda *args, **kwargs: forward(*args, **kwargs))
        with self._owner.scope(), mesh_groups().keeping(kwargs.pop(_CROSSINGS)):
            return self._compiled[compile](*args, **kwargs)
