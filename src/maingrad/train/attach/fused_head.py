"""TRL's fused head on the engine's: it follows the split of the vocabulary, and its gradient is FP32.

TRL gives the model a forward that reads the head's weight, and hands it to an autograd Function. While the
trainer runs, this takes the Function's place. If a release of TRL has none of that name, its own code runs,
and a split weight refuses to be read.
"""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from maingrad.comm.autograd import Cut
from maingrad.engine import Engine
from maingrad.kernels.cross_entropy import IGNORED
from maingrad.kernels.head import Transform
from maingrad.kernels.linear import product_dtype
from maingrad.kernels.scores import SCORES, head_scores
from maingrad.loss.head import head_of
from maingrad.parallel.tensor.direct_use import shard_of
from maingrad.plan.model import inside_any
from maingrad.transforms.fuse import FusedLinear
from maingrad.transforms.wrap import wrapper_of

_MODULE, _FUNCTION, _SKIPS_UNLABELLED = "trl.trainer.utils", "_ChunkedLogProbFunction", "_use_triton"


class _Copyable:
    """A copy of TRL's forward would call the original model, and the splits are proved on copies."""

    def __init__(self, fused: Any) -> None:
        self.__wrapped__ = fused

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        forward = self.__wrapped__
        while _is_trls(forward):
            forward = inspect.getclosurevars(forward).nonlocals["original_forward"]
        return copy.deepcopy(forward, memo)


def _is_trls(forward: Any) -> bool:
    function = getattr(forward, "__func__", None)
    in_trl = inspect.isfunction(function) and function.__globals__.get("__name__") == _MODULE
    return in_trl and "original_forward" in forward.__code__.co_freevars


def make_copyable(model: Any) -> None:
    for module in model.modules():
        if _is_trls(vars(module).get("forward")):
            module.forward = _Copyable(module.forward)


class FusedHeads:
    def __init__(self) -> None:
        self._stock: Any = None
        self._layers: dict[int, tuple[Engine, str, FusedLinear]] = {}
        """By weight, because PEFT may keep a trained copy of the head beside the original."""

    def add(self, engine: Engine) -> None:
        for name, module in engine.model.named_modules():
            if (layer := wrapper_of(module, FusedLinear)) is not None and not layer.transposed:
                self._layers[id(layer.weight)] = engine, name, layer

    @contextmanager
    def installed(self) -> Iterator[None]:
        module = sys.modules.get(_MODULE)
        with ExitStack() as stack:
            if (found := getattr(module, _FUNCTION, self)) is not self:
                self._stock = found
                stack.enter_context(patch.object(module, _FUNCTION, self))
                # On a CPU it would pass prompts and padding too, and mask their results.
                stack.enter_context(patch.object(module, _SKIPS_UNLABELLED, lambda _: True, create=True))
            yield

    def apply(self, hidden: torch.Tensor, weight: Any, bias: Any, targets: torch.Tensor, *rest: Any) -> Any:
        temperature, _, cap, scale, wanted, *candidates = rest
        found = self._layers.get(id(shard_of(weight)))
        if found is None or any(ids is not None for ids in candidates):  # only TRL's kernel takes those
            return self._stock.apply(hidden, weight, bias, targets, *rest)
        engine, name, layer = found
        plan, groups = engine._engine_plan, engine._runner.balancer
        hidden = hidden.to(torch.float32 if inside_any(name, plan.in_fp32) else product_dtype(layer.weight))
        head = head_of(layer, plan.splits.rows_of(name, groups.tp))
        transform = (Transform(scale) if cap is None else Transform(scale / cap, cap)).times(1 / temperature)
        cut = Cut.evenly(groups.cp, 0, len(hidden))
        own = cut.own(targets, IGNORED)
        scores = head_scores(cut.split(hidden, partial=True), head, transform, own, wanted)
        results = {key: cut.join(part, partial=True) for key, part in scores.items()}
        if "is_top1" in results:
            results["is_top1"] = results["is_top1"].bool()
        return *map(results.get, SCORES), None
