"""Cuts a stream's sources into shards: parts that can each be read without the others."""

import copy
import json
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import accumulate, count, islice, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from maingrad.data.batches import forked_rngs, seed_rngs
from maingrad.data.formats import Text
from maingrad.data.options import DataOptions
from maingrad.data.readers import Reader, from_hub
from maingrad.data.records import Record, record_of
from maingrad.data.sources import Source, is_compressed
from maingrad.data.tokenise import items_of
from maingrad.errors import MaingradError, cannot

SHARD_BYTES = 1 << 18
# A larger corpus gets larger shards, so that their list stays small.
_MOST_SHARDS = 1 << 16
# In plain text: after a word, else between two characters.
_TEXT_CUTS = re.compile(rb"(?<=\S)(?= |\r?\n)"), re.compile(rb"(?=[^\x80-\xbf\n])")
_PROBED = 8


def checksum(value: Any, most: int = 4096) -> int:
    """Of up to `most` of a sample's numbers and characters, spread over it, and of no other object."""
    dense = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
    if most and (dense or isinstance(value, np.ndarray | np.generic)):
        flat = value.reshape(-1)
        value = flat[:: len(flat) // most + 1].tolist()
    elif isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, one.name, None) for one in fields(value)]
    if most and isinstance(value, list | tuple | str | bytes):
        value = value[:: len(value) // most + 1]
        if isinstance(value, list | tuple):
            each = most // max(len(value), 2)
            value = [one if type(one) in (int, float) else checksum(one, each) for one in value]
    elif not isinstance(value, int | float):
        return 0
    return zlib.crc32(ascii(value).encode())


class ShardPass(NamedTuple):
    """`items` have a place and an example. `state` may give what `Shard.read` goes on from."""

    items: Iterator[tuple[str, Any]]
    reader: Reader | None = None
    state: Callable[[], Any] | None = None


@dataclass(frozen=True, slots=True)
class Shard:
    """Of a file or a hub data set. `size` is in bytes, and 0 if unknown. So is `rows`, its records."""

    source: Source
    options: DataOptions
    size: int = 0
    rows: float = 0
    dataset: Any = None

    @property
    def layout(self) -> str | None:
        return self.source.layout

    def read(self, epoch: int = 0, skip: int = 0, state: Any = None) -> ShardPass:
        source, dataset = self.source, self.dataset
        if dataset is not None and source.span:
            dataset = dataset.shard(num_shards=dataset.num_shards, index=source.span[0])
        if self.layout in ("lines", "text") and source.span:
            with cannot(f"read data file {source.name}"), open(source.name, "rb") as file:
                if (size := os.fstat(file.fileno()).st_size) < source.span[1]:
                    raise MaingradError(f"{source.name} has been cut short during the run, at byte {size:,}")
                start, stop = (self._cut(file, at) for at in source.span)
                before, last = os.pread(file.fileno(), min(start, 64), max(start - 64, 0)), not file.peek(1)
            source = source._replace(span=(start, stop))
        reader = Reader(source, self.options, dataset)
        items = items_of(reader, Counter())
        if self.layout == "text":
            items = _continued(items, before.decode(errors="ignore").replace("\r\n", "\n"), last)
        return ShardPass(islice(items, skip, None), reader)

    def _cut(self, file: BinaryIO, near: int) -> int:
        """The first place from `near` on where a shard may start. It leaves the file there."""
        file.seek(max(near - 1, 0))
        if near and self.layout == "lines":
            file.readline(4 * self.options.max_record_mb << 20)
        elif near:
            block = file.read(SHARD_BYTES // 2)
            cuts = (cut.search(block, 1) for cut in _TEXT_CUTS)
            file.seek(next((near - 1 + cut.start() for cut in cuts if cut), near))
        return file.tell()

    def share_read(self, reading: ShardPass, items: int) -> float:
        """Roughly, after so many items. 0 if unknown."""
        if self.rows or not self.size or reading.reader is None:
            return self.rows and items / self.rows
        return (reading.reader.bytes_read - (self.source.span or (0,))[0]) / self.size


def _continued(items: Iterator[tuple[str, Any]], before: str, last: bool) -> Iterator[tuple[str, Any]]:
    """A shard of a plain text is part of one document."""
    for place, piece in items:
        yield place, Text(piece.text, piece.before or before, piece.last and last)


def shards_of(sources: Sequence[Source], options: DataOptions) -> list[Shard]:
    with cannot("read a data file"):
        sizes = [os.path.getsize(one.name) if one.kind == "file" else 0 for one in sources]
    usual = max(SHARD_BYTES, sum(sizes) // _MOST_SHARDS)
    shards: list[Shard] = []
    for source, size in zip(sources, sizes, strict=True):
        source = source._replace(streamed=True)
        whole = Shard(source, options, 0 if options.max_records else size)
        if source.kind == "hub":
            shards += _of_hub(replace(whole, dataset=from_hub(source.name, options, streaming=True)))
        elif whole.size >= 2 * usual and not is_compressed(source.name):
            shards += _of_file(whole, usual)
        else:
            shards.append(whole)
    return shards


def _of_hub(whole: Shard) -> list[Shard]:
    dataset, source = whole.dataset, whole.source._replace(alone=False)
    if whole.options.max_records:
        return [whole]
    split = (dataset.info.splits or {}).get(str(dataset.split))
    rows = split.num_examples / dataset.num_shards if split else 0
    spans = pairwise(range(dataset.num_shards + 1))
    return [replace(whole, source=source._replace(span=span), rows=rows) for span in spans]


def _of_file(whole: Shard, usual: int) -> list[Shard]:
    reader, size = Reader(whole.source, whole.options), whole.size
    next(iter(reader), None)
    spans: Iterable[tuple[tuple[int, int], int, int]]
    if reader.layout == "parquet":
        ends = list(accumulate(reader.row_groups, initial=0))
        step = max(1, usual * len(reader.row_groups) // size)
        groups = pairwise([*range(0, len(reader.row_groups), step), len(reader.row_groups)])
        spans = (((a, b), size * (ends[b] - ends[a]) // ends[-1] + 1, ends[b] - ends[a]) for a, b in groups)
    elif reader.layout:
        cuts = [size * at // (size // usual) for at in range(size // usual + 1)]
        spans = (((start, stop), stop - start, 0) for start, stop in pairwise(cuts))
    else:
        return [whole]
    source = whole.source._replace(alone=False, layout=reader.layout)
    return [Shard(source._replace(span=span), whole.options, part, rows) for span, part, rows in spans]


class _ItemReader(Reader):
    def __init__(self, items: Iterator[tuple[str, Any]], options: DataOptions, name: str) -> None:
        super().__init__(Source(name, "builtin"), options)
        self._items = items

    def __iter__(self) -> Iterator[Record]:
        return (record_of(value, self.source.name, 0, place) for place, value in self._items)


def _plain(value: Any) -> Any:
    """Without the nulls that Arrow gives the objects of a column, so that they all have the same fields."""

    def inner(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: inner(item) for name, item in part.items() if item is not None}
        return [inner(item) for item in part] if isinstance(part, list | tuple) else part

    return {name: inner(item) for name, item in value.items()} if isinstance(value, Mapping) else value


def _buffers(part: Any) -> bool:
    """Whether a pipeline of the datasets library shuffles. Its state then lacks what is in the buffer."""
    if isinstance(part, list):
        return any(map(_buffers, part))
    inner = (value for name, value in getattr(part, "__dict__", {}).items() if "ex_iterable" in name)
    return type(part).__name__.startswith("BufferShuffled") or any(map(_buffers, inner))


@dataclass(frozen=True)
class IterableShard:
    """A user's iterable data set, whole. With `options`, it holds records of text.

    It may draw from the global RNGs: they are seeded for each item. If it is `stateful`, it is resumed by
    `load_state_dict`.
    """

    dataset: Any
    name: str
    seed: int
    options: DataOptions | None = None
    stateful: bool = False
    starts: list[Any] = field(default_factory=list)
    """The items with which passes over the first epoch have begun."""
    size = 0
    layout = None

    def read(self, epoch: int = 0, skip: int = 0, state: Any = None) -> ShardPass:
        # A copy, because a data set that was given a state starts from it every time.
        dataset = copy.deepcopy(self.dataset) if self.stateful else self.dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        done = 0
        if state is not None:
            (done, inner), skip = copy.deepcopy(state), 0
            dataset.load_state_dict(inner)

        def values() -> Iterator[tuple[str, Any]]:
            nonlocal done
            iterator = None
            for number in count(done):
                with forked_rngs():
                    seed_rngs(self.seed, epoch, number)
                    iterator = iter(dataset) if iterator is None else iterator
                    if (value := next(iterator, self)) is self:
                        return
                if not (epoch or number):
                    self.starts.append(value)
                done = number + 1
                yield f"{self.name}, item {done}", value

        def saved() -> Any:
            return json.loads(json.dumps([done, dataset.state_dict()]))

        most = self.options.max_records if self.options else None
        items = self._examples(islice(values(), most and most - done))
        return ShardPass(islice(items, skip, None), None, saved if self.stateful else None)

    def _examples(self, items: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        if self.options is None:
            return items
        if hasattr(self.dataset, "features"):
            items = ((place, _plain(value)) for place, value in items)
        return items_of(_ItemReader(items, self.options, self.name), Counter())

    def starts_alike(self) -> bool:
        """Whether the passes so far have, in what is trained on."""
        firsts = (list(self._examples(iter([(f"{self.name}, item 1", one)]))) for one in self.starts)
        return len(set(map(checksum, firsts))) < 2

    def share_read(self, reading: ShardPass, items: int) -> float:
        try:
            return items / len(self.dataset)
        except TypeError:
            return 0

    def tried(self) -> "IterableShard":
        """Stateful, if in a trial its state gives the very items back."""
        if isinstance(self.dataset, Iterator):
            raise MaingradError(
                f"{self.name} is an iterator, which can be read only once, so a run could not start a new "
                "epoch or resume. Pass an object whose __iter__ starts again, such as an IterableDataset"
            )
        if not hasattr(self.dataset, "load_state_dict") or _buffers(self.dataset):
            return self
        trial = replace(self, options=None, stateful=True)
        try:
            items, _, state = trial.read()
            list(islice(items, _PROBED))
            again = trial.read(state=state and state()).items
            expected, found = (repr(list(islice(one, _PROBED))) for one in (items, again))
        # It cannot be copied, or has no state in JSON.
        except (TypeError, ValueError, AttributeError, NotImplementedError):
            return self
        return replace(self, stateful=expected == found)
