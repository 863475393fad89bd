"""The empty tensors that stand for a DTensor's values on a rank outside its mesh."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

_STOCK_NEW: Any = DTensor.__new__


def keep_absent_results_on_device() -> None:
    """DTensor's ops make them on the CPU, whatever the mesh's device, and autograd then fails on the mix.

    Backward and compiled code make them too, so no mode or subclass would see them all.
    """
    DTensor.__new__ = staticmethod(_new)  # type: ignore[method-assign]


def _new(cls: type[DTensor], local_tensor: torch.Tensor, spec: Any, **options: Any) -> Any:
    if local_tensor.is_cpu and spec.mesh.get_coordinate() is None:
        local_tensor = torch.zeros_like(local_tensor, device=spec.mesh.device_type)
    return _STOCK_NEW(cls, local_tensor, spec, **options)
