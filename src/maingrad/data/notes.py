"""Counts what the chat template rewrites or leaves out, with the first case of each kind."""

from collections.abc import Callable, Iterable
from typing import Any

from maingrad.data.records import brief

# Called with what happened, and perhaps the text that it happened to.
Note = Callable[..., None]
# What happened, how often, and where first. It is stored as JSON.
Findings = dict[str, Any]


def add_finding(findings: Findings, place: str, what: str, text: str = "") -> None:
    if what not in findings:
        findings[what] = [0, f"{place}: {brief(text)}" if text else place]
    findings[what][0] += 1


def merged(parts: Iterable[Findings]) -> Findings:
    findings: Findings = {}
    for part in parts:
        for what, (count, first) in part.items():
            findings.setdefault(what, [0, first])[0] += count
    return findings


def described(findings: Findings) -> list[str]:
    return [f"{what} ({count:,} time(s), first in {first})" for what, (count, first) in findings.items()]
