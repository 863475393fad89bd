"""A minimal kernel that shows whether Triton can build for a GPU, and launch on it."""

import torch
import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _clear(value: tl.tensor) -> None:
    tl.store(value, 0.0)


def launch(device: torch.device) -> None:
    _clear[(1,)](torch.empty(1, dtype=torch.float32, device=device))
