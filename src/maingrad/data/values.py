"""Reads a field's value as the type that a format needs, however a file or a table's cell wrote it."""

import ast
import json
from contextlib import suppress
from typing import Any

from maingrad.data import jsons
from maingrad.data.records import brief

# Python's parser takes hundreds of times a literal's size in memory.
_LONGEST_LITERAL = 1 << 20


class BadRecord(ValueError):
    """Gives the cause. The caller adds the file and line."""


def as_string(value: object, name: str) -> str:
    # A float is refused, because parsing has lost how it was written (1.10).
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise BadRecord(f"{brief(name)} must be a string, not {brief(value)}")
    return value


def as_json(value: object, name: str) -> str:
    """Arrow turns a string such as "2024-05-01" into a timestamp, and so loses how it was written."""
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise BadRecord(f"{brief(name)} is not JSON, so store it as a JSON string: {brief(value)}") from None


def parsed(value: Any, name: str) -> Any:
    """A table's cell holds a list or an object as JSON, or, if pandas wrote it, as a Python literal."""
    if not isinstance(value, str):
        return value
    try:
        return jsons.parse(value)
    except ValueError as error:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if len(value) <= _LONGEST_LITERAL:
                return jsons.parse(jsons.dumps(ast.literal_eval(value.strip())))
        raise BadRecord(f"{brief(name)} is not valid JSON ({error}): {brief(value)}") from None


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(items := parsed(value, name), list):
        raise BadRecord(f"{brief(name)} must be a list, not {brief(value)}")
    return items


def is_filled(value: Any) -> bool:
    """Tables write a missing value in many ways. pandas' is NaN, the one value that differs from itself."""
    return bool(value) and value == value and value not in ("[]", "{}", "null", "None")


def as_switch(value: Any) -> bool | None:
    """On or off, as JSON or a table's cell writes it. None for any other value."""
    word = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    return True if word in ("true", "1", "1.0") else False if word in ("false", "0", "0.0") else None
