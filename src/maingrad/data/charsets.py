"""Tells a file's encoding from its bytes, or says that it cannot."""

# ruff: noqa: RUF001

import codecs
import re

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
    (("\ufeff".encode("gb18030"),), "gb18030"),
)
_EAST_ASIAN = ("gb18030", "cp932", "cp949", "cp950", "euc_jp")
_OTHER_SCRIPTS = (*_EAST_ASIAN, "cp1251", "koi8_r", "cp1253", "cp1255", "cp1256")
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
            rf"[{_LETTER}][{_SIGNS}„•][{_LETTER}]|[a-z{_SMALL}][£¥§±µ½¼¾¿¡„]|[a-ln-z]³|[³¼¾©®±º][a-z]",
        ]
    )
)
# Letters that no Western language has together: Czech č ř ě, Hungarian ő, Polish ę ń, Croatian č ć.
_FOREIGN_PAIRS = ("èø", "ìø", "ìí", "èæ", "êñ", "êæ", "õö", "õü", "ãî")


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
    good = len(text) - len(text.encode("ascii", "ignore")) - bad
    # Legacy text forms a UTF-8 sequence only by chance, so this is UTF-8, perhaps with some damage.
    if good >= bad and (good or len(sample) >= 4096):
        return "utf-8"
    lines = b"\n".join(line for line in sample.splitlines() if not line.isascii())
    if _is_western(lines):
        return "cp1252"
    return _other_script(lines)


def _is_western(lines: bytes) -> bool:
    try:
        text = lines.decode("cp1252")
    except UnicodeDecodeError:
        return False
    letters = set(text.lower())
    # "Ã©" is UTF-8's "é": the file mixes two encodings.
    mixed = re.search(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]", lines)
    return not (mixed or _NOT_WESTERN.search(text) or any(letters.issuperset(p) for p in _FOREIGN_PAIRS))


def _other_script(lines: bytes) -> str | None:
    from charset_normalizer import from_bytes

    # The last line may end inside a character, and ASCII markup would drown the text.
    whole = lines.rpartition(b"\n")[0] or lines
    text = b" ".join(re.findall(rb"(?:[\x80-\xff][\x20-\x7e]{0,2})+", whole))[:20_000].rpartition(b" ")[0]
    if sum(byte > 127 for byte in text) < _ENOUGH_TO_JUDGE:
        return None
    matches = sorted(from_bytes(text, cp_isolation=list(_OTHER_SCRIPTS)), key=lambda match: -match.coherence)
    if not matches or matches[0].chaos > 0.1:
        return None
    runner_up = matches[1].coherence if len(matches) > 1 else 0
    return matches[0].encoding if matches[0].coherence > runner_up + 0.1 else None


def readings(line: bytes) -> str:
    """How the line's first word outside ASCII reads in the usual encodings, for the user to choose."""
    word = re.search(rb"[A-Za-z]{0,8}(?:[\x80-\xff]{2}|[\x80-\xff][\x40-\x7e]?){1,8}[A-Za-z]{0,8}", line)
    shown: dict[str, str] = {}
    for name in ("cp1252", "cp1250", "cp1251", "mac_roman", "cp850", "gb18030", "cp932", "cp949"):
        text = word[0].decode(name, "replace") if word else "\ufffd"
        if "\ufffd" not in text:
            shown.setdefault(text, name)
    return ", ".join(f"{name} reads {text!r}" for text, name in shown.items())
