"""Whether to take the Triton kernels."""

import os
from importlib.util import find_spec

import torch


def runs_triton(tensor: torch.Tensor) -> bool:
    """On a GPU where Triton is installed, and anywhere under Triton's interpreter."""
    return (tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1") and find_spec("triton") is not None
