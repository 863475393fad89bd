"""The model's buffers and extra state in a checkpoint. Replicas differ in some, such as BatchNorm's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint.datafile import raw
from maingrad.checkpoint.index import Part, checksum
from maingrad.checkpoint.optimizers import refuse
from maingrad.checkpoint.parameters import check_same
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.values import decode, encode
from maingrad.comm.world import World
from maingrad.parallel.replicas import persistent_buffers
from maingrad.plan.mesh import Mesh

PREFIX = "buffer/"
_STACKED = "replicas/buffer/"
_EXTRA = "module/"


class Buffers:
    """The first replica's are saved. One in which replicas differ is also saved for all of them, stacked.

    As many replicas as saved each get their own back. Any other number all get the first's.
    """

    def __init__(self, model: nn.Module, world: World, mesh: Mesh, stage_of: Callable[[str], int]) -> None:
        """`stage_of` gives the pipeline stage that keeps a buffer or a module up to date."""
        self._model, self._world, self._stage_of = model, world, stage_of
        self._replicas, self._place = mesh.dp, mesh.place(world.rank)

    def differing(self) -> set[str]:
        """The buffers that not all replicas have alike. It communicates."""
        names = list(persistent_buffers(self._model))
        if self._replicas == 1 or not names:
            return set()
        own = {name: _digest(buffer) for name, buffer in self._spoken_for().items()}
        silent = [-(2**63)] * 2
        digests = torch.tensor([[own[n], -own[n]] if n in own else silent for n in names], device="cpu")
        extremes = self._world.host.maximum(digests).tolist()
        return {name for name, (most, least) in zip(names, extremes, strict=True) if most != -least}

    def saved(self, differing: set[str]) -> tuple[list[Part], dict[str, Any]]:
        replica, buffers = self._place.dp, self._spoken_for()
        parts = [Part.whole(PREFIX + name, buffer) for name, buffer in buffers.items() if replica == 0]
        parts += [self._in_stack(name, buffer) for name, buffer in buffers.items() if name in differing]
        values = {
            _EXTRA + path: encode(
                module.get_extra_state(), f"the extra state of {path or 'the model'}", refuse
            )
            for path, module in self._with_extra_state().items()
            if replica == 0 and self._speaks_for(path)
        }
        return parts, values

    def prepare(self, checkpoint: Checkpoint) -> Callable[[], None]:
        """Checks all that can be refused, and returns what loads it."""
        buffers, modules = persistent_buffers(self._model), self._with_extra_state()
        shapes = {name: tuple(buffer.shape) for name, buffer in buffers.items()}
        check_same(
            checkpoint,
            "buffer",
            {n: checkpoint.tensors[PREFIX + n].shape for n in stored(checkpoint)},
            shapes,
        )
        paths = [key.removeprefix(_EXTRA) for key in checkpoint.values if key.startswith(_EXTRA)]
        check_same(checkpoint, "extra state of", dict.fromkeys(paths, ()), dict.fromkeys(modules, ()))
        states = [(module, decode(checkpoint.values[_EXTRA + path])) for path, module in modules.items()]
        own = checkpoint.values["engine"]["replicas"] == self._replicas
        wanted = []
        for name, buffer in buffers.items():
            # Version 1 has a tensor for each replica that differs from the first.
            single = Part.whole(f"replica/{self._place.dp}/{PREFIX}{name}", buffer)
            choices = [self._in_stack(name, buffer), single] if own else []
            first = Part.whole(PREFIX + name, buffer)
            wanted.append(next((part for part in choices if part.name in checkpoint.tensors), first))
        checkpoint.verify(wanted)

        def load() -> None:
            checkpoint.read(wanted)
            for module, state in states:
                module.set_extra_state(state)

        return load

    def _in_stack(self, name: str, buffer: torch.Tensor) -> Part:
        offset = (self._place.dp, *(0,) * buffer.dim())
        return Part(_STACKED + name, (self._replicas, *buffer.shape), offset, buffer.detach().unsqueeze(0))

    def _spoken_for(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in persistent_buffers(self._model).items() if self._speaks_for(name)}

    def _speaks_for(self, name: str) -> bool:
        place = self._place
        return place.tp == place.cp == 0 and place.pp == self._stage_of(name)

    def _with_extra_state(self) -> dict[str, nn.Module]:
        modules = self._model.named_modules()
        return {
            path: one for path, one in modules if type(one).get_extra_state is not nn.Module.get_extra_state
        }


def stored(checkpoint: Checkpoint) -> list[str]:
    """The names of the model's buffers."""
    return [name.removeprefix(PREFIX) for name in checkpoint.tensors if name.startswith(PREFIX)]


def _digest(buffer: torch.Tensor) -> int:
    savable = buffer.layout == torch.strided and not buffer.is_meta
    return checksum(raw(buffer.detach().contiguous().cpu())) // 2 if savable else 0
