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
_EXTRA = "module/"


class Buffers:
    """The first replica's are saved, and another's where they differ from those.

    As many replicas as saved each get their own back. Any other number all get the first's.
    """

    def __init__(self, model: nn.Module, world: World, mesh: Mesh, stage_of: Callable[[str], int]) -> None:
        """`stage_of` gives the pipeline stage that keeps a buffer or a module up to date."""
        self._model, self._world, self._stage_of = model, world, stage_of
        self._replicas, self._place = mesh.dp, mesh.place(world.rank)

    def differing(self) -> set[str]:
        """Those of this rank's buffers that the first replica does not have alike. It communicates."""
        if self._replicas == 1 or not persistent_buffers(self._model):
            return set()
        own = {name: _digest(buffer) for name, buffer in self._spoken_for().items()}
        ranks = self._world.exchange(own if self._place.dp == 0 else {})
        first = {name: digest for digests in ranks for name, digest in digests.items()}
        return {name for name, digest in own.items() if digest != first.get(name)}

    def saved(self, differing: set[str]) -> tuple[list[Part], dict[str, Any]]:
        replica = self._place.dp
        parts = [
            Part.whole(_name(name, replica), buffer)
            for name, buffer in self._spoken_for().items()
            if replica == 0 or name in differing
        ]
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
        replica = self._place.dp if checkpoint.values["engine"]["replicas"] == self._replicas else 0
        wanted = [
            Part.whole(own if (own := _name(name, replica)) in checkpoint.tensors else _name(name, 0), buffer)
            for name, buffer in buffers.items()
        ]
        checkpoint.verify(wanted)

        def load() -> None:
            checkpoint.read(wanted)
            for module, state in states:
                module.set_extra_state(state)

        return load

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


def _name(name: str, replica: int) -> str:
    return f"replica/{replica}/{PREFIX}{name}" if replica else PREFIX + name


def _digest(buffer: torch.Tensor) -> str | None:
    savable = buffer.layout == torch.strided and not buffer.is_meta
    return checksum(raw(buffer.detach().contiguous().cpu())) if savable else None
