"""The output folder, which is never allowed to hold other work."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maingrad.errors import MaingradError

METRICS = "metrics.jsonl"


@contextmanager
def writing(folder: str) -> Iterator[None]:
    """Turn the file system's refusal into a message."""
    try:
        yield
    except OSError as error:
        raise MaingradError(f"cannot write to output_dir {folder}: {error.strerror or error}") from None


def check_output_dir(folder: str) -> None:
    """Refuse a folder that holds anything or cannot be written. It changes nothing."""
    path = Path(folder).absolute()
    with writing(folder):
        nearest = next(part for part in (path, *path.parents) if os.path.lexists(part))
        if not nearest.is_dir():
            raise MaingradError(f"cannot use output_dir {folder}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise MaingradError(f"cannot write to output_dir {folder}: {nearest} is read-only")
        if nearest == path and (names := sorted(os.listdir(path))):
            listed = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            raise MaingradError(
                f"output_dir {folder} already holds other work ({listed}). Name a new or empty folder"
            )


def claim_output_dir(folder: str) -> None:
    """Create the folder and its empty metrics file. Of two runs that race for it, one is refused."""
    check_output_dir(folder)
    with writing(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, METRICS).touch(exist_ok=False)


def append_metrics(folder: str, record: dict[str, float]) -> None:
    with writing(folder), Path(folder, METRICS).open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, allow_nan=False) + "\n")
