"""The masters in a checkpoint: which rank writes which elements, and putting them back."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from maingrad.checkpoint.base import NamedBase
from maingrad.checkpoint.index import Part, under
from maingrad.checkpoint.reader import Checkpoint
from maingrad.checkpoint.rectangles import Shape
from maingrad.errors import CheckpointError, listed
from maingrad.plan.regions import regions
from maingrad.plan.spec import ParamSpec, Span
from maingrad.state.bucket import Bucket
from maingrad.state.store import Store

PREFIX = "parameter/"
_LEAST_SHARE = 2**18
"""Elements. Smaller shares would only lengthen the index."""


@dataclass(frozen=True)
class Share:
    """A flat range of this rank's part of a parameter."""

    spec: ParamSpec
    rank: int
    span: Span
    start: int = 0
    """In the piece that this rank holds of it."""

    def parts(self, name: str, piece: torch.Tensor, *, lent: bool = False) -> list[Part]:
        """Of a contiguous tensor that has an element for each of the piece's."""
        flat = piece.detach().view(-1)[self.start :]
        return [
            Part(name, self.spec.shape, tuple(start for start, _ in region.box), region.view(flat), lent)
            for region in regions(self.spec, self.rank, self.span)
        ]

    @property
    def leads(self) -> bool:
        """Whether it has the parameter's first element, and so saves what belongs to no element."""
        boxes = (region.box for region in regions(self.spec, self.rank, self.span))
        return any(not any(start for start, _ in box) for box in boxes)


def shares(store: Store) -> dict[int, Share]:
    """What this rank writes, by position. The ranks that hold the same shard divide it among them."""
    found = {}
    for bucket in store.buckets:
        holders, length = bucket.peers.summing, len(bucket.weight_shard)
        writers = max(1, min(holders.size, length // _LEAST_SHARE))
        # Each bucket starts with another rank, so that small ones are spread too.
        turn = (holders.rank - bucket.layout.position) % holders.size
        begin, end = (min(length, length * at // writers) for at in (turn, turn + 1))
        for slot, (first, _), where in bucket.pieces():
            start, stop = max(begin, where.start) - where.start, min(end, where.stop) - where.start
            if start < stop:
                span = (first + start, first + stop)
                found[slot.position] = Share(slot.spec, store.world.rank, span, start)
    return found


def masters_of(store: Store, position: int, share: Share) -> torch.Tensor:
    bucket, slot = store.homes[position]
    bucket.await_weights()
    piece = bucket.masters.values(slice(*slot.within(bucket.span)[1]))
    return piece[share.start :][: share.span[1] - share.span[0]]


def saved(store: Store, shares: dict[int, Share]) -> Iterator[Part]:
    """The masters must have adopted the user's edits."""
    for bucket in store.buckets:
        for slot, _, where in bucket.pieces():
            if slot.position in shares:
                name, values = PREFIX + slot.spec.name, bucket.masters.values(where)
                parts = shares[slot.position].parts(name, values, lent=_apart(bucket))
                if bucket.masters.compact:  # all of them put together would not fit on the device
                    parts = [part._replace(data=part.data.to("cpu", copy=True)) for part in parts]
                yield from parts
    for spec in store.specs:
        if 0 in spec.shape:
            yield Part.whole(PREFIX + spec.name, torch.empty(spec.shape, device="cpu"))


def verify(store: Store, checkpoint: Checkpoint) -> None:
    checkpoint.verify(
        part
        for bucket in store.buckets
        for part in _wanted(store, bucket, checkpoint, torch.empty_like(bucket.weight_shard, device="meta"))
    )


def load(store: Store, checkpoint: Checkpoint) -> None:
    """Sets the shards of the parameters that it stores. `Store.publish_all` then brings the other ranks'."""
    for bucket in store.buckets:
        bucket.await_weights()
        entries = (checkpoint.tensors.get(PREFIX + slot.spec.name) for slot, _, _ in bucket.pieces())
        make_room(store, bucket, {entry.dtype for entry in entries if entry})
        values = bucket.masters.values()
        checkpoint.read(_wanted(store, bucket, checkpoint, values))
        bucket.masters.keep(values)


def rounds(store: Store) -> bool:
    """Whether it is a frozen model's, which keeps its weights in the compute dtype alone."""
    return not any(spec.trainable for spec in store.specs)


def make_room(store: Store, bucket: Bucket, dtypes: set[torch.dtype]) -> None:
    """For values of these dtypes, whose digits a frozen 16-bit weight may not hold."""
    if not bucket.masters.apart and dtypes - {bucket.masters.dtype} and not rounds(store):
        bucket.masters.store_as_fp32("cpu")


def _wanted(store: Store, bucket: Bucket, checkpoint: Checkpoint, values: torch.Tensor) -> Iterator[Part]:
    for slot, span, where in bucket.pieces():
        if (name := PREFIX + slot.spec.name) in checkpoint.tensors:
            yield from Share(slot.spec, store.world.rank, span).parts(name, values[where])


def check_parameters(checkpoint: Checkpoint, own: dict[str, Shape]) -> None:
    stored = {name: entry.shape for name, entry in under(PREFIX, checkpoint.tensors).items()}
    base = NamedBase.of(checkpoint)
    check_same(checkpoint, "parameter", {**(base.shapes if base else {}), **stored}, own)


def check_same(checkpoint: Checkpoint, kind: str, stored: dict[str, Shape], own: dict[str, Shape]) -> None:
    causes = []
    if missing := [name for name in own if name not in stored]:
        causes.append(f"it lacks the {kind} {listed(missing)}")
    if extra := [name for name in stored if name not in own]:
        causes.append(f"it has the {kind} {listed(extra)}, which this model has not")
    if odd := next((name for name in own if stored.get(name, own[name]) != own[name]), None):
        causes.append(f"its {odd} is {list(stored[odd])}, and this model's {list(own[odd])}")
    if causes:
        raise CheckpointError(f"{checkpoint.index_path} is of another model: {'; '.join(causes)}")


def _apart(bucket: Bucket) -> bool:
    """Whether the master lies on the host, where nothing but an update or a load writes it."""
    return bucket.offloaded or (not bucket.trainable and bucket.masters.apart)
