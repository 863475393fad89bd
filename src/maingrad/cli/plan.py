"""List the layouts that fit a model on some number of devices, best first."""

import argparse
from collections.abc import Sequence

from maingrad.cli import config, launch
from maingrad.cli.flags import add_fields, count, from_flags, say
from maingrad.planner.hardware import Hardware
from maingrad.strategy import Strategy
from maingrad.train.arguments import ADAPTER_OPTIONS, TrainingArguments

_MODEL = (
    "model_name_or_path",
    "model_revision",
    "cache_dir",
    "config_overrides",
    "trust_remote_code",
    *ADAPTER_OPTIONS,
    "optim",
    "objective",
)
_STEP = ("max_length", "global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
_HELP = {
    "model_name_or_path": "a Hugging Face name or folder; only its config is read (default: a small Llama)",
    "global_batch_size": "samples in a step (default: 8 for each rank, and fewer above 4M tokens)",
    "per_device_train_batch_size": "samples in a micro-batch (default: searched)",
    "gradient_accumulation_steps": "sets the samples in a step, as under plain data parallel",
    "streaming": "as in train; it changes no estimate",
    "device": "what the ranks run on; it need not be here (default: cuda)",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--world_size", "--nproc", type=count, default=1, metavar="N", help="ranks in the job (default: 1)"
    )
    parser.add_argument("--top", type=count, default=10, metavar="N", help="layouts to list (default: 10)")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    config.add_flags(parser)
    # Like the other trainers' flags, it may be on a command line that is planned.
    parser.add_argument("--loss_type", nargs="*", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    add_fields(parser, "model and step", TrainingArguments, (*_MODEL, *_STEP, "streaming", "device"), _HELP)
    add_fields(parser, "hardware", Hardware)
    add_fields(parser, "precision and layout: what is given is kept, and the rest is searched", Strategy)


def run(flags: argparse.Namespace, argv: Sequence[str]) -> int:
    if not launch.is_first():
        return 0
    arguments, given = config.read_options(flags, (*_MODEL, *_STEP, "device"))
    from_flags(Hardware, flags)  # refuses a bad figure before torch is imported

    from maingrad.planner.command import plan
    from maingrad.planner.display import as_json, as_text

    found = plan(arguments, vars(flags) | given, flags.world_size, flags.top)
    say((as_json if flags.json else as_text)(found, arguments.model_name_or_path or "small Llama"))
    return 0
