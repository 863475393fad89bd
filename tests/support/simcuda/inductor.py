"""torch.compile on the device. The values come from AOTAutograd's graphs, run op by op.

Under `settings.inductor`, Inductor also generates each graph's kernels for sm_90, and ptxas compiles them.
They are never run.
"""

import functools

import torch
import triton
from triton.backends.compiler import GPUTarget

from simcuda.runtime import H100, constant
from simcuda.state import settings
from simcuda.streams import GPU

sources = []
"""The Python module that Inductor generated for each forward and backward graph, in order."""

_lookup_backend = torch._dynamo.lookup_backend


class _Driver:
    get_current_target = constant(GPUTarget("cuda", 90, 32))
    get_current_device = get_current_stream = constant(0)
    get_active_torch_device = constant(GPU)


@functools.cache
def prepare():
    """Lets Inductor see an H100, and takes out its steps that would load or time a kernel."""
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    triton.runtime.driver.set_active(_Driver())
    torch._C._cuda_getCurrentRawStream = constant(0)
    torch._C._dynamo.guards._empty_strided_cuda = None
    triton_helpers.set_driver_to_gpu = constant(None)
    CachingAutotuner._make_launchers = CachingAutotuner._dynamic_scale_rblock = constant(None)
    GraphLowering.save_output_code = staticmethod(sources.append)
    config.shape_padding, config.compile_threads, config.force_disable_caches = False, 1, True


def backend(module, inputs, **options):
    compiled = _lookup_backend("aot_eager")(module, inputs)
    if settings.inductor:
        prepare()
        _lookup_backend("inductor")(module, inputs)
    return compiled


def install():
    from torch._dynamo.device_interface import CudaInterface
    from torch.utils import _triton

    answers = {
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        **dict.fromkeys(["current_device", "exchange_device", "maybe_exchange_device"], 0),
        **dict.fromkeys(["set_device", "synchronize"], None),
        "get_device_properties": H100,
        "get_compute_capability": 90,
    }
    for name, value in answers.items():
        for interface in (CudaInterface, CudaInterface.Worker):
            if hasattr(interface, name):
                setattr(interface, name, staticmethod(constant(value)))
    for function in vars(_triton).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    torch._dynamo.lookup_backend = lambda name: backend if name == "inductor" else _lookup_backend(name)
    torch._TorchCompileInductorWrapper.__call__ = staticmethod(backend)
