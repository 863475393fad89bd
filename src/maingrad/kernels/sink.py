"""How a kernel's backward reaches a weight's FP32 main gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch

from maingrad.comm.opaque import new_handle, owner_of

Writer = Callable[[torch.Tensor], object]


class Sink(ABC):
    """Where the gradient of one weight is accumulated.

    Compiled code would copy a buffer that it saw being mutated, so it passes `handle` to an opaque op. The
    op returns a dummy gradient for the handle, so that the compiler cannot drop it.
    """

    of: Callable[[torch.Tensor], "Sink"] = staticmethod(owner_of)

    def __init__(self) -> None:
        self.handle = new_handle(self)
        self.hooked = False
        """Whether the user has a gradient hook on the weight, which must then go through autograd."""
        self.reproducible = False
        """Whether a write's bits must not depend on what lies beside the gradient, or is already in it."""

    @property
    @abstractmethod
    def open(self) -> bool:
        """Whether to write here now. If not (under ``torch.autograd.grad``), autograd gets the gradient."""

    @abstractmethod
    def write(self, add: Writer, overwrite: Writer | None = None, following: Sequence["Sink"] = ()) -> None:
        """Calls `add`, now or later in this step, with an FP32 tensor of the weight's shape to add into.

        The step's first write calls `overwrite` instead, if given, which saves zeroing the tensor. Both also
        write the `following` sinks, which must be adjacent in memory (see `precedes`).
        """

    def precedes(self, other: "Sink") -> bool:
        """Whether the other's gradient starts where this one ends, in the same bucket."""
        return False

    @abstractmethod
    def keep(self, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Copies of the operands if `write` will be deferred: compiled code reuses their memory at once."""
