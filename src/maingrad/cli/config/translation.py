"""Tracks a config's translation: each foreign key becomes a setting, is ignored, or is refused."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any

from maingrad.cli.config.files import ConfigValue, Value
from maingrad.cli.flags import read_value
from maingrad.errors import MaingradError, suggestion
from maingrad.options import is_list
from maingrad.train.arguments import RIVALS, TrainingArguments
from maingrad.train.foreign_keys import NOT_ON

# Priorities, lowest first: the other trainer's default, a file, a flag.
DEFAULT, FILE, FLAG = range(3)
_EXCLUDES = {a: b for pair in RIVALS for a, b in (pair, pair[::-1])}
# Other trainers' values for "not set", such as max_steps=-1.
_UNSET = [
    (option.name, word)
    for option in fields(TrainingArguments)
    for word, meaning in option.metadata.get("synonyms", {}).items()
    if meaning is None
]
_USUAL_LENGTH = 1024
OFF = "it is off"


def read_entry(key: str, entry: ConfigValue, hint: Any, synonyms: Collection[Any] = ()) -> Any:
    items = entry.text if is_list(hint) and isinstance(entry.text, list) else [entry.text]
    try:
        if not all(isinstance(item, str) for item in items):
            raise ValueError(f"must be {'a list of values' if is_list(hint) else 'one value'}")
        values = [read_value(str(item), hint, synonyms) for item in items]
    except ValueError as error:
        raise MaingradError(f"{place(key, entry)} {error}") from None
    return values if is_list(hint) else values[0]


def place(key: str, entry: ConfigValue) -> str:
    return f"--{key}" if entry.file is None else f"{entry.file}: {key}"


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(shown, value))
    if isinstance(value, dict):
        return " ".join(f"{name}={shown(one)}" for name, one in value.items())
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


class Settings:
    """maingrad's own options, each with the priority and the name of what set it."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.get = self.values.get
        self._origins: dict[str, tuple[int, str]] = {}

    def priority(self, name: str) -> int:
        return self._origins[name][0] if name in self.values else -1

    def put(self, name: str, value: Any, priority: int, source: str) -> bool:
        """Set an option, unless it, or one that excludes it, has a higher priority. Says whether it did."""
        other = _EXCLUDES.get(name, "")
        if (name, value) in _UNSET or (other, self.get(other)) in _UNSET:
            other = ""
        if max(self.priority(name), self.priority(other)) > priority:
            return False
        if self.priority(name) == priority != DEFAULT and self.get(name) != value:
            raise MaingradError(
                f"{self._origins[name][1]} sets {name} to {shown(self.get(name))}, but {source} sets it to "
                f"{shown(value)}. Give only one"
            )
        if self.priority(other) < priority:
            self.values.pop(other, None)
        self.values[name], self._origins[name] = value, (priority, source)
        return True


class Translation:
    """Rules `take` a key, then `set`, `ignore` or `refuse` it. `finish` refuses the keys that are left."""

    def __init__(self, entries: Mapping[str, ConfigValue], settings: Settings) -> None:
        self.settings = settings
        self._all = dict(entries)
        self._left = {key: entry for key, entry in entries.items() if entry.text is not None}
        self._translated: list[tuple[str, str]] = []
        self._ignored: dict[str, list[str]] = defaultdict(list)
        self._different: dict[str, list[str]] = defaultdict(list)
        self._refused: list[str] = []

    def has(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str, hint: Any) -> Any:
        return read_entry(key, self._left.pop(key), hint) if key in self._left else None

    def given(self, key: str) -> bool:
        return key in self._all and self._all[key].text is not None

    def peek(self, key: str) -> Value:
        return self._left[key].text if key in self._left else None

    def drop(self, key: str) -> None:
        del self._left[key]

    def words(self, key: str) -> list[str]:
        """Takes a list, or a text with commas or spaces between its items."""
        return re.findall(r"[^\s,]+", " ".join(self.take(key, Sequence[str]) or ()))

    def open(self, key: str, entry: ConfigValue | None = None) -> list[str]:
        """Replaces a section or a list, or adds this one, by its entries: `key.name` or `key.0`."""
        entry = entry or self._left.get(key)
        if entry is None or not isinstance(entry.text, dict | list):
            return []
        self._left.pop(key, None)
        pairs = entry.text.items() if isinstance(entry.text, dict) else enumerate(entry.text)
        inner = {f"{key}.{name}": entry._replace(text=text) for name, text in pairs if text is not None}
        self._all |= inner
        self._left |= inner
        return list(inner)

    def priority(self, key: str) -> int:
        return FLAG if self._all[key].file is None else FILE

    def set(self, key: str, **values: Any) -> None:
        source = place(key, self._all[key])
        taken = [
            f"{name}={shown(value)}"
            for name, value in values.items()
            if self.settings.put(name, value, self.priority(key), source)
        ]
        if taken:
            self._translated.append((f"{key}={shown(self._all[key].text)}", " ".join(taken)))
        else:
            self.ignore(key, "a flag overrides it")

    def add(self, key: str, name: str, items: list[str]) -> None:
        """Extends a list, whoever set it."""
        if items:
            self.settings.values[name] = [*self.settings.get(name, ()), *items]
            self._translated.append((key, f"{name}={shown(items)}"))

    def set_if(self, on: object, key: str, otherwise: str = OFF, /, **values: Any) -> None:
        if on:
            self.set(key, **values)
        else:
            self.ignore(key, otherwise)

    def rename(self, key: str, name: str, hint: Any) -> None:
        if (value := self.take(key, hint)) is not None:
            self.set(key, **{name: value})

    def default(self, whose: str, **values: Any) -> None:
        """Apply the other trainer's default to options that are not set."""
        for name, value in values.items():
            free = (
                self.settings.priority(name) < 0
                and self.settings.priority(_EXCLUDES.get(name, "")) != DEFAULT
            )
            if free and self.settings.put(name, value, DEFAULT, whose):
                self._translated.append((whose, f"{name}={shown(value)}"))

    def ignore(self, key: str, why: str) -> None:
        self._left.pop(key, None)
        self._ignored[why].append(key)

    def differs(self, key: str, how: str) -> None:
        """For a key whose run is the same in kind, but not in every detail."""
        self._left.pop(key, None)
        self._different[how].append(key)

    def discard(self, why: str, *names: str) -> None:
        """Drop a file's values for our own options, where the other trainer would not have read them."""
        for name in names:
            if self.settings.priority(name) == FILE:
                del self.settings.values[name]
                self.ignore(name, why)

    def refuse(self, key: str, why: str) -> None:
        self._left.pop(key, None)
        self._refused.append(f"{place(key, self._all[key])}={shown(self._all[key].text)}: {why}")

    def ignore_all(self, table: Mapping[str, str], section: str = "") -> None:
        """`table` maps a reason to the keys that it applies to."""
        for why, keys in table.items():
            for key in self.present(keys, section):
                self.ignore(key, why)

    def refuse_unless_off(self, table: Mapping[str, tuple[str, str]], section: str = "") -> None:
        """`table` maps an unsupported feature to the keys that ask for it, and their harmless values."""
        for why, (keys, harmless) in table.items():
            for key in self.present(keys, section):
                if self.is_one_of(key, harmless):
                    self.ignore(key, OFF if self.is_one_of(key, NOT_ON) else "that is what happens here")
                else:
                    self.refuse(key, why)

    def present(self, keys: str, section: str = "") -> list[str]:
        return [key for name in keys.split() if self.has(key := f"{section}.{name}" if section else name)]

    def is_one_of(self, key: str, values: str) -> bool:
        """An empty value is one of any."""
        text = self._left[key].text
        items = text if isinstance(text, list) else [text]
        return not text or all(isinstance(one, str) and _normalised(one) in values.split() for one in items)

    def loss_scale(self, scale: float) -> float:
        """Their scale multiplies a mean loss, and ours a sum: divide by the targets in a micro-batch."""
        length = self.settings.get("max_length") or _USUAL_LENGTH
        targets = max(1, length * (self.settings.get("per_device_train_batch_size") or 1))
        return float(2.0 ** math.floor(math.log2(scale) - math.log2(targets)))

    def finish(self, title: str, known: Collection[str]) -> list[str]:
        """The lines that tell the user what became of each key."""
        unknown = [
            f"{entry.file}: unknown key {key}{suggestion(key.lower(), known)}"
            for key, entry in self._all.items()
            if key in self._left
        ]
        if problems := unknown + self._refused:
            many = f"{len(problems)} settings cannot be used:\n  " * (len(problems) > 1)
            raise MaingradError(many + "\n  ".join(problems))
        lines = []
        if self._translated:
            width = min(48, max(len(source) for source, _ in self._translated))
            lines += [f"{title}, translated:"]
            lines += [f"  {source:<{width}}  ->  {result}" for source, result in self._translated]
        for heading, reasons in (("nothing needed", self._ignored), ("not the same here", self._different)):
            lines += [f"{title}, {heading}:"] * bool(reasons)
            lines += [f"  {', '.join(keys)}: {why}" for why, keys in reasons.items()]
        return lines


def _normalised(text: str) -> str:
    try:
        return f"{float(text):g}"
    except ValueError:
        return text.lower()
