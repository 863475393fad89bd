"""Train or fine-tune a causal language model."""

import argparse
from collections.abc import Sequence

from maingrad.cli import launch
from maingrad.cli.flags import add_fields, from_flags
from maingrad.data.readers import check_file
from maingrad.strategy import Strategy
from maingrad.train.arguments import TrainingArguments
from maingrad.train.output import check_output_dir


def add_flags(parser: argparse.ArgumentParser) -> None:
    launch.add_flags(parser)
    add_fields(parser, "training", TrainingArguments)
    add_fields(parser, "precision and layout", Strategy)
    parser.epilog = "Flags take dashes or underscores. A true|false flag alone means true; --no_FLAG, false."


def run(flags: argparse.Namespace, argv: Sequence[str]) -> int:
    arguments = from_flags(TrainingArguments, flags)
    strategy = from_flags(Strategy, flags)
    if not launch.is_rank():
        # The ranks check these too, but only after the seconds that it takes to import torch.
        for path in arguments.data:
            check_file(path)
        check_output_dir(arguments.output_dir)

    def work() -> int:
        from maingrad.train.run import train

        train(arguments, strategy)
        return 0

    return launch.on_ranks(work, flags.nproc, argv)
