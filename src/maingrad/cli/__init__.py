"""The command line. Nothing here imports torch until a command runs, so that `--help` is quick."""

import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from maingrad.cli.flags import Parser
from maingrad.cli.launch import refuse
from maingrad.errors import MaingradError

__all__ = ["main"]

# Each is a module of this package with a docstring, `add_flags(parser)` and `run(flags, argv) -> status`.
_COMMANDS = [
    "train",
    "verify",
    "plan",
    "export",
    "report",
]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="maingrad", description="16-bit training with FP32 master weights and gradients.")
    parser.add_argument("--version", action="version", version=f"maingrad {version('maingrad')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {name: import_module(f"{__name__}.{name}") for name in _COMMANDS}
    for name, command in commands.items():
        about = (command.__doc__ or "").partition("\n")[0]
        command.add_flags(
            subparsers.add_parser(name, help=about, description=about, usage="%(prog)s [FLAG ...]")
        )
    try:
        flags = parser.parse_args(argv)
        status: int = commands[flags.command].run(flags, argv)
    except MaingradError as error:
        return refuse(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
