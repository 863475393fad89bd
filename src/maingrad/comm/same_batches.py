"""Refuses ranks of one replica that were given different micro-batches."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from maingrad.comm.group import Group
from maingrad.comm.world import World
from maingrad.compat import tree_leaves, tree_map_only
from maingrad.errors import MaingradError
from maingrad.plan.mesh import Mesh

_COMPARED_ELEMENTS = 2**16


def digest_of(values: Any) -> int:
    """A checksum of the tensors' shapes, and of the values of those on the CPU."""
    digest = 0
    for tensor in filter(torch.is_tensor, tree_leaves(values)):
        digest = zlib.crc32(repr(tensor.shape).encode(), digest)
        if tensor.is_cpu and tensor.layout is torch.strided:
            # An odd stride, so that it does not sample the same column of every row.
            sample = tensor.detach().flatten()[:: tensor.numel() // _COMPARED_ELEMENTS | 1]
            digest = zlib.crc32(sample.double().numpy().tobytes(), digest)
    return digest


class SameBatches:
    """Each replica compares by itself: they run at their own pace, and under ZeRO one may be waiting for
    another's collective. Only under pp and ep do replicas run in lockstep, and so share the result.
    """

    def __init__(self, mesh: Mesh, world: World) -> None:
        self._phase = world.phases
        self._replica = world.group(mesh.along("pp", "cp", "tp"), "host")
        self._in_step = world.host if mesh.lockstep or (mesh.pp > 1 and mesh.dp > 1) else Group()
        self.lockstep = mesh.lockstep

    def counts(self, digests: Sequence[int]) -> tuple[int, int]:
        """The fewest and the most micro-batches among the replicas in lockstep with this one."""
        if self._replica.size * self._in_step.size == 1:
            return len(digests), len(digests)
        facts = torch.tensor([len(digests), zlib.crc32(repr(list(digests)).encode())], device="cpu")
        with self._phase("waiting"):
            highest, negated = self._replica.maximum(torch.stack([facts, -facts])).tolist()
            found = [negated[0], highest[0], highest != [-value for value in negated]]
            fewest, most, differ = self._in_step.maximum(torch.tensor(found, device="cpu")).tolist()
        if differ:
            raise MaingradError(
                "the tp, cp or pp ranks of one replica were given different micro-batches. Each needs them "
                "all, whole: divide the data by engine.dp_rank and engine.dp_size, and seed what is random "
                "in it"
            )
        return -fewest, most

    def lend(self, batch: Any, *, last: bool) -> Any:
        """The micro-batch of the first replica that gives one, or of the `last`."""
        on_host = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), batch)

        def choose(lower: Any, higher: Any) -> Any:
            return higher if lower is None or (last and higher is not None) else lower

        return self._in_step.fold(on_host, choose)
