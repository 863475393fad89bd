"""Gives linear layers and embeddings the kernels that write their weight gradient in FP32."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from maingrad.compat import own_parameters
from maingrad.errors import MaingradError
from maingrad.kernels.linear import embedding, linear
from maingrad.kernels.sink import Sink
from maingrad.plan.model import ModelPlan
from maingrad.transforms.wrap import Wrapper


class Fused(Wrapper):
    def __init__(self, module: nn.Module, sink: Sink | None) -> None:
        super().__init__(module)
        self.module: Any = module
        self.weight, self.sink = own_parameters(module)["weight"], sink

    def sink_of(self, weight: torch.Tensor) -> Sink | None:
        """``torch.func.functional_call`` and parametrisations put another tensor in the weight's place."""
        return self.sink if weight is self.weight and weight.requires_grad else None


class FusedLinear(Fused):
    def __init__(self, module: nn.Module, sink: Sink | None, *, transposed: bool, emulate: bool) -> None:
        super().__init__(module, sink)
        self.transposed, self.emulate = transposed, emulate

    def emulates(self) -> bool:
        return self.emulate and (
            self.module.weight.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
        )

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        weight, emulate = self.module.weight, self.emulates()
        return linear(
            input, weight, self.module.bias, self.sink_of(weight), transposed=self.transposed, emulate=emulate
        )


class FusedEmbedding(Fused):
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self.look_up(input, self.module.padding_idx)

    def look_up(self, ids: torch.Tensor, padding: int | None) -> torch.Tensor:
        weight = self.module.weight
        return embedding(ids, weight, padding, self.sink_of(weight))


class FusedEmbeddingSubclass(FusedEmbedding):
    """Runs the subclass's own forward (Gemma's scales the result), and replaces only the look-up in it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _LookUp(self):
            return self.__wrapped__(*args, **kwargs)


class _LookUp(TorchFunctionMode):
    def __init__(self, owner: FusedEmbeddingSubclass) -> None:
        super().__init__()
        self._owner = owner

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # F.embedding hands its options over by keyword.
        if func is F.embedding and args[1] is self._owner.weight and kwargs["max_norm"] is None:
            padding = kwargs["padding_idx"]
            return self._owner.look_up(args[0], padding and padding % self._owner.module.num_embeddings)
        return func(*args, **(kwargs or {}))


def check_embeddings(model: nn.Module, replicas: int) -> None:
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.max_norm is not None
            and replicas > 1
        ):
            raise MaingradError(
                f"{name} has max_norm, which rewrites the rows that each rank looks up, so replicas would "
                "drift apart: leave max_norm out, or train on one rank"
            )


def fuse(model: nn.Module, plan: ModelPlan, sinks: Mapping[int, Sink], *, emulate: bool) -> dict[str, Fused]:
    """Fuses the layers with a plain weight and the stock forward. `sinks` go by the id of the parameter."""
    fused: dict[str, Fused] = {}
    for name, module in model.named_modules():
        weight = own_parameters(module).get("weight")
        if weight is None or "forward" in vars(module):
            continue
        sink, forward = sinks.get(id(weight)), type(module).forward
        if forward is nn.Linear.forward or name in plan.transposed:
            fused[name] = FusedLinear(module, sink, transposed=name in plan.transposed, emulate=emulate)
        elif isinstance(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq:
            kind = FusedEmbedding if forward is nn.Embedding.forward else FusedEmbeddingSubclass
            fused[name] = kind(module, sink)
    return fused
