"""The training dataset: samples read from the memory-mapped token cache."""

import mmap
from collections import Counter
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from maingrad.data.cache import Cache, CacheEntry, digest
from maingrad.data.collate import IGNORED, Judged, RankedPair
from maingrad.data.formats import Pretokenized, Ranked, Text
from maingrad.data.notes import described, merged
from maingrad.data.options import DataOptions
from maingrad.data.packing import TooLong, build_index, sample_of
from maingrad.data.ranked import build_ranked_index
from maingrad.data.readers import Reader
from maingrad.data.sources import Names, Source, find_sources
from maingrad.data.tokenise import items_of, tokenise
from maingrad.data.tokens import Encoder
from maingrad.errors import MaingradError, cannot, listed

# Each map holds a file descriptor, of which a process often has only 1,024.
_OPEN_MAPS = 128
_NOTES_SHOWN = 6
_FINDINGS_SHOWN = 20


@dataclass(frozen=True)
class Counts:
    """`truncated` records lost tokens but are trained on. `dropped` ones have no target token left."""

    records: int
    samples: int
    tokens: int
    targets: int
    truncated: int
    dropped: int
    highest_id: int


class TokenSamples(Dataset[dict[str, torch.Tensor]]):
    """Samples of `input_ids` and `labels` (unshifted, -100 ignored), with `position_ids` when packed."""

    draws_random_numbers = False

    def __init__(
        self,
        entries: list[CacheEntry],
        index: CacheEntry,
        max_length: int,
        packed: bool,
        template: Any,
        notes: list[str],
    ) -> None:
        footers = [entry.footer for entry in entries]
        counts = Counter(index.footer["counts"], highest_id=max(footer["highest_id"] for footer in footers))
        self.counts = Counts(**{field.name: counts[field.name] for field in fields(Counts)})
        self.max_length = max_length
        self.packed = packed
        self.formats: dict[str, int] = sum((Counter(footer["formats"]) for footer in footers), Counter())
        self._findings = described(merged(footer["findings"] for footer in footers))
        notes = self._findings + notes + [note for footer in footers for note in footer["notes"]]
        self.notes = list(dict.fromkeys(notes))
        self.chat_template = template if any(footer["chats"] for footer in footers) else None
        # The ids that end the trained answers and texts: generation must stop at each.
        self.stop_tokens: list[int] = sorted({token for footer in footers for token in footer["stop_tokens"]})
        self.fingerprint = digest([footer["digest"] for footer in (*footers, index.footer)] + [packed])
        self._paths = [entry.path for entry in entries]
        self._index = index
        self._maps: dict[Path, mmap.mmap] = {}

    def __len__(self) -> int:
        return self.counts.samples

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        rows = self._mapped(self._index.path)
        first, end = np.frombuffer(
            rows, np.int64, 2, 24 * self._index.footer["segments"] + 8 * index
        ).tolist()
        return self._joined(
            np.frombuffer(rows, np.int64, 3 * (end - first), 24 * first).reshape(-1, 3).tolist()
        )

    def _joined(self, segments: list[list[int]]) -> dict[str, torch.Tensor]:
        rows = [
            np.frombuffer(self._mapped(self._paths[n]), np.int32, size, 4 * at) for n, at, size in segments
        ]
        return sample_of(rows, self.packed)

    def _mapped(self, path: Path) -> mmap.mmap:
        if (mapped := self._maps.get(path)) is None:
            with cannot(f"read the token cache's {path}"), open(path, "rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            # Replaced, not mutated, because the prefetch thread may be here too.
            self._maps = dict([*list(self._maps.items())[-_OPEN_MAPS:], (path, mapped)])
        return mapped

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def describe(self) -> str:
        """One line with the formats, the counts and the notes."""
        counts = self.counts
        kinds = ", ".join(f"{count:,} {name}" for name, count in self.formats.items())
        full = f", packed {counts.tokens / (len(self) * self.max_length):.0%} full" if self.packed else ""
        # Notes on files must not crowd out what the template drops.
        shown = min(len(self._findings), _FINDINGS_SHOWN) + _NOTES_SHOWN
        hidden = len(self.notes) - shown
        return "; ".join(
            [
                f"{kinds} record(s) in {len(self):,} sample(s) of up to {self.max_length:,} tokens{full}",
                f"{counts.targets:,} of {counts.tokens:,} tokens are targets",
                f"{counts.truncated:,} truncated, {counts.dropped:,} dropped",
                *self.notes[:shown],
                *[f"{hidden:,} more notes"] * (hidden > 0),
            ]
        )


class PairSamples(TokenSamples):
    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return RankedPair(self._answer(2 * index)[0], self._answer(2 * index + 1)[0])

    def _answer(self, number: int) -> tuple[dict[str, torch.Tensor], bool]:
        *segment, desirable = np.frombuffer(self._mapped(self._index.path), np.int64, 4, 32 * number).tolist()
        return self._joined([segment]), bool(desirable)


class JudgedSamples(PairSamples):
    """Each comes with its prompt before another sample's answer, from which KTO estimates its KL term."""

    def __getitem__(self, index: int) -> Any:
        answer, desirable = self._answer(index := range(len(self))[index])
        other, _ = self._answer(int(self._partners[index]))
        own, theirs = (int((one["labels"] != IGNORED).int().argmax()) for one in (answer, other))
        mismatched = {key: torch.cat([answer[key][:own], other[key][theirs:]]) for key in answer}
        return Judged(answer, {key: row[: self.max_length] for key, row in mismatched.items()}, desirable)

    @cached_property
    def _partners(self) -> Any:
        """One random cycle through the samples: neighbours in a file often share their prompt."""
        cycle = np.random.RandomState(0).permutation(len(self))
        return np.roll(cycle, 1)[cycle.argsort()]

    def describe(self) -> str:
        good = self._index.footer["counts"]["desirable"]
        return f"{super().describe()}; {good:,} desirable, {len(self) - good:,} undesirable"


def load_samples(
    sources: Names,
    tokenizer: PreTrainedTokenizerBase,
    max_length: int,
    options: DataOptions | None = None,
    *,
    progress: bool = False,
    held_out: Names = (),
) -> TokenSamples:
    """The samples of these files, folders, globs or hub datasets, tokenised unless they are cached.

    Every rank may call it at once, with no process group: of those that share the cache's folder, one does
    the work and the others wait. `progress` shows a bar on standard error. Files that `held_out` names too
    are left out, unless there are no others.
    """
    if max_length < 2:
        raise MaingradError(f"max_length must be at least 2, not {max_length}")
    options = options or DataOptions()
    found, notes = find_sources(sources, held_out)
    cache, encoder = Cache(options), Encoder(tokenizer, options)
    entries = tokenise(found, encoder, options, cache, progress)
    contents = [(entry.path.name, entry.footer["digest"]) for entry in entries]
    key = [contents, max_length, options.packing, options.truncation_mode]
    kind = {"dpo": PairSamples, "kto": JudgedSamples}.get(options.objective, TokenSamples)
    build = build_index if kind is TokenSamples else build_ranked_index
    try:
        index = cache.get("index", key, partial(build, entries, max_length, options))
    except TooLong as error:
        number, length = error.args
        raise MaingradError(
            f"{_place(found, options, number)}: the record has {length:,} tokens, more than "
            f"max_length={max_length}. Raise max_length, or choose another truncation_mode"
        ) from None
    counts = Counter(index.footer["counts"])
    if not counts["samples"]:
        where = listed([source.name for source in found])
        if counts["too_long"]:
            raise MaingradError(
                f"max_length={max_length} leaves no token to train on in {where}, whose records have up to "
                f"{counts['longest']:,} tokens. Raise max_length, or set --truncation_mode keep_end"
            )
        raise MaingradError(
            f"the data set is empty: no record in {where} has an answer, or a text of two tokens, to train on"
        )
    return kind(entries, index, max_length, options.packing, encoder.chat_template, notes)


def _place(sources: list[Source], options: DataOptions, number: int) -> str:
    """The file and line of a document. The cache keeps neither, so this reads the data again."""
    places = (
        place
        for source in sources
        for place, item in items_of(Reader(source, options), Counter())
        if not isinstance(item, Text) or item.last
        for _ in (
            item.lengths
            if isinstance(item, Pretokenized)
            else item.answers
            if isinstance(item, Ranked)
            else [item]
        )
    )
    return next(islice(places, number - 1, None), f"record {number:,}")
