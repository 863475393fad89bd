"""ProcessMesh: an arrangement of ranks, as a value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from maingrad.auto.mesh_groups import mesh_groups
from maingrad.comm.world import job_size
from maingrad.errors import MaingradError, check_type
from maingrad.plan.mesh import groups_along
from maingrad.plan.spec import Partition


class ProcessMesh:
    """An n-dimensional array of ranks, which need not cover the job.

    Making, slicing and comparing meshes needs no communication. The first tensor that is placed on a mesh
    makes its process groups, so every rank of the job must place it, whether the mesh has that rank or not.
    """

    def __init__(self, ranks: Any, dim_names: Sequence[str] | None = None) -> None:
        self._ranks = _checked_ranks(ranks)
        names = [f"d{axis}" for axis in range(self.ndim)] if dim_names is None else dim_names
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise MaingradError(f"dim_names must be a list of strings, not {dim_names!r}")
        if len(names) != self.ndim or len(set(names)) != len(names):
            raise MaingradError(
                f"a mesh of shape {self.shape} needs {self.ndim} different dim_names, not {list(names)}"
            )
        self._names = tuple(names)
        self._device_mesh: DeviceMesh | None = None
        if job_size() > 1:
            self._check_within(job_size())

    @classmethod
    def of(cls, mesh: "ProcessMesh | DeviceMesh") -> "ProcessMesh":
        if isinstance(mesh, ProcessMesh):
            return mesh
        check_type("mesh", mesh, DeviceMesh, "a ProcessMesh")
        made = cls(mesh.mesh.tolist(), mesh.mesh_dim_names)
        made._device_mesh = mesh
        return made

    @property
    def mesh(self) -> np.ndarray[Any, Any]:
        return self._ranks

    @property
    def shape(self) -> list[int]:
        return list(self._ranks.shape)

    @property
    def ndim(self) -> int:
        return self._ranks.ndim

    @property
    def process_ids(self) -> list[int]:
        return [int(rank) for rank in self._ranks.flat]

    @property
    def dim_names(self) -> list[str]:
        return list(self._names)

    @property
    def device_mesh(self) -> DeviceMesh:
        """torch's mesh of the same ranks. Equal meshes share one."""
        if self._device_mesh is None:
            self._connect()
        assert self._device_mesh is not None
        return self._device_mesh

    def get_dim_size(self, dim: str | int) -> int:
        return self.shape[self.axis(dim)]

    def get_mesh_with_dim(self, dim_name: str, index: int | None = None) -> "ProcessMesh":
        """The mesh with this dimension first; with `index`, that slice of it."""
        axis = self.axis(dim_name)
        names = [self._names[axis], *self._names[:axis], *self._names[axis + 1 :]]
        turned = ProcessMesh(np.moveaxis(self._ranks, axis, 0), names)
        return turned if index is None else turned[index]

    def axis(self, dim: str | int) -> int:
        """The number of a dimension that is given by name or by number."""
        if isinstance(dim, str) and dim in self._names:
            return self._names.index(dim)
        if type(dim) is int and -self.ndim <= dim < self.ndim:
            return dim % self.ndim
        raise MaingradError(f"{self} has no dimension {dim!r}")

    def coordinate(self, rank: int) -> tuple[int, ...] | None:
        found = np.argwhere(self._ranks == rank)
        return tuple(found[0].tolist()) if len(found) else None

    def along(self, axes: Sequence[int]) -> Partition:
        """Groups of the ranks that differ only along these axes."""
        return groups_along(self._ranks, axes)

    def __getitem__(self, index: Any) -> "ProcessMesh":
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, int | np.integer | slice) for part in parts):
            raise MaingradError(
                f"a mesh is indexed by numbers and slices, not by {index!r}; by name, use get_mesh_with_dim"
            )
        ranks = self._ranks[parts]
        if ranks.ndim == 0:
            return ProcessMesh([int(ranks)], self._names[-1:])
        dropped = [axis for axis, part in enumerate(parts) if not isinstance(part, slice)]
        return ProcessMesh(ranks, [name for axis, name in enumerate(self._names) if axis not in dropped])

    def __contains__(self, rank: object) -> bool:
        return rank in self.process_ids

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and self._value() == other._value()

    def __hash__(self) -> int:
        return hash(self._value())

    def __repr__(self) -> str:
        return f"ProcessMesh({self._ranks.tolist()}, dim_names={self.dim_names})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMesh, (self._ranks.tolist(), self._names)

    def _value(self) -> tuple[Any, ...]:
        return self._ranks.shape, self._ranks.tobytes(), self._names

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _connect(self) -> None:
        self._check_within(mesh_groups().world.size)
        if any((np.diff(self._ranks, axis=axis) < 0).any() for axis in range(self.ndim)):
            # A process group sorts its ranks, so a gather would join the shards in the wrong order.
            raise MaingradError(f"the ranks of {self} must rise along each dimension: sort them")
        self._device_mesh = mesh_groups().device_mesh(self._ranks.tolist(), self._names)

    def _check_within(self, size: int) -> None:
        if (last := max(self.process_ids)) >= size:
            raise MaingradError(
                f"{self} has rank {last}, outside a world of {size}: start {last + 1} ranks with torchrun"
            )


def _checked_ranks(ranks: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.array(ranks.tolist() if isinstance(ranks, torch.Tensor) else ranks)
    except ValueError:
        raise MaingradError(
            f"the rows of a mesh must be equally long, and those of {ranks} are not"
        ) from None
    if not array.ndim or not array.size or array.dtype.kind not in "iu" or array.min() < 0:
        raise MaingradError(
            f"a mesh is a list, or nested lists, of one or more ranks from 0 up, not {ranks!r}"
        )
    if len(np.unique(array)) < array.size:
        raise MaingradError(f"the mesh {array.tolist()} has a rank twice")
    array = array.astype(np.int64)
    array.flags.writeable = False
    return array
