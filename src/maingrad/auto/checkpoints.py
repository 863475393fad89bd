"""State dicts of placed tensors, in the engine's checkpoint format."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from maingrad.auto.leaf import Leaf
from maingrad.auto.mesh_groups import mesh_groups
from maingrad.auto.placements import local_part, own_box, settled
from maingrad.auto.state_dicts import OptimizerState, leaf_behind
from maingrad.auto.training import Training
from maingrad.checkpoint import parameters
from maingrad.checkpoint.disk import damage
from maingrad.checkpoint.index import Part, under
from maingrad.checkpoint.optimizers import Optimizers
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.saver import Contents, Saver
from maingrad.checkpoint.values import decode, encode
from maingrad.errors import CheckpointError
from maingrad.options import AnyPath

_RANDOMNESS = "seed and step"
"""The optional value beside an optimizer's state that keys dropout."""


class _Item(NamedTuple):
    name: str
    value: Any
    leaf: Leaf | None
    put: Callable[[Any], None]


def save_state_dict(state_dict: Mapping[str, Any], path: AnyPath) -> None:
    """Writes nested dicts of tensors, optimizer state and plain values, and returns once they are durable.

    All ranks call it. Each writes its own parts, and of a 16-bit weight its FP32 master.
    """
    items, trainings = _prepared(state_dict)
    # Partial tensors are all-reduced here, where the ranks may still communicate.
    own = {item.name: list(_parts(item, saving=True)) for item in items if _is_plain_tensor(item)}

    def contents() -> Contents:
        parts: list[Part] = [part for found in own.values() for part in found]
        values: dict[str, Any] = {}
        shares = {training: parameters.shares(training.store) for training in trainings}
        for bucket in (bucket for training in trainings for bucket in training.store.buckets):
            bucket.adopt_edits()
        for name, value, leaf, _ in items:
            if isinstance(value, OptimizerState):
                optimizers = Optimizers(value.training.stepper)
                more, described = optimizers.saved(shares[value.training])
                parts += [part._replace(name=f"{name}/{part.name}") for part in more]
                described |= optimizers.settings()
                described[_RANDOMNESS] = [value.training.executor.seed, value.training.stepper.steps]
                values |= {f"{name}/{key}": one for key, one in described.items()}
            elif leaf is not None:
                if share := shares[leaf.owner].get(leaf.owner.leaves.index(leaf)):
                    parts += share.parts(name, _master(leaf)[1])
            elif not isinstance(value, torch.Tensor):
                values[name] = encode(value, name)
        return parts, values

    Saver(mesh_groups().world).save(path, contents)


def load_state_dict(state_dict: MutableMapping[str, Any], path: AnyPath) -> None:
    """Fills a state dict in place, however it was placed when saved. A refused load changes nothing.

    All ranks call it. The checkpoint may hold more than is asked for, but not less.
    """
    items, trainings = _prepared(state_dict)
    world = mesh_groups().world
    with world.together():
        checkpoint = Checkpoint(path, rank=world.rank, ranks=world.size)
        wanted: list[Part] = []
        loads: list[Callable[[], None]] = []
        with damage(checkpoint.index_path):
            for item in items:
                name, value = item.name, item.value
                if isinstance(value, OptimizerState):
                    within = _Within(checkpoint, name)
                    loads.append(Optimizers(value.training.stepper).prepare(within))
                    if _RANDOMNESS in within.values:
                        seed, steps = map(int, within.values[_RANDOMNESS])
                        loads.append(partial(_resume_randomness, value.training, seed, steps))
                elif isinstance(value, torch.Tensor):
                    checkpoint.verify([Part(name, tuple(value.shape), (0,) * value.ndim, _nothing(value))])
                    wanted += _parts(item, saving=False)
                elif name in checkpoint.values:
                    loads.append(partial(item.put, decode(checkpoint.values[name], value)))
                else:
                    raise CheckpointError(f"{checkpoint.index_path} has no value {name}")
        checkpoint.verify(wanted)
    if world.difference(checkpoint.identity):
        raise CheckpointError(f"the ranks see different checkpoints at {path}: all must load the same")

    for bucket in (bucket for training in trainings for bucket in training.store.buckets):
        bucket.adopt_edits()  # of weights that are not being loaded
    with world.together():
        checkpoint.read(wanted)
        for load in loads:
            load()
    for training in trainings:
        for bucket in training.store.buckets:
            bucket.masters.keep(bucket.masters.values())
        training.store.publish_all()


def _prepared(state_dict: object) -> tuple[list[_Item], list[Training]]:
    with mesh_groups().world.together():
        if not isinstance(state_dict, Mapping):
            raise CheckpointError(f"state_dict must be a dict, not a {type(state_dict).__name__}")
        items = list(_flattened(state_dict, ""))
        if twice := [name for name, count in Counter(item.name for item in items).items() if count > 1]:
            raise CheckpointError(f"two items of the state dict are both named {twice[0]}")
    owners = [item.leaf.owner for item in items if item.leaf is not None]
    owners += [item.value.training for item in items if isinstance(item.value, OptimizerState)]
    trainings = list(dict.fromkeys(owners))
    # The state dict of a layer that was never decorated is known only by its memory.
    unnamed = [
        leaf for one in trainings if one.layer is None for leaf in one.leaves if leaf.materialize is None
    ]
    by_address = {_address(leaf.parameter): leaf for leaf in unnamed if leaf.values().numel()}
    for at, item in enumerate(items):
        if _is_plain_tensor(item) and (leaf := by_address.get(_address(item.value))) is not None:
            items[at] = item._replace(leaf=leaf)
    for training in trainings:
        training.build()
    return items, trainings


def _flattened(mapping: Any, prefix: str) -> Iterator[_Item]:
    for key, value in mapping.items():
        if isinstance(value, Mapping) and value and not isinstance(value, Counter):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield _Item(f"{prefix}{key}", value, leaf_behind(value), partial(setitem, mapping, key))


def _is_plain_tensor(item: _Item) -> bool:
    """Whether it is a tensor with no master behind it."""
    return isinstance(item.value, torch.Tensor) and item.leaf is None


def _address(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
    return (local_part(tensor) if isinstance(tensor, DTensor) else tensor).data_ptr(), tuple(tensor.shape)


def _nothing(tensor: torch.Tensor) -> torch.Tensor:
    """Lets a rank that holds no part of a tensor check its name and shape."""
    return torch.empty((0,) * tensor.ndim, dtype=tensor.dtype, device="meta")


def _parts(item: _Item, *, saving: bool) -> Iterator[Part]:
    """What this rank holds; when saving, only what no earlier rank holds too."""
    name, tensor, leaf, _ = item
    if leaf is not None:
        store = leaf.owner.store
        if (position := leaf.owner.leaves.index(leaf)) in store.homes:
            span, master = _master(leaf)
            yield from parameters.Share(store.specs[position], store.world.rank, span).parts(name, master)
    elif not isinstance(tensor, DTensor):
        if not saving or mesh_groups().world.rank == 0:
            yield Part.whole(name, tensor)
    elif (at := tensor.device_mesh.get_coordinate()) is not None:
        placements = settled(tensor.placements)
        if placements != tensor.placements and not saving:
            raise CheckpointError(f"cannot load into {name}, which is placed as {tensor.placements}")
        local = local_part(tensor, placements)
        if not (saving and any(i for one, i in zip(placements, at, strict=True) if one.is_replicate())):
            corner = tuple(start for start, _ in own_box(tensor.shape, tensor.device_mesh, placements))
            yield Part(name, tuple(tensor.shape), corner, local)


def _master(leaf: Leaf) -> tuple[tuple[int, int], torch.Tensor]:
    bucket, slot = leaf.owner.store.homes[leaf.owner.leaves.index(leaf)]
    span, (start, stop) = slot.within(bucket.span)
    return span, bucket.masters.values(slice(start, stop))


def _resume_randomness(training: Training, seed: int, steps: int) -> None:
    training.executor.seed, training.stepper.steps = seed, steps
    training.executor.restart()


class _Within(Checkpoint):
    """The part of a checkpoint that lies under one key."""

    def __init__(self, whole: Checkpoint, key: str) -> None:
        self._whole, self._prefix, self.index_path = whole, key + "/", whole.index_path
        self.tensors, self.values = under(self._prefix, whole.tensors), under(self._prefix, whole.values)
        if "groups" not in self.values:
            raise CheckpointError(f"{whole.index_path} has no optimizer under {key}")

    def verify(self, parts: Iterable[Part]) -> None:
        self._whole.verify(self._renamed(parts))

    def read(self, parts: Iterable[Part]) -> None:
        self._whole.read(self._renamed(parts))

    def _renamed(self, parts: Iterable[Part]) -> list[Part]:
        return [part._replace(name=self._prefix + part.name) for part in parts]
