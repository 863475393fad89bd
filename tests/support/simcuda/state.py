"""The switches and the counters."""

import os
import sys
from collections import Counter
from dataclasses import dataclass

launches = Counter()
"""Kernels by name, copies as "H2D" and "D2H", and each replay as one "graph"."""
syncs = Counter()
"""The host's waits for the device, by cause and line."""
traffic = Counter()
"""Collectives by backend and name, and the groups that were made."""
wire = Counter()
"""The bytes that this rank sent, by backend and collective, as a ring would send them."""

_VARIABLES = {"strict": "SIM_STRICT", "host_kernels": "SIM_NO_TRITON", "inductor": "SIM_INDUCTOR"}


@dataclass
class Settings:
    """Each may be changed at any time, and starts as its environment variable has it."""

    strict: bool
    """Making an NCCL communicator waits for all collectives in flight, as it may on a GPU."""
    host_kernels: bool
    """The host's kernels stand in for Triton's, as one launch each: ten times faster."""
    inductor: bool
    """Inductor also builds each compiled graph for sm_90."""

    def as_environment(self):
        return {variable: "1" if getattr(self, name) else "" for name, variable in _VARIABLES.items()}


settings = Settings(**{name: os.environ.get(var, "") not in ("", "0") for name, var in _VARIABLES.items()})


class Race(AssertionError):
    """A fault that a GPU would not report: its result would depend on timing."""


def clear_counts():
    for counter in (launches, syncs, traffic, wire):
        counter.clear()


def caller():
    """The innermost line that is neither torch's nor the device's."""
    frame = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if not any(part in path for part in ("-packages/torch/", "/simcuda/", "contextlib")):
            return f"{'/'.join(path.split('/')[-2:])}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd's thread"
