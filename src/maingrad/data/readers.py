"""Picks the reader for each source, and streams its records."""

import io
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from maingrad.data import jsons
from maingrad.data.decoding import TextFile
from maingrad.data.formats import Text, pieces_of
from maingrad.data.options import DataOptions
from maingrad.data.preferences import formats_for
from maingrad.data.records import Record, field_name, record_of, too_large
from maingrad.data.sources import FORMATS, Names, Source, find_sources, suffix_of
from maingrad.data.tables import read_table
from maingrad.errors import MaingradError, listed, printable

# Arrow rows in memory at a time. Few, because a small Parquet file may unpack to huge ones.
_ROWS = 4
_BINARY = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff" * 4: "arrow"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SHARED_ARGUMENTS = (
    "Arrow gives all calls' arguments one order and one type, and keeps no null one "
    "(as JSON strings, they stay as written)"
)


def read_records(sources: Names, options: DataOptions | None = None) -> Iterator[Record]:
    """Each record of these files, folders, globs or hub datasets, with its file and line.

    Field names are in lower case and values are as written: a table's cells are strings. A plain text file
    is one record with the field "text". Anything detected or skipped is logged as a warning.
    """
    found, notes = find_sources(sources)
    empty = True
    for source in found:
        reader, text = Reader(source, options or DataOptions()), []
        for item in reader:
            empty = False
            if isinstance(item, Record):
                yield item
            else:
                text.append(item.text)
        if text:
            yield Record(source.name, 1, {"text": "".join(text)}, source.name)
        notes += reader.notes
    if empty:
        raise MaingradError(f"every data file is empty: {listed(source.name for source in found)}")
    for note in notes:
        logging.getLogger("maingrad.data").warning(note)


class Reader:
    """One pass over a source. Plain text comes in pieces, so memory is flat for a file of any size.

    `dataset` stands in for a hub data set's name.
    """

    def __init__(self, source: Source, options: DataOptions, dataset: Any = None) -> None:
        if source.kind == "tokens":
            raise MaingradError(
                f"{source.name} holds token ids, not records: name it in a run's data, with no text beside "
                "it, or give each source its share with --data_weights"
            )
        self.source, self.objective = source, options.objective
        options = options.of_source(source.name) if options.source_options else options
        self.notes: list[str] = []
        self.formats = formats_for(self.objective, options, self.notes)
        self.dataset = from_hub(source.name, options) if source.kind == "hub" and dataset is None else dataset
        self.size = os.path.getsize(source.name) if source.kind == "file" else 0
        if self.dataset is not None and not source.streamed:
            self.size = int(self.dataset.data.nbytes)
        self.options, self._limit = options, options.max_record_mb << 20
        self._tell: Callable[[], int] | None = None
        self._arrow_bytes = 0
        self.layout: str | None = None
        """Once reading has begun: "lines", "text" or "parquet", if the file can be read in parts."""
        self.row_groups: list[int] = []

    @property
    def bytes_read(self) -> int:
        return self._tell() if self._tell else self._arrow_bytes

    def __iter__(self) -> Iterator[Record | Text]:
        items: Iterator[Record | Text]
        if self.dataset is not None:
            items = self._hub_rows()
        else:
            items = self._file() if self.source.kind == "file" else _language_reference(self.source.name)
        if (first := next(items, None)) is not None:
            yield first
            yield from items if isinstance(first, Text) else self._limited(items)
        elif self.source.alone:
            raise MaingradError(f"data file {self.source.name} is empty: it holds no record")
        elif not self.source.span:
            self.notes.append(f"{self.source.name}: passed over, as it is empty")
        self.notes[:] = map(printable, self.notes)

    def _limited(self, rest: Iterator[Record | Text]) -> Iterator[Record | Text]:
        most = self.options.max_records
        yield from islice(rest, most and most - 1)
        if next(rest, None) is not None:
            self.notes.append(f"{self.source.name}: only the first {most:,} record(s) are read")

    def _hub_rows(self) -> Iterator[Record]:
        name, row = self.source.name + (f", shard {self.source.span[1]}" if self.source.span else ""), 0
        try:
            for record in self._rows(self.dataset.with_format("arrow").iter(_ROWS), name):
                row = record.line
                yield record
        except MaingradError:
            raise
        except Exception as error:
            raise MaingradError(f"cannot read {name} after row {row:,}: {_cause(error)}") from None

    def _file(self) -> Iterator[Record | Text]:
        path, chosen = self.source.name, self.options.file_format
        form: str = FORMATS.get(suffix_of(path), "text") if chosen == "auto" else chosen
        last = None
        try:
            with open(path, "rb") as raw:
                start = raw.peek(len(_LFS_POINTER))
                if start.startswith(_LFS_POINTER):
                    raise MaingradError(f"{path} is a Git LFS pointer, not the data. Run: git lfs pull")
                form = next((name for magic, name in _BINARY.items() if start.startswith(magic)), form)
                columnar = start and form in _BINARY.values()
                for last in self._columnar(raw, form) if columnar else self._textual(form):
                    yield last
        except UnicodeError as error:
            raise MaingradError(f"{path}: {error}. Save it as UTF-8, or set --encoding") from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            cause = getattr(error, "strerror", None) or f"its compression is damaged or cut short ({error})"
            raise MaingradError(f"cannot read data file {path}: {cause}{_after(last)}") from None

    def _textual(self, form: str) -> Iterator[Record | Text]:
        name, _, _, streamed, span, layout = self.source
        file = TextFile(name, self.options.encoding, self._limit, self.notes, streamed, span)
        self._tell = file.tell
        if span:
            return pieces_of(file.blocks()) if layout == "text" else jsons.read_lines(file)
        if not any(map(str.strip, file.blocks())):
            return iter(())
        start = next(file.blocks(), "")
        first = start.lstrip().partition("\n")[0].rstrip()
        if form == "text" and self.options.file_format == "auto" and (found := self._sniff(start, first)):
            form = found
            self.notes.append(f"{file.path}: read as {form} (--file_format text reads it as it is)")
        if form == "text":
            self.layout = "text" if file.divisible else None
            return pieces_of(file.blocks())
        if first.startswith("```"):
            line = start.count("\n", 0, start.index("```")) + 1
            raise MaingradError(f"{file.path}, line {line}: a Markdown code fence. Remove both fences")
        if usual := {"csv": ",", "tsv": "\t"}.get(form):
            return read_table(file, usual, self.options, self.formats.knows, self.notes)
        if form == "json" or first == "{" or first.startswith("["):
            return jsons.read_values(file, self.formats.knows)
        self.layout = "lines" if file.divisible else None
        return jsons.read_lines(file)

    def _sniff(self, start: str, first: str) -> str | None:
        """The format of records whose suffix hides it, such as Excel's "Unicode text" (.txt)."""
        if re.match(r'\s*(\[\s*)?\{\s*"', start):
            names, form = re.findall(r'"([^"\n]{1,60})"\s*:', start[: 1 << 16]), "json"
        else:
            names, form = [cell.strip('"') for cell in re.split("[\t,;]", first[:1000])], "tsv"
            if self.options.column_names or self.options.separator or self.options.header_line:
                return form
            if len(names) < 2 or any(" " in name.strip() for name in names):
                return None
        return form if self.formats.knows([field_name(name) for name in names]) else None

    def _columnar(self, raw: io.BufferedReader, form: str) -> Iterator[Record]:
        import pyarrow
        import pyarrow.parquet

        self._tell, first = raw.tell, 0
        try:
            if form == "parquet":
                # Buffered, or a whole row group would be read at once.
                file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
                groups = range(*self.source.span or [file.num_row_groups])
                self.row_groups = [file.metadata.row_group(at).num_rows for at in range(groups.stop)]
                self.layout, first = form, sum(self.row_groups[: groups.start])
                batches = file.iter_batches(_ROWS, list(groups), use_threads=False)
            elif raw.peek(6).startswith(b"ARROW1"):
                file = pyarrow.ipc.open_file(raw)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(raw)
            for last in self._rows(batches, self.source.name, first):
                first = last.line
                yield last
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            where = f", after row {first:,}" if first else ""
            raise MaingradError(f"cannot read {raw.name} as {form.capitalize()}: {cause}{where}") from None

    def _rows(self, batches: Iterable[Any], name: str, row: int = 0) -> Iterator[Record]:
        for batch in (one.slice(at, _ROWS) for one in batches for at in range(0, len(one), _ROWS)):
            if not row and any("arguments: struct<" in str(kind) for kind in batch.schema.types):
                self.notes.append(_SHARED_ARGUMENTS)
            self._arrow_bytes += (size := batch.nbytes)
            for at in range(len(batch) if size > self._limit else 0):
                if batch.slice(at, 1).nbytes > self._limit:
                    raise too_large(f"{name}, row {row + at + 1}", self._limit)
            columns = {
                field.name: _cells(column) for field, column in zip(batch.schema, batch.columns, strict=True)
            }
            for at in range(len(batch)):
                row += 1
                fields = {column: cells[at] for column, cells in columns.items()}
                yield record_of(fields, name, row, f"{name}, row {row}")


def _after(last: Record | Text | None) -> str:
    return f", after line {last.line:,}" if isinstance(last, Record) else ""


def _cause(error: Exception) -> str:
    """The datasets library raises anything from ValueError to its HTTP client's own errors."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def _cells(column: Any) -> list[Any]:
    """A cell that Python cannot hold, such as a date after 9999, is its error: it matters only if used."""
    try:
        return [_from_arrow(cell, column.type) for cell in column.to_pylist()]
    except (ValueError, OverflowError) as error:
        return [error] if len(column) == 1 else [_cells(column.slice(at, 1))[0] for at in range(len(column))]


def _from_arrow(value: Any, kind: Any) -> Any:
    """A cell as it was before its conversion to Arrow.

    Arrow gives every struct in a column the union of their fields, so a tool call would get other calls'
    arguments as nulls. The datasets library stores objects of differing shapes as JSON text instead.
    """
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return jsons.parse(value)
    if isinstance(value, dict) and kind.num_fields:
        return {name: _from_arrow(item, kind[name].type) for name, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _from_arrow(item, kind.item_type) for key, item in value}
    inner = getattr(kind, "value_type", None) if isinstance(value, list) else None
    # Lists of numbers are long, and need no conversion.
    if inner is not None and (inner.num_fields or hasattr(inner, "extension_name")):
        return [_from_arrow(item, inner) for item in value]
    return value


def _language_reference(name: str) -> Iterator[Record]:
    from pydoc_data.topics import topics

    # Several topics have the same text.
    for number, text in enumerate(dict.fromkeys(topics[topic] for topic in sorted(topics)), 1):
        yield Record(name, number, {"text": text}, f"{name}, topic {number}")


def from_hub(name: str, options: DataOptions, *, streaming: bool = False) -> Any:
    import datasets

    repository, _, split = name.partition(":")
    repository, _, config = repository.partition("#")
    repository, _, revision = repository.partition("@")
    config, split = config or options.dataset_config or "", split or options.dataset_split
    try:
        pinned = ({"revision": revision} if revision else {}) | ({"streaming": True} if streaming else {})
        return datasets.load_dataset(repository, config or None, split=split, **pinned)
    except Exception as error:
        raise MaingradError(
            f"{name} does not exist here, and could not be loaded from the Hugging Face hub: {_cause(error)}"
        ) from None
