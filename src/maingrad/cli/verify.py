"""Run a few steps on a layout, and compare them with plain PyTorch."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields

from maingrad.cli import config, launch
from maingrad.cli.flags import add_fields, count, from_flags, say
from maingrad.data.options import DataOptions
from maingrad.data.sources import check_sources
from maingrad.strategy import Strategy
from maingrad.train.arguments import ModelOptions, OptimizerOptions, TrainingArguments
from maingrad.train.objective_options import ObjectiveOptions

_STEP = """data data_weights streaming shuffle_buffer max_length per_device_train_batch_size
    gradient_accumulation_steps global_batch_size seed"""
_GROUPS = {
    "model": {option.name for option in fields(ModelOptions)} - {"merge_lora"},
    "data and steps": {*_STEP.split(), "device", "timeout"},
    "objective": {option.name for option in fields(ObjectiveOptions)},
    "optimizer": {option.name for option in fields(OptimizerOptions)}
    | {"max_grad_norm", "router_aux_loss_coef"},
    "reading the data": {option.name for option in fields(DataOptions)},
}
_HELP = {
    "data": "files, folders, globs or hub data sets (default: random tokens)",
    "max_length": "tokens in a sample (default: up to 64 random tokens; with --data, as in train)",
    "per_device_train_batch_size": "samples in a micro-batch (default: 2)",
    "gradient_accumulation_steps": "micro-batches per replica and step (default: about max(2, pp))",
    "learning_rate": "the constant rate (default: 1e-4)",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    launch.add_flags(parser)
    parser.add_argument(
        "--steps", "--max_steps", type=count, metavar="N", help="steps to compare (default: 3)"
    )
    parser.add_argument("--layers", type=count, metavar="N", help="keep only the model's first N layers")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    config.add_flags(parser)
    add_fields(parser, "precision and layout", Strategy)
    for title, names in _GROUPS.items():
        add_fields(parser, title, TrainingArguments, names, _HELP)
    parser.epilog = (
        "The exit status is 0 if every check passes, 1 if one fails, and 2 after a mistake. Of a config "
        "file, only the options listed here are used."
    )


def run(flags: argparse.Namespace, argv: Sequence[str]) -> int:
    arguments, given = config.read_options(flags, set().union(*_GROUPS.values()))
    strategy = from_flags(Strategy, given)
    if not launch.is_rank():
        check_sources(arguments.data)

    def work() -> int:
        from maingrad.verification.command import verify_arguments

        report = verify_arguments(arguments, strategy, flags.steps, flags.layers)
        # Only rank 0 prints and fails: had another failed first, the launcher would stop it too early.
        if launch.is_rank() and os.environ["RANK"] != "0":
            return 0
        say(report.to_json() if flags.json else str(report))
        return 0 if report.passed else 1

    return launch.on_ranks(work, flags.nproc, argv)
