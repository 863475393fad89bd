"""One self-contained HTML page about one or more runs. It imports no torch."""

from maingrad.train.report.page import render
from maingrad.train.report.runs import load_runs

__all__ = ["load_runs", "render"]
