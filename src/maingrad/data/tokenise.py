"""Tokenises sources into the cache, in parallel and in constant memory.

A cache entry holds the concatenated int32 tokens, then three int64 for each document: its length, its number
of targets, and its `Kind`.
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
from itertools import chain, groupby, islice
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedTokenizerBase

from maingrad.data.batches import end_with_parent
from maingrad.data.cache import Cache, CacheEntry, Report, digest
from maingrad.data.display import progress_bar
from maingrad.data.formats import BadRecord, Chat, Completion, Example, Pretokenized, Ranked, Text, pieces_of
from maingrad.data.notes import Findings, merged
from maingrad.data.options import RANKING, DataOptions
from maingrad.data.readers import Reader
from maingrad.data.sources import Source
from maingrad.data.tokens import Encoded, Encoder, Item, ids_of
from maingrad.errors import MaingradError, cannot

_CHUNK_CHARACTERS = 1 << 17
# Starting workers costs about as much as encoding this many chunks.
_CHUNKS_WITHOUT_WORKERS = 4
_SMALL_FILE = 4 << 20
# Options that act after tokenising, or only on its speed.
_NOT_IN_KEY = ("truncation_mode", "packing", "dataset_num_proc", "data_cache_dir", "overwrite_cache")

# Items with the bytes read so far. An error travels as a chunk too, so the first in the file is reported.
_Chunk = tuple[list[Item], int] | MaingradError


def tokenise(
    sources: list[Source], encoder: Encoder, options: DataOptions, cache: Cache, progress: bool
) -> list[CacheEntry]:
    """One entry for each large source, and one for each run of small ones."""
    # DataOptions' fields only: TrainingArguments is a subclass, and a new learning rate needs no new tokens.
    settings = {f.name: getattr(options, f.name) for f in fields(DataOptions) if f.name not in _NOT_IN_KEY}
    reads = "sft" if options.objective == "distill" else options.objective
    how = digest([_tokenizer_key(encoder.tokenizer), encoder.chat_template, settings, reads])
    readers = [Reader(source, options) for source in sources]
    entries, done = [], 0
    with progress_bar(sum(reader.size for reader in readers), progress) as report:
        # A large source's key is its reader, which equals no neighbour's.
        for _, run in groupby(readers, lambda reader: reader.size < _SMALL_FILE or reader):
            group = list(run)
            key = [how, [_source_key(reader) for reader in group]]
            build = partial(_build, group, encoder, options)
            entries.append(cache.get("tokens", key, build, partial(report, done)))
            done += sum(reader.size for reader in group)
    return entries


def _tokenizer_key(tokenizer: PreTrainedTokenizerBase) -> object:
    # This call also clears the padding and truncation that an earlier call left in the backend.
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
        return [name, list(reader) if reader.dataset is None else reader.dataset._fingerprint]
    with cannot(f"read data file {name}"):
        if reader.size < _SMALL_FILE:
            # Its time stamp may be too coarse to show a quick edit.
            with open(name, "rb") as file:
                return [os.path.abspath(name), hashlib.sha256(file.read()).hexdigest()]
        status = os.stat(name)
    return [os.path.abspath(name), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _build(
    readers: list[Reader], encoder: Encoder, options: DataOptions, file: BinaryIO, report: Report
) -> dict[str, Any]:
    formats: Counter[str] = Counter()
    contents, stops = hashlib.sha256(), set()
    findings: Findings = {}
    length = targets = highest = documents = 0
    with tempfile.TemporaryFile(dir=os.path.dirname(file.name)) as table:
        for encoded, done in _encoded(_chunks(readers, options, formats), encoder, options):
            file.write(encoded.tokens.data)
            contents.update(encoded.tokens.data)
            highest = max(highest, int(ids_of(encoded.tokens).max(initial=0)))
            rows, at = [], 0
            for size, last, kind in encoded.parts:
                # A document's first token is never a target.
                targets += int(np.count_nonzero(encoded.tokens[at + (length == 0) : at + size] >= 0))
                length, at = length + size, at + size
                if last:
                    rows.append((length, targets, kind))
                    length = targets = 0
            table.write(np.asarray(rows, np.int64).tobytes())
            documents += len(rows)
            findings = merged([findings, encoded.findings])
            stops |= encoded.stop_tokens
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
        "notes": [note for reader in readers for note in reader.notes],
        "findings": findings,
        "stop_tokens": sorted(stops),
        "digest": contents.hexdigest(),
    }


def items_of(reader: Reader, counts: Counter[str]) -> Iterator[Item]:
    """A source's examples, with long texts in pieces. `counts` gets the records of each format."""
    name, options = reader.source.name, reader.options
    for record in reader:
        if isinstance(record, Text):
            if reader.objective in RANKING:
                raise MaingradError(
                    f"{name} is read as plain text, which has no answers for {reader.objective} to rank. "
                    "Name preference records in --data, or this file's format with --file_format"
                )
            if not options.detects and options.record_format != "text":
                raise MaingradError(
                    f"{name} is read as plain text, which has no {options.record_format} records. "
                    "Name its format with --file_format"
                )
            counts["text"] += record.last
            yield name, record
            continue
        try:
            form, example = reader.formats.read(record.fields)
        except BadRecord as error:
            raise MaingradError(f"{record.place}: {error}") from None
        is_chat = isinstance(example.answers[0] if isinstance(example, Ranked) else example, Chat)
        counts.update([form, "chats"] if is_chat else [form])
        for piece in pieces_of([example.text]) if isinstance(example, Text) else [example]:
            yield record.place, piece


def size_of(item: Example) -> int:
    match item:
        case Text():
            return len(item.text)
        case Completion():
            return len(item.prompt) + len(item.completion)
        case Pretokenized():
            return len(item.ids)
        case Ranked():
            return sum(map(size_of, item.answers))
        case Chat():
            return sum(len(message["content"]) + 200 for message in item.messages)


def _chunks(readers: list[Reader], options: DataOptions, counts: Counter[str]) -> Iterator[_Chunk]:
    items: list[Item] = []
    size = done = 0
    try:
        for reader in readers:
            for place, item in items_of(reader, counts):
                items.append((place, item))
                if (size := size + size_of(item) + 100) >= _CHUNK_CHARACTERS:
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
    """A dataset indexed by chunks, so that DataLoader can be the process pool.

    It gives ordered results, a bounded queue, workers that inherit the tokenizer, and an error instead of a
    hang when one is killed.
    """

    encoder: Encoder

    def __getitem__(self, chunk: _Chunk) -> tuple[Encoded, int] | MaingradError:
        if isinstance(chunk, MaingradError):
            return chunk
        try:
            return self.encoder.encode(chunk[0]), chunk[1]
        except MaingradError as error:
            # DataLoader would wrap a raised error in a traceback.
            return error


def _start_worker(worker: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    end_with_parent()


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
            # Silences "more workers than cores" and "fork with threads": the workers use no other thread.
            warnings.simplefilter("ignore")
            loader = DataLoader(
                _Tokeniser(encoder),
                batch_size=None,
                sampler=chain(first, chunks),
                collate_fn=lambda result: result,
                num_workers=workers,
                worker_init_fn=_start_worker,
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
