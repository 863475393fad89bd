"""The bookkeeping of a translation: every foreign key becomes a setting, needs nothing, or is refused."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from maingrad.cli.config.files import ConfigValue, Text
from maingrad.cli.flags import read_value, suggestion
from maingrad.errors import MaingradError
from maingrad.options import is_list
from maingrad.train.arguments import RIVALS, TrainingArguments

# A setting comes from another engine's default, a file or a flag. The later beats the earlier.
DEFAULT, FILE, FLAG = range(3)
_RIVALS = {a: b for pair in RIVALS for a, b in (pair, pair[::-1])}
# Other trainers' words for "not set", such as max_steps=-1.
_UNSET = [
    (option.name, word)
    for option in fields(TrainingArguments)
    for word, meaning in option.metadata.get("synonyms", {}).items()
    if meaning is None
]
_USUAL_LENGTH = 1024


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
    if isinstance(value, float):
        return f"{value:g}"
    return str(value).lower() if isinstance(value, bool) else str(value)


class Settings:
    """maingrad's own options, each with the strength and the name of what set it."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[Any, int, str]] = {}

    def get(self, name: str, default: Any = None) -> Any:
        return self._held[name][0] if name in self._held else default

    def strength(self, name: str) -> int:
        return self._held[name][1] if name in self._held else -1

    def values(self) -> dict[str, Any]:
        return {name: held[0] for name, held in self._held.items()}

    def remove(self, name: str) -> None:
        self._held.pop(name, None)

    def put(self, name: str, value: Any, strength: int, source: str) -> bool:
        """Set an option, unless something stronger has set it or its rival. Says whether it did."""
        rival = _RIVALS.get(name, "")
        if (name, value) in _UNSET or (rival, self.get(rival)) in _UNSET:
            rival = ""
        if max(self.strength(name), self.strength(rival)) > strength:
            return False
        if self.strength(name) == strength != DEFAULT and self.get(name) != value:
            raise MaingradError(
                f"{self._held[name][2]} sets {name} to {shown(self.get(name))}, but {source} sets it to "
                f"{shown(value)}. Give only one"
            )
        if self.strength(rival) < strength:
            self.remove(rival)
        self._held[name] = (value, strength, source)
        return True


class Translation:
    """Rules `take` keys from `entries`, and say what becomes of each. `finish` refuses what is left."""

    def __init__(self, entries: Mapping[str, ConfigValue], settings: Settings) -> None:
        self.settings = settings
        self._all = dict(entries)
        self._left = {key: entry for key, entry in entries.items() if entry.text is not None}
        self._translated: list[tuple[str, str]] = []
        self._needless: dict[str, list[str]] = defaultdict(list)
        self._refused: list[str] = []

    def has(self, key: str) -> bool:
        return key in self._left

    def peek(self, key: str) -> Text:
        return self._left[key].text if key in self._left else None

    def take(self, key: str, hint: Any) -> Any:
        """The key's value, or None. The caller must then `set`, `needless` or `refuse` the key."""
        return read_entry(key, self._left.pop(key), hint) if key in self._left else None

    def strength(self, key: str) -> int:
        return FLAG if self._all[key].file is None else FILE

    def set(self, key: str, **values: Any) -> None:
        source = place(key, self._all[key])
        taken = [
            f"{name}={shown(value)}"
            for name, value in values.items()
            if self.settings.put(name, value, self.strength(key), source)
        ]
        if taken:
            self._translated.append((f"{key}={shown(self._all[key].text)}", " ".join(taken)))
        else:
            self.needless(key, "a flag overrides it")

    def rename(self, key: str, name: str, hint: Any) -> None:
        if (value := self.take(key, hint)) is not None:
            self.set(key, **{name: value})

    def default(self, whose: str, **values: Any) -> None:
        """What the other engine does when nothing says otherwise."""
        for name, value in values.items():
            if self.settings.strength(name) < 0 and self.settings.put(name, value, DEFAULT, whose):
                self._translated.append((whose, f"{name}={shown(value)}"))

    def needless(self, key: str, why: str) -> None:
        self._left.pop(key, None)
        self._needless[why].append(key)

    def withdraw(self, name: str, why: str) -> None:
        """Drop an option under our own name that the other engine would not have looked at."""
        if self.settings.strength(name) == FILE:
            self.settings.remove(name)
            self.needless(name, why)

    def refuse(self, key: str, why: str) -> None:
        self._left.pop(key, None)
        self._refused.append(f"{place(key, self._all[key])}={shown(self._all[key].text)}: {why}")

    def pass_over(self, table: Mapping[str, str]) -> None:
        """`table` gives, for each reason, the keys that need nothing."""
        for why, keys in table.items():
            for key in filter(self.has, keys.split()):
                self.needless(key, why)

    def refuse_unless_off(self, table: Mapping[str, tuple[str, str]]) -> None:
        """`table` gives, for each thing that we lack, the keys that ask for it and their harmless values."""
        for why, (keys, harmless) in table.items():
            for key in filter(self.has, keys.split()):
                text = self.peek(key)
                if not text or (isinstance(text, str) and _plain(text) in harmless.split()):
                    self.needless(key, "it is off")
                else:
                    self.refuse(key, why)

    def loss_scale(self, scale: float) -> float:
        """Their scale multiplies a mean loss, and ours a sum: divide by the targets in a micro-batch."""
        length = self.settings.get("max_length") or _USUAL_LENGTH
        targets = max(1, length * (self.settings.get("per_device_train_batch_size") or 1))
        return float(2.0 ** math.floor(math.log2(scale) - math.log2(targets)))

    def finish(self, title: str, known: Collection[str]) -> str:
        """What became of the keys, for the user to read."""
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
        if self._needless:
            lines += [f"{title}, nothing needed:"]
            lines += [f"  {', '.join(keys)}: {why}" for why, keys in self._needless.items()]
        return "".join(line + "\n" for line in lines)


def _plain(text: str) -> str:
    try:
        return f"{float(text):g}"
    except ValueError:
        return text.lower()
