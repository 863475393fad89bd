"""AdamW as one pass over a flat range: scale, clip, update, write the 16-bit weight, clear the gradient."""

from typing import NamedTuple

import torch

from maingrad.kernels.triton_support import runs_triton

# Small enough that the later steps of the host path find their operands in cache.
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
    """Flat tensors of one length. `weight` is None where the model computes with the masters themselves."""

    master: torch.Tensor
    grad: torch.Tensor
    exp_avg: torch.Tensor
    exp_avg_sq: torch.Tensor
    weight: torch.Tensor | None

    def part(self, start: int, stop: int) -> "AdamRange":
        master, grad, exp_avg, exp_avg_sq = (tensor[start:stop] for tensor in self[:4])
        weight = None if self.weight is None else self.weight[start:stop]
        return AdamRange(master, grad, exp_avg, exp_avg_sq, weight)


def adamw(tensors: AdamRange, settings: AdamSettings, divisor: torch.Tensor) -> None:
    """Updates with ``grad / divisor``. A NaN divisor, read on the device, leaves everything as it is."""
    if runs_triton(tensors.master):
        from maingrad.kernels import triton_adamw

        triton_adamw.adamw(tensors, settings, divisor)
    elif not divisor.isnan():
        step = divisor.new_tensor(settings.step)
        size = len(tensors.master) if tensors.master.is_cuda else _HOST_CHUNK * torch.get_num_threads()
        for start in range(0, len(tensors.master), size):
            _adamw_by_torch(tensors.part(start, start + size), settings, step, divisor)


def _adamw_by_torch(
    tensors: AdamRange, settings: AdamSettings, step: torch.Tensor, divisor: torch.Tensor
) -> None:
    master, grad, exp_avg, exp_avg_sq, weight = tensors
    if weight is not None:
        adopt_edits(master, weight)
    torch._fused_adamw_(
        [master],
        [grad],
        [exp_avg],
        [exp_avg_sq],
        [],
        [step],
        lr=settings.lr,
        beta1=settings.beta1,
        beta2=settings.beta2,
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        amsgrad=False,
        maximize=False,
        grad_scale=divisor,
    )
    if weight is not None:
        weight.copy_(master)
    grad.zero_()


def adopt_edits(master: torch.Tensor, weight: torch.Tensor) -> None:
    """A weight that is no longer the rounded image of its master was set by the user, and replaces it.

    Nothing cheaper would notice: a write through ``parameter.data`` leaves no trace.
    """
    image = master.to(weight.dtype)
    # Comparing wide words is several times faster on the host.
    words = torch.int64 if len(master) % 4 == 0 else torch.int16
    if master.is_cuda or not torch.equal(image.view(words), weight.view(words)):
        torch.where(image == weight, master, weight, out=master)
