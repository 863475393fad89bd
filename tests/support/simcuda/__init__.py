"""A simulated CUDA device with real values, for a CPU build of torch. docs/reference/testing.md describes it.

Importing this package installs the device in the whole process, for good. Import it before anything asks
torch whether there is a GPU. Where it cannot be built, the ImportError says why.
"""

import os
from pathlib import Path

from simcuda import generators, graphs, inductor, kernels, nccl, runtime, streams, triton_kernels
from simcuda.build import native
from simcuda.state import Race, clear_counts, launches, settings, syncs, traffic, wire

__all__ = ["Race", "clear_counts", "environment", "launches", "settings", "syncs", "traffic", "wire"]


def environment():
    """This process's environment, changed so that every Python started in it has the device too."""
    paths = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | settings.as_environment() | {"PYTHONPATH": os.pathsep.join(paths)}


native.install(Race, launches)
for _part in (kernels, runtime, streams, generators, graphs, nccl, triton_kernels, inductor):
    _part.install()
