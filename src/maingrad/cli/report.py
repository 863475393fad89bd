"""Write one self-contained HTML page about one or more runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from maingrad.cli.flags import say
from maingrad.errors import MaingradError, cannot

_MARK = "<title>Training report: "


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s DIR [DIR ...] [--output FILE]"
    parser.add_argument("folders", nargs="+", metavar="DIR", help="a run's output_dir; several are overlaid")
    parser.add_argument(
        "--output", "-o", metavar="FILE", help="the page (default: report.html in the first DIR)"
    )


def run(flags: argparse.Namespace, argv: Sequence[str]) -> int:
    from maingrad.train.report import load_runs, render

    page, first = render(load_runs(flags.folders)), Path(flags.folders[0]).expanduser()
    path = Path(flags.output or (first.parent if first.is_file() else first) / "report.html").expanduser()
    with cannot(f"write {path}", ". Name another file with --output"):
        if path.is_file() and path.stat().st_size:
            with path.open(encoding="utf-8", errors="replace") as file:
                if _MARK not in file.read(1000):
                    raise MaingradError(f"{path} exists, and is no report. Name another file with --output")
        # A folder's name may hold bytes that are no text.
        path.write_text(page, encoding="utf-8", errors="backslashreplace")
    say(str(path))
    return 0
