"""From placements to buckets: who shares a parameter's state, and who sums its gradient."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from maingrad.auto.leaf import Leaf
from maingrad.auto.mesh import ProcessMesh
from maingrad.auto.mesh_groups import completed
from maingrad.comm.world import World
from maingrad.errors import MaingradError
from maingrad.plan.layout import plan_layout
from maingrad.plan.mesh import Partition, group_of
from maingrad.plan.policy import ShardPolicy
from maingrad.plan.spec import ParamSpec
from maingrad.state.bucket import Bucket, Peers
from maingrad.strategy import Strategy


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


class Kind(NamedTuple):
    """Parameters of one kind can lie in one bucket. Ranks that are in no group do not hold them."""

    copies: Partition
    """Groups of the ranks that hold the same rectangle."""
    sharing: Partition

    @property
    def summing(self) -> Partition:
        place = {rank: at for group in self.sharing for at, rank in enumerate(group)}
        shards = range(len(self.sharing[0]))
        return tuple(
            tuple(r for r in group if place[r] == shard) for group in self.copies for shard in shards
        )


class Arrangement:
    """It does for meshes of the user's own what `plan.mesh.Mesh` does for the Engine's."""

    def __init__(
        self, leaves: Sequence[Leaf], stage: ShardingStage, strategy: Strategy, world: World
    ) -> None:
        self._world, self._bucket_mb = world, strategy.bucket_mb
        meshes = list(dict.fromkeys(leaf.mesh for leaf in leaves if not leaf.plain))
        plain = Kind(world.everyone, _plain_sharing(stage, meshes, world.size) if strategy.zero else ())
        kinds = [plain if leaf.plain else _kind(leaf, stage if strategy.zero else None) for leaf in leaves]
        kinds = [kind._replace(sharing=kind.sharing or _singly(kind.copies)) for kind in kinds]
        stage.check(meshes)
        self.kinds = list(dict.fromkeys(kinds))
        self.labels = [(str(self.kinds.index(kind)),) for kind in kinds]
        """By position, the `sum_over` of its spec."""
        self.policy = ShardPolicy.of(strategy, max(len(kind.sharing[0]) for kind in self.kinds))

    def kind(self, spec: ParamSpec) -> Kind:
        return self.kinds[int(spec.sum_over[0])]

    def in_step(self) -> list[tuple[int, ...]]:
        """The groups of ranks that communicate within a pass."""
        return [group for kind in self.kinds for group in kind.sharing]

    def holding(self, spec: ParamSpec, shards: int) -> Partition:
        return self.kind(spec).summing

    def buckets(self, specs: Sequence[ParamSpec], exact: set[str]) -> list[Bucket]:
        """This rank's, in forward order. Every rank makes every group."""
        world, buckets = self._world, []
        for kind in self.kinds:
            sharing = world.group(completed(kind.sharing, world.size))
            summing = world.group(completed(kind.summing, world.size), "sums")
            if not any(world.rank in group for group in kind.copies):
                continue
            holders = group_of(kind.summing, world.rank)
            peers = Peers(sharing, summing, len(holders), holders[0] == world.rank)
            policy = replace(self.policy, shards=sharing.size)
            for layout in plan_layout(specs, policy, tp_rank=world.rank, bucket_mb=self._bucket_mb):
                if self.kind(layout.like) == kind:
                    lossless = all(slot.spec.name in exact for slot in layout.slots)
                    buckets.append(Bucket(layout, policy, peers, world.device, exact=lossless))
        return sorted(buckets, key=lambda bucket: bucket.layout.position)


def _kind(leaf: Leaf, stage: ShardingStage | None) -> Kind:
    copies = [axis for axis, split in enumerate(leaf.splits) if split < 0]
    axis = None if stage is None else stage.axis(leaf.mesh, copies)
    return Kind(leaf.mesh.along(copies), () if axis is None else leaf.mesh.along([axis]))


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


def _singly(groups: Partition) -> Partition:
    return tuple((rank,) for group in groups for rank in group)
