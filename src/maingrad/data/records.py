"""The record that every reader yields, and helpers for error messages about it."""

import json
import unicodedata
from dataclasses import dataclass
from typing import Any

from maingrad.errors import MaingradError, printable


@dataclass(frozen=True)
class Record:
    """`line` counts from 1, and is the row in a file without lines. `place` locates it in a message."""

    path: str
    line: int
    fields: dict[str, Any]
    place: str


def field_name(name: str) -> str:
    """A name normalised for comparison: lower case, with no surrounding spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip(" \t\n\ufeff").lower()


def record_of(value: object, path: str, line: int, place: str) -> Record:
    if not isinstance(value, dict):
        raise MaingradError(f'{place}: expected an object, such as {{"text": ...}}, not {brief(value)}')
    fields = {field_name(name): item for name, item in value.items()}
    if len(fields) < len(value):
        raise MaingradError(f"{place}: two of the fields {brief(list(value))} differ only in case or spaces")
    return Record(path, line, fields, place)


def brief(value: object) -> str:
    """A value as a message shows it: shortened, with control characters escaped."""
    start = value[:80] if isinstance(value, str | list) else value
    text = printable(json.dumps(start, ensure_ascii=False, default=repr)[:121])
    return text if len(text) <= 120 else text[:117] + "..."


def too_large(place: str, limit: int, hint: str = "") -> MaingradError:
    return MaingradError(
        f"{place}: the record is larger than {limit >> 20} MB{hint}. Split it, or raise --max_record_mb"
    )
