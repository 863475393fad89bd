"""Cutting a batch into micro-batches, and finding the stages that they flow through."""

from collections.abc import Collection, Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, combinations, pairwise
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from maingrad.auto.mesh_groups import Ranks
from maingrad.auto.placements import cut, local_part, wrap
from maingrad.compat import tree_flatten, tree_unflatten
from maingrad.errors import MaingradError


def find_stages(edges: Collection[tuple[Ranks, Ranks]], in_step: Iterable[Collection[int]]) -> dict[int, int]:
    """Each rank's stage, from the pairs of meshes that a forward hands tensors between.

    It is empty unless the meshes are disjoint, nothing flows back, and each group of ranks that must keep
    `in_step` lies within one stage. All ranks then take the passes in one order, which cannot deadlock.
    """
    before: dict[Ranks, set[Ranks]] = {mesh: set() for edge in edges for mesh in edge}
    for source, target in edges:
        before[target] |= {source} - {target}
    if any(one & other for one, other in combinations(before, 2)):
        return {}
    depth: dict[Ranks, int] = {}
    try:
        for mesh in TopologicalSorter(before).static_order():
            depth[mesh] = max((depth[source] + 1 for source in before[mesh]), default=0)
    except CycleError:
        return {}
    stages = {rank: stage for mesh, stage in depth.items() for rank in mesh}
    return {} if any(len({stages.get(rank, 0) for rank in group}) > 1 for group in in_step) else stages


def micro_batches(batch: Any, count: int) -> list[tuple[Any, int]]:
    """Up to `count` parts of a batch, each with its number of rows. Every tensor is cut along dimension 0."""
    leaves, structure = tree_flatten(batch)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim]
    if count == 1 or not tensors:
        return [(batch, 1)]
    rows = len(tensors[0])
    if odd := [list(tensor.shape) for tensor in tensors if len(tensor) != rows]:
        raise MaingradError(
            f"gradient_accumulation_steps={count} cuts every tensor of a batch along dimension 0, "
            f"but one has {rows} rows and another the shape {odd[0]}"
        )
    shards = {_row_shards(tensor) for tensor in tensors}
    # Where each rank can cut up its own rows nothing is sent. A micro-batch is then a stripe of each shard.
    stripes = max(shards) if not rows % max(shards) and shards <= {1, max(shards)} else 1
    each = rows // stripes
    size, larger = divmod(each, count := max(min(count, each), 1))
    spans = list(pairwise(accumulate((size + (at < larger) for at in range(count)), initial=0)))
    columns = [
        _cut_rows(leaf, stripes, spans) if isinstance(leaf, torch.Tensor) and leaf.ndim else [leaf] * count
        for leaf in leaves
    ]
    return [
        (tree_unflatten(row, structure), (stop - start) * stripes)
        for row, (start, stop) in zip(zip(*columns, strict=True), spans, strict=True)
    ]


def _row_shards(tensor: torch.Tensor) -> int:
    shards = 1
    for axis, placement in enumerate(getattr(tensor, "placements", ())):
        shards *= tensor.device_mesh.size(axis) if placement == Shard(0) else 1  # type: ignore[attr-defined]
    return shards


def _cut_rows(tensor: torch.Tensor, stripes: int, spans: list[tuple[int, int]]) -> list[torch.Tensor]:
    def parts(rows: torch.Tensor, stripes: int) -> list[torch.Tensor]:
        striped = rows.unflatten(0, (stripes, len(rows) // stripes))
        return [striped[:, start:stop].flatten(0, 1) for start, stop in spans]

    if not isinstance(tensor, DTensor):
        return parts(tensor, stripes)
    mesh, placements = tensor.device_mesh, tensor.placements
    shapes = [((stop - start) * stripes, *tensor.shape[1:]) for start, stop in spans]
    if mesh.get_coordinate() is None:
        return [wrap(local_part(tensor), mesh, placements, shape) for shape in shapes]
    if _row_shards(tensor) in (1, stripes):
        local = parts(local_part(tensor), stripes // _row_shards(tensor))
        return [
            wrap(part.clone(), mesh, placements, shape) for part, shape in zip(local, shapes, strict=True)
        ]
    whole = local_part(tensor, (Replicate(),) * mesh.ndim)
    return [cut(part, mesh, placements) for part in parts(whole, stripes)]
