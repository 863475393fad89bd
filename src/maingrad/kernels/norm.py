"""The sum of squares of flat gradients."""

import torch

from maingrad.compat import foreach_norm
from maingrad.plan.layout import ALIGNMENT


def sum_of_squares(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """A float64 scalar, from one read of tensors whose lengths are multiples of the alignment."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    if device.type == "cuda":
        return torch.stack(foreach_norm(tensors)).double().square().sum()
    # The host adds in one long FP32 chain, which loses digits on a large tensor: keep the chains short.
    norms = (torch.linalg.vector_norm(tensor.view(-1, ALIGNMENT), dim=1).double() for tensor in tensors)
    return torch.stack([norm.dot(norm) for norm in norms]).sum()
