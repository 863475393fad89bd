"""How a kernel's backward reaches the FP32 gradient of a weight."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

Writer = Callable[[torch.Tensor], object]


class Sink(ABC):
    """Where the gradient of one weight goes.

    Compiled code cannot hold a Python object, and would copy a buffer that it saw being changed. It holds
    `handle` instead, a host scalar that an opaque op turns back into the sink. The op returns a dummy
    gradient for the handle, so the compiler cannot drop it, and one graph serves every block.
    """

    def __init__(self) -> None:
        self.handle = torch.zeros((), device="cpu", dtype=torch.float32, requires_grad=True)
        # On the storage, because autograd returns detached copies of a saved tensor, which share only that.
        storage: Any = self.handle.untyped_storage()
        storage.sink = weakref.ref(self)
        self.hooked = False
        """Whether the user has a gradient hook on the weight, which must then go through autograd."""

    @staticmethod
    def of(handle: torch.Tensor) -> "Sink":
        storage: Any = handle.untyped_storage()
        sink: Sink = storage.sink()
        return sink

    @property
    @abstractmethod
    def open(self) -> bool:
        """Whether to write here now. If not (under ``torch.autograd.grad``), autograd gets the gradient."""

    @abstractmethod
    def write(self, add: Writer, overwrite: Writer | None = None, following: Sequence["Sink"] = ()) -> None:
        """Calls `add`, now or later in this step, with an FP32 tensor of the weight's shape to add into.

        The step's first write calls `overwrite` instead, if there is one, and the tensor is never cleared.
        Both also write the `following` sinks, each of which the one before it `precedes`.
        """

    def precedes(self, other: "Sink") -> bool:
        """Whether the other's gradient starts where this one ends, in one buffer that is reduced as one."""
        return False

    @abstractmethod
    def keep(self, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Copies of the operands if `write` will be late: compiled code reuses their memory at once."""
