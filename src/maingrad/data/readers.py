"""Picks the reader for each source, and streams its records."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from maingrad.data import jsons
from maingrad.data.decoding import TextFile, lines_of, too_large
from maingrad.data.formats import Formats
from maingrad.data.options import DataOptions
from maingrad.data.records import Record, field_name, record_of
from maingrad.data.sources import FORMATS, Names, Source, find_sources, suffix_of
from maingrad.data.tables import read_table
from maingrad.errors import MaingradError

_PIECE = 1 << 16
_CONTEXT = 64
_ROWS_PER_BATCH = 64
# Where tokenizers split anyway: before the space that starts a word, else before a line break.
_CUTS = (
    re.compile(r".*\S(?= \w)", re.S),
    re.compile(r".*\w(?=\n)", re.S),
    re.compile(r".*\w(?=[^\w<>|])", re.S),
)


@dataclass(frozen=True)
class TextPiece:
    """A stretch of a long text. `before` is the end of the previous one, and empty for the first."""

    text: str
    before: str
    last: bool


def pieces_of(blocks: Iterable[str]) -> Iterator[TextPiece]:
    text, before = "", ""
    for block in blocks:
        text, at = text + block, 0
        while len(text) - at > _PIECE:
            cuts = (cut.match(text, at + _PIECE // 2, at + _PIECE) for cut in _CUTS)
            end = next((cut.end() for cut in cuts if cut), at + _PIECE)
            yield TextPiece(text[at:end], before, last=False)
            before, at = text[end - _CONTEXT : end], end
        text = text[at:]
    yield TextPiece(text, before, last=True)


def read_records(sources: Names, options: DataOptions | None = None) -> Iterator[Record]:
    """Each record of these files, folders, patterns or hub data sets, with its file and line.

    Field names are in lower case and values are as written: a table's cells are strings. A plain text file
    is one record with the field "text". What was guessed or passed over is logged as a warning.
    """
    found = find_sources(sources)
    for source in found.sources:
        reader, text = Reader(source, options or DataOptions()), []
        for item in reader:
            if isinstance(item, Record):
                yield item
                continue
            text.append(item.text)
            if item.last:
                yield Record(source.name, 1, {"text": "".join(text)}, source.name)
        found.notes += reader.notes
    for note in found.notes:
        logging.getLogger("maingrad.data").warning(note)


class Reader:
    """One pass over a source. Plain text comes in pieces, so that a file of any size fits in memory."""

    def __init__(self, source: Source, options: DataOptions) -> None:
        self.source = source
        self.notes: list[str] = []
        self._options = options
        self._limit = options.max_record_mb << 20
        self._formats = Formats(options)
        self._file = TextFile(source.name, options.encoding, self.notes)
        self._share = 0.0
        self._dataset = _from_hub(source.name, options) if source.kind == "hub" else None
        if self._dataset is not None:
            self.size = int(self._dataset.data.nbytes)
        else:
            self.size = os.path.getsize(source.name) if source.kind == "file" else 0

    @property
    def bytes_read(self) -> int:
        return self._file.bytes_read or int(self._share * self.size)

    @property
    def hub_fingerprint(self) -> str | None:
        return None if self._dataset is None else str(self._dataset._fingerprint)

    def __iter__(self) -> Iterator[Record | TextPiece]:
        empty = True
        for item in self._items():
            empty = empty and isinstance(item, TextPiece) and not item.text.strip()
            yield item
        if empty:
            raise MaingradError(f"data file {self.source.name} is empty: it holds no record")

    def _items(self) -> Iterator[Record | TextPiece]:
        name, chosen = self.source.name, self._options.file_format
        form = FORMATS.get(suffix_of(name), "text") if chosen == "auto" else chosen
        if self.source.kind == "builtin":
            return _language_reference(name)
        if self._dataset is not None:
            return self._rows(self._dataset.with_format("arrow").iter(_ROWS_PER_BATCH), len(self._dataset))
        return self._columnar(form) if form in ("parquet", "arrow") else self._textual(form)

    def _textual(self, form: str) -> Iterator[Record | TextPiece]:
        path, blocks = self.source.name, self._file.blocks()
        start = next(blocks, "")
        blocks = chain([start], blocks)
        first = start.lstrip().partition("\n")[0].rstrip()
        if (
            form == "text"
            and self._options.file_format == "auto"
            and (other := self._looks_like(start, first))
        ):
            form = other
            self.notes.append(f"{path}: read as {form} (--file_format text reads it as it is)")
        if form == "text":
            yield from pieces_of(blocks)
        elif first.startswith("```"):
            line = start.count("\n", 0, start.index("```")) + 1
            raise MaingradError(
                f"{path}, line {line}: a Markdown code fence. Remove it, and the one at the end"
            )
        elif form in ("csv", "tsv"):
            lines, usual = lines_of(blocks, path, self._limit), "," if form == "csv" else "\t"
            yield from read_table(lines, path, usual, self._options, self._formats.knows, self.notes)
        elif form == "json" or first == "{" or first.startswith("["):
            yield from jsons.read_values(blocks, path, self._limit, self._formats.knows)
        else:
            yield from jsons.read_lines(blocks, path, self._limit)

    def _looks_like(self, start: str, first: str) -> str | None:
        """The format of records under a name that does not tell it, as Excel's "Unicode text" has."""
        if re.match(r'\s*(\[\s*)?\{\s*"', start):
            names, form = re.findall(r'"([^"\n]{1,60})"\s*:', start[:_PIECE]), "json"
        else:
            names, form = [cell.strip('"') for cell in re.split("[\t,;]", first[:1000])], "tsv"
            if self._options.column_names or self._options.separator or self._options.header_line:
                return form
            if len(names) < 2 or any(" " in name.strip() for name in names):
                return None
        return form if self._formats.knows([field_name(name) for name in names]) else None

    def _columnar(self, form: str) -> Iterator[Record]:
        import pyarrow
        import pyarrow.parquet

        path = self.source.name
        try:
            with open(path, "rb") as raw:
                if form == "parquet":
                    # Buffered, or a whole row group would be read at once.
                    file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
                    batches = file.iter_batches(_ROWS_PER_BATCH, use_threads=False)
                    yield from self._rows(batches, file.metadata.num_rows)
                elif raw.peek(6).startswith(b"ARROW1"):
                    yield from self._rows(
                        (table := pyarrow.ipc.open_file(raw).read_all()).to_batches(1024), len(table)
                    )
                else:
                    for record in self._rows(pyarrow.ipc.open_stream(raw), None):
                        self._share = raw.tell() / self.size
                        yield record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise MaingradError(f"cannot read {path} as {form.capitalize()}: {cause}") from None

    def _rows(self, batches: Iterable[Any], total: int | None) -> Iterator[Record]:
        name, row = self.source.name, 0
        for batch in batches:
            for at in range(len(batch) if batch.nbytes > self._limit else 0):
                if batch.slice(at, 1).nbytes > self._limit:
                    raise too_large(f"{name}, row {row + at + 1}", self._limit)
            kinds = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for cells in batch.to_pylist():
                row += 1
                try:
                    fields = {column: _restored(cell, kinds[column]) for column, cell in cells.items()}
                except ValueError as error:
                    raise MaingradError(f"{name}, row {row}: not valid JSON ({error})") from None
                yield record_of(fields, name, row, f"{name}, row {row}")
            if total:
                self._share = row / total


def _restored(value: Any, kind: Any) -> Any:
    """A cell as it was before Arrow had it.

    Arrow gives each object in a column the fields of all, so a tool call would get the others' arguments as
    nulls. The datasets library stores objects that differ as JSON text instead.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return jsons.parse(value)
    if isinstance(value, dict) and kind.num_fields:
        return {name: _restored(item, kind[name].type) for name, item in value.items() if item is not None}
    inner = getattr(kind, "value_type", None) if isinstance(value, list) else None
    # A list of numbers is long, and needs nothing.
    if inner is not None and (inner.num_fields or hasattr(inner, "extension_name")):
        return [_restored(item, inner) for item in value]
    return value


def _language_reference(name: str) -> Iterator[Record]:
    from pydoc_data.topics import topics

    # Several topics repeat each other.
    for number, text in enumerate(dict.fromkeys(topics[topic] for topic in sorted(topics)), 1):
        yield Record(name, number, {"text": text}, f"{name}, topic {number}")


def _from_hub(name: str, options: DataOptions) -> Any:
    import datasets

    repository, _, split = name.partition(":")
    try:
        return datasets.load_dataset(repository, options.dataset_config, split=split or options.dataset_split)
    except Exception as error:
        # The library raises anything from ValueError to its HTTP client's own errors.
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise MaingradError(
            f"{name} does not exist here, and could not be loaded from the Hugging Face hub: {cause}"
        ) from None
