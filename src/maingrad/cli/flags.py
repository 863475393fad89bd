"""Makes one argparse flag of each field of a dataclass, so that a new option needs no code here."""

import argparse
import sys
from collections.abc import Collection, Mapping
from dataclasses import Field, fields
from functools import partial
from typing import Any, NoReturn, TextIO, TypeVar, get_type_hints

from maingrad.errors import MaingradError, printable, suggestion
from maingrad.options import is_list, kinds, wanted

T = TypeVar("T")

_TRUTH = dict.fromkeys(("true", "yes", "on", "1", "1.0"), True) | dict.fromkeys(
    ("false", "no", "off", "0", "0.0"), False
)


class Parser(argparse.ArgumentParser):
    """Takes flags with dashes or underscores, never abbreviated, and raises a mistake as MaingradError."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise MaingradError(f"{message}. See `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        flags, unknown = super().parse_known_args([self._with_underscores(word) for word in args], namespace)
        if unknown:
            word = unknown[0].partition("=")[0]
            if not word.startswith("-"):
                self.error(f"unexpected argument {unknown[0]!r}")
            shown = (
                name for name, one in self._option_string_actions.items() if one.help != argparse.SUPPRESS
            )
            self.error(f"unknown flag {word}{suggestion(word, shown)}")
        return flags, unknown

    def _with_underscores(self, word: str) -> str:
        name, equals, value = word.partition("=")
        known = name[:2] + name[2:].replace("-", "_")
        return known + equals + value if known in self._option_string_actions else word


def say(text: str, stream: TextIO | None = None, *, styled: bool = False) -> None:
    """Prints the user's own text, escaping what the locale lacks and, unless `styled`, control codes."""
    stream, text = stream or sys.stdout, text if styled else printable(text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def add_fields(
    parser: argparse.ArgumentParser,
    title: str,
    options: type[Any],
    only: Collection[str] | None = None,
    helps: Mapping[str, str] | None = None,
) -> None:
    """Adds a group with a flag for each field. Its metadata gives `help`, and may give `aliases`."""
    # With no defaults here, the namespace holds just the options that the user gave.
    group = parser.add_argument_group(title, argument_default=argparse.SUPPRESS)
    hints = get_type_hints(options)
    for option in fields(options):
        if only is not None and option.name not in only:
            continue
        names = [f"--{name}" for name in (option.name, *option.metadata.get("aliases", ()))]
        hint = hints[option.name]
        settings: dict[str, Any] = {
            "dest": option.name,
            "help": (helps or {}).get(option.name) or _help(option),
            "type": partial(_read_flag, hint=hint, synonyms=option.metadata.get("synonyms", ())),
            "metavar": "|".join(map(_metavar, kinds(hint))),
        }
        if is_list(hint):
            group.add_argument(*names, nargs="+", action="extend", **settings)
        elif bool in kinds(hint):
            group.add_argument(*names, nargs="?", const=True, **settings)
            group.add_argument(
                f"--no_{option.name}", dest=option.name, action="store_false", help=argparse.SUPPRESS
            )
        else:
            group.add_argument(*names, **settings)


def from_flags(options: type[T], flags: argparse.Namespace | Mapping[str, Any]) -> T:
    """Builds the dataclass from those of its flags that were given."""
    names = {option.name for option in fields(options)}  # type: ignore[arg-type]
    given = flags if isinstance(flags, Mapping) else vars(flags)
    return options(**{name: value for name, value in given.items() if name in names})


def read_value(text: str, hint: Any, synonyms: Collection[Any] = ()) -> Any:
    """Parses a flag's or a config file's text as this type. A ValueError says what was expected."""
    if "\0" in text:
        raise ValueError(f"holds a NUL character: {text!r}")
    if text in synonyms:
        return text
    for kind in kinds(hint):
        try:
            if kind is bool:
                return _TRUTH[text.lower()]
            if kind is int and not text.isdigit() and float(text).is_integer():
                return int(float(text))
            if isinstance(kind, type):
                return kind(text)
            if text.lower() == kind.lower():
                return kind
        except (KeyError, ValueError):
            continue
    raise ValueError(f"must be {wanted(hint)}, not {text!r}")


def count(text: str) -> int:
    """The type of a flag that is a whole number of at least 1."""
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _read_flag(text: str, hint: Any, synonyms: Collection[Any]) -> Any:
    try:
        return read_value(text, hint, synonyms)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _metavar(kind: Any) -> str:
    return {bool: "true|false", int: "N", float: "X", str: "TEXT"}.get(kind, str(kind))


def _help(option: Field[Any]) -> str:
    text: str = option.metadata["help"]
    if option.default not in (None, ()):
        default = str(option.default).lower() if isinstance(option.default, bool) else option.default
        text += f" (default: {default})"
    return text.replace("%", "%%")
