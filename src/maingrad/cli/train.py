"""Train or fine-tune a causal language model."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import closing

from maingrad.cli import config, launch
from maingrad.cli.flags import add_fields, from_flags, say
from maingrad.data.options import DataOptions
from maingrad.data.sources import check_sources
from maingrad.errors import MaingradError, printable
from maingrad.strategy import Strategy
from maingrad.train import arguments as groups
from maingrad.train.arguments import TrainingArguments
from maingrad.train.objective_options import ObjectiveOptions
from maingrad.train.output import OutputFolder

_GROUPS = {
    "model": groups.ModelOptions,
    "data and steps": groups.BatchOptions,
    "objective": ObjectiveOptions,
    "output, logs and checkpoints": groups.RunOptions,
    "optimizer": groups.OptimizerOptions,
    "rate schedule": groups.ScheduleOptions,
    "evaluation": groups.EvaluationOptions,
    "precision and layout": Strategy,
    "reading the data": DataOptions,
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    launch.add_flags(parser)
    parser.add_argument(
        "--preview",
        nargs="?",
        type=int,
        const=3,
        metavar="N",
        help="show N samples (default: 3) with their trained tokens marked, and the counts; do not train",
    )
    parser.add_argument(
        "--layout",
        choices=["auto"],
        help="take the first choice of `maingrad plan` for this job; layout flags that are given are kept",
    )
    config.add_flags(parser)
    for title, options in _GROUPS.items():
        add_fields(parser, title, options)
    parser.epilog = (
        "Flags take dashes or underscores. A true|false flag alone means true; --no_FLAG, false. PaddleNLP's "
        "and Hugging Face's other flags, such as --bf16 and --sharding, are translated as in a config file."
    )


def run(flags: argparse.Namespace, argv: Sequence[str]) -> int:
    arguments, given = config.read_options(flags, notes_to=sys.stdout)
    # What is given may be only part of a layout.
    strategy = None if flags.layout else from_flags(Strategy, given)
    if not launch.is_rank():
        # The ranks check these too, but only after the seconds that it takes to import torch.
        check_sources([*arguments.data, *arguments.eval_sources()])
        if flags.preview is None:
            with closing(OutputFolder(arguments)) as output:
                output.reserve()
    if flags.preview is not None:
        return _preview(arguments, flags.preview) if launch.is_first() else 0

    def work() -> int:
        from maingrad.planner.command import choose_layout, if_out_of_memory, memory_advice
        from maingrad.train.trainer import Trainer

        job = (arguments, strategy) if strategy else choose_layout(arguments, given, say)
        with if_out_of_memory(lambda: memory_advice(*job, given if flags.layout else None)):
            Trainer(None, *job).train()
        return 0

    return launch.on_ranks(work, flags.nproc, argv)


def _preview(arguments: TrainingArguments, count: int) -> int:
    if count < 0:
        raise MaingradError(f"preview must be zero or a positive number, not {count}")
    from rich.console import Console
    from rich.text import Text

    from maingrad.data import preview
    from maingrad.train.datasets import DataPreparer
    from maingrad.train.model import pin_names
    from maingrad.train.model_setup import ModelSetup

    setup = ModelSetup(arguments := pin_names(arguments))
    sources = DataPreparer(arguments, setup.model, setup.load_tokenizer, progress=True).sources()
    console = Console(soft_wrap=True)
    with console.capture() as shown:
        for at, (name, samples) in enumerate(sources.items()):
            if len(sources) > 1:
                share = arguments.data_weights[at] / sum(arguments.data_weights)
                console.print(
                    Text("\n\n" * bool(at) + f"{printable(name)}: {share:.1%} of the samples\n", "bold")
                )
            console.print(preview(samples, setup.tokenizer, count), end="")
    say(shown.get(), styled=True)
    return 0
