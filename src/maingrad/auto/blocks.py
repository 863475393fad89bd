"""What auto adds around a block that is recomputed, or whose weights are gathered."""

from typing import Any

import torch
from torch import nn

from maingrad.auto.layers import Scope
from maingrad.auto.mesh_groups import Crossings, mesh_groups
from maingrad.transforms.wrap import Wrapper

_CROSSINGS = "_maingrad_crossings"


class GraphBoundary(Scope):
    """The compiled step is cut here, and the block is compiled by itself."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs[_CROSSINGS] = Crossings()
        return super().__call__(*args, **kwargs)


class Repeatable(Wrapper):
    """Gives a block's recomputation the same rules and compiled graph, and repeats no send."""

    def __init__(self, module: nn.Module, owner: Any) -> None:
        """`owner` is the block's `Training`."""
        super().__init__(module)
        self._owner = owner
        self._compiled: dict[Any, Any] = {None: self.__wrapped__}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        compile, forward = self._owner.compile, self.__wrapped__
        if compile is not None and compile not in self._compiled:
            self._compiled[compile] = compile(lambda *args, **kwargs: forward(*args, **kwargs))
        with self._owner.scope(), mesh_groups().keeping(kwargs.pop(_CROSSINGS)):
            return self._compiled[compile](*args, **kwargs)
