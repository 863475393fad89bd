"""From what the user named to the files and hub data sets that it means."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from maingrad.data.records import first_few
from maingrad.errors import MaingradError

Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_COMPRESSED = (".gz", ".bz2", ".xz")
# Read as plain text, these would train on their markup.
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "Save the sheet as CSV"),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".odt", ".rtf"), "Save it as plain text"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar", ".zst"), "Unpack it first"),
    **dict.fromkeys((".npy", ".npz", ".bin", ".idx", ".pt", ".pkl"), "Save it as JSONL or Parquet"),
}
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|notice)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.I
)
_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^/]+)?", re.ASCII)


@dataclass(frozen=True)
class Source:
    name: str
    kind: Literal["file", "hub", "builtin"] = "file"


@dataclass
class Found:
    sources: list[Source] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def suffix_of(path: str) -> str:
    """The suffix that tells the format: `.jsonl` of `A.JSONL.gz`."""
    file = Path(path.lower())
    return Path(file.stem).suffix if file.suffix in _COMPRESSED else file.suffix


def check_sources(sources: Names) -> None:
    """Refuse a name that leads to no data, without reading any. Hub names are looked up later."""
    find_sources(sources)


def find_sources(names: Names, held_out: Names = ()) -> Found:
    listed = [names] if isinstance(names, str | os.PathLike) else names
    found = Found() if listed else Found([Source("pydoc_data.topics", "builtin")])
    for name in listed:
        try:
            _add(os.path.expanduser(name), found)
        except OSError as error:
            raise MaingradError(f"cannot read data file {error.filename or name}: {error.strerror}") from None
    if held_out:
        _leave_out(find_sources(held_out).sources, found)
    return found


def _leave_out(held_out: list[Source], found: Found) -> None:
    paths = {os.path.realpath(source.name) for source in held_out}
    both = [source.name for source in found.sources if os.path.realpath(source.name) in paths]
    if not both:
        return
    if rest := [source for source in found.sources if os.path.realpath(source.name) not in paths]:
        found.sources = rest
        found.notes.insert(0, f"left out {len(both)} file(s) that are evaluated on ({first_few(both)})")
    else:
        found.notes.insert(0, "all of it is evaluated on too")


def _add(name: str, found: Found) -> None:
    if os.path.isdir(name):
        _add_folder(name, found)
    elif os.path.exists(name):
        found.sources.append(_file(name))
    elif _is_hub_name(name):
        if find_spec("datasets") is None:
            raise MaingradError(
                f"{name} does not exist here. To read it from the Hugging Face hub: pip install datasets"
            )
        found.sources.append(Source(name.removeprefix(_HUB_PREFIX), "hub"))
    elif "://" in name:
        raise MaingradError(f"{name} is an address: download the file, or name a hub data set as OWNER/NAME")
    elif re.search(r"[*?[]", name):
        matches = sorted(glob.glob(name, recursive=True))
        if not matches:
            raise MaingradError(f"no data file matches {name}")
        # `**` matches a folder and also the files in it.
        paths = set(map(Path, matches))
        for match in matches:
            if not paths.isdisjoint(Path(match).parents):
                continue
            if os.path.isdir(match):
                _add_folder(match, found)
            else:
                found.sources.append(_file(match))
    else:
        raise MaingradError(f"data file {name} does not exist")


def _is_hub_name(name: str) -> bool:
    if name.startswith(_HUB_PREFIX):
        return True
    local = suffix_of(name) in FORMATS.keys() | _UNREAD.keys() or os.path.isdir(name.partition("/")[0])
    return not local and _HUB_NAME.fullmatch(name) is not None


def _file(path: str) -> Source:
    if not os.path.isfile(path):
        os.stat(path)
        raise MaingradError(f"{path} is not a regular file: every rank must be able to read the data")
    if advice := _UNREAD.get(suffix_of(path)):
        raise MaingradError(f"{path}: {suffix_of(path)} files are not read. {advice}")
    return Source(path)


def _add_folder(folder: str, found: Found) -> None:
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
        # `~$` is the lock file of a sheet that is open.
        for name in sorted(name for name in files if not name.startswith((".", "~$"))):
            wanted = suffix_of(name) in FORMATS and not _ABOUT_THE_DATA.fullmatch(name)
            (data if wanted else others).append(os.path.join(root, name))
    listed = first_few([os.path.relpath(path, folder) for path in others])
    if not data:
        advice = f" Name others, such as {listed}, by a pattern" if others else ""
        raise MaingradError(f"the folder {folder} holds no data file ({' '.join(FORMATS)}).{advice}")
    if others:
        found.notes.append(f"{folder}: passed over {len(others)} file(s) ({listed})")
    found.sources += map(_file, data)
