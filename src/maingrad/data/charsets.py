"""Tells a file's encoding from its bytes, or says that it cannot."""

# ruff: noqa: RUF001

import codecs
import re
from collections import Counter

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
    (("\ufeff".encode("gb18030"),), "gb18030"),
)
# Kana and Hangul give their encodings away: the pattern, and the share of the characters that it must have.
_TELLING_SCRIPTS = (("cp932", "[ぁ-ヿ]", 0.3), ("euc_jp", "[ぁ-ヿ]", 0.3), ("euc_kr", "[가-힣]", 0.9))
_OTHER_SCRIPTS = ["gb18030", "cp950", "cp932", "cp949", "cp1251", "koi8_r", "cp1253", "cp1255", "cp1256"]
# The share of a text's characters outside ASCII that may be odd for its encoding.
_ODD = 0.03
_ENOUGH_TO_JUDGE = 100
_SMALL = "àáâãäåæçèéêëìíîïñòóôõöøùúûüœß"
_CAPITAL = _SMALL[:-1].upper()
_LETTER = f"a-zA-Z{_SMALL}{_CAPITAL}"
_PUNCTUATION = "\xa0‘’“”„–—…«»•·´"
_SIGNS = "€£¥¢§©®™°±²³µ½¼¾×÷¿¡ºª"
# What text in another code page shows when it is read as cp1252.
_NOT_WESTERN = re.compile(
    "|".join(
        [
            rf"[^\x00-\x7f{_LETTER}{_PUNCTUATION}{_SIGNS}]",
            rf"[^\x00-\x7f\xa0]{{4}}|(?<![a-zA-Z])[{_SMALL}{_CAPITAL}]{{2}}(?![a-zA-Z])",
            rf"[a-z{_SMALL}][{_CAPITAL}]|(?<![{_LETTER}])[ÒÓÔÕÐÑ](?![a-z])|[œŒ](?![uiedns])",
            rf"[{_LETTER}][{_SIGNS}„“”•][{_LETTER}]|[a-z{_SMALL}][£¥§±µ½¼¾¿¡„]|[a-ln-z]³|[³¼¾©®±º][a-z]",
        ]
    )
)
# Letters that no Western language has together: Czech č ř ě, Hungarian ő, Polish ę ń, Croatian č ć.
_FOREIGN_PAIRS = tuple(zip("èììèêêõõã", "øøíæñæöüî", strict=True))


def by_its_start(start: bytes) -> str | None:
    """The encoding that a byte-order mark tells, or the NUL bytes of UTF-16 without one."""
    for marks, name in _MARKS:
        if start.startswith(marks):
            return name
    even, odd = start[0:4096:2], start[1:4096:2]
    for high, low, name in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > max(len(high) // 5, 1) and low.count(0) <= high.count(0) // 20:
            return name
    return None


def by_its_text(sample: bytes) -> str | None:
    """The encoding of bytes that are not all ASCII. None if they could be read in several ways."""
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(sample)
    bad = text.count("\ufffd") - sample.count("\ufffd".encode())
    good = _outside_ascii(text) - bad
    # Legacy text forms a UTF-8 sequence only by chance, so this is UTF-8, perhaps with some damage.
    if good >= bad and (good or len(sample) >= 4096):
        return "utf-8"
    lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    if _is_western(lines):
        return "cp1252"
    return _other_script(lines)


def _outside_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _is_western(lines: bytes) -> bool:
    text = lines.decode("cp1252", "replace")
    allowed, letters = _ODD * _outside_ascii(text), Counter(text.lower())
    foreign = any(min(letters[one], letters[other]) > allowed for one, other in _FOREIGN_PAIRS)
    # These are UTF-8's accents and quotes: the file mixes two encodings.
    mixed = re.search(rb"\xc3[\xa0-\xbc]|\xe2\x80[\x90-\xa6]", lines)
    return not (foreign or mixed or len(_NOT_WESTERN.findall(text)) > allowed)


def _other_script(lines: bytes) -> str | None:
    from charset_normalizer import from_bytes

    # Without the ASCII, which would drown the text, and the last word, which may be cut.
    text = b" ".join(re.findall(rb"(?:[\x80-\xff][\x20-\x7e]{0,2})+", lines))[:20_000]
    text = text.rpartition(b" ")[0] or text[:-1]
    outside = sum(byte > 127 for byte in text)
    in_runs = sum(map(len, re.findall(rb"[\x80-\xff]{2,}", text)))
    # Accents among Latin letters stand alone.
    if outside < _ENOUGH_TO_JUDGE or in_runs < outside / 2:
        return None
    for name, script, share in _TELLING_SCRIPTS:
        decoded = text.decode(name, "replace")
        size = _outside_ascii(decoded)
        if decoded.count("\ufffd") <= _ODD * size and len(re.findall(script, decoded)) > share * size:
            # What Windows writes is a superset.
            return "cp949" if name == "euc_kr" else name
    matches = sorted(from_bytes(text, cp_isolation=_OTHER_SCRIPTS), key=lambda match: -match.coherence)
    if not matches or matches[0].chaos > 0.1:
        return None
    runner_up = matches[1].coherence if len(matches) > 1 else 0
    return matches[0].encoding if matches[0].coherence > runner_up + 0.1 else None


def first_word(sample: bytes, encoding: str) -> str:
    """How the first word outside ASCII reads, so that the user can tell whether the encoding is right."""
    pattern = rb"[A-Za-z]{0,8}(?:[\x80-\xff]{2}|[\x80-\xff][\x40-\x7e]?){1,8}[A-Za-z]{0,8}"
    word = re.search(pattern, sample)
    return word[0].decode(encoding, "replace") if word else ""


def readings(sample: bytes) -> str:
    shown: dict[str, str] = {}
    for name in ("cp1252", "cp1250", "cp1251", "mac_roman", "cp850", "gb18030", "cp932", "cp949"):
        if "\ufffd" not in (word := first_word(sample, name)):
            shown.setdefault(word, name)
    return ", ".join(f"{name} reads {word!r}" for word, name in shown.items())
