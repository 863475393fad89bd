"""Runs a function on fresh local ranks that talk over loopback."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def join(rank, ranks, device, folder):
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    if device == "cuda":
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=ranks)


def _rank(rank, ranks, device, folder, function, arguments):
    join(rank, ranks, device, folder)
    torch.save(function(*arguments), Path(folder, str(rank)))
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(ranks, device, function, *arguments, env=None):
    """Each rank's result. Every call has its own processes, so that no contender inherits another's state."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, LOOPBACK | (env or {})):
        torch.multiprocessing.spawn(_rank, (ranks, device, folder, function, arguments), ranks)
        return [torch.load(Path(folder, str(rank))) for rank in range(ranks)]
