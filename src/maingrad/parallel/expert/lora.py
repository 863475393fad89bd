"""LoRA on stacked experts. PEFT would add a whole delta to the stacked weight in every forward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from maingrad.kernels.sink import Sink
from maingrad.transforms.fuse import FusedWeight
from maingrad.transforms.wrap import Wrapper


def dim_of_a(wrapper: nn.Module) -> int:
    """The stack's dimension that A spans. PEFT means the inputs', but takes Llama 4's for (out, in) too."""
    return 2 if getattr(wrapper, "_did_swap_in_out_features", False) else 1


class Adapter(Wrapper):
    """Makes PEFT's wrapper of a stacked weight pass its call on. `FusedExperts` applies the `factors`."""

    def __init__(self, module: nn.Module, sinks: Mapping[int, Sink]) -> None:
        super().__init__(module)
        self._weights = {
            (side, name): FusedWeight(layer.weight, sinks.get(id(layer.weight)))
            for side in ("lora_A", "lora_B")
            for name, layer in getattr(module, side).items()
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # PEFT's own forward adds no delta in these cases: it unmerges, or refuses a batch of mixed adapters.
        stock = not self._active() or "adapter_names" in kwargs
        return (self.__wrapped__ if stock else self.module.base_layer)(*args, **kwargs)

    def _active(self) -> list[str]:
        layer = self.module
        names = () if layer.disable_adapters or layer.merged else layer.active_adapters
        return [name for name in names if name in layer.lora_A]

    def factors(self, own: range, transposed: bool) -> list[tuple[torch.Tensor, torch.Tensor, float]]:
        """Of each active adapter, for the experts `own`: stacks of (rank, in) and (out, rank), and the scale.

        They are in FP32, so that their gradients are not rounded on the way back.
        """
        layer, found = self.module, []
        for name in self._active():
            a = self._weights["lora_A", name].in_fp32(layer.lora_A[name].weight)
            b = self._weights["lora_B", name].in_fp32(layer.lora_B[name].weight)
            a = a.unflatten(0, (layer.num_experts, -1))
            b = b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
            reads_input = dim_of_a(layer) == (1 if transposed else 2)
            first, second = (
                stack[own.start : own.stop].clone(memory_format=torch.contiguous_format)
                for stack in ((a, b) if reads_input else (b.mT, a.mT))
            )
            found.append((first, second, layer.scaling[name]))
        return found
