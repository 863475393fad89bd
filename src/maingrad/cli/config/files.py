"""Reads a YAML or JSON config. Scalars stay text, and are later parsed as the flag of that name would be.

So `2e-5` is a number where one is wanted, and `007` or `no` stay as written where text is.
"""

import io
import json
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import yaml

from maingrad.data import jsons
from maingrad.data.decoding import detect_encoding
from maingrad.errors import MaingradError

_MAX_BYTES = 2**20
_MAX_VALUES = 10_000
# Text copied from a web page may have a no-break space after a key.
_PASTED_SPACE = re.compile(r"^( *[\w-]+:)\xa0+", re.MULTILINE)

Value = str | list["Value"] | dict[str, "Value"] | None


class ConfigValue(NamedTuple):
    """A key's value as it was written, and where. `file` is None for a flag."""

    text: Value
    file: str | None


def read_config(path: str, notes: list[str]) -> dict[str, Value]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise MaingradError(f"{path} is larger than 1 MiB, so it is no config. Data goes to --data")
        encoding, note = detect_encoding(io.BytesIO(raw))
        notes += [f"{path}: {note}"] if note else []
        config = _parse(raw.decode(encoding).lstrip("\ufeff"), path)
    except OSError as error:
        raise MaingradError(f"cannot read config {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise MaingradError(f"{path}, line {error.lineno}: not valid JSON ({jsons.cause(error)})") from None
    except yaml.YAMLError as error:
        where = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise MaingradError(f"{path}{where}: not valid YAML ({cause})") from None
    except (ValueError, RecursionError) as error:
        raise MaingradError(f"{path}: {jsons.cause(error)}") from None
    if not isinstance(config, dict):
        cause = "is empty" if config is None else "must hold keys with values, such as `learning_rate: 2e-5`"
        raise MaingradError(f"config {path} {cause}")
    return config


def mapping(pairs: Iterable[tuple[Any, Any]], path: str) -> dict[str, Value]:
    """A dict that refuses what json and PyYAML would silently drop: a key's earlier, different value."""
    result: dict[str, Value] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise MaingradError(f"{path} has a key that is not a name")
        text = json.dumps(value) if isinstance(value, bool) else value
        if result.setdefault(key, text) != text:
            raise MaingradError(f"{path} gives {key} twice, with different values")
    return result


def _parse(text: str, path: str) -> Any:
    if "\0" in text:
        raise ValueError("the file is binary or damaged. Save it as UTF-8")
    # YAML reads most JSON too, but not its tabs, and takes some broken JSON for something else.
    is_json = path.lower().endswith(".json") and text.strip()
    if is_json or text.lstrip().startswith("{"):
        as_text: dict[str, Any] = dict.fromkeys(("parse_int", "parse_float", "parse_constant"), str)
        try:
            config = json.loads(text, object_pairs_hook=lambda pairs: mapping(pairs, path), **as_text)
            return jsons.check(config)
        except json.JSONDecodeError:
            if is_json:
                raise
    return _TextLoader(_PASTED_SPACE.sub(r"\1 ", text), path).get_single_data()


class _TextLoader(yaml.BaseLoader):
    """BaseLoader leaves every scalar as text. This adds null, and bounds what aliases expand to."""

    def __init__(self, text: str, path: str) -> None:
        super().__init__(text)
        self._path, self._values, self._size = path, 0, 0

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # Each alias is constructed again, so that it counts in full.
        self.constructed_objects.clear()
        self._values, self._size = self._values + 1, self._size + len(node.value)
        if self._values > _MAX_VALUES or self._size > _MAX_BYTES:
            raise ValueError(f"it has more than {_MAX_VALUES:,} values or 1 MiB of text, so it is no config")
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() in ("", "~", "null"):
            return None
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        return mapping(self.construct_pairs(node, deep), self._path)
