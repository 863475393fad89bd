"""Changes fields of a model's config, as if its file had been edited."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from maingrad.errors import MaingradError

# run_clm.py joins its pairs with commas.
_BETWEEN_PAIRS = re.compile(r",\s*(?=[A-Za-z_][\w.]*=)")
_PYTHONS = {"True": True, "False": False, "None": None}


def with_overrides(config: Any, overrides: Sequence[str]) -> Any:
    """Each is ``name=value``, with dots for nested fields. What is derived from a field follows it."""
    file = Path(config.name_or_path, "config.json")
    settings = type(config).get_config_dict(file.parent)[0] if config.name_or_path else config.to_diff_dict()
    for pair in (pair for override in overrides for pair in _BETWEEN_PAIRS.split(override)):
        name, _, text = pair.partition("=")
        *parents, key = name.strip().split(".")
        # Of a multimodal model, a plain name means the language model's field.
        if not parents and not hasattr(config, key) and hasattr(config, "text_config"):
            parents = ["text_config"]
        owner, table = config, settings
        for parent in parents:
            inner = _field(owner, parent, name)
            table[parent] = table.get(parent) or (dict(inner) if isinstance(inner, dict) else {})
            owner, table = inner, table[parent]
        if not isinstance(owner, dict):
            _field(owner, key, name)
        table[getattr(owner, "attribute_map", {}).get(key, key)] = _value(text.strip())
    changed = type(config).from_dict(settings)
    changed.name_or_path = config.name_or_path
    return changed


def _field(owner: Any, key: str, name: str) -> Any:
    fields = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    if key not in fields and not hasattr(owner, key):
        hint = "".join(f" Did you mean {near}?" for near in get_close_matches(key, list(fields), 1))
        raise MaingradError(f"config_overrides: the model's config has no {name}.{hint}")
    return fields[key] if key in fields else getattr(owner, key)


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return _PYTHONS.get(text, text)
