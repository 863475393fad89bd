"""Tokenises sources into the cache, in parallel and in constant memory.

An entry is the int32 tokens of its documents end to end, then three int64 for each document: its length, its
targets, and whether it is running text.
"""

import hashlib
import multiprocessing
import os
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedTokenizerBase

from maingrad.data.cache import Cache, CacheEntry, Report, digest
from maingrad.data.display import progress_bar
from maingrad.data.formats import BadRecord, Chat, Completion, Example, Formats, Ready, Text
from maingrad.data.options import DataOptions
from maingrad.data.readers import Reader, TextPiece
from maingrad.data.sources import Source
from maingrad.data.tokens import Encoded, Encoder, Item, ids_of
from maingrad.errors import MaingradError

_CHUNK_CHARACTERS = 1 << 17
# Starting workers costs about as much as encoding this many chunks.
_CHUNKS_WITHOUT_WORKERS = 4
_SMALL_FILE = 4 << 20
# Options that act after tokenising, or only on its speed.
_NOT_IN_KEY = ("truncation_mode", "packing", "dataset_num_proc", "data_cache_dir", "overwrite_cache")

# Items with the bytes of input read so far; or the error that ends them, which must come in its turn.
_Chunk = tuple[list[Item], int] | MaingradError


def tokenise(
    sources: list[Source],
    encoder: Encoder,
    tokenizer: PreTrainedTokenizerBase,
    options: DataOptions,
    cache: Cache,
    progress: bool,
) -> list[CacheEntry]:
    """One entry for each large source, and one for each run of small ones."""
    # Not those of a subclass: the trainer's arguments are one, and a new learning rate needs no new tokens.
    settings = {f.name: getattr(options, f.name) for f in fields(DataOptions) if f.name not in _NOT_IN_KEY}
    how = digest([_tokenizer_key(tokenizer), encoder.chat_template, settings])
    readers = [Reader(source, options) for source in sources]
    entries, done = [], 0
    with progress_bar(sum(reader.size for reader in readers), progress) as report:
        for group in _grouped(readers):
            key = [how, [_source_key(reader) for reader in group]]
            build = partial(_build, group, encoder, options)
            entries.append(cache.get("tokens", key, build, partial(report, done)))
            done += sum(reader.size for reader in group)
    return entries


def _grouped(readers: list[Reader]) -> Iterator[list[Reader]]:
    small: list[Reader] = []
    for reader in readers:
        if reader.size < _SMALL_FILE:
            small.append(reader)
            continue
        if small:
            yield small
        yield [reader]
        small = []
    if small:
        yield small


def _tokenizer_key(tokenizer: PreTrainedTokenizerBase) -> object:
    # This call also clears the padding and truncation that an earlier one left in the backend.
    probe = tokenizer("A naïve  test,\n1234 語", truncation=False, padding=False, verbose=False)["input_ids"]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return [
        probe,
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        backend.to_str() if backend else [type(tokenizer).__name__, tokenizer.get_vocab()],
    ]


def _source_key(reader: Reader) -> object:
    name = reader.source.name
    if reader.source.kind != "file":
        return [name, reader.hub_fingerprint or digest([vars(record) for record in reader])]
    try:
        if reader.size < _SMALL_FILE:
            # Its time stamp may be too coarse to show a quick edit.
            with open(name, "rb") as file:
                return [os.path.abspath(name), hashlib.sha256(file.read()).hexdigest()]
        status = os.stat(name)
    except OSError as error:
        raise MaingradError(f"cannot read data file {name}: {error.strerror}") from None
    return [os.path.abspath(name), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _build(
    readers: list[Reader], encoder: Encoder, options: DataOptions, file: BinaryIO, report: Report
) -> dict[str, Any]:
    formats: Counter[str] = Counter()
    contents, notes = hashlib.sha256(), set()
    length = targets = highest = documents = 0
    with tempfile.TemporaryFile(dir=os.path.dirname(file.name)) as table:
        for encoded, done in _encoded(_chunks(readers, options, formats), encoder, options):
            file.write(encoded.tokens.data)
            contents.update(encoded.tokens.data)
            highest = max(highest, int(ids_of(encoded.tokens).max(initial=0)))
            rows, at = [], 0
            for size, last, running in encoded.parts:
                # A document's first token is no target.
                targets += int(np.count_nonzero(encoded.tokens[at + (length == 0) : at + size] >= 0))
                length, at = length + size, at + size
                if last:
                    rows.append((length, targets, running))
                    length = targets = 0
            table.write(np.asarray(rows, np.int64).tobytes())
            documents += len(rows)
            notes |= encoded.notes
            report(done)
        table_start = file.tell()
        table.seek(0)
        shutil.copyfileobj(table, file)
    return {
        "table": table_start,
        "documents": documents,
        "highest_id": highest,
        "chats": formats.pop("chats", 0),
        "formats": dict(formats),
        "notes": [note for reader in readers for note in reader.notes] + sorted(notes),
        "digest": contents.hexdigest(),
    }


def _items(reader: Reader, options: DataOptions, counts: Counter[str]) -> Iterator[Item]:
    formats, name, empty = Formats(options), reader.source.name, True
    for record in reader:
        item: Example | TextPiece
        if isinstance(record, TextPiece):
            if options.record_format not in ("auto", "text"):
                raise MaingradError(
                    f"{name} is read as plain text, which has no {options.record_format} records. "
                    "Name its format with --file_format"
                )
            place, item = name, record
            counts["text"] += record.last
        else:
            try:
                form, item = formats.read(record.fields)
            except BadRecord as error:
                raise MaingradError(f"{record.place}: {error}") from None
            place = record.place
            counts.update([form, "chats"] if isinstance(item, Chat) else [form])
        empty = empty and isinstance(item, Text | TextPiece) and not item.text.strip()
        yield place, item
    if empty:
        raise MaingradError(f"data file {name} is empty: it holds nothing to train on")


def _size(item: Example | TextPiece) -> int:
    match item:
        case Text() | TextPiece():
            return len(item.text)
        case Completion():
            return len(item.prompt) + len(item.completion)
        case Ready():
            return len(item.ids)
        case Chat():
            return sum(len(message["content"]) + 200 for message in item.messages)


def _chunks(readers: list[Reader], options: DataOptions, counts: Counter[str]) -> Iterator[_Chunk]:
    items: list[Item] = []
    size = done = 0
    try:
        for reader in readers:
            for place, item in _items(reader, options, counts):
                items.append((place, item))
                if (size := size + _size(item) + 100) >= _CHUNK_CHARACTERS:
                    yield items, done + reader.bytes_read
                    items, size = [], 0
            done += reader.size
    except MaingradError as error:
        yield items, done
        yield error
    else:
        yield items, done


@dataclass(frozen=True)
class _Tokeniser(Dataset[tuple[Encoded, int] | MaingradError]):
    """Encoding as a data set whose indices are chunks.

    DataLoader then gives what a pool would have to: results in order, a bounded queue, workers that inherit
    the tokenizer, and an error instead of a hang when one is killed.
    """

    encoder: Encoder

    def __getitem__(self, chunk: _Chunk) -> tuple[Encoded, int] | MaingradError:
        if isinstance(chunk, MaingradError):
            return chunk
        try:
            return self.encoder.encode(chunk[0]), chunk[1]
        except MaingradError as error:
            # Raised, it would come back wrapped in a traceback.
            return error


def _one_thread(worker: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _encoded(
    chunks: Iterator[_Chunk], encoder: Encoder, options: DataOptions
) -> Iterator[tuple[Encoded, int]]:
    first = list(islice(chunks, _CHUNKS_WITHOUT_WORKERS + 1))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = options.dataset_num_proc or min(cores, 16)
    can_fork = (
        "fork" in multiprocessing.get_all_start_methods() and not multiprocessing.current_process().daemon
    )
    results: Iterator[Any]
    if workers > 1 and can_fork and len(first) > _CHUNKS_WITHOUT_WORKERS:
        with warnings.catch_warnings():
            # Of more workers than cores, and of forking beside threads, which these workers never touch.
            warnings.simplefilter("ignore")
            loader = DataLoader(
                _Tokeniser(encoder),
                batch_size=None,
                sampler=chain(first, chunks),
                collate_fn=lambda result: result,
                num_workers=workers,
                worker_init_fn=_one_thread,
                multiprocessing_context="fork",
                generator=torch.Generator(),
            )
            results = iter(loader)
    else:
        results = map(_Tokeniser(encoder).__getitem__, chain(first, chunks))
    try:
        for result in results:
            if isinstance(result, MaingradError):
                raise result
            yield result
    finally:
        # The workers end with the iterator, which a traceback would keep alive.
        del results
