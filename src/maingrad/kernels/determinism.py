"""What makes a kernel's bits depend on nothing but its operands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from maingrad.errors import MaingradError, first_line


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """A CPU computes with one thread: its GEMMs and sums divide their work by the number of threads."""
    memory: Any = torch.utils.deterministic
    cudnn, mode, threads = torch.backends.cudnn, torch.get_deterministic_debug_mode(), torch.get_num_threads()
    before = memory.fill_uninitialized_memory, cudnn.benchmark
    narrows = device.type == "cpu" and threads > 1
    torch.set_deterministic_debug_mode("error")  # unlike use_deterministic_algorithms, it imports no compiler
    memory.fill_uninitialized_memory = cudnn.benchmark = False
    if narrows:
        torch.set_num_threads(1)
    try:
        yield
    except RuntimeError as error:
        if "a deterministic implementation" not in str(error):
            raise
        cause = first_line(error).split(", but")[0]
        raise MaingradError(
            f"reproducible=True cannot run this model on {device.type}: {cause}. Replace that operation, or "
            "leave reproducible out"
        ) from error
    finally:
        torch.set_deterministic_debug_mode(mode)
        memory.fill_uninitialized_memory, cudnn.benchmark = before
        if narrows:
            torch.set_num_threads(threads)
