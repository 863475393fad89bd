"""Reads JSON a record at a time: one on each line, an array of them, or one after another."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from maingrad.data.decoding import lines_of, too_large
from maingrad.data.records import MAX_DEPTH, Record, brief, field_name, record_of
from maingrad.errors import MaingradError

# Files joined with `cat` keep each part's byte-order mark.
_SPACE = re.compile("[ \t\n\ufeff]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError(f"one of the keys {brief([key for key, _ in pairs])} is there twice")
    return value


def _decoder() -> json.JSONDecoder:
    # Not strict: people leave real tabs in their strings.
    return json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _checked(value: Any, text: str) -> Any:
    """Refuse deep nesting and broken characters. The text spares most records the walk."""
    if text.count("{") + text.count("[") > MAX_DEPTH or _ESCAPED_SURROGATE.search(text):
        level = [value]
        for _ in range(MAX_DEPTH + 1):
            for item in level:
                if isinstance(item, str) and (bad := _SURROGATE.search(item)):
                    raise ValueError(f"a string holds \\u{ord(bad[0]):04x}, half of a surrogate pair")
            nested = [item for item in level if isinstance(item, dict | list)]
            if not nested:
                return value
            level = [
                x for item in nested for x in ([*item, *item.values()] if isinstance(item, dict) else item)
            ]
        raise ValueError(_TOO_DEEP)
    return value


def cause(error: Exception, column: int | None = None) -> str:
    """Why a text is not JSON, with a name for the usual slips."""
    if not isinstance(error, json.JSONDecodeError):
        return _TOO_DEEP if isinstance(error, RecursionError) else str(error)
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 20].lstrip()
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if after.startswith(("'", "“", "”")):
        return f"JSON's strings take straight double quotes, not {after[0]}"
    if (before.endswith(",") and after.startswith(("}", "]"))) or re.match(r",\s*([]}]|$)", after):
        return "a comma after the last item"
    return f"{error.msg.removesuffix(' at')} at column {column or error.colno}"


def parse(text: str) -> Any:
    """One JSON value. A ValueError gives the cause."""
    try:
        return _checked(_decoder().decode(text), text)
    except (ValueError, RecursionError) as error:
        raise ValueError(cause(error)) from None


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def read_lines(blocks: Iterator[str], path: str, limit: int) -> Iterator[Record]:
    decoder = _decoder()
    for number, line in enumerate(lines_of(blocks, path, limit), 1):
        if line := line.lstrip("\ufeff").rstrip():
            place = f"{path}, line {number}"
            try:
                value = _checked(decoder.decode(line), line)
            except (ValueError, RecursionError) as error:
                raise MaingradError(f"{place}: not valid JSON ({cause(error)})") from None
            yield record_of(value, path, number, place)


def read_values(
    blocks: Iterator[str], path: str, limit: int, known: Callable[[Collection[str]], bool]
) -> Iterator[Record]:
    """The records of arrays or of objects in a row. `known` tells a record from `{"data": [records]}`."""
    stream, count = _Stream(blocks, path, limit), 0
    while start := stream.peek():
        for line, value in stream.items() if start == "[" else [stream.value()]:
            alone = start == "{" and count == 0 and not stream.peek()
            for item in _unwrapped(value, known) if alone else [value]:
                count += 1
                yield record_of(item, path, line, f"{path}, line {line} (record {count})")


def _unwrapped(value: dict[str, Any], known: Callable[[Collection[str]], bool]) -> list[Any]:
    def is_record(item: Any) -> bool:
        return isinstance(item, dict) and known([field_name(name) for name in item])

    lists = [item for item in value.values() if isinstance(item, list) and item and is_record(item[0])]
    return lists[0] if len(lists) == 1 and not is_record(value) else [value]


class _Stream:
    """A window on the text that moves on as values are taken, so an array of any size fits in memory."""

    def __init__(self, blocks: Iterator[str], path: str, limit: int) -> None:
        self._blocks, self._path, self._limit = blocks, path, limit
        self._decoder = _decoder()
        self._text, self._at = "", 0
        self._line, self._column = 1, 1

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def items(self) -> Iterator[tuple[int, Any]]:
        self._move(self._at + 1)
        while (mark := self.peek()) != "]":
            if not mark:
                raise self._error("the file ends before the array does")
            yield self.value()
            if (mark := self.peek()) == ",":
                self._move(self._at + 1)
            elif mark not in ("]", ""):
                raise self._error(f"expected a comma or ] at column {self._column}, not {brief(mark)}")
        self._move(self._at + 1)

    def value(self) -> tuple[int, Any]:
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                if end - self._at > self._limit:
                    raise too_large(f"{self._path}, line {line}", self._limit)
                _checked(value, self._text[self._at : end])
            except json.JSONDecodeError as error:
                # The window may have cut the value: the parser then stops in its last token.
                if error.msg.startswith("Unterminated") or error.pos >= len(self._text) - 16:
                    if len(self._text) - self._at > self._limit:
                        raise too_large(f"{self._path}, line {line}", self._limit) from None
                    if self._extend():
                        continue
                self._move(error.pos)
                begun = f", in the record that starts on line {line}" if line != self._line else ""
                raise self._error(cause(error, self._column) + begun) from None
            except (ValueError, RecursionError) as error:
                raise self._error(cause(error)) from None
            self._move(end)
            return line, value

    def _extend(self) -> bool:
        # Doubling, so that a large record is parsed a few times at most.
        parts, wanted = [self._text[self._at :]], len(self._text) - self._at
        for block in self._blocks:
            parts.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def _move(self, to: int) -> None:
        if newlines := self._text.count("\n", self._at, to):
            self._line, self._column = self._line + newlines, to - self._text.rindex("\n", self._at, to)
        else:
            self._column += to - self._at
        self._at = to

    def _error(self, why: str) -> MaingradError:
        return MaingradError(f"{self._path}, line {self._line}: not valid JSON ({why})")
