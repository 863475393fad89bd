"""Resolves `maingrad train`'s flags and config files, without running them."""

import pytest
from paths import SHARED

from maingrad import Strategy
from maingrad.cli import config, train
from maingrad.cli.flags import Parser, from_flags
from maingrad.train.arguments import TrainingArguments

PARSER = Parser()
train.add_flags(PARSER)


def resolve(*words):
    resolved = config.resolve(PARSER.parse_args(list(map(str, words))), [TrainingArguments, Strategy])
    return (
        from_flags(TrainingArguments, resolved.values),
        from_flags(Strategy, resolved.values),
        resolved.notes,
    )


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs {name}")
    return SHARED / name
