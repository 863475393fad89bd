"""Swaps in the linear and embedding kernels that accumulate the weight gradient in FP32."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from maingrad.compat import never_compile_alone, own_parameters
from maingrad.errors import MaingradError
from maingrad.kernels.linear import Reference, look_up, project, upcast
from maingrad.kernels.sink import Sink
from maingrad.plan.model import ModelPlan
from maingrad.transforms.wrap import Wrapper


class FusedWeight:
    def __init__(self, weight: torch.Tensor, sink: Sink | None) -> None:
        self.weight, self.sink = weight, sink

    def sink_of(self, weight: torch.Tensor) -> Sink | None:
        """``torch.func.functional_call`` and parametrisations put another tensor in the weight's place."""
        return self.sink if weight is self.weight and weight.requires_grad else None

    def reference(self, weight: torch.Tensor) -> Reference:
        sink = self.sink_of(weight)
        if sink is None or sink.hooked:
            return None
        return sink.handle if torch.compiler.is_compiling() else sink

    def in_fp32(self, weight: torch.Tensor) -> torch.Tensor:
        return weight if weight.dtype == torch.float32 else upcast(weight, self.reference(weight))


def is_emulated(weight: torch.Tensor, emulate: bool) -> bool:
    """An FP32 weight's GEMM is in 16 bits only under autocast."""
    return torch.is_autocast_enabled("cpu") if emulate and weight.dtype == torch.float32 else emulate


class Fused(Wrapper, FusedWeight):
    def __init__(self, module: nn.Module, sink: Sink | None) -> None:
        Wrapper.__init__(self, module)
        FusedWeight.__init__(self, own_parameters(module)["weight"], sink)


class FusedLinear(Fused):
    def __init__(self, module: nn.Module, sink: Sink | None, *, transposed: bool, emulate: bool) -> None:
        super().__init__(module, sink)
        self.transposed, self.emulate = transposed, emulate

    def emulates(self) -> bool:
        return is_emulated(self.module.weight, self.emulate)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        weight, bias = self.module.weight, self.module.bias
        return project(input, weight, bias, self.reference(weight), self.transposed, self.emulates())


class FusedEmbedding(Fused):
    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self.look_up(input, self.module.padding_idx)

    def look_up(self, ids: torch.Tensor, padding: int | None) -> torch.Tensor:
        weight = self.module.weight
        return look_up(ids, weight, self.reference(weight), -1 if padding is None else padding)


class FusedEmbeddingSubclass(FusedEmbedding):
    """Runs the subclass's own forward (Gemma's scales the result), and replaces only the look-up in it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _LookUp(self):
            return self.__wrapped__(*args, **kwargs)


class _LookUp(TorchFunctionMode):
    def __init__(self, owner: FusedEmbeddingSubclass) -> None:
        super().__init__()
        self._owner = owner

    @never_compile_alone
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # F.embedding passes its options by keyword.
        if func is F.embedding and args[1] is self._owner.weight and kwargs["max_norm"] is None:
            padding = kwargs["padding_idx"]
            return self._owner.look_up(args[0], padding and padding % self._owner.module.num_embeddings)
        return func(*args, **(kwargs or {}))


class FusedRouter(Wrapper):
    """Runs a router's own forward, and replaces only ``F.linear`` with a weight, and its cast to FP32."""

    def __init__(self, module: nn.Module, weights: Sequence[FusedWeight], *, emulate: bool) -> None:
        super().__init__(module)
        self.weights, self.emulate = weights, emulate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Scoring(self):
            return self.__wrapped__(*args, **kwargs)


class _Scoring(TorchFunctionMode):
    def __init__(self, owner: FusedRouter) -> None:
        super().__init__()
        self._owner = owner

    @never_compile_alone
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        casts = func in (torch.Tensor.type, torch.Tensor.to) and len(args) == 2 and args[1] is torch.float32
        for fused in () if kwargs else self._owner.weights:
            weight = fused.weight
            if func is F.linear and args[1] is weight:
                bias, emulate = args[2] if len(args) > 2 else None, is_emulated(weight, self._owner.emulate)
                return project(args[0], weight, bias, fused.reference(weight), False, emulate)
            if (casts or func is torch.Tensor.float) and args[0] is weight:
                return fused.in_fp32(weight)
        return func(*args, **(kwargs or {}))


def fuse_router(module: nn.Module, sinks: Mapping[int, Sink], *, emulate: bool) -> list[FusedWeight]:
    """Returns the trained matrices. A plain linear layer is fused already."""
    weights = [FusedWeight(p, sinks[id(p)]) for p in module.parameters() if p.dim() == 2 and id(p) in sinks]
    if not weights or "forward" in vars(module):
        return []
    FusedRouter(module, weights, emulate=emulate)
    return weights


def can_fuse_embedding(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq


def check_embeddings(model: nn.Module, replicas: int) -> None:
    for name, module in model.named_modules() if replicas > 1 else ():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise MaingradError(
                f"{name} has max_norm, which rewrites the rows that each rank looks up, so replicas would "
                "drift apart: leave max_norm out, or train on one rank"
            )


def fuse(model: nn.Module, plan: ModelPlan, sinks: Mapping[int, Sink], *, emulate: bool) -> dict[str, Fused]:
    """Fuses the layers with a plain weight and the stock forward. `sinks` is keyed by parameter id."""
    fused: dict[str, Fused] = {}
    for name, module in model.named_modules():
        weight = own_parameters(module).get("weight")
        if weight is None or "forward" in vars(module):
            continue
        sink, forward = sinks.get(id(weight)), type(module).forward
        if forward is nn.Linear.forward or name in plan.transposed:
            fused[name] = FusedLinear(module, sink, transposed=name in plan.transposed, emulate=emulate)
        elif can_fuse_embedding(module):
            kind = FusedEmbedding if forward is nn.Embedding.forward else FusedEmbeddingSubclass
            fused[name] = kind(module, sink)
    return fused
