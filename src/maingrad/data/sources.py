"""Expands the names that the user gave into files and hub datasets."""

import glob
import os
import re
import stat
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from maingrad.errors import MaingradError, listed, printable
from maingrad.options import AnyPath

Names = AnyPath | Sequence[AnyPath]

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".snappy")
# Read as plain text, these would train on their markup.
_UNSUPPORTED = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as CSV"),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".odt", ".rtf"), "Save it as plain text"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "Unpack it first"),
    **dict.fromkeys((".npy", ".npz", ".bin", ".idx", ".pt", ".pkl"), "Save it as JSONL or Parquet"),
}
_METADATA = re.compile(
    r"(readme|licen[sc]e|notice)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.I
)
_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?(#[\w.-]+)?(:[^/]+)?", re.ASCII)


class Source(NamedTuple):
    """`alone` is whether there is no other, so that it must not be empty."""

    name: str
    kind: Literal["file", "hub", "builtin"] = "file"
    alone: bool = True


def suffix_of(path: str) -> str:
    """The suffix that gives the format: `.jsonl` for `A.JSONL.gz`."""
    file = Path(path.lower())
    return Path(file.stem).suffix if file.suffix in _COMPRESSED else file.suffix


def check_sources(sources: Names) -> None:
    """Refuse a name that matches no data, without reading any. Hub names are looked up later."""
    find_sources(sources)


def find_sources(names: Names, held_out: Names = ()) -> tuple[list[Source], list[str]]:
    """The sources, without those in `held_out` unless none would be left, and notes for the user."""
    given = [names] if isinstance(names, str | os.PathLike) else names
    notes: list[str] = []
    try:
        sources = [source for name in given for source in _expand(os.path.expanduser(name), notes)]
    except OSError as error:
        raise MaingradError(f"cannot read data file {error.filename}: {error.strerror}") from None
    sources = sources or [Source("pydoc_data.topics", "builtin")]
    held = {os.path.realpath(source.name) for source in find_sources(held_out)[0]} if held_out else set()
    both = [source.name for source in sources if os.path.realpath(source.name) in held]
    if len(both) == len(sources):
        notes.insert(0, "all of it is evaluated on too")
    elif both:
        sources = [source for source in sources if os.path.realpath(source.name) not in held]
        notes.insert(0, f"left out {len(both)} file(s) that are evaluated on ({listed(both)})")
    return [source._replace(alone=len(sources) == 1) for source in sources], list(map(printable, notes))


def _expand(name: str, notes: list[str]) -> list[Source]:
    if os.path.exists(name):
        return _local(name, notes)
    if is_hub_name(name):
        if find_spec("datasets") is None:
            raise MaingradError(
                f"{name} does not exist here. To read it from the Hugging Face hub: pip install datasets"
            )
        return [Source(name.removeprefix(_HUB_PREFIX), "hub")]
    if "://" in name:
        raise MaingradError(f"{name} is an address: download the file, or name a hub data set as OWNER/NAME")
    if not re.search(r"[*?[]", name):
        raise MaingradError(f"data file {name} does not exist")
    if not (matches := sorted(glob.glob(name, recursive=True))):
        raise MaingradError(f"no data file matches {name}")
    # `**` matches a folder and also the files in it.
    paths = set(map(Path, matches))
    outermost = [match for match in matches if paths.isdisjoint(Path(match).parents)]
    return [source for match in outermost for source in _local(match, notes)]


def is_hub_name(name: str) -> bool:
    if name.startswith(_HUB_PREFIX):
        return True
    local = suffix_of(name) in FORMATS.keys() | _UNSUPPORTED.keys() or os.path.isdir(name.partition("/")[0])
    return not local and _HUB_NAME.fullmatch(name) is not None


def _local(path: str, notes: list[str]) -> list[Source]:
    if os.path.isdir(path):
        return [source for file in _data_files(path, notes) for source in _local(file, notes)]
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise MaingradError(f"{path} is not a regular file: every rank must be able to read the data")
    if advice := _UNSUPPORTED.get(suffix_of(path)):
        raise MaingradError(f"{path}: {suffix_of(path)} files are not read. {advice}")
    return [Source(path)]


def _data_files(folder: str, notes: list[str]) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    data: list[str] = []
    others: list[str] = []
    seen = set()
    for root, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        seen.add(os.path.realpath(root))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__")) and os.path.realpath(os.path.join(root, name)) not in seen
        )
        # `~$` starts the name of Excel's lock files.
        for name in sorted(name for name in files if not name.startswith((".", "~$"))):
            wanted = suffix_of(name) in FORMATS and not _METADATA.fullmatch(name)
            (data if wanted else others).append(os.path.join(root, name))
    some = listed([os.path.relpath(path, folder) for path in others])
    if not data:
        advice = f" Name others, such as {some}, by a pattern" if others else ""
        raise MaingradError(f"the folder {folder} holds no data file ({' '.join(FORMATS)}).{advice}")
    if others:
        notes.append(f"{folder}: passed over {len(others)} file(s) ({some})")
    return data
