"""Reads what a run left in its folder, also while it is still running."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maingrad.errors import MaingradError
from maingrad.train.metrics import is_not_finite
from maingrad.train.output import METRICS, RUN, read_run


@dataclass
class Run:
    name: str
    folder: str
    records: list[dict[str, float]]
    summary: dict[str, Any]
    """The opening table."""
    options: dict[str, Any]

    def series(self, key: str) -> list[tuple[float, float]]:
        """(step, value), with NaN where the value was not finite."""
        return [(record["step"], record[key]) for record in self.records if key in record]

    def values(self, key: str) -> list[float]:
        return [value for _, value in self.series(key) if math.isfinite(value)]


def load_runs(folders: Sequence[str]) -> list[Run]:
    runs = [_load(folder) for folder in folders]
    names = Counter(run.name for run in runs)
    for run in runs:
        if names[run.name] > 1:
            run.name = run.folder
    return runs


def _load(folder: str) -> Run:
    path = Path(folder).expanduser()
    file = path if path.is_file() else path / METRICS
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise MaingradError(f"cannot read {file}: {error.strerror}. Name a run's output_dir") from None
    except UnicodeDecodeError:
        raise MaingradError(f"{file} is not UTF-8 text, so no run wrote it") from None
    by_step: dict[float, dict[str, float]] = {}
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = _numbers(json.loads(line, parse_int=float))
        except (ValueError, RecursionError):
            if number == len(lines):  # Being written, or cut off by a kill.
                break
            raise MaingradError(f"{file}, line {number}: not a JSON object with a numeric step") from None
        by_step.setdefault(record["step"], {}).update(record)
    if not by_step:
        raise MaingradError(f"{file} has no logged step yet")

    about = read_run(file.parent) or {}
    if not about and (described := file.parent / RUN).exists():
        warnings.warn(f"{described} describes no run of maingrad, so the report has no set-up", stacklevel=1)
    summary, options = (
        part if isinstance(part := about.get(key), dict) else {} for key in ("summary", "options")
    )
    name = str(options.get("run_name") or file.absolute().parent.name)
    return Run(name, folder, [by_step[step] for step in sorted(by_step)], summary, options)


def _numbers(line: Any) -> dict[str, float]:
    record = {key: value for key, value in line.items() if type(value) is float} if type(line) is dict else {}
    if not abs(record.get("step", math.nan)) < 2**53:
        raise ValueError
    for key, value in record.items():
        # Beyond FP32's range, a value would also overflow the arithmetic of an axis.
        if not abs(value) < 1e39 or is_not_finite(key, value):
            record[key] = math.nan
    return record
