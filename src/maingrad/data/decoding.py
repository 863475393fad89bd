"""Streams a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from maingrad.data import charsets
from maingrad.errors import MaingradError

_BLOCK = 1 << 18
_UNPACKERS: tuple[tuple[bytes, Callable[[Any], Any]], ...] = (
    (rb"\x1f\x8b", gzip.open),
    (rb"BZh[1-9]1AY&SY", bz2.open),
    (rb"\xfd7zXZ\x00", lzma.open),
)


class TextFile:
    """One pass over a file. Only LF, CRLF and CR end a line, and all three become LF."""

    def __init__(self, path: str, encoding: str | None, notes: list[str]) -> None:
        self.path = path
        self.bytes_read = 0
        self._encoding = encoding
        self._notes = notes
        self._line = 1

    def blocks(self) -> Iterator[str]:
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        first = True
        for decoded in chain(self._decoded(), [None]):
            text = newlines.decode(decoded or "", final=decoded is None)
            if first:
                text, first = text.lstrip("\ufeff"), not text
            if (at := text.find("\0")) >= 0:
                raise self._error(text[:at], "a NUL byte, so the file is binary or damaged. Save it as UTF-8")
            self._line += text.count("\n")
            if text:
                yield text

    def _decoded(self) -> Iterator[str]:
        blocks = self._bytes()
        start = next(blocks, b"")
        blocks = chain([start], blocks)
        encoding = self._encoding or charsets.by_its_start(start)
        if self._encoding and start.startswith(codecs.BOM_UTF8):
            # The mark is certain, and one flag serves all the files.
            encoding = "utf-8"
        if encoding is None:
            # ASCII reads alike in all that remain, so the choice waits for the first byte outside it.
            for block in blocks:
                if not block.isascii():
                    sample = block + next(blocks, b"")
                    encoding, blocks = self._choose(sample), chain([sample], blocks)
                    break
                yield block.decode("ascii")
        decoder = codecs.getincrementaldecoder(encoding or "ascii")()
        for block in chain(blocks, [b""]):
            try:
                yield decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                before = error.object[: error.start].decode(error.encoding, "ignore")
                name = "UTF-8" if encoding == "utf-8" else f"valid {encoding}"
                raise self._error(
                    before,
                    f"byte 0x{error.object[error.start]:02x} is not {name}. Mend it, save the file as UTF-8, "
                    "or name its encoding with --encoding",
                ) from None
            except UnicodeError as error:
                raise self._error("", f"not valid {encoding} ({error})") from None

    def _choose(self, sample: bytes) -> str:
        encoding = "utf-8" if b"\0" in sample else charsets.by_its_text(sample)
        if encoding is None:
            at = len(sample) - len(sample.lstrip(bytes(range(128))))
            raise self._error(
                sample[:at].decode("ascii"),
                f"the file is not UTF-8, and its encoding is ambiguous ({charsets.readings(sample)}). "
                "Name it with --encoding, or save the file as UTF-8",
            )
        if encoding != "utf-8":
            word = charsets.first_word(sample, encoding)
            self._notes.append(f"{self.path}: read as {encoding}, as in {word!r} (--encoding names another)")
        return encoding

    def _bytes(self) -> Iterator[bytes]:
        try:
            with open(self.path, "rb") as raw:
                start = raw.peek(10)
                file = next((unpack(raw) for magic, unpack in _UNPACKERS if re.match(magic, start)), raw)
                while block := file.read(_BLOCK):
                    self.bytes_read = raw.tell()
                    yield block
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if cause := getattr(error, "strerror", None):
                raise MaingradError(f"cannot read data file {self.path}: {cause}") from None
            raise MaingradError(
                f"{self.path}: the compressed file is damaged or cut short ({error})"
            ) from None

    def _error(self, before: str, cause: str) -> MaingradError:
        line = self._line + len(re.findall(r"\r\n?|\n", before))
        return MaingradError(f"{self.path}, line {line}: {cause}")


def too_large(place: str, limit: int, hint: str = "") -> MaingradError:
    return MaingradError(
        f"{place}: the record is larger than {limit >> 20} MB{hint}. Split it, or raise --max_record_mb"
    )


def lines_of(blocks: Iterable[str], path: str, limit: int) -> Iterator[str]:
    """Each line with its LF. One of over `limit` characters is refused before the rest of it is read."""
    parts: list[str] = []
    number, size = 1, 0
    for block in blocks:
        *ended, rest = block.split("\n")
        if size + len(ended[0] if ended else rest) > limit:
            raise too_large(f"{path}, line {number}", limit)
        if ended:
            ended[0], parts, size = "".join(parts) + ended[0], [], 0
            number += len(ended)
            yield from (line + "\n" for line in ended)
        parts.append(rest)
        size += len(rest)
    if size:
        yield "".join(parts)
