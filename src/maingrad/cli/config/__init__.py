"""`--config` and `--deepspeed`: maingrad's or another trainer's config files, overridden by the flags."""

import argparse
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, TextIO, get_type_hints

from maingrad.cli import launch
from maingrad.cli.config import deepspeed, dialects, trainers
from maingrad.cli.config.files import ConfigValue, mapping, read_config
from maingrad.cli.config.translation import FILE, FLAG, Settings, Translation, place, read_entry
from maingrad.cli.flags import from_flags, say
from maingrad.errors import MaingradError
from maingrad.strategy import Strategy
from maingrad.train import foreign_keys
from maingrad.train.arguments import TrainingArguments

__all__ = ["Resolved", "add_flags", "read_options", "resolve"]

_DEEPSPEED_ONLY = {"zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size"}


@dataclass(frozen=True)
class Resolved:
    values: dict[str, Any]
    """The options that were set, by field name."""
    notes: str
    """How another trainer's keys were translated; empty if there were none."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("config files", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--config",
        metavar="FILE",
        help="YAML or JSON with any of these flags as keys, or another trainer's file; flags override it",
    )
    group.add_argument(
        "--dialect",
        choices=dialects.NAMED,
        help="the trainer whose defaults fill in what is not given (default: by the file's keys)",
    )
    group.add_argument("--deepspeed", metavar="FILE", help='a DeepSpeed JSON, "auto" included')
    for key in sorted(foreign_keys.KEYS):
        group.add_argument(f"--{key}", nargs="*", help=argparse.SUPPRESS)


def read_options(
    flags: argparse.Namespace, only: Collection[str] | None = None, *, notes_to: TextIO | None = None
) -> tuple[TrainingArguments, dict[str, Any]]:
    """The command's arguments, limited to `only` if that is given, and every option that was set.

    The first rank prints the translation notes, to `notes_to` or else to standard error.
    """
    resolved = resolve(flags, [TrainingArguments, Strategy])
    if resolved.notes and launch.is_first():
        say(resolved.notes, notes_to or sys.stderr)
    used = {name: value for name, value in resolved.values.items() if only is None or name in only}
    return from_flags(TrainingArguments, used), resolved.values


def resolve(flags: argparse.Namespace, options: Sequence[type[Any]]) -> Resolved:
    """Values for the fields of the dataclasses `options`, from the flags and the files that they name."""
    own = {
        name: (option, hints[option.name])
        for group, hints in zip(options, map(get_type_hints, options), strict=True)
        for option in fields(group)
        for name in (option.name, *option.metadata.get("aliases", ()))
    }
    given, settings = vars(flags), Settings()
    for name in given.keys() & own.keys():
        settings.put(name, given[name], FLAG, f"--{name}")

    file = given.get("config")
    notes: list[str] = []
    config = {} if file is None else _read(file, notes)
    inline = config.pop("deepspeed", None)
    dialect = dialects.NAMED[given["dialect"]] if "dialect" in given else dialects.detect(config.keys())
    ours = own.keys() - {*dialect.homonyms.split(), *["optim", "loss_type"] * dialect.foreign}
    foreign = {key: ConfigValue(text, file) for key, text in config.items() if key not in ours}
    for key in sorted(given.keys() & foreign_keys.KEYS):
        foreign[key] = ConfigValue(" ".join(given[key]) if given[key] else "true", None)
    keys = Translation(foreign, settings)

    for key, text in config.items():
        if key not in ours or text is None or own[key][0].name in given:
            continue
        (option, hint), entry = own[key], ConfigValue(text, file)
        if dialect.foreign and (key, text) == ("num_cycles", "0.5"):
            keys.ignore(key, "half a cosine is the usual decay")
        elif key == "gradient_accumulation_steps" and "global_batch_size" in given:
            keys.ignore(key, "it follows from --global_batch_size")
        else:
            value = read_entry(key, entry, hint, option.metadata.get("synonyms", ()))
            settings.put(option.name, value, FILE, place(key, entry))
    trainers.translate(keys, dialect)
    title = os.path.basename(file) if file else "flags"
    title += f" ({dialect.title})" * dialect.named
    notes += keys.finish(title, [*own, *foreign_keys.KEYS, "deepspeed"])

    source = given.get("deepspeed", inline)
    if isinstance(source, str):
        notes += deepspeed.translate(read_config(source, notes), source, settings)
    elif isinstance(source, dict):
        notes += deepspeed.translate(source, f"{file} (deepspeed)", settings)
    elif source is not None:
        raise MaingradError(f"{file}: deepspeed must be a file's name, or its contents")
    return Resolved(settings.values, "".join(note + "\n" for note in notes))


def _read(file: str, notes: list[str]) -> dict[str, Any]:
    pairs = read_config(file, notes).items()
    config = mapping(((key.strip().removeprefix("--").replace("-", "_"), text) for key, text in pairs), file)
    if config.keys() & _DEEPSPEED_ONLY:
        raise MaingradError(f"{file} is a DeepSpeed config: give it as --deepspeed {file}")
    return config
