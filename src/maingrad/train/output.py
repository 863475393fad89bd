"""The output folder, which belongs to one run. One that holds anything else is refused."""

import errno
import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from maingrad.errors import MaingradError, cannot, listed
from maingrad.train.arguments import TrainingArguments

METRICS = "metrics.jsonl"
RUN = "run.json"
_RUN_PARTIAL = ".run.json.partial"
_EARLIER = re.compile(r"earlier-\d+")
CHECKPOINT = re.compile(r"checkpoint-(\d+)")


def writing(folder: str | Path) -> AbstractContextManager[None]:
    return cannot(f"write to output_dir {folder}")


def read_run(folder: str | Path) -> dict[str, Any] | None:
    """The description of the run that owns the folder, if one does."""
    try:
        run = json.loads(Path(folder, RUN).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return run if isinstance(run, dict) and "maingrad" in run else None


def refuse_foreign(checkpoint: Path) -> None:
    """Hugging Face's and PaddleNLP's Trainers name their checkpoints as we do."""
    if os.path.isfile(checkpoint / "trainer_state.json") and not _is_ours(checkpoint):
        raise MaingradError(
            f"{checkpoint} is another trainer's checkpoint, which maingrad cannot resume or write beside. "
            f"To start from its weights, give it as --model {checkpoint}, with a new output_dir"
        )


def _is_ours(checkpoint: Path) -> bool:
    return any(checkpoint.glob("maingrad-*.safetensors"))


class OutputFolder:
    """Used by rank 0. It locks metrics.jsonl, and the OS releases that lock however the process ends."""

    def __init__(self, arguments: TrainingArguments) -> None:
        self._folder, self._resume = arguments.output_dir, arguments.resume_from_checkpoint is not None
        self._path = Path(self._folder).absolute()
        self._metrics: BinaryIO | None = None
        self._run: dict[str, Any] = {}

    def close(self) -> None:
        if self._metrics is not None:
            self._metrics.close()

    def set_aside(self) -> Path | None:
        """Moves the folder's run, if it has one, into a new subfolder, which it returns."""
        if read_run(self._path) is None:
            return None
        with writing(self._folder), closing(self):
            self._lock()
            names = (Path(self._folder, f"earlier-{number}") for number in count(1))
            (aside := next(path for path in names if not path.exists())).mkdir()
            for path in list(self._path.iterdir()):
                if not _EARLIER.fullmatch(path.name):
                    path.rename(aside / path.name)
        self._metrics = None
        return aside

    def reserve(self) -> None:
        """Refuses a folder that is read-only, in use or not this run's, and locks it. It writes nothing."""
        with writing(self._folder):
            nearest = next(part for part in (self._path, *self._path.parents) if os.path.lexists(part))
            if not nearest.is_dir():
                raise MaingradError(f"cannot use output_dir {self._folder}: {nearest} is not a folder")
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise MaingradError(f"cannot write to output_dir {self._folder}: {nearest} is read-only")
            if (self._path / METRICS).is_file():
                self._lock()
            if nearest == self._path:
                self._check_contents()

    def claim(self, run: Mapping[str, Any], step: int) -> None:
        """Makes the folder this run's, and drops the metrics after `step`: those steps will be redone."""
        with writing(self._folder):
            self._path.mkdir(parents=True, exist_ok=True)
            if self._metrics is None:
                self._lock()
                # Another run may have started and ended while this one loaded its model.
                self._check_contents()
            self._run = dict(run)
            self._write_run()
            assert self._metrics is not None
            self._metrics.truncate(sum(map(len, _lines_up_to(self._path / METRICS, step))))

    def append(self, record: Mapping[str, float]) -> None:
        assert self._metrics is not None
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        with writing(self._folder):
            while line:
                line = line[self._metrics.write(line) :]

    def sync(self) -> None:
        """Before a save: a checkpoint must never be ahead of the metrics on disk."""
        assert self._metrics is not None
        with writing(self._folder):
            os.fsync(self._metrics.fileno())

    def finish(self) -> None:
        self._run["finished"] = True
        with writing(self._folder):
            self._write_run()

    def _lock(self) -> None:
        self._metrics = (self._path / METRICS).open("ab", buffering=0)
        try:
            fcntl.flock(self._metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MaingradError(
                f"output_dir {self._folder} is in use by another run. Name another folder, or stop that run"
            ) from None
        except OSError as error:
            # Some cluster file systems have no locks; the check of the contents still keeps new runs out.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise

    def _check_contents(self) -> None:
        # A run that was killed while claiming the folder leaves only the two files that are skipped here.
        names = sorted(
            path.name
            for path in self._path.iterdir()
            if path.name != _RUN_PARTIAL and not (path.name == METRICS and path.stat().st_size == 0)
            if not (_EARLIER.fullmatch(path.name) and read_run(path))
        )
        run, saved = read_run(self._path), [name for name in names if CHECKPOINT.fullmatch(name)]
        for name in sorted(saved, key=lambda name: int(name.partition("-")[2]), reverse=True):
            refuse_foreign(self._path / name)
        finished = run is not None and run.get("finished") and not saved
        copied = names == saved and all(_is_ours(self._path / name) for name in saved)
        if not names or (self._resume and not finished and (run is not None or copied)):
            return
        some = listed(names)
        remedy = "Name a new or empty folder"
        if run is not None and saved:
            remedy += ", or go on with --resume_from_checkpoint auto"
        elif finished and self._resume:
            remedy = "Its run has finished, and left no checkpoint to go on from. " + remedy
        raise MaingradError(f"output_dir {self._folder} already holds other work ({some}). {remedy}")

    def _write_run(self) -> None:
        with (self._path / _RUN_PARTIAL).open("w", encoding="utf-8") as file:
            file.write(json.dumps(self._run, indent=2) + "\n")
            file.flush()
            os.fsync(file.fileno())
        (self._path / _RUN_PARTIAL).replace(self._path / RUN)


def read_history(folder: Path, step: int) -> list[dict[str, float]]:
    """The records up to this step's, if the folder has any."""
    records = []
    with suppress(OSError):
        for line in _lines_up_to(folder / METRICS, step):
            with suppress(ValueError):
                records.append(json.loads(line))
    return records


def _lines_up_to(metrics: Path, step: int) -> Iterator[bytes]:
    """The whole lines up to this step's. A killed run may have left half a line."""
    with metrics.open("rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, TypeError):
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    return
            yield line
