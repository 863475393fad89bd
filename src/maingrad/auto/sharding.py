"""From placements to groups of ranks: who shards a parameter's state, and who sums its gradient."""

from collections.abc import Sequence
from functools import cache
from typing import ClassVar

from maingrad.auto.leaf import Leaf
from maingrad.auto.mesh import ProcessMesh
from maingrad.errors import MaingradError
from maingrad.plan.spec import Partition, RankGroups


class ShardingStage:
    """Args:
    sharding_mesh_dim: the dimension, by name or number, along which copies of a parameter share its state.
        By default it is "dp" where a mesh has that, and else the first along which there are copies.
    mesh: whose dimension the plain parameters use. By default they follow the other parameters' meshes.
    """

    zero: ClassVar[int] = 0

    def __init__(
        self, sharding_mesh_dim: str | int | ProcessMesh | None = None, mesh: ProcessMesh | None = None
    ) -> None:
        if isinstance(sharding_mesh_dim, ProcessMesh):  # PaddlePaddle 2 took the mesh alone
            sharding_mesh_dim, mesh = None, sharding_mesh_dim
        if not isinstance(sharding_mesh_dim, str | int | None):
            raise MaingradError(f"sharding_mesh_dim must be a name or a number, not {sharding_mesh_dim!r}")
        self.dim, self.mesh = sharding_mesh_dim, None if mesh is None else ProcessMesh.of(mesh)
        if self.mesh is not None and self.dim is not None:
            self.mesh.axis(self.dim)

    def check(self, meshes: Sequence[ProcessMesh]) -> None:
        """`meshes` are those of the parameters."""
        known = [mesh for mesh in (*meshes, self.mesh) if mesh is not None]
        if self.dim is not None and known and all(self.axis(m, range(m.ndim)) is None for m in known):
            raise MaingradError(
                f"{type(self).__name__}: {known[0]} has no dimension {self.dim!r}, nor has another"
            )

    def axis(self, mesh: ProcessMesh, copies: Sequence[int]) -> int | None:
        """`copies` are the axes along which a parameter is replicated."""
        dim = "dp" if self.dim is None and "dp" in mesh.dim_names else self.dim
        if dim is None:
            return next((axis for axis in copies if mesh.shape[axis] > 1), None)
        known = dim in mesh.dim_names if isinstance(dim, str) else -mesh.ndim <= dim < mesh.ndim
        return mesh.axis(dim) if known and mesh.axis(dim) in copies else None


class ShardingStage1(ShardingStage):
    """Shards the masters and the optimizer's state."""

    zero = 1


class ShardingStage2(ShardingStage):
    """Shards the gradients too."""

    zero = 2


class ShardingStage3(ShardingStage):
    """Shards the 16-bit weights too."""

    zero = 3


def rank_groups(leaves: Sequence[Leaf], stage: ShardingStage, zero: int, world_size: int) -> list[RankGroups]:
    """For each parameter. It does for the user's meshes what `Mesh.with_ranks` does for the Engine's."""
    meshes = list(dict.fromkeys(leaf.mesh for leaf in leaves if not leaf.plain))
    stage.check(meshes)
    plain = (tuple(range(world_size)),), _plain_sharing(stage, meshes, world_size) if zero else ()

    def placed(leaf: Leaf) -> tuple[Partition, Partition]:
        copies = [axis for axis, split in enumerate(leaf.splits) if split < 0]
        axis = stage.axis(leaf.mesh, copies) if zero else None
        return leaf.mesh.along(copies), () if axis is None else leaf.mesh.along([axis])

    @cache
    def groups(copies: Partition, sharing: Partition) -> RankGroups:
        """`copies` are the groups of ranks that have the same box."""
        sharing = sharing or tuple((rank,) for group in copies for rank in group)
        shard_of = {rank: shard for group in sharing for shard, rank in enumerate(group)}
        shards = range(len(sharing[0]))
        holding = (tuple(r for r in group if shard_of[r] == shard) for group in copies for shard in shards)
        return RankGroups(sharing, tuple(holding))

    return [groups(*(plain if leaf.plain else placed(leaf))) for leaf in leaves]


def _plain_sharing(stage: ShardingStage, meshes: list[ProcessMesh], size: int) -> Partition:
    """Ranks that share a bucket keep in step, so they must not be different stages of a pipeline."""
    if not meshes and stage.mesh is None:
        return (tuple(range(size)),)
    for candidates in ([stage.mesh] if stage.mesh else [], meshes):
        axes = [(mesh, stage.axis(mesh, range(mesh.ndim))) for mesh in candidates]
        groups = sorted({group for mesh, axis in axes if axis is not None for group in mesh.along([axis])})
        covered = sorted(rank for group in groups for rank in group) == list(range(size))
        alike = all(len({rank in mesh for rank in group}) == 1 for group in groups for mesh in meshes)
        if covered and alike and len(set(map(len, groups))) == 1:
            return tuple(groups)
    return ()
