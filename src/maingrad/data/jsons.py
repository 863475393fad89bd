"""Streams records from JSON Lines, a JSON array, or concatenated objects."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from typing import Any

from maingrad.data.decoding import BLOCK, TextFile
from maingrad.data.records import Record, brief, field_name, record_of, too_large
from maingrad.errors import MaingradError

_MAX_DEPTH = 64
# Files joined with `cat` keep each part's byte-order mark.
_NOT_SPACE = re.compile("[^ \t\n\ufeff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError(f"one of the keys {brief([key for key, _ in pairs])} is there twice")
    return value


# Not strict, because hand-written files have literal tabs in their strings.
_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def check(value: Any, depth: int = 0) -> Any:
    """Refuse what json parses but later stages cannot take: deep nesting and lone surrogates."""
    if isinstance(value, str) and (bad := _SURROGATE.search(value)):
        raise ValueError(f"a string holds \\u{ord(bad[0]):04x}, half of a surrogate pair")
    if isinstance(value, dict | list):
        if depth == _MAX_DEPTH:
            raise RecursionError
        for item in chain(*value.items()) if isinstance(value, dict) else value:
            check(item, depth + 1)
    return value


def _checked(value: Any, text: str) -> Any:
    # Most records' text shows that they need no walk.
    suspect = text.count("{") + text.count("[") > _MAX_DEPTH or _ESCAPED_SURROGATE.search(text)
    return check(value) if suspect else value


def cause(error: Exception) -> str:
    """Why a text is not JSON, naming the common mistakes."""
    if not isinstance(error, json.JSONDecodeError):
        return f"nested more than {_MAX_DEPTH} levels deep" if type(error) is RecursionError else str(error)
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 30].lstrip()
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith(("'", "“", "”")):
        return f"JSON's strings take straight double quotes, not {after[0]}"
    if (before.endswith(",") and after.startswith(("}", "]"))) or re.match(r",\s*([]}]|$)", after):
        return "a comma after the last item"
    return f"{error.msg.removesuffix(' at')} at {repr(after) if after else 'the end'}"


def parse(text: str) -> Any:
    """One JSON value, or a ValueError with the cause."""
    try:
        return _checked(_DECODER.decode(text), text)
    except (ValueError, RecursionError) as error:
        raise ValueError(cause(error)) from None


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def read_lines(file: TextFile) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if line := line.lstrip("\ufeff").rstrip():
            place = f"{file.path}, line {number}"
            try:
                yield record_of(parse(line), file.path, number, place)
            except ValueError as error:
                raise MaingradError(f"{place}: not valid JSON ({error})") from None


def read_values(file: TextFile, known: Callable[[Collection[str]], bool]) -> Iterator[Record]:
    """The records of arrays or concatenated objects. `known` tells a record from `{"data": [records]}`."""
    stream, count = _JsonStream(file), 0
    while start := stream.peek():
        for line, value in stream.items() if start == "[" else [stream.value()]:
            alone = start == "{" and count == 0 and not stream.peek()
            for item in _unwrapped(value, known) if alone else [value]:
                count += 1
                yield record_of(item, file.path, line, f"{file.path}, line {line} (record {count})")


def _unwrapped(value: dict[str, Any], known: Callable[[Collection[str]], bool]) -> list[Any]:
    def is_record(item: Any) -> bool:
        return isinstance(item, dict) and known([field_name(name) for name in item])

    lists = [item for item in value.values() if isinstance(item, list) and item and is_record(item[0])]
    return lists[0] if len(lists) == 1 and not is_record(value) else [value]


class _JsonStream:
    """`raw_decode` over a sliding buffer, because `json.load` would hold a whole array in memory."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._blocks = file, file.blocks()
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._text, self._at)
            self._move(found.start() if found else len(self._text))
            if found or not self._extend():
                return found[0] if found else ""

    def items(self) -> Iterator[tuple[int, Any]]:
        self._at += 1
        while (mark := self.peek()) != "]":
            if not mark:
                raise self._error("the file ends before the array does")
            yield self.value()
            if (mark := self.peek()) not in (",", "]", ""):
                raise self._error(f"expected a comma or ] at {self._text[self._at : self._at + 30]!r}")
            self._at += mark == ","
        self._at += 1

    def value(self) -> tuple[int, Any]:
        line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                _checked(value, self._text[self._at : end])
            except json.JSONDecodeError as error:
                # Where the buffer ends inside the value, the parser stops in its last token.
                if error.msg.startswith("Unterminated") or error.pos >= len(self._text) - 16:
                    self._check_size(len(self._text))
                    if self._extend():
                        continue
                self._move(error.pos)
                begun = f", in the record that starts on line {line}" if line != self._line else ""
                raise self._error(cause(error) + begun) from None
            except (ValueError, RecursionError) as error:
                raise self._error(cause(error)) from None
            self._check_size(end)
            self._move(end)
            return line, value

    def _check_size(self, end: int) -> None:
        if end - self._at > self._file.limit:
            raise too_large(f"{self._file.path}, line {self._line}", self._file.limit)

    def _extend(self) -> bool:
        # The unread part doubles, so that a large record is parsed only a few times.
        if more := "".join(islice(self._blocks, 1 + (len(self._text) - self._at) // BLOCK)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _error(self, why: str) -> MaingradError:
        return MaingradError(f"{self._file.path}, line {self._line}: not valid JSON ({why})")
