"""What every reader yields."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maingrad.errors import MaingradError

MAX_DEPTH = 64


@dataclass(frozen=True)
class Record:
    """One record. `line` counts from 1, and is the row in a file without lines. `place` is for messages."""

    path: str
    line: int
    fields: dict[str, Any]
    place: str


def field_name(name: str) -> str:
    """A name as it is compared: in lower case, without the spaces around it."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").strip(" \t\n\ufeff").lower()


def brief(value: object) -> str:
    """A value for a message: short, and with no control characters."""
    text = json.dumps(
        value[:80] if isinstance(value, str | list) else value, ensure_ascii=False, default=repr
    )
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:121])
    return text if len(text) <= 120 else text[:117] + "..."


def first_few(names: Sequence[str]) -> str:
    """Names for a message."""
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3)


def record_of(value: object, path: str, line: int, place: str) -> Record:
    if not isinstance(value, dict):
        raise MaingradError(f'{place}: expected an object, such as {{"text": ...}}, not {brief(value)}')
    fields = {field_name(name): item for name, item in value.items()}
    if len(fields) < len(value):
        raise MaingradError(f"{place}: two of the fields {brief(list(value))} differ only in case or spaces")
    return Record(path, line, fields, place)
