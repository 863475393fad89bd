"""The tokenising progress bar, and the preview of the samples."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby, pairwise
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from maingrad.data.batches import Samples
from maingrad.data.collate import IGNORED, Collator, Judged, RankedPair
from maingrad.errors import MaingradError

_SECONDS_PER_FRAME = 0.1
_SECONDS_PER_LINE = 10
_LONGEST_RUN = 1200


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields `report(bytes in earlier files, bytes in this one)`. A pipe gets occasional lines, not a bar."""
    console, last = Console(stderr=True), time.monotonic()
    interval = _SECONDS_PER_FRAME if console.is_terminal else _SECONDS_PER_LINE
    columns = BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    # Refreshed manually: a refresh thread might hold a lock when the workers fork.
    bar = Progress(
        "tokenising",
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total or None)

    def report(earlier: int, done: int) -> None:
        nonlocal last
        if shown and time.monotonic() - last > interval:
            last = time.monotonic()
            if console.is_terminal:
                bar.start()
                bar.update(task, completed=earlier + done, refresh=True)
            else:
                console.print(f"tokenising: {(earlier + done) / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


def preview(samples: Samples, tokenizer: PreTrainedTokenizerBase, count: int = 3) -> Text:
    """A few samples spread over the dataset, with their trained tokens between ⟦ and ⟧, then the counts.

    Print it with rich, or print its `.plain`. The data's own control characters are shown as escapes.
    """
    size, count = len(samples), min(count, len(samples))
    text = Text()
    for index in (at * size // count for at in range(count)):
        for side, row in _rows(samples[index]).items():
            if not isinstance(row, Mapping) or "input_ids" not in row:
                raise MaingradError("the preview shows tokens, but these samples have no input_ids")
            _add_sample(text, f"sample {index + 1:,} of {size:,}{side}", row, tokenizer)
    text.append("Tokens between ⟦ and ⟧ are trained on.", "dim")
    if describe := getattr(getattr(samples, "whole", samples), "describe", None):
        text.append("\n" + _visible(describe()))
    return text


def _rows(sample: Any) -> dict[str, Any]:
    if isinstance(sample, Judged):
        return {", desirable" if sample.desirable else ", undesirable": sample.answer}
    return (
        {", chosen": sample.chosen, ", rejected": sample.rejected}
        if isinstance(sample, RankedPair)
        else {"": sample}
    )


def _add_sample(
    text: Text, title: str, sample: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase
) -> None:
    numeric = {name: value for name, value in sample.items() if not isinstance(value, str)}
    row = {name: value[0] for name, value in Collator()([numeric]).items()}
    ids, labels = row["input_ids"].tolist(), row["labels"]
    if labels.shape == row["input_ids"].shape:
        trained = [False, *(labels[1:] != IGNORED).tolist()]
        text.append(f"{title}: {len(ids):,} tokens, {sum(trained):,} trained\n", "bold")
    else:
        trained = [False] * len(ids)
        text.append(f"{title}: {len(ids):,} tokens, label {labels.tolist()}\n", "bold")
    starts = (row.get("position_ids", torch.arange(len(ids)))[1:] == 0).nonzero()[:, 0] + 1
    for start, end in pairwise([0, *starts.tolist(), len(ids)]):
        if start:
            text.append("-- next document --\n", "bold")
        at = start
        for marked, run in groupby(trained[start:end]):
            at, begin = at + len(list(run)), at
            words = _decoded(tokenizer, ids[max(start, begin - 1) : begin], ids[begin:at])
            text.append(f"⟦{words}⟧" if marked else words, "green" if marked else "dim")
        text.append("\n")
    text.append("\n")


def _decoded(tokenizer: PreTrainedTokenizerBase, before: list[int], ids: list[int]) -> str:
    if not tokenizer:  # Token files need none.
        return "".join(f" {token}" for token in ids[: _LONGEST_RUN // 4]) + " ..." * (
            len(ids) > _LONGEST_RUN // 4
        )
    # Decoded after the previous token, because many tokenizers drop the space that a text starts with.
    context, joined, alone = (
        str(tokenizer.decode(part, clean_up_tokenization_spaces=False))
        for part in (before, before + ids, ids)
    )
    words = joined[len(context) :] if joined.startswith(context) else alone
    if (extra := len(words) - _LONGEST_RUN) > 100:
        words = f"{words[: _LONGEST_RUN // 2]} [... {extra:,} characters ...] {words[-_LONGEST_RUN // 2 :]}"
    return _visible(words)


def _visible(words: str) -> str:
    """Escape control characters, invisible ones, and the brackets that mark trained tokens."""
    return "".join(
        char if char == "\n" or (char.isprintable() and char not in "⟦⟧") else ascii(char)[1:-1]
        for char in words
    )
