"""Whole parameters and gradients, and their digests, put together from the pieces that the ranks hold."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import torch

from maingrad.comm.group import added
from maingrad.plan.layout import Slot, fill
from maingrad.plan.regions import regions
from maingrad.plan.spec import ParamSpec, Span
from maingrad.state.bucket import Bucket
from maingrad.state.digest import MODULUS, piece_term
from maingrad.state.store import Store

_AT_ONCE = 2**24

Named = tuple[str, torch.Tensor]
Pieces = Callable[[Bucket, Slot], Iterable[tuple[Span, torch.Tensor]]]
"""This rank's terms of a parameter: each a range of it, with its values."""
Held = tuple[str, Bucket, ParamSpec, Span, torch.Tensor]
"""A tensor's name, and the flat range of it that lies beside a parameter's piece of the bucket's shard."""


def whole_parameters(store: Store) -> Iterator[Named]:
    """The FP32 masters on the host, a few at a time. Every rank must take them all."""
    for bucket in store.buckets:
        bucket.adopt_edits()
    # Each element comes from one rank, and adding its bits to zeros keeps even a -0 or a NaN.
    return _assemble(store, _masters, torch.int32)


def whole_gradients(store: Store) -> Iterator[Named]:
    """The sums of the gradients so far, over all ranks. The buckets stay as they are."""
    store.comms.await_gradients()
    return _assemble(store, _gradients, torch.float32)


def digests(store: Store, more: Iterable[Held] = ()) -> dict[str, int]:
    """Of the trained masters and of `more`, by name. Each rank digests its shards: only numbers travel."""
    own: Counter[str] = Counter()
    for name, bucket, spec, span, flat in chain(_trained(store), more):
        if bucket.peers.first:
            own[name] += piece_term(spec, store.world.rank, span, flat)
    totals = store.world.host.fold(dict(own), added)
    return {name: total % MODULUS for name, total in sorted(totals.items())}


def weights_hash(store: Store) -> int:
    """48 bits, which any reader of JSON keeps."""
    lines = repr(list(digests(store).items())).encode()
    return int.from_bytes(hashlib.blake2b(lines, digest_size=6).digest(), "little")


def _trained(store: Store) -> Iterator[Held]:
    for bucket in store.buckets:
        if bucket.trainable:
            bucket.adopt_edits()
            for slot, span, where in bucket.pieces():
                yield slot.spec.name, bucket, slot.spec, span, bucket.masters.values(where)


def _masters(bucket: Bucket, slot: Slot) -> Iterator[tuple[Span, torch.Tensor]]:
    if bucket.peers.first:
        span, where = slot.within(bucket.span)
        yield span, bucket.masters.values(slice(*where))


def _gradients(bucket: Bucket, slot: Slot) -> Iterator[tuple[Span, torch.Tensor]]:
    for extent, values in bucket.partial_sums() if bucket.trainable else ():
        span, where = slot.within(extent)
        yield span, values[slice(*where)]


def _assemble(store: Store, pieces: Pieces, added_as: torch.dtype) -> Iterator[Named]:
    world = store.world
    for run in fill((math.prod(spec.shape) for spec in store.specs), _AT_ONCE):
        specs = store.specs[run]
        sizes = [math.prod(spec.shape) for spec in specs]
        flat = torch.zeros(sum(sizes), dtype=torch.float32, device=world.device)
        wholes = [part.view(spec.shape) for part, spec in zip(flat.split(sizes), specs, strict=True)]
        for position, whole in enumerate(wholes, run.start):
            if position not in store.homes:
                continue
            bucket, slot = store.homes[position]
            for span, values in pieces(bucket, slot):
                piece = values.to(world.device, torch.float32)
                for region in regions(slot.spec, store.world.rank, span):
                    whole.view(added_as)[region.index] += region.view(piece).view(added_as)
        world.group(world.everyone).all_reduce(flat.view(added_as)).wait()
        for spec, whole in zip(specs, wholes, strict=True):
            yield spec.name, whole.to("cpu", copy=len(specs) > 1)
