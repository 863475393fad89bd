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
    # The CPU kernel sums sequentially in FP32, which loses precision on a large tensor, so sum short rows.
    norms = (torch.linalg.vector_norm(tensor.view(-1, ALIGNMENT), dim=1).double() for tensor in tensors)
    return torch.stack([norm.dot(norm) for norm in norms]).sum()
