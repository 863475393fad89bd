"""The default process group, for DTensor, which needs one even in a job of one rank."""

import torch
import torch.distributed as dist

from maingrad.comm.world import join
from maingrad.compat import HashStore


def job_size() -> int:
    """The number of ranks, or 0 before they have joined."""
    return dist.get_world_size() if dist.is_initialized() else 0


def default_group() -> tuple[object, str]:
    """The default group, initialised if need be, and its device type."""
    if not dist.is_initialized():
        device = join().device
        if not dist.is_initialized():
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)
    on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    return dist.group.WORLD, "cuda" if on_gpu else "cpu"
