"""The job's process groups, which belong to no model: those of each mesh, and those between meshes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from maingrad.comm.group import Group, Work
from maingrad.comm.world import default_group, join
from maingrad.compat import keep_absent_results_on_device

Ranks = frozenset[int]


@dataclass
class MeshTransfers:
    """What passes between meshes during one pipelined step."""

    edges: set[tuple[Ranks, Ranks]] = field(default_factory=set)
    sends: list[Work] = field(default_factory=list)


@dataclass
class Crossings:
    """The tensors that one call of a block received from other meshes, kept for its recomputation."""

    arrived: list[torch.Tensor] = field(default_factory=list)
    taken: int = 0


class MeshGroups:
    def __init__(self, device: str) -> None:
        self.world = join(device)
        self.flow: MeshTransfers | None = None
        """Set while a pipeline runs: a send then does not wait for its receiver."""
        self.crossings: Crossings | None = None
        self._meshes: dict[str, DeviceMesh] = {}

    def device_mesh(self, ranks: list[Any], names: tuple[str, ...]) -> DeviceMesh:
        """Its groups are connected now, not at a first collective in the middle of a pipeline."""
        if (key := repr((ranks, names))) not in self._meshes:
            mesh = self._meshes[key] = DeviceMesh(self.world.device.type, ranks, mesh_dim_names=names)
            if mesh.get_coordinate() is None and mesh.device_type != "cpu":
                self._patch = keep_absent_results_on_device()  # for as long as these groups last
            for group in [] if mesh.get_coordinate() is None else mesh.get_all_groups():
                Group(group).connect(self.world.device)
        return self._meshes[key]

    @property
    def everyone(self) -> DeviceMesh:
        """The mesh of all ranks, on which a plain tensor counts as replicated."""
        return self.device_mesh(list(range(self.world.size)), ("world",))

    @contextmanager
    def pipelining(self) -> Iterator[MeshTransfers]:
        flow = self.flow = MeshTransfers()
        try:
            yield flow
        finally:
            self.flow = None
        Work(flow.sends).wait()

    @contextmanager
    def keeping(self, crossings: Crossings) -> Iterator[None]:
        self.crossings, crossings.taken = crossings, 0
        try:
            yield
        finally:
            self.crossings = None


def mesh_groups() -> MeshGroups:
    return _mesh_groups(*default_group())


@lru_cache(maxsize=1)
def _mesh_groups(group: object, device: str) -> MeshGroups:
    # Meshes are values, which a model may make anew in every forward. Their groups last as the job's does.
    return MeshGroups(device)
