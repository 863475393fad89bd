"""Expands the names that the user gave into files and hub datasets."""

import glob
import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tokenize import TokenError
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
    **dict.fromkeys((".npz", ".pt", ".pkl"), "Save it as JSONL or Parquet"),
    **dict.fromkeys((".bin", ".idx"), "A token file is NAME.bin with NAME.idx, or an array in a .npy file"),
}
_METADATA = re.compile(
    r"(readme|licen[sc]e|notice)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"
    # The sample orders that Megatron and PaddleNLP keep beside their token files.
    r"|.*[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy|[0-9a-f]{32}_index\.npy"
    r"|.*Dataset.*-description\.txt",
    re.I,
)
# The end of a token file's name, and of its index's.
_INDEXED = {".bin": ".idx", "_ids.npy": "_idx.npz"}
NPY_ERRORS = ValueError, SyntaxError, EOFError, TypeError, OverflowError, TokenError
"""What NumPy raises for a damaged header, which it parses as Python."""
# Text is notes if the token files beside it are this many times as large. Its own tokens would not be.
_NOTES = 10
_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?(#[\w.-]+)?(:[^/]+)?", re.ASCII)


class Source(NamedTuple):
    """`alone` is whether there is no other, so that it must not be empty.

    A stream may read a `span` of it: bytes in the `layout` "lines" or "text", row groups, or a hub's shards.
    """

    name: str
    kind: Literal["file", "hub", "builtin", "tokens"] = "file"
    alone: bool = True
    streamed: bool = False
    span: tuple[int, int] | None = None
    layout: str | None = None


def is_compressed(path: str) -> bool:
    return Path(path.lower()).suffix in _COMPRESSED


def token_file(name: str) -> str | None:
    """The token file that this is, or is the index, the loss mask or the prefix of."""
    if name.endswith(".lsm") and os.path.isfile(name):
        return token_file(name.removesuffix(".lsm") + ".idx")
    for ending, index in _INDEXED.items():
        prefix = name.removesuffix(ending).removesuffix(index)
        # Beside NAME.bin, a file or a folder called NAME is itself.
        meant = prefix != name or not os.path.exists(name)
        if meant and os.path.isfile(prefix + ending) and os.path.isfile(prefix + index):
            return prefix + ending
    return name if name.endswith(".npy") and os.path.isfile(name) else None


def suffix_of(path: str) -> str:
    """The suffix that gives the format: `.jsonl` for `A.JSONL.gz`."""
    file = Path(path.lower())
    return Path(file.stem).suffix if file.suffix in _COMPRESSED else file.suffix


def check_sources(sources: Names) -> None:
    """Refuse a name that matches no data, without reading any. Hub names are looked up later."""
    find_sources(sources)


def find_sources(names: Names, held_out: Names = ()) -> tuple[list[Source], list[str]]:
    """The sources, without those in `held_out` unless none would be left, and notes for the user."""
    given = [
        os.path.expanduser(name) for name in ([names] if isinstance(names, str | os.PathLike) else names)
    ]
    # A pattern that the shell has expanded names a token file, and also its index.
    owners = [(name, token_file(name) or name) for name in given]
    named = {os.path.realpath(name) for name, owner in owners if owner == name}
    given = [name for name, owner in owners if owner == name or os.path.realpath(owner) not in named]
    notes: list[str] = []
    try:
        sources = [source for name in given for source in _expand(name, notes)]
    except OSError as error:
        raise MaingradError(f"cannot read data file {error.filename}: {error.strerror}") from None
    times = Counter(paths := [os.path.realpath(source.name) for source in sources])
    pairs = zip(paths, sources, strict=True)
    if again := {path: source.name for path, source in pairs if times[path] > 1}.values():
        notes.insert(0, f"{len(again)} file(s) are named more than once, and read as often ({listed(again)})")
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
    if os.path.exists(name) or token_file(name):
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
    # A pattern may match a token file and also its index, or its loss mask.
    return list(dict.fromkeys(source for match in outermost for source in _local(match, notes)))


def is_hub_name(name: str) -> bool:
    if name.startswith(_HUB_PREFIX):
        return True
    local = suffix_of(name) in {*FORMATS, *_UNSUPPORTED, ".npy"} or os.path.isdir(name.partition("/")[0])
    return not local and _HUB_NAME.fullmatch(name) is not None


def _local(path: str, notes: list[str]) -> list[Source]:
    if os.path.isdir(path):
        return [source for file in _data_files(path, notes) for source in _local(file, notes)]
    if tokens := token_file(path):
        return [Source(tokens, "tokens")]
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise MaingradError(f"{path} is not a regular file: every rank must be able to read the data")
    if advice := _UNSUPPORTED.get(suffix_of(path)):
        raise MaingradError(f"{path}: {suffix_of(path)} files are not read. {advice}")
    return [Source(path)]


def _holds_no_ids(path: str) -> bool:
    """Whether it is a sound array of something else, such as embeddings."""
    import numpy as np  # here, so that --help starts at once

    try:
        array = np.lib.format.open_memmap(path, "r") if path.endswith(".npy") else None
    except NPY_ERRORS:
        return False
    return array is not None and array.dtype.kind not in "iu"


def _data_files(folder: str, notes: list[str]) -> list[str]:
    def refuse(error: OSError) -> None:
        raise error

    data: list[str] = []
    others: list[str] = []
    tokens: list[str] = []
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
            path, metadata = os.path.join(root, name), _METADATA.fullmatch(name)
            if metadata or not (own := token_file(path)) or _holds_no_ids(path):
                (data if suffix_of(name) in FORMATS and not metadata else others).append(path)
            elif own == path:
                tokens.append(path)
    # A folder with both holds a corpus and what was made of it, or tokens and some notes.
    if sum(map(os.path.getsize, tokens)) > _NOTES * sum(map(os.path.getsize, data)):
        data, tokens = tokens, data
        if halves := [path for path in others if path.endswith((".bin", ".idx"))]:
            raise MaingradError(f"{halves[0]} lacks its other half: a token file is NAME.bin with NAME.idx")
    others = sorted(tokens + others)
    some = listed([os.path.relpath(path, folder) for path in others])
    if not data:
        advice = f" Name others, such as {some}, by a pattern" if others else ""
        raise MaingradError(
            f"the folder {folder} holds no data file ({' '.join(FORMATS)} .bin .npy).{advice}"
        )
    if others:
        notes.append(f"{folder}: passed over {len(others)} file(s) ({some})")
    return data
