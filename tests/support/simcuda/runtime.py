"""What `torch.cuda` says about the device: one H100. Its memory figures are constants."""

import types

import torch

from simcuda.build import native

H100 = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3 (simulated)",
    gcnArchName="H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232_448,
    shared_memory_per_multiprocessor=233_472,
)
_CUDART = types.SimpleNamespace(
    cudaHostRegister=lambda address, size, flags: native.pin(address, size) or 0,
    cudaHostUnregister=lambda address: native.pin(address, 0) or 0,
)
_ANSWERS = {
    **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
    **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
    **dict.fromkeys(["set_device", "_lazy_init", "empty_cache", "reset_peak_memory_stats"], None),
    **dict.fromkeys(["memory_reserved", "max_memory_reserved"], 1 << 30),
    **dict.fromkeys(["memory_allocated", "max_memory_allocated"], 1 << 30),
    "device_count": 1,
    "get_device_capability": (H100.major, H100.minor),
    "get_device_name": H100.name,
    "get_device_properties": H100,
    "mem_get_info": (79 << 30, H100.total_memory),
    "cudart": _CUDART,
}


def constant(value):
    return lambda *args, **kwargs: value


def install():
    vars(torch.cuda).update({name: constant(value) for name, value in _ANSWERS.items()}, _initialized=True)
