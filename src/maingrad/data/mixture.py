"""Several sources in fixed shares, each with its own shuffle and epochs. One stream is a mixture too."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from maingrad.data.batches import SampleOrder, Samples, Share, ShuffleKey, StepPlan, deal
from maingrad.data.cache import digest
from maingrad.data.shuffling import shuffled
from maingrad.data.streams import Cursor, Stream

ENDLESS = 1 << 62
"""The size of an order whose epochs are not known."""


def identity_of(fingerprint: str | None, size: int) -> str:
    return digest([fingerprint, size])


def mixed_key(identity: str) -> tuple[int]:
    """By a source's contents, so that it keeps its order when others come and go."""
    return (int(identity[:8], 16),)


class Ingredient(NamedTuple):
    name: str
    samples: Samples
    weight: float
    fingerprint: str
    lone_key: ShuffleKey = None
    """Of its shuffle in a run without other sources."""

    @property
    def size(self) -> float | None:
        """The samples in an epoch. A stream has an estimate, or none."""
        return self.samples.estimate if isinstance(self.samples, Stream) else len(self.samples)


class MixedSamples:
    """An index is a source's number, with an index into that source or, from a stream, the sample itself."""

    def __init__(self, sources: Sequence[Ingredient]) -> None:
        self.sources = sources
        weights = [Fraction(str(one.weight)) for one in sources]
        self.shares = [weight / sum(weights) for weight in weights]
        self.streams = any(isinstance(one.samples, Stream) for one in sources)
        self.draws_random_numbers = any(getattr(one.samples, "draws_random_numbers", True) for one in sources)
        self.identities = [identity_of(one.fingerprint, len(one.samples)) for one in sources]
        self.fingerprint = digest([self.identities, self.shares])

    def __len__(self) -> int:
        return sum(len(one.samples) for one in self.sources)

    def __getitem__(self, index: Any) -> Any:
        samples = self.sources[index[0]].samples
        return samples.finish(index[1]) if isinstance(samples, Stream) else samples[index[1]]


def apportion(shares: Sequence[Fraction], drawn: Sequence[int], size: int) -> list[int]:
    """The next step's `size` samples by source, after whole steps that have drawn `drawn`.

    Each count, and each total so far, is less than 1 from its share. Every source gets the whole part of its
    share, and the fractions are scheduled by PD² (Anderson and Srinivasan's Pfair algorithm).
    """
    step = sum(drawn) // size
    counts = [math.floor(share * size) for share in shares]
    due = []
    for number, (share, whole) in enumerate(zip(shares, counts, strict=True)):
        rate, extras = share * size - whole, drawn[number] - whole * step
        if extras < rate * (step + 1):
            deadline = math.ceil((extras + 1) / rate)
            overlaps = deadline != (extras + 1) / rate
            heavy = overlaps and 2 * rate >= 1
            group_deadline = math.ceil(math.ceil(deadline * (1 - rate)) / (1 - rate)) if heavy else 0
            due.append((deadline, not overlaps, -group_deadline, number))
    for *_, number in sorted(due)[: size - sum(counts)]:
        counts[number] += 1
    return counts


@dataclass
class SourceState:
    """How far a source has come."""

    taken: int = 0
    drawn: int = 0
    """Of those, the samples since the shares last changed."""
    cursors: dict[int, Cursor] = field(default_factory=dict)
    """By lane. Only those of this replica's lanes move."""
    earlier: Counter[str] = field(default_factory=Counter)
    """The whole job's tokens, and truncated and dropped records, up to the checkpoint that was resumed."""
    own: Counter[str] = field(default_factory=Counter)
    """This replica's since."""
    began_alone: bool = False
    """Whether it keeps the shuffle that it had before there were others."""

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "SourceState":
        cursors = {lane: Cursor(*rest) for lane, *rest in saved["lanes"]}
        numbers = [saved["taken"], saved["drawn"], *saved["counts"].values()]
        numbers += [part for lane, cursor in cursors.items() for part in (lane, *cursor.place)]
        if not all(type(one) is int and one >= 0 for one in numbers):
            raise ValueError(f"the place in {saved['name']} is no whole number")
        counts, alone = Counter(saved["counts"]), saved.get("began_alone", False)
        return cls(saved["taken"], saved["drawn"], cursors, counts, began_alone=alone)


class _Drawn(NamedTuple):
    """Of a step: all samples by source, and this replica's samples' sources, cursors and records."""

    counts: list[int]
    sources: list[int]
    cursors: dict[tuple[int, int], Cursor]
    records: list[Counter[str]]


def _picks(order: SampleOrder, positions: Any) -> list[int]:
    epochs, picks = np.divmod(positions, order.size)
    for epoch in set(epochs.tolist()):
        picks[epochs == epoch] = order._samples_at(epoch, picks[epochs == epoch])
    return list(picks.tolist())


class MixedOrder(SampleOrder):
    """Every step is full, and has its sources in shuffled slots. An epoch is as long as all sources together.

    A stream's lane fills a fixed run of the slots, so a replica reads only the lanes of its own samples.
    """

    def __init__(
        self, mixture: MixedSamples, global_batch_size: int, seed: int, *, shuffle: bool = True
    ) -> None:
        self.mixture, self.global_batch_size, self.seed = mixture, global_batch_size, seed
        self.position, self.shuffle, self.drop_last = 0, shuffle, False
        self._counts_targets, self._reads = len(mixture.sources) > 1, mixture.streams
        self.states = [SourceState() for _ in mixture.sources]

    @property
    def size(self) -> int:  # type: ignore[override]
        step = self.global_batch_size
        return ENDLESS if self.mixture.streams else math.ceil(len(self.mixture) / step) * step

    @property
    def epoch(self) -> float:
        if not self.mixture.streams:
            return self.position / self.size
        return self.position / sum(one.size or math.inf for one in self.mixture.sources)

    def take(self) -> list[int]:
        raise NotImplementedError("a mixture's steps come from StepBatches")

    def _plans(self, share: Share) -> Iterator[StepPlan]:
        size, sources, position = self.global_batch_size, self.mixture.sources, self.position
        taken, drawn = [one.taken for one in self.states], [one.drawn for one in self.states]
        micro_batches = deal(range(size), 0, *share)
        own = np.asarray([slot for _, slots in micro_batches for slot in slots], np.int64)
        keys = list(map(mixed_key, self.mixture.identities))
        lanes = {
            number: one.samples.open(size, own, self.states[number].cursors, (self.seed, *keys[number]))
            for number, one in enumerate(sources)
            if isinstance(one.samples, Stream)
        }
        orders = [SampleOrder(len(one.samples), 1, self.seed, shuffle=self.shuffle) for one in sources]
        for its, one, state, key in zip(orders, sources, self.states, keys, strict=True):
            its._key = one.lone_key if state.began_alone else key
        while True:
            counts = apportion(self.mixture.shares, drawn, size)
            order = shuffled(size, self.seed, position // size, 2) if self.shuffle else np.arange(size)
            outcome = _Drawn(counts, [], {}, [Counter() for _ in sources])
            indices: dict[int, tuple[int, Any]] = {}
            for number, slots in enumerate(np.split(order, np.cumsum(counts)[:-1])):
                if number in lanes:
                    width, readers = lanes[number]
                    slots = np.sort(slots[np.isin(slots // width, list(readers))])
                    for slot, is_own in zip(slots.tolist(), np.isin(slots, own), strict=True):
                        sample, outcome.cursors[number, slot // width], records = next(readers[slot // width])
                        if is_own:
                            indices[slot] = number, sample
                            outcome.records[number].update(records)
                elif len(at := np.flatnonzero(np.isin(slots, own))):
                    picks = _picks(orders[number], taken[number] + at)
                    indices |= {slot: (number, i) for slot, i in zip(slots[at].tolist(), picks, strict=True)}
                taken[number] += counts[number]
                drawn[number] += counts[number]
            outcome.sources.extend(indices[slot][0] for slot in own.tolist())
            step = [(position + at, [indices[slot] for slot in slots]) for at, slots in micro_batches]
            yield StepPlan(step, outcome)
            position += size

    def _advance(self, outcome: _Drawn, targets: list[int]) -> None:
        self.position += self.global_batch_size
        for state, count, records in zip(self.states, outcome.counts, outcome.records, strict=True):
            state.taken += count
            state.drawn += count
            state.own.update(records)
        for number, count in zip(outcome.sources, targets, strict=False):
            self.states[number].own["tokens"] += count
        for (number, lane), cursor in outcome.cursors.items():
            self.states[number].cursors[lane] = cursor

    def load_sources(self, saved: Sequence[Mapping[str, Any]], *, changed: bool) -> list[str]:
        """Each source that was in the saved mixture goes on where it was. Returns the names of the others."""
        left, new = list(saved), []
        for number, identity in enumerate(self.mixture.identities):
            if (found := next((one for one in left if one["fingerprint"] == identity), None)) is None:
                new.append(self.mixture.sources[number].name)
                continue
            left.remove(found)
            state = self.states[number] = SourceState.of(found)
            state.drawn = 0 if changed else state.drawn
        return new
