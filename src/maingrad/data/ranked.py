"""Indexes the samples of preference training: pairs of answers, or single answers with their labels."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from maingrad.data.cache import CacheEntry, Report
from maingrad.data.options import DataOptions
from maingrad.data.packing import TooLong, documents_of, targets_in
from maingrad.data.tokens import Kind


def build_ranked_index(
    entries: list[CacheEntry], max_length: int, options: DataOptions, file: BinaryIO, report: Report
) -> dict[str, Any]:
    """Writes four int64 for each answer: its segment, and whether it is desirable."""
    counts: Counter[str] = Counter()
    contents = hashlib.sha256()
    for number, entry in enumerate(entries):
        for answers in _kept(entry, max_length, options, counts):
            rows = np.asarray([(number, *answer) for answer in answers], np.int64).tobytes()
            file.write(rows)
            contents.update(rows)
    return {"counts": dict(counts), "digest": contents.hexdigest()}


def _kept(
    entry: CacheEntry, max_length: int, options: DataOptions, counts: Counter[str]
) -> Iterator[list[tuple[int, int, bool]]]:
    """The start, length and label of each sample's answers. A pair is kept or dropped whole."""
    mode, end = options.truncation_mode, 0
    with open(entry.path, "rb") as file:
        documents = documents_of(file, entry)
        while sample := list(islice(documents, 1 + (options.objective == "dpo"))):
            counts["records"] += len(sample)
            longest = max(length for length, _, _ in sample)
            over = max(longest - max_length, 0)
            if over and mode == "error":
                raise TooLong(counts["records"], longest)
            # Both answers lose the same tokens of their prompt.
            answers, targets, cut = [], [], over * (mode == "keep_end")
            for length, whole, kind in sample:
                start, size, end = end + cut, min(length - cut, max_length), end + length
                answers.append((start, size, kind == Kind.DESIRABLE))
                targets.append(targets_in(file, start, size) if over and size > 1 else 0 if over else whole)
            if all(targets) and not (over and mode == "drop"):
                counts.update(samples=1, truncated=bool(over), targets=sum(targets))
                counts.update(tokens=sum(size for _, size, _ in answers), desirable=answers[0][2])
                yield answers
            else:
                counts.update(dropped=1, too_long=bool(over))
                counts["longest"] = max(counts["longest"], longest)
