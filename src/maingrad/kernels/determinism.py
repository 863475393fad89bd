"""What makes a kernel's bits depend on nothing but its operands."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils.deterministic

from maingrad.errors import MaingradError, first_line


@contextmanager
def one_thread() -> Iterator[None]:
    """A CPU's GEMMs and sums divide their work by the number of threads."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    memory: Any = torch.utils.deterministic
    cudnn, mode = torch.backends.cudnn, torch.get_deterministic_debug_mode()
    before = memory.fill_uninitialized_memory, cudnn.benchmark
    torch.set_deterministic_debug_mode("error")  # unlike use_deterministic_algorithms, it imports no compiler
    memory.fill_uninitialized_memory = cudnn.benchmark = False
    try:
        with one_thread() if device.type == "cpu" else nullcontext():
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
