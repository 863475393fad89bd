"""Reads a YAML or JSON config into text, which is then read as a flag's value is.

So `2e-5` is a number where one is wanted, and `007` or `no` stay as written where text is.
"""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import yaml

from maingrad.data import charsets, jsons
from maingrad.errors import MaingradError

_MAX_BYTES = 2**20
_MAX_DEPTH = 8
_MAX_VALUES = 10_000
# Text that is copied from a web page may have a no-break space after a key.
_PASTED_SPACE = re.compile(r"^( *[\w-]+:)\xa0+", re.MULTILINE)

Text = str | list["Text"] | dict[str, "Text"] | None


@dataclass(frozen=True)
class ConfigValue:
    """A key's value as it was written, and where. `file` is None for a flag."""

    text: Text
    file: str | None


def read_config(path: str) -> dict[str, Text]:
    text = _read_text(path)
    try:
        config = _ConfigReader(path).parse(text) if text.strip() else None
    except RecursionError:
        raise MaingradError(f"{path} is nested more than {_MAX_DEPTH} deep") from None
    if config is None:
        raise MaingradError(f"config {path} is empty")
    if not isinstance(config, dict):
        raise MaingradError(f"{path} must hold keys with values, such as `learning_rate: 2e-5`")
    return config


def _read_text(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise MaingradError(f"cannot read config {path}: {error.strerror}") from None
    if len(raw) > _MAX_BYTES:
        raise MaingradError(f"{path} is larger than 1 MiB, so it is no config. Data goes to --data")
    try:
        text = raw.decode(charsets.by_its_start(raw) or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise MaingradError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8") from None
    if "\0" in text:
        raise MaingradError(f"{path} is binary or damaged. Save the file as UTF-8")
    return text


class _ConfigReader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._values = 0

    def parse(self, text: str) -> Text:
        # YAML would read most JSON too, but not its tabs, and it takes a broken JSON file for something else.
        if self._path.lower().endswith(".json") or text.lstrip().startswith("{"):
            try:
                numbers: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), str)
                return self._json(json.loads(text, object_pairs_hook=self._mapping, **numbers), 0)
            except json.JSONDecodeError as error:
                if self._path.lower().endswith(".json"):
                    raise MaingradError(
                        f"{self._path}, line {error.lineno}: not valid JSON ({jsons.cause(error)})"
                    ) from None
        try:
            root = yaml.compose(_PASTED_SPACE.sub(r"\1 ", text), yaml.SafeLoader)
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            where = f", line {mark.line + 1}" if mark else ""
            cause = getattr(error, "problem", None) or str(error).splitlines()[0]
            raise MaingradError(f"{self._path}{where}: not valid YAML ({cause})") from None
        return None if root is None else self._yaml(root, 0)

    def _json(self, value: Any, depth: int) -> Text:
        self._count(depth)
        if isinstance(value, dict):
            return {key: self._json(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._json(item, depth + 1) for item in value]
        return json.dumps(value) if isinstance(value, bool) else value

    def _yaml(self, node: yaml.Node, depth: int) -> Text:
        self._count(depth)
        if isinstance(node, yaml.MappingNode):
            pairs = [(self._yaml(key, depth + 1), self._yaml(item, depth + 1)) for key, item in node.value]
            return self._mapping((str(key), item) for key, item in pairs)
        if isinstance(node, yaml.SequenceNode):
            return [self._yaml(item, depth + 1) for item in node.value]
        return None if node.tag.endswith(":null") else str(node.value)

    def _mapping(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if mapping.setdefault(key, value) != value:
                raise MaingradError(f"{self._path} gives {key} twice, with different values")
        return mapping

    def _count(self, depth: int) -> None:
        # A few YAML aliases can stand for a huge tree, or an endless one.
        self._values += 1
        if depth > _MAX_DEPTH:
            raise RecursionError
        if self._values > _MAX_VALUES:
            raise MaingradError(f"{self._path} has more than {_MAX_VALUES:,} values, so it is no config")
