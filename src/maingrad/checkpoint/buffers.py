"""The model's buffers and extra state in a checkpoint. Replicas differ in some, such as BatchNorm's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from maingrad.checkpoint.datafile import raw
from maingrad.checkpoint.disk import checksum
from maingrad.checkpoint.index import Part, under
from maingrad.checkpoint.parameters import check_same
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.rectangles import Shape
from maingrad.checkpoint.values import decode, encode
from maingrad.comm.world import World
from maingrad.plan.mesh import Mesh
from maingrad.state.module_buffers import persistent_buffers

PREFIX = "buffer/"
_STACKED = "replicas/buffer/"
_EXTRA = "module/"


class _Differences(NamedTuple):
    """One buffer over some replicas. A field is None once they differ in it."""

    holders: int
    form: tuple[Shape, torch.dtype] | None
    digest: int | None


class Buffers:
    """Saves replica 0's buffers, and every replica's copy of any buffer in which they differ.

    With the same number of replicas, each loads its own copy. With any other number, all load replica 0's.
    """

    def __init__(self, model: nn.Module, world: World, mesh: Mesh, stage_of: Callable[[str], int]) -> None:
        """`stage_of` gives the pipeline stage that keeps a buffer or a module up to date."""
        self._model, self._world, self._stage_of = model, world, stage_of
        self._replicas, self._place = mesh.dp, mesh.place(world.rank)
        self._own_prefix = f"replica/{self._place.dp}/{PREFIX}"

    def differing(self) -> dict[str, bool]:
        """The buffers that differ between replicas, and whether each can be stacked. A collective."""
        if self._replicas == 1:
            return {}
        own = {
            name: _Differences(1, (tuple(buffer.shape), buffer.dtype), _digest(buffer))
            for name, buffer in self._own_buffers().items()
        }
        differing = {}
        for name, (holders, form, digest) in self._world.host.fold(own, _joined).items():
            stacks = holders == self._replicas and form is not None
            if not stacks or digest is None:
                differing[name] = stacks
        return differing

    def saved(self, differing: dict[str, bool]) -> tuple[list[Part], dict[str, Any]]:
        replica, buffers = self._place.dp, self._own_buffers()
        parts = [Part.whole(PREFIX + name, buffer) for name, buffer in buffers.items() if replica == 0]
        for name, buffer in buffers.items():
            if differing.get(name):
                parts.append(self._in_stack(name, buffer))
            elif name in differing and replica:
                parts.append(Part.whole(self._own_prefix + name, buffer))
        values = {
            _EXTRA + path: encode(module.get_extra_state(), f"the extra state of {path or 'the model'}")
            for path, module in self._with_extra_state().items()
            if replica == 0 and self._saves(path)
        }
        return parts, values

    def prepare(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Validates the checkpoint without changing anything, and returns the function that loads it."""
        buffers, modules = persistent_buffers(self._model), self._with_extra_state()
        own = checkpoint.values["engine"]["replicas"] == self._replicas
        keys = {name: PREFIX + name for name in under(PREFIX, checkpoint.tensors)}
        if own:
            keys |= {name: self._own_prefix + name for name in under(self._own_prefix, checkpoint.tensors)}
        shapes = {name: tuple(buffer.shape) for name, buffer in buffers.items()}
        check_same(
            checkpoint, "buffer", {n: checkpoint.tensors[key].shape for n, key in keys.items()}, shapes
        )
        extra = under(_EXTRA, checkpoint.values)
        check_same(checkpoint, "extra state of", dict.fromkeys(extra, ()), dict.fromkeys(modules, ()))
        states = [(module, decode(extra[path])) for path, module in modules.items()]
        wanted = [
            self._in_stack(name, buffer)
            if own and _STACKED + name in checkpoint.tensors
            else Part.whole(keys[name], buffer)
            for name, buffer in buffers.items()
        ]
        checkpoint.verify(wanted)

        def load() -> None:
            checkpoint.read(wanted)
            for module, state in states:
                module.set_extra_state(state)

        return load

    def _in_stack(self, name: str, buffer: torch.Tensor) -> Part:
        offset = (self._place.dp, *(0,) * buffer.dim())
        return Part(_STACKED + name, (self._replicas, *buffer.shape), offset, buffer.detach().unsqueeze(0))

    def _own_buffers(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in persistent_buffers(self._model).items() if self._saves(name)}

    def _saves(self, name: str) -> bool:
        place = self._place
        return place.tp == place.cp == 0 and place.pp == self._stage_of(name)

    def _with_extra_state(self) -> dict[str, nn.Module]:
        modules = self._model.named_modules()
        return {
            path: one for path, one in modules if type(one).get_extra_state is not nn.Module.get_extra_state
        }


def _joined(lower: dict[str, _Differences], higher: dict[str, _Differences]) -> dict[str, _Differences]:
    joined = lower | higher
    for name in lower.keys() & higher.keys():
        one, other = lower[name], higher[name]
        form = one.form if one.form == other.form else None
        digest = one.digest if one.digest == other.digest else None
        joined[name] = _Differences(one.holders + other.holders, form, digest)
    return joined


def _digest(buffer: torch.Tensor) -> int:
    savable = buffer.layout == torch.strided and not buffer.is_meta
    return checksum(raw(buffer.detach().contiguous().cpu())) if savable else 0
