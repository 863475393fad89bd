"""Lays the page out. Whatever came from a run goes through `escape`."""

import base64
import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from html import escape
from importlib.resources import files
from statistics import median

from maingrad.train.report.charts import Line, colour, line_chart, number
from maingrad.train.report.runs import Run


def render(runs: Sequence[Run]) -> str:
    title = escape("Training report: " + ", ".join(run.name for run in runs))
    style, script = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("style.css", "script.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title><style>{style}</style></head><body>
<h1>Training report</h1>
<section>{_overview(runs)}</section>
<div class="charts">{"".join(_charts(runs))}</div>
{_phases(runs)}
{_settings(runs)}
<div id="tip" class="hidden"></div><script>{script}</script></body></html>
"""


def _table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML."""
    lines = ["".join(f"<th>{cell}</th>" for cell in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _name(index: int, run: Run) -> str:
    return f'<span class="{colour(index)}">{escape(run.name)}</span>'


def _keys(runs: Sequence[Run], prefix: str) -> list[str]:
    keys = (key for run in runs for record in run.records for key in record if key.startswith(prefix))
    return list(dict.fromkeys(keys))


def _overview(runs: Sequence[Run]) -> str:
    columns: dict[str, tuple[str, Callable[[list[float]], float]]] = {
        "Steps": ("step", max),
        "Tokens": ("num_tokens", max),
        "First loss": ("loss", lambda values: values[0]),
        "Last loss": ("loss", lambda values: values[-1]),
        "Lowest eval loss": ("eval_loss", min),
        "Last expert imbalance": ("expert_imbalance", lambda values: values[-1]),
        "Median tokens/s": ("tokens_per_second", median),
        "Median MFU, %": ("mfu", lambda values: 100 * median(values)),
        "Peak memory, GiB": ("peak_memory_gib", max),
        "Skipped steps": ("skipped", sum),
    }
    columns = {title: how for title, how in columns.items() if any(run.values(how[0]) for run in runs)}
    rows = [
        [
            f'<label class="{colour(index)}"><input type="checkbox" checked> {escape(run.name)}</label>',
            *(number(of(values)) if (values := run.values(key)) else "" for key, of in columns.values()),
        ]
        for index, run in enumerate(runs)
    ]
    return _table(["Run", *columns], rows)


def _charts(runs: Sequence[Run]) -> Iterable[str]:
    def lines(key: str, suffix: str = "") -> list[Line]:
        dotted = key.startswith("eval_")
        every = (Line(index, run.name + suffix, run.series(key), dotted) for index, run in enumerate(runs))
        return [line for line in every if line.points]

    evaluated = lines("eval_loss", " (evaluation)")
    yield line_chart("Loss" + " (dashed: evaluation)" * bool(evaluated), lines("loss") + evaluated)
    yield line_chart("Gradient norm, before clipping", lines("grad_norm"), log=True)
    yield line_chart("Reward margin, chosen over rejected", lines("rewards/margins"))
    yield line_chart("Share of pairs whose chosen answer has the higher reward", lines("rewards/accuracies"))
    yield line_chart("Balancing loss, before its weight", lines("aux_loss"))
    yield line_chart("Busiest expert's load over the mean, worst layer", lines("expert_imbalance"))
    yield line_chart("Learning rate", lines("learning_rate"), from_zero=True)
    yield line_chart("Loss scale", lines("loss_scale"), log=True)
    yield line_chart("Throughput, tokens a second", lines("tokens_per_second"), from_zero=True)
    yield line_chart("Model FLOPs utilisation", lines("mfu"), from_zero=True)
    yield line_chart("Peak memory of a rank, GiB", lines("peak_memory_gib"), from_zero=True)
    for key in _keys(runs, "eval_"):
        if key != "eval_loss" and not key.endswith("_count"):
            yield line_chart(
                "Evaluation: " + key.removeprefix("eval_"), lines(key), log=key.endswith("perplexity")
            )


def _phases(runs: Sequence[Run]) -> str:
    if not (phases := _keys(runs, "time_")):
        return ""
    means = [[_per_step(run, phase) for phase in phases] for run in runs]
    longest = max(map(sum, means)) or 1
    rows = []
    for index, (run, seconds) in enumerate(zip(runs, means, strict=True)):
        bar = "".join(
            f'<span class="{colour(at)}" style="width:{100 * part / longest:.2f}%"></span>'
            for at, part in enumerate(seconds)
        )
        rows.append(
            [_name(index, run), f'<div class="bar">{bar}</div>', *(number(1000 * s) for s in seconds)]
        )
    head = [
        f'<span class="{colour(at)}">&#9632;</span>&nbsp;{escape(phase.removeprefix("time_"))}'
        for at, phase in enumerate(phases)
    ]
    return (
        f"<section><h2>Time per phase, milliseconds a step</h2>{_table(['Run', '', *head], rows)}</section>"
    )


def _per_step(run: Run, key: str) -> float:
    """A record holds the mean of the steps since the one before, and lacks a phase that took no time."""
    steps = [record["step"] for record in run.records]
    weights = [max(1, step - before) for step, before in zip(steps, [0, *steps], strict=False)]
    seconds = (max(0.0, record.get(key, 0.0)) for record in run.records)
    return sum(part * weight for part, weight in zip(seconds, weights, strict=True)) / sum(weights)


def _settings(runs: Sequence[Run]) -> str:
    def table(tables: list[dict[str, object]], only_differing: bool = False) -> str:
        rows = []
        for key in dict.fromkeys(key for table in tables for key in table):
            cells = [_text(table.get(key, "")) for table in tables]
            if not only_differing or len(set(cells)) > 1:
                rows.append(map(escape, [key, *cells]))
        return _table(["", *(_name(index, run) for index, run in enumerate(runs))], rows) if rows else ""

    options = [run.options for run in runs]
    parts = {"Set-up": table([run.summary for run in runs]), "Options that differ": table(options, True)}
    html = "".join(f"<section><h2>{title}</h2>{part}</section>" for title, part in parts.items() if part)
    if every := table(options):
        html += f"<section><details><summary>All options</summary>{every}</details></section>"
    return html


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
