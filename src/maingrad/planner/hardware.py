"""The hardware figures that a plan assumes. It imports no torch, so the command line can read it."""

from dataclasses import dataclass

from maingrad.options import COUNT, POSITIVE, check_options, option

GIB = 2**30
# The CUDA context, NCCL's buffers and fragmentation take the rest.
USABLE = 0.92


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The defaults are round figures for nodes of eight H100s, each with a 400 Gb/s network card."""

    memory_gb: float = option(80.0, "GiB of memory of a rank's device", POSITIVE)
    host_memory_gb: float = option(128.0, "GiB of host memory for each rank, for offload", POSITIVE)
    ranks_per_node: int = option(8, "ranks that share the fast links", COUNT)
    tflops: float = option(550.0, "TFLOP/s that a rank sustains in forward and backward", POSITIVE)
    memory_gb_per_s: float = option(3000.0, "GB/s of the device's memory", POSITIVE)
    node_gb_per_s: float = option(350.0, "GB/s that a rank sends within its node", POSITIVE)
    network_gb_per_s: float = option(40.0, "GB/s that a rank sends to other nodes", POSITIVE)
    host_gb_per_s: float = option(
        10.0, "GB/s of host memory for each rank, which offload waits for", POSITIVE
    )
    host_link_gb_per_s: float = option(42.0, "GB/s at which activations are offloaded, each way", POSITIVE)
    latency_us: float = option(15.0, "microseconds for each hop of a collective", POSITIVE)

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def usable(self) -> float:
        """The bytes that a layout may take."""
        return self.memory_gb * GIB * USABLE


CPU = Hardware(tflops=0.05, memory_gb_per_s=10, node_gb_per_s=1, network_gb_per_s=0.5, latency_us=200)
"""Round figures for ranks on a CPU, over gloo."""
