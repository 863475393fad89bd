"""Samples from sources that are read as the run goes, the same on any number of ranks.

A stream's shards are dealt to lanes, whose number follows from the global batch size and the shards alone. A
lane fills a block with records, shuffles it, and tokenises and packs it a group at a time. So a few numbers,
its `Cursor`, say where it is, and a resumed run reads only that block again.
"""

import heapq
import io
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from maingrad.data.cache import digest
from maingrad.data.formats import Chat, Pretokenized, Text
from maingrad.data.notes import described
from maingrad.data.options import DataOptions
from maingrad.data.packing import TooLong, best_fit, sample_of, segments_of
from maingrad.data.shards import SHARD_BYTES, IterableShard, Shard, checksum
from maingrad.data.shuffling import shuffled
from maingrad.data.tokenise import size_of
from maingrad.data.tokens import Encoder, Tokens, ids_of
from maingrad.errors import MaingradError, printable

SHUFFLE_BUFFER = 10_000
# In the shuffle buffer, a longer record counts as several.
_RECORD_CHARACTERS = 4096
# A group has this many characters for each token of a sample: some 30 samples, which pack about 98% full.
_GROUP_CHARACTERS = 128
_READY_GROUP, _CHECKED_SAMPLES = 16, 4
# Lanes have their own epochs, so they must be alike. Small ones, or a few unknown shards, would not be.
_LANE_BYTES, _LANE_SHARDS, _UNEVEN = 4 << 20, 16, 0.1
_LOOKED_AT, _LOOKED_CHARACTERS = 4, 2 << 20
# A Parquet file may be one row group, and a resumed run may then read all of it.
_LONG_SHARD = 64 << 20

_UNSTEADY = (
    "two passes over it began with different items, so a resumed run will not get the very samples. If its "
    "__iter__ goes on where it stopped, the first items, which were read for checks, are lost. Make it start "
    "again, and shuffle by what set_epoch gives it"
)
_OTHER_SAMPLES = (
    "it does not give the samples that it gave before the checkpoint, so this run may repeat or miss some"
)

AnyShard = Shard | IterableShard
Items = list[tuple[str, Any]]


class Cursor(NamedTuple):
    """The block that starts at this `item` of this `shard`, and the samples taken of this `group` of it."""

    epoch: int = 0
    shard: int = 0
    item: int = 0
    group: int = 0
    sample: int = 0
    state: Any = None
    """A stateful data set's own, at the block's start."""
    check: int | None = None
    """A checksum of the group's first samples, which a resumed run makes again."""

    @property
    def place(self) -> tuple[int, ...]:
        return self.epoch, self.shard, self.item, self.group, self.sample


# Each sample comes with the cursor after it, and the records truncated and dropped since the previous one.
Lane = Iterator[tuple[Any, Cursor, Counter[str]]]


class ReadyPacker:
    """For items that are samples already."""

    group, chat_template, packs = _READY_GROUP, None, False

    def __init__(self, finish: Callable[[Any], Any] = lambda sample: sample) -> None:
        self.finish = finish
        self.stop_tokens: set[int] = set()
        self.notes: dict[str, str] = {}

    def size(self, item: Any) -> int:
        return 1

    def pack(self, items: Items, counts: Counter[str]) -> list[Any]:
        return [sample for _, sample in items]

    def identity(self, samples: list[Any]) -> object:
        """Of the first sample's numbers and texts. Another object may print its address."""
        first = tuple(samples[0].values()) if isinstance(samples[0], Mapping) else samples[0]
        parts = first if isinstance(first, tuple) else [first]
        texts = (repr(part.tolist() if hasattr(part, "tolist") else part) for part in parts)
        return digest([text for text in texts if " at 0x" not in text])


class TextPacker(ReadyPacker):
    """Tokenises records, cuts them and packs them as the token cache does. A sample is a list of segments."""

    def __init__(
        self, encoder: Encoder, max_length: int, options: DataOptions, vocabulary: int | None
    ) -> None:
        super().__init__(lambda segments: sample_of(segments, options.packing))
        self._encoder, self._options, self._vocabulary = encoder, options, vocabulary or 2**31
        self.max_length, self.group, self.packs = max_length, _GROUP_CHARACTERS * max_length, options.packing

    def size(self, item: Any) -> int:
        return size_of(item) * (4 if isinstance(item, Pretokenized) else 1) + 1

    def pack(self, items: Items, counts: Counter[str]) -> list[Any]:
        segments = [segment for place, item in items for segment in self._segments(place, item, counts)]
        if not self._options.packing:
            return [[segment] for segment in segments]
        return [[segments[at] for at in one] for one in best_fit(list(map(len, segments)), self.max_length)]

    def _segments(self, place: str, item: Any, counts: Counter[str]) -> list[Tokens]:
        encoded, most = self._encoder.encode([(place, item)]), self.max_length
        tokens, parts = encoded.tokens, encoded.parts
        if isinstance(item, Text) and item.before:
            # A segment's first token is no target, so a piece of a long text starts with the one before it.
            context = self._encoder.last_token(item.before)
            tokens, parts = np.concatenate([context, tokens]), [(len(context) + len(tokens), *parts[0][1:])]
        if (highest := int(ids_of(tokens).max(initial=0))) >= self._vocabulary:
            raise MaingradError(
                f"{place}: it has token {highest}, but the model has vocab_size={self._vocabulary}. Give a "
                "config with a larger vocab_size, or another --tokenizer_name_or_path"
            )
        self.stop_tokens |= encoded.stop_tokens
        self.notes = dict(zip(encoded.findings, described(encoded.findings), strict=True)) | self.notes
        if isinstance(item, Chat):
            self.chat_template = self._encoder.chat_template
        documents, at = [], 0
        for length, _, kind in parts:
            documents.append([length, int(np.count_nonzero(tokens[at + 1 : at + length] >= 0)), kind])
            at += length
        try:
            cuts = segments_of(
                io.BytesIO(tokens.data), documents, most, self._options.truncation_mode, counts
            )
            return [tokens[start : start + size] for start, size in cuts]
        except TooLong as error:
            raise MaingradError(
                f"{place}: the record has {error.args[1]:,} tokens, more than max_length={most}. "
                "Raise max_length, or choose another truncation_mode"
            ) from None

    def identity(self, samples: list[Any]) -> object:
        options = self._options
        tokens = digest([segment.tobytes().hex() for sample in samples for segment in sample])
        return [tokens, self.max_length, options.packing, options.truncation_mode, options.max_records]


class Stream:
    """`open` gives its samples. As a data set it holds only the first few, for checks and the preview.

    `buffer` is the shuffle buffer's size in records, for all lanes together. With 0 nothing is shuffled.
    """

    def __init__(
        self,
        name: str,
        shards: Sequence[AnyShard],
        packer: ReadyPacker,
        buffer: int,
        notes: Sequence[str] = (),
    ) -> None:
        self.name, self._shards, self._packer, self._buffer = name, shards, packer, buffer
        self.finish, self.from_text, self._notes = packer.finish, isinstance(packer, TextPacker), list(notes)
        self.draws_random_numbers = isinstance(shards[0], IterableShard)
        self._first: list[Any] = []
        self.estimate = self._look()
        """The samples in an epoch, if the sources' size is known."""
        self.stop_tokens, self.chat_template = sorted(packer.stop_tokens), packer.chat_template
        self._told = set(self._news())
        if isinstance(shards[0], IterableShard) and not shards[0].starts_alike():
            self._tell({_UNSTEADY: _UNSTEADY})
        self.fingerprint = digest([[one.size for one in shards], packer.identity(self._first), buffer])

    def _look(self) -> float | None:
        """Reads the start of a few shards, so that a wrong format is refused before the weights load."""
        step, packer = -(-len(self._shards) // _LOOKED_AT), self._packer
        spread = [shard for start in range(step) for shard in self._shards[start::step]]
        sizes, counts = [], Counter[str]()
        for number, shard in enumerate(spread):
            if number >= _LOOKED_AT and self._first:
                break
            reading, items, size, share = shard.read(), [], 0, 1.0
            for item in reading.items:
                items.append(item)
                size += packer.size(item[1])
                if size >= max(packer.group, _LOOKED_CHARACTERS if shard.size else 0):
                    share = min(shard.share_read(reading, len(items)), 1)
                    break
            tried, samples = 0, []
            for group in self._groups(items):
                tried += sum(packer.size(item) for _, item in group)
                if samples := packer.pack(group, counts):
                    break
            self._first += samples
            self._notes += reading.reader.notes if reading.reader and not shard.layout else []
            sizes.append((len(samples) * size / (tried or 1), share * shard.size, share))
        if not self._first:
            if counts["too_long"]:
                raise MaingradError(
                    f"max_length leaves no token to train on at the start of {self.name}, whose records "
                    f"have up to {counts['longest']:,} tokens. Raise it, or set --truncation_mode keep_end"
                )
            raise MaingradError(f"the data set is empty: {self.name} starts with nothing to train on")
        found, read, shares = map(sum, zip(*sizes, strict=True))
        if not all(share for _, _, share in sizes):
            return None
        whole = sum(shard.size for shard in self._shards) / read if read else len(self._shards) / shares
        return float(found * whole)

    def __len__(self) -> int:
        return len(self._first)

    def __getitem__(self, index: int) -> Any:
        return self.finish(self._first[index])

    def lanes(self, global_batch_size: int) -> list[list[AnyShard]]:
        """The most lanes that get equal runs of a step's slots, and equal shares of each kind of file."""
        shards, known = self._shards, all(shard.size or _is_empty(shard) for shard in self._shards)
        limit = sum(shard.size for shard in shards) // _LANE_BYTES if known else len(shards) // _LANE_SHARDS
        if not self._packer.packs and not all(map(_is_small, shards)):
            # Equal bytes may hold very different numbers of records. Only many shards even that out.
            limit = min(limit, len(shards) // _LANE_SHARDS)
        kinds: dict[str, list[AnyShard]] = defaultdict(list)
        for shard in sorted(shards, key=lambda shard: -shard.size):
            kinds[_kind(shard)].append(shard)
        for number in range(min(limit, len(shards), global_batch_size) * bool(self._buffer), 1, -1):
            if global_batch_size % number:
                continue
            lanes: list[list[AnyShard]] = [[] for _ in range(number)]
            least = most = 0
            for kind in kinds.values():
                loads = [(0, lane) for lane in range(number)]
                for shard in kind:
                    load, lane = loads[0]
                    heapq.heapreplace(loads, (load + (shard.size if known else 1), lane))
                    lanes[lane].append(shard)
                least, most = least + loads[0][0], most + max(loads)[0]
            if most - least <= _UNEVEN * least:
                return lanes
        return [list(shards)]

    def open(
        self, slots: int, own: npt.NDArray[np.int64], cursors: Mapping[int, Cursor], key: tuple[int, ...]
    ) -> tuple[int, dict[int, Lane]]:
        """How many of a step's `slots` each lane fills, and the lanes that fill the `own` ones."""
        lanes = self.lanes(slots)
        width, buffer = slots // len(lanes), -(-self._buffer // len(lanes))
        return width, {
            lane: self._lane(lanes[lane], cursors.get(lane, Cursor()), buffer, (*key, lane))
            for lane in set((own // width).tolist())
        }

    def once(self, counts: Counter[str]) -> Iterator[Any]:
        """Each sample once, in the source's order."""
        for _, block in self._blocks(self._shards, Cursor(), 0):
            for group in self._groups(block):
                yield from map(self.finish, self._packer.pack(group, counts))

    def _lane(self, shards: list[AnyShard], at: Cursor, buffer: int, key: tuple[int, ...]) -> Lane:
        def mixed(things: list[Any], *place: int) -> list[Any]:
            return [things[i] for i in shuffled(len(things), *key, *place)] if buffer else things

        counts, expected = Counter[str](), at.check
        for epoch in count(at.epoch):
            barren = not at.sample
            for start, block in self._blocks(mixed(shards, epoch), at, buffer):
                groups = self._groups(mixed(block, *start.place[:3]))
                for number in range(at.group, len(groups)):
                    # The run that began this group has counted its records.
                    samples = self._packer.pack(groups[number], Counter() if at.sample else counts)
                    self._tell(self._news())
                    samples = mixed(samples, *start.place[:3], number)
                    here = start._replace(group=number, check=checksum(samples[:_CHECKED_SAMPLES]))
                    if expected not in (None, here.check):
                        self._tell({_OTHER_SAMPLES: _OTHER_SAMPLES})
                    for done in range(at.sample, len(samples)):
                        records = Counter({name: counts[name] for name in ("truncated", "dropped")})
                        counts, barren = Counter(), False
                        yield samples[done], here._replace(sample=done + 1), records
                    at, expected = Cursor(), None
            if barren:
                raise MaingradError(f"{self.name} gave no sample to train on in its epoch {epoch + 1}")
            if self.estimate is None and not key[-1]:
                self._tell({f"epoch {epoch}": f"its epoch {epoch + 1} has been read, and it starts again"})
            at = Cursor(epoch + 1)

    def _blocks(self, shards: Sequence[AnyShard], at: Cursor, buffer: int) -> Iterator[tuple[Cursor, Items]]:
        """The rest of the epoch, from the block of `at`."""
        start, block, size, weight = at._replace(group=0, sample=0), [], 0, 0.0
        for number in range(at.shard, len(shards)):
            skip = at.item if number == at.shard else 0
            reading = shards[number].read(at.epoch, skip, at.state)
            for done, (place, item) in enumerate(reading.items, skip + 1):
                block.append((place, item))
                size += (own := self._packer.size(item))
                weight += max(1, own / _RECORD_CHARACTERS)
                # A data set's own state is only ever that between two records.
                within = reading.state and isinstance(item, Text) and not item.last
                if weight >= buffer and size >= self._packer.group and not within:
                    following = Cursor(at.epoch, number, done, state=reading.state and reading.state())
                    yield start, block
                    start, block, size, weight = following, [], 0, 0.0
            self._tell({note: note for note in reading.reader.notes} if reading.reader else {})
        if block:
            yield start, block

    def _groups(self, block: Items) -> list[Items]:
        """Of about equal size: a small one would pack badly."""
        ends = np.cumsum([0, *(self._packer.size(item) for _, item in block)])
        number = max(1, ends[-1] // self._packer.group)
        cuts = np.searchsorted(ends, np.arange(number + 1) * ends[-1] // number).tolist()
        return [block[start:stop] for start, stop in pairwise(cuts) if start < stop]

    def _news(self) -> dict[str, str]:
        """What the packer has met, each under a key by which it is told only once."""
        news = self._packer.notes | {note: note for note in self._notes}
        for token in self._packer.stop_tokens.difference(self.stop_tokens):
            news[f"stop {token}"] = f"answers end in token {token} too: add it to the export's eos_token_id"
        if self._packer.chat_template != self.chat_template:
            news["chats"] = "it has chats further on: the exported tokenizer may lack their chat template"
        return news

    def _tell(self, news: Mapping[str, str]) -> None:
        for key in news.keys() - self._told:
            self._told.add(key)
            logging.getLogger("maingrad.data").warning(printable(f"{self.name}: {news[key]}"))

    def describe(self) -> str:
        size = sum(shard.size for shard in self._shards)
        parts = [
            f"streamed from {len(self._shards):,} shard(s)"
            + f" of {size / 1e6:,.1f} MB in all" * (size > 1e5)
        ]
        parts[0] += "" if self.estimate is None else f", about {self.estimate:,.0f} sample(s)"
        parts.append(f"shuffled in a buffer of {self._buffer:,} records" if self._buffer else "not shuffled")
        return "; ".join([*parts, *self._resuming(), *list(self._news().values())[:6]])

    def _resuming(self) -> list[str]:
        if isinstance(first := self._shards[0], IterableShard):
            if first.stateful:
                anew = "it has no set_epoch, so each epoch starts from the state that it came in"
                return [] if hasattr(first.dataset, "set_epoch") else [anew]
            return [
                "it has no state_dict in JSON that gives the very items back, so a resumed run reads its "
                "epoch again up to its place, and is exact only if the items do not depend on earlier passes"
            ]
        whole = [
            one for one in self._shards if (one.size > _LONG_SHARD if one.layout else not _is_small(one))
        ]
        again = "a resumed run reads the current one again from its start"
        if any(_kind(one) == ".json" for one in whole):
            again += (
                " (if a .json file has a record on each line, name it .jsonl or give --file_format jsonl)"
            )
        return [f"{len(whole):,} shard(s) cannot be entered in the middle, so {again}"] * bool(whole)


def _is_empty(shard: AnyShard) -> bool:
    return isinstance(shard, Shard) and shard.source.kind == "file" and not shard.options.max_records


def _is_small(shard: AnyShard) -> bool:
    return shard.size < 2 * SHARD_BYTES and (shard.size > 0 or _is_empty(shard))


def _kind(shard: AnyShard) -> str:
    """A byte holds more text in some kinds of file than in others."""
    if not isinstance(shard, Shard):
        return ""
    return shard.source.name if shard.source.kind == "hub" else Path(shard.source.name).suffix.lower()
