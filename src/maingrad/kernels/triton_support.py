"""Whether to use the Triton kernels."""

import os
from functools import cache

import torch

from maingrad.errors import fall_back, first_line


def runs_triton(device: torch.device) -> bool:
    """On a GPU where Triton works, and anywhere under Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1" if device.type != "cuda" else not why_no_triton(device)


@cache
def why_no_triton(device: torch.device) -> str | None:
    """Only a launch can tell: Triton needs a C compiler, the driver's library and a GPU that it knows."""
    try:
        from maingrad.kernels import triton_probe

        triton_probe.launch(device)
    except Exception as error:
        reason = first_line(error)
        fall_back("Triton's kernels", reason)
        return reason
    return None
