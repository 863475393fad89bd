"""Makes one flag of each field of a dataclass, so that a new option needs no code here."""

import argparse
import difflib
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from maingrad.errors import MaingradError

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """Takes flags with dashes or underscores, never abbreviated, and raises a mistake as MaingradError."""

    def __init__(self, **settings: Any) -> None:
        # With no defaults here, the namespace holds just what the user gave.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise MaingradError(f"{message}. See `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        flags, unknown = super().parse_known_args([self._respell(word) for word in args], namespace)
        if unknown:
            word = unknown[0].partition("=")[0]
            if not word.startswith("-"):
                self.error(f"unexpected argument {unknown[0]!r}")
            close = difflib.get_close_matches(word, self._option_string_actions, n=1)
            self.error(f"unknown flag {word}" + "".join(f" (did you mean {flag}?)" for flag in close))
        return flags, unknown

    def _respell(self, word: str) -> str:
        name, equals, value = word.partition("=")
        known = name[:2] + name[2:].replace("-", "_")
        return known + equals + value if known in self._option_string_actions else word


def add_fields(parser: argparse.ArgumentParser, title: str, options: type[Any]) -> None:
    """Add a group with a flag for each field. Its metadata gives `help`, and may give `aliases`."""
    group = parser.add_argument_group(title)
    hints = get_type_hints(options)
    for option in fields(options):
        names = [f"--{name}" for name in (option.name, *option.metadata.get("aliases", ()))]
        kinds = _kinds(hints[option.name])
        settings: dict[str, Any] = {"dest": option.name, "help": _help(option)}
        if get_origin(hints[option.name]) is Sequence:
            group.add_argument(*names, nargs="+", action="extend", metavar="VALUE", **settings)
            continue
        settings |= {"type": _reader(kinds), "metavar": "|".join(map(_shown, kinds))}
        if bool in kinds:
            group.add_argument(*names, nargs="?", const=True, **settings)
            group.add_argument(
                f"--no_{option.name}", dest=option.name, action="store_false", help=argparse.SUPPRESS
            )
        else:
            group.add_argument(*names, **settings)


def from_flags(options: type[T], flags: argparse.Namespace) -> T:
    """Build the dataclass from those of its flags that were given."""
    names = {option.name for option in fields(options)}  # type: ignore[arg-type]
    return options(**{name: value for name, value in vars(flags).items() if name in names})


def _kinds(hint: Any) -> list[Any]:
    """The types and literal words that a type hint allows."""
    if get_origin(hint) in (Union, UnionType, Literal):
        return [kind for part in get_args(hint) for kind in _kinds(part)]
    return [] if hint is NoneType else [hint]


def _shown(kind: Any) -> str:
    return {bool: "true|false", int: "N", float: "X", str: "TEXT"}.get(kind, str(kind))


def _help(option: Field[Any]) -> str:
    text: str = option.metadata["help"]
    if option.default not in (None, ()):
        default = str(option.default).lower() if isinstance(option.default, bool) else option.default
        text += f" (default: {default})"
    return text.replace("%", "%%")


def _reader(kinds: list[Any]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        for kind in kinds:
            try:
                if kind is bool:
                    return {"true": True, "false": False}[text.lower()]
                if isinstance(kind, type):
                    return kind(text)
                if text.lower() == kind.lower():
                    return kind
            except (KeyError, ValueError):
                continue
        words = {bool: "true or false", int: "a whole number", float: "a number"}
        wanted = " or ".join(words.get(kind, kind) for kind in kinds)
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return read
