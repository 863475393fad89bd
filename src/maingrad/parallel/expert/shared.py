"""Runs a shared expert while the dispatch is in flight, whether the model calls it before or after that."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from maingrad.compat import hook_tables, never_compile_alone, tree_map_only, version_of
from maingrad.parallel.expert.dispatch import Dispatch
from maingrad.transforms.wrap import Method, Wrapper, uncompiled


class SharedExpert(Wrapper):
    """A call before the dispatch is put off. One after it finds its result, if its input is the layer's."""

    outside_graph = True

    def __init__(self, module: nn.Module, layer: nn.Module, dispatch: Dispatch) -> None:
        super().__init__(module)
        Wrapper(layer, self._around_layer)
        dispatch.meanwhile = self._run_now
        self._input: torch.Tensor | None = None
        """The running layer's, until the dispatch."""
        self._put_off: Callable[[], torch.Tensor] | None = None
        self._early: tuple[object, torch.Tensor] | None = None

    @uncompiled
    def _around_layer(self, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        overlaps = args and not torch.is_inference_mode_enabled() and not any(hook_tables([self.module]))
        self._input = args[0] if overlaps else None
        try:
            return forward(*args, **kwargs)
        finally:
            self._input = self._put_off = self._early = None

    def _run_now(self) -> None:
        input, self._input = self._input, None
        if self._put_off is not None:
            self._put_off()
        elif input is not None:
            self._early = _identity(input), self.__wrapped__(input)

    def __call__(self, input: torch.Tensor) -> Any:
        if self._input is not None:
            self._put_off = cache(partial(self.__wrapped__, input))
            later = input.new_empty(0).as_subclass(_Later)
            vars(later)["compute"] = self._put_off
            return later
        if self._early is not None and self._early[0] == _identity(input):
            return self._early[1].reshape(*input.shape[:-1], -1)
        return self.__wrapped__(input)


def _identity(tensor: torch.Tensor) -> object:
    """The same for a tensor and its flattened view, until either is changed."""
    return tensor.data_ptr(), tensor.numel(), tensor.stride(-1), version_of(tensor)


class _Later(torch.Tensor):
    """Stands for a result, which any use of it computes."""

    @classmethod
    @never_compile_alone
    def __torch_function__(cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda later: vars(later)["compute"](), (args, kwargs or {}))
        return func(*args, **kwargs)
