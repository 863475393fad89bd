"""Reads CSV and TSV. Every cell stays a string, `null`, `NA` and `007` included."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from maingrad.data.decoding import BLOCK, TextFile
from maingrad.data.options import DataOptions
from maingrad.data.records import Record, brief, field_name, too_large
from maingrad.errors import MaingradError

# For a one-column table, whose commas are text. U+FFFF is a noncharacter, so no file holds it.
_NO_SEPARATOR = "\uffff"
_TITLE_ROWS = 30
_FULL_TITLE_ROWS = 6
_COLUMN_NAME = re.compile(r"[^\s.?!,;|]{0,40}( [^\s.?!,;|]{1,20}){0,3}")
_CATEGORY = re.compile(r" ?[\w/-]{0,20} ?", re.ASCII)
_EXPORT_DETAIL = re.compile(r":(\s|$)|\b\d{4}\b")

_Row = tuple[int, list[str]]
_Known = Callable[[Collection[str]], bool]


class _Reading(NamedTuple):
    """One way to read a table. `dialect` has the arguments of `csv.reader`, and `start` is a line."""

    score: tuple[float, ...]
    dialect: dict[str, Any]
    start: int
    names: list[str]
    width: int
    has_title: bool = False


def read_table(
    file: TextFile, usual: str, options: DataOptions, known: _Known, notes: list[str]
) -> Iterator[Record]:
    """`usual` is the separator that the suffix implies. `known` says whether names fit a record format."""
    path = file.path
    _, dialect, start, names, width, has_title = _best_reading(file, usual, options, known)
    if has_title:
        notes.append(f"{path}: the header is on line {start}; the lines above it are passed over")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise MaingradError(f"{path}, line {start}: two columns are named {brief(twice[0])}")
    for number, cells in islice(_rows(file, dialect, start), 0 if options.column_names else 1, None):
        # Files joined with `cat` repeat the header.
        if len(cells) > 1 and all(field_name(a[:200]) == b for a, b in zip(cells, names, strict=False)):
            continue
        place = f"{path}, line {number}"
        if not _fits(cells, names, width):
            raise MaingradError(
                f"{place}: {len(cells)} cell(s), but the table has {width} ({brief(names)}). "
                f"Put a cell that holds {dialect['delimiter']!r} or a line break in double quotes, "
                "or set --separator or --header_line"
            )
        named = enumerate(zip(chain(names, [""] * len(cells)), cells, strict=False), 1)
        fields = {name or f"column {at}": cell for at, (name, cell) in named if name or cell.strip()}
        yield Record(path, number, fields, place)


def _fits(cells: list[str], names: list[str], width: int) -> bool:
    """A row may leave out unnamed columns at the end."""
    return len(cells) == width or (len(cells) <= len(names) and not any(names[len(cells) :]))


def _rows(file: TextFile, dialect: dict[str, Any], first: int) -> Iterator[_Row]:
    """The non-empty rows from line `first` on, each with the line that it starts on."""
    line, size = first, 0

    def metered() -> Iterator[str]:
        nonlocal size
        for text in islice(file.lines(), first - 1, None):
            if (size := size + len(text)) > file.limit:
                raise too_large(f"{file.path}, line {line}", file.limit, ", or a quote in it is never closed")
            yield text

    reader = csv.reader(metered(), strict=True, **dialect)
    while True:
        line, size = first + reader.line_num, 0
        # The csv module's own limit is process-wide, so it is lifted for one row at a time.
        previous = csv.field_size_limit(2**31 - 1)
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = "never closed" if "end of data" in str(error) else "closed in the middle of its cell"
            raise MaingradError(
                f'{file.path}, line {line}: a quote is {cause}. Put the whole cell in quotes, and write "" '
                "for each quote inside it"
            ) from None
        finally:
            csv.field_size_limit(previous)
        if any(map(str.strip, cells)):
            yield line, cells


def _best_reading(file: TextFile, usual: str, options: DataOptions, known: _Known) -> _Reading:
    """Try each dialect on the first rows. `csv.Sniffer` fails on title rows and on one column of prose."""
    excel = re.match(r'"?sep=(.)"? *\n', next(file.blocks(), ""), re.I)
    given = options.separator or (excel and excel[1])
    first = options.header_line or (2 if excel else 1)
    separators = [given] if given else list(dict.fromkeys([usual, *",\t;|"]))
    dialects: list[dict[str, Any]] = [{"delimiter": separator} for separator in separators]
    if "\t" in separators:
        # Many programs write TSV with no quoting at all.
        dialects.append({"delimiter": "\t", "quoting": csv.QUOTE_NONE})
    if options.separator is None:
        dialects.append({"delimiter": _NO_SEPARATOR})
    readings = [found for dialect in dialects if (found := _reading(file, dialect, first, options, known))]
    if not readings and options.header_line:
        raise MaingradError(f"{file.path}: header_line is {first}, but no row starts on that line")
    # With none, the file is empty or its first row is broken, and reading it will say which.
    return max(readings, key=lambda found: found.score, default=_Reading((), dialects[0], first, [], 0))


def _reading(
    file: TextFile, dialect: dict[str, Any], first: int, options: DataOptions, known: _Known
) -> _Reading | None:
    rows, size, broken = [], 0, False
    try:
        for row in _rows(file, dialect, first):
            rows.append(row)
            if (size := size + sum(len(cell) + 1 for cell in row[1])) > BLOCK and len(rows) > 1:
                break
    except MaingradError:
        broken = True
    if not rows or (options.header_line and rows[0][0] != first):
        return None
    at = 0 if options.header_line or options.column_names else _header_row(rows, known)
    start, header = rows[at]
    later = [cell for cell in header[1:] if cell and not options.column_names]
    if later and all(cell.startswith(" ") for cell in later) and "skipinitialspace" not in dialect:
        return _reading(file, dialect | {"skipinitialspace": True}, first, options, known)
    names = [field_name(cell) for cell in options.column_names or header]
    body = [cells for _, cells in rows[0 if options.column_names else at + 1 :]]
    trailing = bool(body) and all(len(cells) == len(names) + 1 and not cells[-1].strip() for cells in body)
    width = len(names) + trailing
    share = (sum(_fits(cells, names, width) for cells in body) + 1) / (len(body) + 1 + broken)
    score = known(names), len(names) > 1 and share > 0.5, share, dialect["delimiter"] == _NO_SEPARATOR
    return _Reading(score, dialect, start, names, width, has_title=at > 0)


def _header_row(rows: list[_Row], known: _Known) -> int:
    """The first row that is as full as the data, unless one with known field names is clearly the header."""
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda item: (item[1], item[0]))[0]
    full = next(at for at, count in enumerate(filled) if count >= min(usual, 2))
    named = [at for at, (_, cells) in enumerate(rows) if known([field_name(cell[:100]) for cell in cells])]
    # A title may be "Text" too.
    if full in named or not named:
        return full if full < _TITLE_ROWS else 0
    at = named[0]
    line, cells = rows[at]
    if at < full:
        return at
    # Below a full row it may be data, as in `hello,text` under `sentence,kind`. Taking it for the header
    # would lose the rows above, so that needs evidence.
    if (
        at > min(full + _FULL_TITLE_ROWS, len(rows) - 2)
        or any(rows[other][1] != cells for other in named)
        or not all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells)
    ):
        return full
    if known([name for name in map(field_name, cells) if not known([name])]):
        return at
    # One known name is weaker than two. Over a column of single words, it is a category like them.
    column = next(number for number, cell in enumerate(cells) if known([field_name(cell)]))
    if all(_CATEGORY.fullmatch("".join(below[column : column + 1])) for _, below in rows[at + 1 :]):
        return full
    blank_above = line > rows[at - 1][0] + "".join(rows[at - 1][1]).count("\n") + 1
    set_apart = blank_above and rows[at + 1][0] == line + 1
    narrower = not any("".join(above[len(cells) - 1 :]).strip() for _, above in rows[:at])
    dated = any(map(_EXPORT_DETAIL.search, rows[full][1]))
    return at if set_apart or narrower or dated else full
