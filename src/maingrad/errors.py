"""The exceptions for user errors, and the warning for a fallback to a slower path."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class MaingradError(Exception):
    """An error that the user can fix. The message names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


class DivergenceError(MaingradError):
    """Too many steps in a row were skipped because the gradients were not finite."""


class CheckpointError(MaingradError):
    """A checkpoint could not be written, or was refused."""


class DamagedCheckpointError(CheckpointError):
    """A file of a checkpoint is missing, truncated or altered."""


def check_type(name: str, value: object, kind: Any, described: str) -> None:
    if not isinstance(value, kind):
        raise MaingradError(f"{name} must be {described}, not a {type(value).__name__}")


def fall_back(path: str, reason: object) -> None:
    """Warns, in one line, why a fast path is not taken."""
    warnings.warn(f"maingrad runs without {path}: {first_line(reason)}", stacklevel=1)


def first_line(reason: object) -> str:
    return next((line.strip() for line in str(reason).splitlines() if line.strip()), type(reason).__name__)


def printable(text: str) -> str:
    """Escapes what a terminal would act on or hide. A message may quote a name that holds anything."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def listed(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@contextmanager
def cannot(what: str, remedy: str = "") -> Iterator[None]:
    """Turns an OSError into a message that says what could not be done, and why."""
    try:
        yield
    except OSError as error:
        raise MaingradError(f"cannot {what}: {error.strerror or error}{remedy}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(
        f" (did you mean {close}?)" for close in difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    )
