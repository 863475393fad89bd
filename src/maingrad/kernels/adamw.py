"""AdamW in one pass over a flat range: unscale, clip, update, and write the 16-bit weight."""

from typing import Any, NamedTuple

import torch

from maingrad.compat import fused_adamw
from maingrad.kernels.masters import Remainder, adopt_edits
from maingrad.kernels.triton_support import runs_triton

# Small enough that on the CPU the later passes find their operands in cache.
_HOST_CHUNK = 2**19


class AdamSettings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    step: float
    """The number of this update, from 1."""


class AdamRange(NamedTuple):
    """Flat, of one length, a multiple of 8. `weight` is None where the model computes with the masters."""

    master: torch.Tensor | Remainder
    grad: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    weight: torch.Tensor | None

    def part(self, start: int, stop: int) -> "AdamRange":
        grad, exp_avg, exp_avg_sq = (tensor[start:stop] for tensor in self[1:4])
        weight = None if self.weight is None else self.weight[start:stop]
        return AdamRange(self.master[start:stop], grad, exp_avg, exp_avg_sq, weight)


def adamw(tensors: AdamRange, settings: AdamSettings, divisor: torch.Tensor) -> None:
    """Updates with ``grad / divisor``, and may overwrite `grad`. A NaN divisor skips, without a host sync."""
    if runs_triton(tensors.grad.device):
        from maingrad.kernels import triton_adamw

        triton_adamw.adamw(tensors, settings, divisor)
    elif divisor.is_cuda or not divisor.isnan():
        step = divisor.new_full((), settings.step)
        size = len(tensors.grad) if tensors.grad.is_cuda else _HOST_CHUNK * torch.get_num_threads()
        for start in range(0, len(tensors.grad), size):
            _adamw_by_torch(tensors.part(start, start + size), settings, step, divisor)


def _adamw_by_torch(
    tensors: AdamRange, settings: AdamSettings, step: torch.Tensor, divisor: torch.Tensor
) -> None:
    options: dict[str, Any] = settings._asdict() | {"amsgrad": False, "maximize": False}
    del options["step"]

    def update(master: torch.Tensor) -> torch.Tensor:
        lists: Any = [master], [tensors.grad], [tensors.exp_avg], [tensors.exp_avg_sq], [], [step]
        fused_adamw(*lists, **options, grad_scale=divisor, found_inf=divisor.isnan().float())
        return master

    master, weight = tensors.master, tensors.weight
    if isinstance(master, Remainder):
        assert weight is not None
        master.split(update(master.join(weight)), weight)
    elif weight is not None:
        adopt_edits(master, weight)
        weight.copy_(update(master))
    else:
        update(master)
