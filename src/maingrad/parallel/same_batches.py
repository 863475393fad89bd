"""Refuses ranks of one replica that were given different micro-batches."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from maingrad.comm.world import World
from maingrad.errors import MaingradError
from maingrad.plan.mesh import Mesh

_COMPARED_ELEMENTS = 2**16


def digest_of(values: Any) -> int:
    """Of the tensors' shapes, and of their values where looking costs no wait for a GPU."""
    digest = 0
    for tensor in filter(torch.is_tensor, tree_leaves(values)):
        digest = zlib.crc32(repr(tensor.shape).encode(), digest)
        if tensor.is_cpu and tensor.layout is torch.strided:
            # An odd step, so that it does not meet the same column of every row.
            sample = tensor.detach().flatten()[:: tensor.numel() // _COMPARED_ELEMENTS | 1]
            digest = zlib.crc32(sample.double().numpy().tobytes(), digest)
    return digest


class SameBatches:
    """Pipelines keep step with each other, so all ranks compare at once. Other replicas run at their own
    pace, and under ZeRO one may be waiting for another's collective: each compares by itself.
    """

    def __init__(self, mesh: Mesh, world: World) -> None:
        self._phase = world.phases
        if mesh.pp > 1:
            self._group, self._replicas, self._replica = world.host, mesh.dp, mesh.place(world.rank).dp
        else:
            self._group, self._replicas, self._replica = world.group(mesh.along("tp", "cp"), "host"), 1, 0

    def longest(self, digests: Sequence[int]) -> int:
        """The most micro-batches of any replica that keeps step with this one."""
        if self._group.size == 1:
            return len(digests)
        facts = torch.tensor([len(digests), zlib.crc32(repr(list(digests)).encode())], device="cpu")
        table = torch.full((self._replicas, 2, 2), -(2**62), device="cpu")
        table[self._replica] = torch.stack([facts, -facts])
        with self._phase("waiting"):
            table = self._group.maximum(table)
        if (table[:, 0] != -table[:, 1]).any():
            raise MaingradError(
                "the tp, cp or pp ranks of one replica were given different micro-batches. Each needs them "
                "all, whole: divide the data by engine.dp_rank and engine.dp_size, and seed what is random "
                "in it"
            )
        return int(table[:, 0, 0].max())
