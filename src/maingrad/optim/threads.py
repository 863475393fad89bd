"""The CPU threads of an offloaded optimizer step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def host_threads() -> Iterator[None]:
    """Temporarily gives a rank that torchrun limited to one thread its share of the machine's cores."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    # torchrun sets OMP_NUM_THREADS=1 for several ranks, where it is unset. Every other setting is the user's.
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ and ranks > 1 and os.getenv("OMP_NUM_THREADS") == "1"
    if not by_torchrun or "MKL_NUM_THREADS" in os.environ or torch.get_num_threads() != 1:
        yield
        return
    torch.set_num_threads(_share_of_cores(ranks))
    try:
        yield
    finally:
        torch.set_num_threads(1)


def _share_of_cores(ranks: int) -> int:
    """The ranks divide their launcher's cores. A rank that is pinned to some cores uses only those."""
    if not hasattr(os, "sched_getaffinity"):
        return max(1, (os.cpu_count() or 1) // ranks)
    own = os.sched_getaffinity(0)
    return max(1, min(len(own), len(own | os.sched_getaffinity(os.getppid())) // ranks))
