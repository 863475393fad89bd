"""The pretrained model that a PEFT checkpoint names in place of storing its frozen weights."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from maingrad.checkpoint.disk import damage
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.rectangles import Shape
from maingrad.comm.world import World
from maingrad.errors import CheckpointError, MaingradError, first_line, listed
from maingrad.loading.conversion import InnerModel, Readable, from_checkpoint
from maingrad.loading.files import open_stored
from maingrad.loading.hub import HubName, cached_snapshot, pin
from maingrad.options import AnyPath


@dataclass(frozen=True)
class BaseLocation:
    """An absolute path, or a repository on the Hub with its commit."""

    name: str
    revision: str | None = None
    cache: str | None = None

    @classmethod
    def of(cls, pinned: AnyPath) -> "BaseLocation":
        if not isinstance(pinned, HubName):
            return cls(os.path.abspath(os.path.expanduser(pinned)))
        cache = pinned.cache and os.path.abspath(os.path.expanduser(pinned.cache))
        return cls(str(pinned), pinned.commit or pinned.revision, cache)

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision}" if self.revision else self.name

    def local(self) -> Path | None:
        """Its path on this machine. Nothing is downloaded."""
        return cached_snapshot(self.name, self.revision, self._cache) if self.revision else Path(self.name)

    def pinned(self, world: World | None = None) -> str:
        """A name from which what is not on this machine is downloaded. With a `world` it is collective."""
        return pin(self.name, world, self.revision or "main", self._cache)

    def check_overwrite(self, directory: AnyPath, checkpoint: Path) -> None:
        path = self.local()
        with suppress(OSError):
            if path and Path(directory).expanduser().samefile(path.parent if path.is_file() else path):
                raise CheckpointError(
                    f"cannot export to {directory}: it holds the base model of {checkpoint}, which cannot be "
                    "loaded without it. Name another folder"
                )

    @property
    def _cache(self) -> str | None:
        return self.cache if self.cache and os.path.isdir(self.cache) else None


class BaseWeights:
    """The base's tensors, under the names of the parameters of `model`, which wraps it."""

    def __init__(self, where: AnyPath, model: nn.Module, dtypes: Mapping[str, torch.dtype]) -> None:
        """They are rounded to `dtypes`, as ``from_pretrained(dtype=...)`` rounds them."""
        stored, inner = open_stored(where)[0], InnerModel(model, ())
        named = list(model.named_parameters(remove_duplicate=False))
        plain = {inner.name(key) for key in model.state_dict()}
        try:
            available = {} if inner.model is None else from_checkpoint(inner.model, plain, stored)
        except Exception as error:  # of any kind from transformers, for which a save must not fail
            raise MaingradError(f"{where} does not fit the model: {first_line(error)}") from error
        found: dict[int, Readable] = {}
        for name, parameter in named:  # a tied weight is stored under one of its names
            one = stored.get(name) or available.get(inner.name(name))
            if one is not None and one.shape == parameter.shape:
                found.setdefault(id(parameter), one)
        self._tensors = {name: found[id(parameter)] for name, parameter in named if id(parameter) in found}
        self._dtypes, self.files = dtypes, {one.path for one in stored.values()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str, index: tuple[slice, ...] = ()) -> torch.Tensor:
        return self._tensors[name].read(index).to(self._dtypes[name])


@dataclass(frozen=True)
class NamedBase:
    """What a checkpoint says of its base, and of each parameter that it leaves there."""

    location: BaseLocation
    shapes: Mapping[str, Shape]
    digests: Mapping[str, int]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "NamedBase | None":
        if (saved := checkpoint.values.get("base")) is None:
            return None
        with damage(checkpoint.index_path):
            place = (saved[key] and os.fspath(saved[key]) for key in ("revision", "cache"))
            return cls(
                BaseLocation(os.fspath(saved["name"]), *place),
                {name: tuple(one["shape"]) for name, one in saved["parameters"].items()},
                {name: int(one["digest"], 16) for name, one in saved["parameters"].items()},
            )

    def describe(self) -> dict[str, Any]:
        parameters = {
            name: {"shape": self.shapes[name], "digest": f"{digest:016x}"}
            for name, digest in self.digests.items()
        }
        return asdict(self.location) | {"parameters": parameters}

    def check(self, location: BaseLocation, digests: Mapping[str, int | None]) -> None:
        """`digests` are those of the tensors at `location`."""
        if odd := [name for name, digest in digests.items() if digest != self.digests.get(name, digest)]:
            how = "has changed" if location == self.location else "is another model"
            raise MaingradError(f"{location} {how}: it differs in {listed(odd)}")

    @contextmanager
    def needed_by(self, checkpoint: Checkpoint) -> Iterator[None]:
        """Never a DamagedCheckpointError, for which a run would go back to an older checkpoint."""
        try:
            yield
        except MaingradError as error:
            raise CheckpointError(
                f"{checkpoint.folder} was trained on the base model {self.location}, whose weights it does "
                f"not hold. {str(error).rstrip('.')}. Restore that model, or name a copy of it with --model "
                "(in Python, load the model from the copy)"
            ) from None
