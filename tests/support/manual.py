"""Reads the manual's Markdown: its fenced blocks, and the commands in them."""

import re
import shlex
from typing import NamedTuple

from paths import ROOT

GUIDE = sorted((ROOT / "docs" / "guide").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

_FENCED = re.compile(r"(?:as `(?P<file>[^`]+)`:\n\n)?^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S)


class Block(NamedTuple):
    language: str
    text: str
    file: str | None
    """The name that the sentence before the block says to save it as."""


def blocks(markdown):
    return [Block(**found.groupdict()) for found in _FENCED.finditer(markdown)]


def prose(markdown):
    return _FENCED.sub("", markdown)


def commands(script):
    """Each command of a shell script, as its words and its line, which may end in a comment."""
    lines = script.replace("\\\n", " ").splitlines()
    return [(words, line) for line in lines if (words := shlex.split(line, comments=True))]
