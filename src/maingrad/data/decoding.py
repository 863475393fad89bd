"""Reads a file as text, whatever its compression, encoding and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import chardet

from maingrad.data.records import too_large
from maingrad.errors import MaingradError

BLOCK = 1 << 18
_SAMPLE = 1 << 16
_LONG_ASCII = re.compile(rb"([\t\n\r -~]{32})[\t\n\r -~]+([\t\n\r -~]{32})")


def _open_zstd(raw: BinaryIO) -> BinaryIO:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


# By the first bytes. pzstd starts a file with a skippable frame.
_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


class _Until(io.RawIOBase):
    def __init__(self, file: io.BufferedReader, stop: int) -> None:
        self._file, self._stop = file, stop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: self._stop - self._file.tell()])


def _whole_characters(head: bytes) -> bytes:
    """Half of a UTF-8 character would look like a code page's."""
    return re.sub(rb"[\xc0-\xff][\x80-\xbf]{0,2}\Z", b"", head) if len(head) == BLOCK else head


def detect_encoding(file: BinaryIO) -> tuple[str, str | None]:
    """The file's encoding and, unless that is UTF-8, a note that lets the user check it."""
    # The first accent may follow megabytes of ASCII, so chardet gets only the text around other bytes.
    sample = b""
    while len(sample) < _SAMPLE and (block := file.read(BLOCK) + file.readline(BLOCK)):
        if not block.isascii() or b"\0" in block:
            sample += _LONG_ASCII.sub(rb"\1\2", block)
    # shift_jis_2004 reads a backslash as a yen sign, which would break JSON's escapes. cp932 does not.
    found = chardet.detect(
        sample, prefer_superset=True, compat_names=False, exclude_encodings=["shift_jis_2004"]
    )
    encoding = found["encoding"] or "utf-8"
    # One stray byte makes chardet take UTF-8 for a code page, which would garble all the rest. Reading the
    # file as UTF-8 refuses that byte instead.
    accents = re.findall(r"[^\0-\x7f]", sample[:_SAMPLE].decode("utf-8", "replace"))
    if not encoding.startswith(("utf-16", "utf-32")) and 2 * accents.count("\ufffd") <= len(accents):
        encoding = "utf-8"
    if encoding.startswith("utf-8"):
        return encoding, None
    word = re.search(r"\w{0,12}[^\0-\x7f]\w{0,12}", sample[:_SAMPLE].decode(encoding, "ignore"))
    return encoding, f"read as {encoding}" + (f", as in {word[0]!r}" if word else "")


class TextFile:
    """`blocks` and `lines` each start at the top. LF, CRLF and CR end a line, and all become LF.

    A `streamed` file's encoding is detected from its start. If it is `divisible`, a `span` can be read.
    """

    def __init__(
        self,
        path: str,
        encoding: str | None,
        limit: int,
        notes: list[str],
        streamed: bool = False,
        span: tuple[int, int] | None = None,
    ) -> None:
        self._name, self._span, self.limit = path, span, limit
        self.path = f"{path} from byte {span[0]:,}" if span and span[0] else path
        self._encoding, self.divisible = "utf-8", True
        if span:
            return
        with self._unpacked() as file:
            head = file.read(BLOCK)
        with self._unpacked() as file:
            # A byte-order mark overrules the flag, which applies to all the files.
            if encoding is None or head.startswith(codecs.BOM_UTF8):
                encoding, note = detect_encoding(io.BytesIO(_whole_characters(head)) if streamed else file)
                notes += [f"{self.path}: {note} (--encoding names another)"] if note else []
            plain = file is self._raw and codecs.lookup(encoding).name.startswith("utf-8")
        self._encoding, self.divisible = encoding, plain and (b"\n" in head or b"\r" not in head)

    @contextmanager
    def _unpacked(self) -> Iterator[Any]:
        # Opened for each pass, because a zstd stream cannot rewind.
        with open(self._name, "rb") as raw:
            magic, self._raw = raw.peek(10), raw
            if self._span:
                raw.seek(self._span[0])
                yield io.BufferedReader(_Until(raw, self._span[1]), BLOCK)
                return
            yield next((read(raw) for start, read in _DECOMPRESSORS.items() if re.match(start, magic)), raw)

    def tell(self) -> int:
        """The bytes of the file that the pass under way has read."""
        return 0 if self._raw.closed else self._raw.tell()

    def blocks(self) -> Iterator[str]:
        return (block for _, block in self._read(finish_line=0))

    def lines(self) -> Iterator[str]:
        """A line of more than `limit` characters is refused before the rest of it is read."""
        for first, block in self._read(finish_line=self.limit + 1):
            for number, line in enumerate(io.StringIO(block), first):
                if len(line) > self.limit:
                    raise too_large(f"{self.path}, line {number}", self.limit)
                yield line

    def _read(self, finish_line: int) -> Iterator[tuple[int, str]]:
        """Blocks with their first line's number. Each runs on to its line's end, by up to `finish_line`."""
        with self._unpacked() as file, io.TextIOWrapper(file, self._encoding, "surrogateescape") as stream:
            line = 1
            while text := stream.read(BLOCK) + stream.readline(finish_line):
                self._check(text, line)
                yield line, text.lstrip("\ufeff") if line == 1 else text
                line += text.count("\n")

    def _check(self, text: str, line: int) -> None:
        at, cause = text.find("\0"), "a NUL byte, so the file is binary or damaged"
        try:
            # A byte that did not decode is a lone surrogate. This finds it much faster than a regex.
            text.partition("\0")[0].encode()
        except UnicodeEncodeError as error:
            at = error.start
            cause = f"byte 0x{ord(text[at]) & 0xFF:02x} is not valid {self._encoding}"
        if at >= 0:
            line += text.count("\n", 0, at)
            raise MaingradError(f"{self.path}, line {line}: {cause}. Save it as UTF-8, or set --encoding")
