"""The exceptions for user errors, and the warning for a fallback to a slower path."""

import warnings
from typing import Any


class MaingradError(Exception):
    """An error that the user can fix. The message names the cause."""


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
