"""The interface through which initial weights reach the buckets."""

from typing import Protocol

import torch


class WeightSource(Protocol):
    """The values of a model's parameters, read in parts so that no rank needs the whole model."""

    def read(self, name: str, index: tuple[slice, ...]) -> torch.Tensor:
        """``parameter[index]``, in any floating-point dtype. The values never depend on who asks, or when.

        `name` is a key of the original model's ``named_parameters()``. A rank asks for the parts of one
        parameter in a row, and for the parameters in roughly their declared order.
        """
        ...
