"""Dataclass fields with help text and validation, shared by the Python API, flags and config files."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from maingrad.errors import MaingradError

AnyPath = str | os.PathLike[str]
# A constraint, as words for the error message and as a predicate. NaN fails every one.
Rule = tuple[str, Callable[[Any], bool]]
NAME: Rule = ("a name or path", bool)
COUNT: Rule = ("at least 1", lambda value: isinstance(value, str) or value >= 1)
POSITIVE: Rule = ("a positive number", lambda value: 0 < value < math.inf)
NOT_NEGATIVE: Rule = ("zero or a positive number", lambda value: 0 <= value < math.inf)
FRACTION: Rule = ("at least 0 and below 1", lambda value: 0 <= value < 1)

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def option(
    default: Any,
    help: str,
    rule: Rule | None = None,
    *,
    aliases: tuple[str, ...] = (),
    synonyms: Mapping[Any, Any] | None = None,
    path: bool = False,
) -> Any:
    """`aliases` are other trainers' names for the option, and `synonyms` their names for its values."""
    details = {"rule": rule, "aliases": aliases, "synonyms": synonyms or {}, "path": path}
    return field(default=default, metadata={"help": help, **details})


def is_list(hint: Any) -> bool:
    return get_origin(hint) is Sequence


def kinds(hint: Any) -> list[Any]:
    """The types and literal strings that a type hint allows; for a list, those of an item."""
    if get_origin(hint) in (Union, UnionType, Literal, Sequence):
        return [kind for part in get_args(hint) for kind in kinds(part)]
    return [] if hint is NoneType else [hint]


def wanted(hint: Any) -> str:
    return " or ".join(_WORDS.get(kind, str(kind)) for kind in kinds(hint))


def check_options(options: Any) -> None:
    """Validates and normalises, in place, each field that `option` made."""
    hints = get_type_hints(type(options))
    for one in fields(options):
        name, value, hint = one.name, getattr(options, one.name), hints[one.name]
        if "rule" not in one.metadata or (value is None and one.default is None):
            continue
        if is_list(hint):
            items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
            checked = (_checked(one, hint, item) for item in items if item is not None)
            value = tuple(item for item in checked if item is not None)
        else:
            value = _checked(one, hint, value)
        object.__setattr__(options, name, value)


def _checked(one: Field[Any], hint: Any, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(value) in (str, int) and value in one.metadata["synonyms"]:
        return one.metadata["synonyms"][value]
    if kinds(hint) == [bool] and value in (0, 1):
        return bool(value)
    name, rule = f"each item of {one.name}" if is_list(hint) else one.name, one.metadata["rule"]
    if not any(_is(value, kind) for kind in kinds(hint)):
        raise MaingradError(f"{name} must be {wanted(hint)}, not {value!r}")
    if rule is not None and not rule[1](value):
        raise MaingradError(f"{name} must be {rule[0]}, not {value!r}")
    # A shell does not expand the `~` in `--flag=~/path`.
    return os.path.expanduser(value) if one.metadata["path"] else value


def _is(value: Any, kind: Any) -> bool:
    if not isinstance(kind, type):
        return isinstance(value, str) and value == kind
    if isinstance(value, bool):
        return kind is bool
    return isinstance(value, int | float if kind is float else kind)


def changed(options: Any, *names: str) -> list[str]:
    """Those of the options that differ from their defaults."""
    return [f.name for f in fields(options) if f.name in names and getattr(options, f.name) != f.default]


def require(options: Any, names: str | type, acts: bool, remedy: str) -> None:
    """Refuses these options, named or as a group, if they were set but would have no effect."""
    group = names.split() if isinstance(names, str) else [one.name for one in fields(names)]
    if not acts and (given := changed(options, *group)):
        name = given[0]
        raise MaingradError(f"{name}={getattr(options, name)!r} would have no effect: it needs {remedy}")
