"""The errors that name a user's mistake, and the warning that names a slower path."""

import warnings


class MaingradError(Exception):
    """A mistake that the user can mend. The message names the cause."""


class DivergenceError(MaingradError):
    """Step after step was skipped because the gradients were not finite."""


class CheckpointError(MaingradError):
    """A checkpoint could not be written, or was refused."""


class DamagedCheckpointError(CheckpointError):
    """A file of a checkpoint is missing, truncated or altered."""


def fall_back(path: str, reason: object) -> None:
    """The one line that says why a faster path is not taken."""
    warnings.warn(f"maingrad runs without {path}: {first_line(reason)}", stacklevel=1)


def first_line(reason: object) -> str:
    return next((line.strip() for line in str(reason).splitlines() if line.strip()), type(reason).__name__)
