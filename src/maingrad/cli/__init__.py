"""The command line. Nothing here imports torch until a command runs, so that `--help` is quick."""

import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from maingrad.cli import export, plan, report, train, verify
from maingrad.cli.flags import Parser
from maingrad.cli.launch import refuse
from maingrad.errors import MaingradError

__all__ = ["main"]

# Each has a docstring, `add_flags(parser)` and `run(flags, argv) -> status`.
_COMMANDS = {"train": train, "verify": verify, "plan": plan, "export": export, "report": report}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="maingrad", description="16-bit training with FP32 master weights and gradients.")
    parser.add_argument("--version", action="version", version=f"maingrad {version('maingrad')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        about = command.__doc__
        command.add_flags(
            subparsers.add_parser(name, help=about, description=about, usage="%(prog)s [FLAG ...]")
        )
    try:
        flags = parser.parse_args(argv)
        status: int = _COMMANDS[flags.command].run(flags, argv)
    except MaingradError as error:
        return refuse(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
