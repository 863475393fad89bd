"""Cuts documents into segments of at most `max_length` tokens, and packs the segments into samples."""

import hashlib
import os
import shutil
import tempfile
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import torch

from maingrad.data.cache import CacheEntry, Report
from maingrad.data.collate import IGNORED
from maingrad.data.options import DataOptions
from maingrad.data.tokens import Kind, Tokens, ids_of

# Segments are packed this many at a time, which keeps memory flat. More would pack no tighter.
_BLOCK = 1 << 14

# The cache entry, the offset of the first token in it, and the length.
Segment = tuple[int, int, int]


class TooLong(Exception):
    """Its arguments are the record's number, from 1, and its length."""


def windows(length: int, max_length: int) -> Iterator[tuple[int, int]]:
    """The start and length of each window on a document.

    A window's first token is never a target, so windows overlap by one token. Every token but the
    document's first is then a target exactly once.
    """
    return ((at, min(max_length, length - at)) for at in range(0, length - 1, max_length - 1))


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing bin packing. Returns the indices in each bin."""
    bins: list[list[int]] = []
    room: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        at = bisect_left(room, (lengths[index], 0))
        if at < len(room):
            free, chosen = room.pop(at)
        else:
            free, chosen = capacity, len(bins)
            bins.append([])
        bins[chosen].append(index)
        if free > lengths[index]:
            insort(room, (free - lengths[index], chosen))
    return sorted(sorted(members) for members in bins)


def build_index(
    entries: list[CacheEntry], max_length: int, options: DataOptions, file: BinaryIO, report: Report
) -> dict[str, Any]:
    """Write the segments as rows of three int64, then the samples' offsets into those rows."""
    counts: Counter[str] = Counter()
    segments = (
        segment
        for number, entry in enumerate(entries)
        for segment in _segments(entry, number, max_length, options.truncation_mode, counts)
    )
    contents, written = hashlib.sha256(), 0
    with tempfile.TemporaryFile(dir=os.path.dirname(file.name)) as bounds:
        bounds.write(np.int64(0).tobytes())
        while block := list(islice(segments, _BLOCK)):
            lengths = [length for _, _, length in block]
            samples = best_fit(lengths, max_length) if options.packing else [[at] for at in range(len(block))]
            rows = np.asarray([block[at] for sample in samples for at in sample], np.int64).tobytes()
            ends = (written + np.cumsum([len(sample) for sample in samples], dtype=np.int64)).tobytes()
            file.write(rows)
            bounds.write(ends)
            contents.update(rows + ends)
            written += len(block)
            counts.update(samples=len(samples), tokens=sum(lengths))
        bounds.seek(0)
        shutil.copyfileobj(bounds, file)
    return {"segments": written, "counts": dict(counts), "digest": contents.hexdigest()}


def _segments(
    entry: CacheEntry, number: int, max_length: int, mode: str, counts: Counter[str]
) -> Iterator[Segment]:
    # Read, not mapped: mapped pages would count as this process's memory.
    with open(entry.path, "rb") as file:
        for start, length in segments_of(file, documents_of(file, entry), max_length, mode, counts):
            yield number, start, length


def segments_of(
    file: BinaryIO, documents: Iterable[list[int]], max_length: int, mode: str, counts: Counter[str]
) -> Iterator[tuple[int, int]]:
    """The start and length of each. `file` has the tokens, and a document is its length, targets and kind."""
    end = 0
    for length, targets, kind in documents:
        start, end = end, end + length
        counts["records"] += kind != Kind.FURTHER
        if not targets:
            counts["dropped"] += 1
        elif kind == Kind.WINDOWED or length <= max_length:
            counts["targets"] += targets
            yield from ((start + at, size) for at, size in windows(length, max_length))
        elif mode == "error":
            raise TooLong(counts["records"], length)
        else:
            start = end - max_length if mode == "keep_end" else start
            left = targets_in(file, start, max_length)
            if left and mode != "drop":
                counts.update(truncated=1, targets=left)
                yield start, max_length
            else:
                counts.update(dropped=1, too_long=1)
                counts["longest"] = max(counts["longest"], length)


def sample_of(segments: Sequence[Tokens], packed: bool) -> dict[str, torch.Tensor]:
    tokens = np.concatenate(segments)
    positions = np.concatenate([np.arange(len(segment)) for segment in segments])
    sample = {
        "input_ids": ids_of(tokens),
        "labels": np.where((tokens >= 0) & (positions > 0), tokens, IGNORED),
        **({"position_ids": positions} if packed else {}),
    }
    return {name: torch.from_numpy(row.astype(np.int64)) for name, row in sample.items()}


def targets_in(file: BinaryIO, start: int, length: int) -> int:
    """Of a segment, whose first token is never one."""
    file.seek(4 * (start + 1))
    return int(np.count_nonzero(np.frombuffer(file.read(4 * (length - 1)), np.int32) >= 0))


def documents_of(file: BinaryIO, entry: CacheEntry) -> Iterator[list[int]]:
    total = entry.footer["documents"]
    for first in range(0, total, _BLOCK):
        file.seek(entry.footer["table"] + 24 * first)
        yield from np.frombuffer(file.read(24 * min(_BLOCK, total - first)), np.int64).reshape(-1, 3).tolist()
