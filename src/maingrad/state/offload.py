"""Host memory, and the pipeline that takes gradients to an update there and brings the weights back."""

import mmap
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import torch

from maingrad.errors import MaingradError

CHUNK = 2**25
"""Elements per transfer: large enough for the link's full rate, small enough to fill the pipeline early."""


def host_zeros(count: int, dtype: torch.dtype, *, pinned: bool) -> torch.Tensor:
    if not pinned or not count:
        return torch.zeros(count, dtype=dtype, device="cpu")
    # torch's pinned allocator rounds up to a power of two, which can double the host memory needed. CUDA
    # pins whole pages, so each tensor gets its own.
    tensor = torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)
    runtime, address = torch.cuda.cudart(), tensor.data_ptr()
    if int(runtime.cudaHostRegister(address, tensor.nbytes, 0)):
        raise MaingradError(
            f"cannot pin {tensor.nbytes / 2**20:.0f} MiB more of host memory for offload: raise "
            "`ulimit -l`, or shard over more ranks with zero"
        )
    weakref.finalize(tensor.untyped_storage(), runtime.cudaHostUnregister, address).atexit = False
    return tensor


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Weights are uploaded and gathered on this stream, so that both overlap the compute stream."""
    return torch.cuda.Stream(device)


class HostUpdate(NamedTuple):
    """`work(grad, weight)` changes the weight. It gets host copies of both."""

    grad: torch.Tensor
    weight: torch.Tensor
    work: Callable[[torch.Tensor, torch.Tensor], None]


class _StagingBuffers:
    def __init__(self, size: int, device: torch.device) -> None:
        self.grad = host_zeros(size, torch.float32, pinned=device.type == "cuda")
        self.weight = host_zeros(size, torch.float32, pinned=device.type == "cuda")
        self.arrived, self.left = (torch.get_device_module(device).Event() for _ in range(2))

    def views(self, job: HostUpdate) -> tuple[torch.Tensor, torch.Tensor]:
        return self.grad[: len(job.grad)], self.weight.view(job.weight.dtype)[: len(job.grad)]

    def download(self, job: HostUpdate) -> None:
        self.left.synchronize()
        for staged, source in zip(self.views(job), (job.grad, job.weight), strict=True):
            staged.copy_(source, non_blocking=True)
        self.arrived.record()


class OffloadPipeline:
    """The host's update of one chunk overlaps the download of the next and the upload of the one before."""

    def __init__(self, device: torch.device, largest: int) -> None:
        self.size = min(largest, CHUNK)
        self._stages = [_StagingBuffers(self.size, device) for _ in range(3)]
        self._streams = torch.get_device_module(device)  # a CPU's streams and events do nothing
        self._upward = side_stream(device) if device.type == "cuda" else self._streams.Stream()

    def run(self, jobs: Iterable[HostUpdate]) -> None:
        queue = [(job, self._stages[number % 3]) for number, job in enumerate(jobs)]
        for number, (job, stage) in enumerate(queue):
            for ahead, buffers in queue[number + 1 if number else 0 : number + 2]:
                buffers.download(ahead)
            stage.arrived.synchronize()
            grad, weight = stage.views(job)
            job.work(grad, weight)
            with self._streams.stream(self._upward):
                job.weight.copy_(weight, non_blocking=True)
                stage.left.record()
        self._streams.current_stream().wait_stream(self._upward)
