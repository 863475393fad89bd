"""Reads CSV and TSV. Every cell stays the string that was written: `null`, `NA` and `007` too."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from maingrad.data.decoding import too_large
from maingrad.data.options import DataOptions
from maingrad.data.records import Record, brief, field_name
from maingrad.errors import MaingradError

_SEPARATORS = ",\t;|"
# For a table of one column, whose commas are text. No file holds it: it is not a character.
_NO_SEPARATOR = "\uffff"
_SAMPLE_CHARACTERS = 1 << 18
_ROWS_ABOVE_HEADER = 30
_FULL_ROWS_ABOVE_HEADER = 6
_NAME = re.compile(r"[^\s.?!,;|]{0,40}( [^\s.?!,;|]{1,20}){0,3}")

_Row = tuple[int, list[str]]
_Known = Callable[[Collection[str]], bool]


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    spaced: bool = False


@dataclass(frozen=True)
class _TableShape:
    """One way to read the table. `header` is a line, 0 if there is none; `width` is that of a data row."""

    dialect: _Dialect
    header: int
    names: list[str]
    width: int
    score: tuple[bool, bool, float, bool]


def read_table(
    lines: Iterator[str], path: str, usual: str, options: DataOptions, known: _Known, notes: list[str]
) -> Iterator[Record]:
    """`usual` is the separator that the file's name suggests. `known` tells the names that we look for."""
    limit = options.max_record_mb << 20
    # The csv module has this one limit for the whole process. Ours is on the row.
    csv.field_size_limit(max(csv.field_size_limit(), min(2 * limit, 2**31 - 1)))
    sample, size = [], 0
    for line in lines:
        sample.append(line)
        if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(sample) > (options.header_line or 0):
            break
    separator = options.separator
    if sample and (excel := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.I)):
        separator, sample[0] = separator or excel[1], "\n"
    shape = _find_shape(sample, path, [separator] if separator else [usual, *_SEPARATORS], options, known)
    if shape is None:
        return
    names, above = shape.names, sample[: max(shape.header - 1, 0)]
    if options.header_line is None and "".join(above).strip():
        notes.append(f"{path}: the header is on line {shape.header}; the lines above it are passed over")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise MaingradError(f"{path}, line {shape.header}: two columns are named {brief(twice[0])}")

    body = chain(sample[len(above) :], lines)
    for number, cells in _rows(body, shape.dialect, path, limit, len(above)):
        # Files joined with `cat` repeat the header.
        if number == shape.header or _is_header_again(cells, names):
            continue
        place = f"{path}, line {number}"
        if len(cells) != shape.width and not _only_lacks_unnamed(cells, names):
            raise MaingradError(
                f"{place}: {len(cells)} cell(s), but the table has {shape.width} ({brief(names)}). "
                f"Put a cell that holds {shape.dialect.separator!r} or a line break in double quotes, "
                "or set --separator or --header_line"
            )
        named = enumerate(zip(chain(names, [""] * len(cells)), cells, strict=False), 1)
        fields = {name or f"column {at}": cell for at, (name, cell) in named if name or cell.strip()}
        yield Record(path, number, fields, place)


def _is_header_again(cells: list[str], names: list[str]) -> bool:
    if len(cells) < 2 or len(cells[0]) > 100:
        return False
    return all(field_name(cell) == name for cell, name in zip(cells, names, strict=False))


def _only_lacks_unnamed(cells: list[str], names: list[str]) -> bool:
    return len(cells) <= len(names) and not any(names[len(cells) :])


def _rows(lines: Iterable[str], dialect: _Dialect, path: str, limit: int, skipped: int = 0) -> Iterator[_Row]:
    """The rows that are not empty, each with its first line."""
    start, size = skipped + 1, 0

    def metered() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > limit:
                raise too_large(f"{path}, line {start}", limit, ", or a quote in it is never closed")
            yield line

    reader = csv.reader(
        metered(),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield start, cells
            start, size = skipped + reader.line_num + 1, 0
    except csv.Error as error:
        cause = "is never closed" if "end of data" in str(error) else "is closed in the middle of its cell"
        raise MaingradError(
            f'{path}, line {start}: a quote {cause}. Put the whole cell in quotes, and write "" for each '
            "quote inside it"
        ) from None


def _find_shape(
    sample: list[str], path: str, separators: list[str], options: DataOptions, known: _Known
) -> _TableShape | None:
    dialects = [_Dialect(separator) for separator in dict.fromkeys(separators)]
    # Many programs write TSV with no quoting at all.
    dialects += [replace(dialect, quoted=False) for dialect in dialects if dialect.separator == "\t"]
    if options.separator is None:
        dialects.append(_Dialect(_NO_SEPARATOR))
    shapes = [shape for dialect in dialects if (shape := _shape(sample, dialect, options, known))]
    if not shapes and options.header_line is not None:
        raise MaingradError(f"{path}: header_line is {options.header_line}, but no row starts on that line")
    if not shapes and "".join(sample).strip():
        # Its first row is broken, and reading it says how.
        return _TableShape(dialects[0], 0, [], 0, (False, False, 0, False))
    return max(shapes, key=lambda shape: shape.score, default=None)


def _shape(sample: list[str], dialect: _Dialect, options: DataOptions, known: _Known) -> _TableShape | None:
    skipped = (options.header_line or 1) - 1
    rows: list[_Row] = []
    broken = False
    try:
        rows.extend(_rows(sample[skipped:], dialect, "", 1 << 62, skipped))
    except MaingradError as error:
        # The sample may end inside a quoted cell.
        broken = "never closed" not in str(error) or sum(map(len, sample)) <= _SAMPLE_CHARACTERS
    if not rows or (options.header_line and rows[0][0] != options.header_line):
        return None
    if options.column_names:
        header, cells, body = 0, list(options.column_names), rows
    else:
        at = 0 if options.header_line else _header_row(rows, known)
        (header, cells), body = rows[at], rows[at + 1 :]
        later = [cell for cell in cells[1:] if cell]
        if not dialect.spaced and later and all(cell.startswith(" ") for cell in later):
            return _shape(sample, replace(dialect, spaced=True), options, known)
    names = [field_name(cell) for cell in cells]
    width = len(names)
    if body and all(len(row) == width + 1 and not row[-1].strip() for _, row in body):
        width += 1
    fitting = sum(len(row) == width or _only_lacks_unnamed(row, names) for _, row in body)
    share = (fitting + 1) / (len(body) + 1 + broken)
    columns = len(names) > 1 and share > 0.5
    return _TableShape(
        dialect, header, names, width, (known(names), columns, share, dialect.separator == _NO_SEPARATOR)
    )


def _header_row(rows: list[_Row], known: _Known) -> int:
    """The first row that is as full as the table's rows are, unless another names fields that we know."""
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    first_full = next(at for at, count in enumerate(filled) if count >= min(usual, 2))
    named = [at for at, (_, cells) in enumerate(rows) if known([field_name(cell[:100]) for cell in cells])]
    # A title may be "Text" too.
    if first_full in named or not named:
        return first_full if first_full < _ROWS_ABOVE_HEADER else 0
    at = named[0]
    if at < first_full:
        return at
    # Below a full row it may be data, as in a column of kinds with "text" among them.
    alone = all(rows[other][1] == rows[at][1] for other in named) and at + 1 < len(rows)
    near = at <= first_full + _FULL_ROWS_ABOVE_HEADER
    return at if alone and near and all(_NAME.fullmatch(cell.strip()) for cell in rows[at][1]) else first_full
