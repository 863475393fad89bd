"""What the Store needs of a parameter that its front end shows to the model as another tensor."""

from collections.abc import Callable
from typing import Protocol

import torch


class PlacedParameter(Protocol):
    """The buckets hold a plain local tensor, and the model holds `parameter`, such as a DTensor."""

    parameter: torch.Tensor

    def point(self, local: torch.Tensor) -> None:
        """Makes `parameter` use this memory."""

    def guard(self, materialize: Callable[[], None] | None) -> None:
        """Makes the next use of `parameter` call `materialize` first. None removes the guard."""

    def addend(self, gradient: torch.Tensor) -> torch.Tensor | None:
        """What this rank adds to its bucket for a gradient of `parameter`."""
