"""Reads the user's files as documents. It is the one place that knows of encodings and file formats."""

import codecs
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from maingrad.errors import MaingradError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_SURROGATE = re.compile("[\ud800-\udfff]")
# Read as plain text, these would train on their markup.
_UNREAD = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".pdf", ".docx", ".gz", ".zip", ".zst")


def read_documents(paths: Sequence[str]) -> Iterator[str]:
    """Each document that is not blank. With no paths, the language reference that Python ships."""
    if not paths:
        from pydoc_data.topics import topics

        # Several topics repeat each other.
        yield from dict.fromkeys(topics[name] for name in sorted(topics))
    for path in paths:
        check_file(path)
        empty = True
        for document in _READERS.get(Path(path).suffix.lower(), _read_text)(path):
            if document.strip():
                empty = False
                yield document
        if empty:
            raise MaingradError(f"data file {path} is empty: it holds no text to train on")


def check_file(path: str) -> None:
    """Refuse what is not a file of a format that we read, without reading it."""
    file = Path(path)
    try:
        if not file.exists():
            raise MaingradError(f"data file {path} does not exist")
        if not file.is_file():
            raise MaingradError(f"{path} is not a regular file: name the text or JSONL files themselves")
    except OSError as error:
        raise MaingradError(f"cannot read data file {path}: {error.strerror}") from None
    if file.suffix.lower() in _UNREAD:
        raise MaingradError(
            f'{path}: {file.suffix} files are not read. Give plain text, or JSONL with a "text" field'
        )


def _lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line with its place. Only LF, CRLF and CR end a line, and all three become LF."""
    try:
        with open(path, "rb") as raw:
            start = raw.read(4)
        encoding = next((name for marks, name in _MARKS if start.startswith(marks)), "utf-8-sig")
        # A strict decoder fails on a whole buffer; escaping bad bytes keeps their line number.
        with open(path, encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                place = f"{path}, line {number}"
                if "\0" in line:
                    raise MaingradError(
                        f"{place}: a NUL byte, so the file is binary, or UTF-16 without a byte-order mark. "
                        "Save it as UTF-8"
                    )
                if bad := _SURROGATE.search(line):
                    raise MaingradError(
                        f"{place}: byte 0x{ord(bad[0]) & 0xFF:02x} is not UTF-8. Save the file as UTF-8"
                    )
                yield place, line
    except UnicodeDecodeError as error:
        raise MaingradError(f"{path} is not valid {encoding}: {error.reason}. Save it as UTF-8") from None
    except OSError as error:
        raise MaingradError(f"cannot read data file {path}: {error.strerror}") from None


def _read_text(path: str) -> Iterator[str]:
    yield "".join(line for _, line in _lines(path))


def _read_jsonl(path: str) -> Iterator[str]:
    for place, line in _lines(path):
        # Files joined with `cat` keep each part's byte-order mark.
        if line := line.lstrip("\ufeff").rstrip():
            yield _text_of(_parse(line, place), place)


def _parse(line: str, place: str) -> object:
    try:
        return json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if line.lstrip().startswith("["):
            cause = "the start of an array over several lines"
    except RecursionError:
        cause = "nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise MaingradError(f'{place}: not valid JSON ({cause}). Each line must be one {{"text": ...}} object')


def _text_of(record: object, place: str) -> str:
    if not isinstance(record, dict):
        raise MaingradError(f'{place}: expected an object with a "text" field, not {_brief(record)}')
    if "text" not in record:
        raise MaingradError(f'{place}: no "text" field; its fields are {_brief(list(record))}')
    text = record["text"]
    if not isinstance(text, str):
        raise MaingradError(f'{place}: "text" must be a string, not {_brief(text)}')
    if bad := _SURROGATE.search(text):
        raise MaingradError(f'{place}: "text" holds \\u{ord(bad[0]):04x}, half of a surrogate pair')
    return text


def _brief(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."


_READERS: dict[str, Callable[[str], Iterator[str]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_jsonl,
}
