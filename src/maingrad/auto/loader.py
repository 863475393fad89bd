"""Placing a loader's batches on meshes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import Placement, Replicate, Shard

from maingrad.auto.mesh import ProcessMesh
from maingrad.auto.mesh_groups import mesh_groups
from maingrad.auto.mixing import marked
from maingrad.auto.placements import cut, wrap
from maingrad.auto.tensors import Mesh
from maingrad.comm.same_batches import digest_of
from maingrad.compat import tree_leaves, tree_map_only
from maingrad.errors import MaingradError
from maingrad.optim.groups import as_list

Dim = str | int | None
_END = object()


def shard_dataloader(
    loader: Iterable[Any],
    meshes: Mesh | Sequence[Mesh],
    shard_dims: Dim | Sequence[Dim] = None,
    input_keys: Sequence[str] | None = None,
    is_dataset_splitted: bool = False,
) -> "ShardDataloader":
    """A loader whose tensors are placed: the inputs on the first mesh, and the labels on the last.

    Args:
        loader: gives every rank the same whole batches, as lists, tuples or dicts whose last item is the
            labels. With as many meshes as items, each item goes to its own mesh.
        shard_dims: the dimension of the mesh that divides the rows; one for all meshes, or one for each.
        input_keys: the order of a dict's items. Those that it leaves out count as inputs.
        is_dataset_splitted: each rank's loader gives only that rank's rows, and all equally many.
    """
    if not isinstance(loader, Iterable):
        raise MaingradError(f"loader must be iterable, which a {type(loader).__name__} is not")
    homes = [ProcessMesh.of(mesh) for mesh in as_list(meshes)]
    if not homes:
        raise MaingradError("shard_dataloader needs at least one mesh")
    dims: Any = shard_dims if isinstance(shard_dims, list | tuple) else [shard_dims] * len(homes)
    if len(dims) != len(homes):
        raise MaingradError(f"shard_dims has {len(dims)} entries for {len(homes)} meshes")
    if input_keys is not None and (not isinstance(input_keys, list | tuple) or not input_keys):
        raise MaingradError(f"input_keys must be a list of a batch's keys, not {input_keys!r}")
    axes = [None if dim is None else mesh.axis(dim) for mesh, dim in zip(homes, dims, strict=True)]
    for mesh in homes:
        _ = mesh.device_mesh
    return ShardDataloader(loader, homes, axes, input_keys, is_dataset_splitted)


@dataclass(eq=False)
class ShardDataloader:
    loader: Any
    meshes: list[ProcessMesh]
    axes: list[int | None]
    input_keys: Sequence[str] | None
    splitted: bool

    def __len__(self) -> int:
        return len(self.loader)

    def __call__(self) -> "ShardDataloader":
        """PaddlePaddle's loops say ``for batch in loader()``."""
        return self

    def __iter__(self) -> Iterator[Any]:
        for batch in self._own_rows() if self.splitted else self._whole_batches():
            yield marked(self._placed(batch))

    def _order(self, batch: Mapping[str, Any]) -> list[str]:
        """A dict's keys, with the labels last."""
        named = list(self.input_keys or [key for key in ("labels", "label") if key in batch][:1])
        if missing := [key for key in named if key not in batch]:
            raise MaingradError(f"input_keys names {missing[0]!r}, but a batch has only {list(batch)}")
        return [key for key in batch if key not in named] + named

    def _whole_batches(self) -> Iterator[Any]:
        world, own = mesh_groups().world, torch.get_rng_state()
        # A loader draws its shuffle when it starts, so all ranks start from the first one's generator.
        first = world.first(own)
        torch.set_rng_state(first)
        try:
            batches = iter(self.loader)
            batch = next(batches, _END)
        finally:
            if not torch.equal(own, first):
                torch.set_rng_state(own)
        if world.difference((batch is _END, digest_of([tensor.cpu() for tensor in _tensors(batch)]))):
            raise MaingradError(
                "the ranks' loaders give different batches. Give all ranks the same loader and seed, with no "
                "DistributedSampler; or, if each has only its own rows, pass is_dataset_splitted=True"
            )
        if batch is not _END:
            yield batch
            yield from batches

    def _own_rows(self) -> Iterator[Any]:
        batches = iter(self.loader)
        while True:
            batch = next(batches, _END)
            own = "no batch" if batch is _END else str([list(tensor.shape) for tensor in _tensors(batch)])
            if odd := mesh_groups().world.difference(own):
                raise MaingradError(
                    f"with is_dataset_splitted the ranks' batches must be alike, but rank 0 has {odd.first} "
                    f"where rank {odd.rank} has {odd.other}"
                )
            if batch is _END:
                return
            yield batch

    def _placed(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            keys = self._order(batch)
            homes = dict(zip(keys, self._homes(len(keys)), strict=True))
            return {key: self._on(homes[key], value) for key, value in batch.items()}
        if self.input_keys is not None:
            raise MaingradError(f"input_keys is for batches that are dicts, not a {type(batch).__name__}")
        if not isinstance(batch, list | tuple):
            return self._on(0, batch)
        items = [self._on(home, item) for home, item in zip(self._homes(len(batch)), batch, strict=True)]
        return getattr(type(batch), "_make", type(batch))(items)

    def _homes(self, items: int) -> list[int]:
        if items == len(self.meshes):
            return list(range(items))
        return [-1 if 0 < at == items - 1 else 0 for at in range(items)]

    def _on(self, home: int, item: Any) -> Any:
        mesh, axis = self.meshes[home].device_mesh, self.axes[home]

        def place(tensor: torch.Tensor) -> torch.Tensor:
            divided = axis is not None and tensor.ndim > 0
            placements: list[Placement] = [
                Shard(0) if divided and at == axis else Replicate() for at in range(mesh.ndim)
            ]
            if not (divided and self.splitted):
                return cut(tensor, mesh, tuple(placements))
            shape = (len(tensor) * mesh.size(axis), *tensor.shape[1:])
            return wrap(tensor.to(mesh.device_type), mesh, placements, shape)

        return tree_map_only(torch.Tensor, place, item)


def _tensors(batch: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
