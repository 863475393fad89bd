"""Leaf: one of the user's parameters, and the plain local tensor that stands for it in the buckets."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from maingrad.auto.mesh import ProcessMesh
from maingrad.auto.mesh_groups import mesh_groups
from maingrad.auto.placements import Placements, addend, box_of, local_part, settled, wrap
from maingrad.compat import gradient_hooks, post_accumulate_hooks, set_dtensor_data
from maingrad.errors import MaingradError
from maingrad.kernels.masters import adopt_edits
from maingrad.plan.spec import Box, index_of
from maingrad.state.main_grad import MainGrad


class Leaf:
    """A `PlacedParameter`. Fused kernels send their gradient to `local`, and other uses to `parameter`."""

    def __init__(self, name: str, parameter: torch.Tensor, owner: Any, guarded: type) -> None:
        """`guarded` is the parameter's class while it has a guard."""
        self.name, self.parameter, self.owner = name, parameter, owner
        self.plain = not isinstance(parameter, DTensor)
        self.device_mesh = parameter.device_mesh if isinstance(parameter, DTensor) else mesh_groups().everyone
        self.mesh = ProcessMesh.of(self.device_mesh)
        self.placements: Placements = getattr(parameter, "placements", (Replicate(),))
        if self.placements != settled(self.placements):
            raise MaingradError(f"{name} is placed as {self.placements}: a weight takes Shard and Replicate")
        self.splits = tuple(one.dim if isinstance(one, Shard) else -1 for one in self.placements)
        self.local = nn.Parameter(torch.empty(0, device=mesh_groups().world.device))
        self.sink: MainGrad | None = None
        """None where the parameter is frozen, or on another mesh than this rank."""
        self.fuses = False
        """Whether kernels may use `local`: it is in a bucket, and the user has no hook on the gradient."""
        self.emulate = False
        self.materialize: Callable[[], None] | None = None
        """All-gathers the weight. None while it is gathered."""
        self.usual_class, self._guarded_class = type(parameter), guarded
        self.own_hooks = 0
        """How many of the gradient hooks on `parameter` are the collector's."""
        self._given: torch.Tensor | None = None

    @staticmethod
    def of(tensor: Any) -> "Leaf | None":
        return getattr(tensor, "_maingrad", None)

    def box(self, rank: int) -> Box:
        return box_of(self.parameter.shape, self.mesh.shape, self.placements, self.mesh.coordinate(rank))

    def read(self, part: torch.Tensor, index: tuple[slice, ...]) -> torch.Tensor:
        """What `index` selects of the whole parameter, from this rank's `part` of it."""
        box = tuple((span.start, span.stop) for span in index)
        return part[index_of(box, self.box(mesh_groups().world.rank))]

    def values(self) -> torch.Tensor:
        parameter = self.parameter
        return local_part(parameter) if isinstance(parameter, DTensor) else parameter.detach()

    def cast(self, dtype: torch.dtype) -> None:
        """Keeps the FP32 values too, until `first_master` makes them the initial masters."""
        self._given = self.first_master()
        self.point(self._given.to(mesh_groups().world.device, dtype))

    def first_master(self) -> torch.Tensor:
        given, values, self._given = self._given, self.values(), None
        if given is None or given.dtype != torch.float32 or values.dtype == torch.float32:
            return values
        given = given.to(values.device, copy=True, memory_format=torch.contiguous_format)
        adopt_edits(given.view(-1), values.reshape(-1))
        return given

    def point(self, local: torch.Tensor) -> None:
        """The optimizer and the user's code hold the parameter, so the object must stay."""
        parameter = self.parameter
        if isinstance(parameter, DTensor):
            set_dtensor_data(parameter, wrap(local, self.device_mesh, self.placements, parameter.shape))
        else:
            parameter.data = local

    def guard(self, materialize: Callable[[], None] | None) -> None:
        self.materialize = materialize
        self.parameter.__class__ = self.usual_class if materialize is None else self._guarded_class

    def addend(self, gradient: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(gradient, DTensor):
            whole = (Replicate(),) * self.mesh.ndim
            gradient = wrap(gradient.to_dense(), self.device_mesh, whole, gradient.shape)
        # A plain weight's copies span the job, so those on any mesh are among them.
        own = (Replicate(),) * gradient.device_mesh.ndim if self.plain else self.placements
        return addend(gradient, own)

    def find_hooks(self) -> None:
        parameter = self.parameter
        hooks = len(gradient_hooks(parameter) or ()) + len(post_accumulate_hooks(parameter) or ())
        self.fuses = self.owner.built and hooks <= self.own_hooks

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the parameter belongs to no bucket


def materialize(parameter: torch.Tensor) -> None:
    if (leaf := Leaf.of(parameter)) is not None and leaf.materialize is not None:
        leaf.materialize()
