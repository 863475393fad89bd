"""Draws charts as SVG."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

Point = tuple[float, float]

_WIDTH, _HEIGHT = 560, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 544, 12, 226
_COLUMNS = 400


@dataclass(frozen=True)
class Line:
    run: int
    label: str
    points: Sequence[Point]
    dotted: bool = False


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def colour(index: int) -> str:
    return f"c{index % 8}"


def line_chart(title: str, lines: Sequence[Line], *, log: bool = False, from_zero: bool = False) -> str:
    """Nothing if there is nothing to draw. A value that was not finite breaks its line, and gets a mark."""
    values = [y for line in lines for _, y in line.points if math.isfinite(y)]
    if not values:
        return ""
    log = log and min(values) > 0
    scaled: Callable[[float], float] = math.log2 if log else float
    steps = [x for line in lines for x, _ in line.points]
    first, last = min(0, min(steps)), max(1, max(steps))
    low = min(0, min(values)) if from_zero else scaled(min(values))
    levels = _ticks(low, scaled(max(values)), whole=log)

    def across(x: float) -> float:
        return round(_LEFT + (x - first) / (last - first) * (_RIGHT - _LEFT), 1)

    def down(level: float) -> float:
        return round(_BOTTOM - (level - levels[0]) / (levels[-1] - levels[0]) * (_BOTTOM - _TOP), 1)

    parts = []
    for level in levels:
        y = down(level)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y + 4}" class="y">{number(2**level if log else level)}</text>'
        )
    for step in _ticks(first, last, whole=True):
        if first <= step <= last:
            parts.append(f'<text x="{across(step)}" y="{_BOTTOM + 16}" class="x">{number(step)}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 2}" class="x">step</text>')

    hover = []
    for line in lines:
        points, shapes = _thinned(line.points), []
        for finite, group in groupby(points, key=lambda point: math.isfinite(point[1])):
            at = [f"{across(x)} {down(scaled(y)) if finite else _TOP}" for x, y in group]
            if not finite:
                shapes.append(
                    f'<path class="gap" d="{"".join(f"M{one}m-3 -3l6 6m0 -6l-6 6" for one in at)}"/>'
                )
                continue
            shapes.append(f'<path class="line{" dotted" * line.dotted}" d="M{"L".join(at)}"/>')
            if len(at) == 1 or (line.dotted and len(points) <= 50):
                shapes.append(f'<path class="dots" d="{"".join(f"M{one}h0" for one in at)}"/>')
        parts.append(f'<g class="{colour(line.run)}" data-run="{line.run}">{"".join(shapes)}</g>')
        shown = [(across(x), number(x), number(y) if math.isfinite(y) else "not finite") for x, y in points]
        hover.append({"run": line.run, "label": line.label, "points": shown})
    return (
        f'<figure><h2>{escape(title)}</h2><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f"aria-label=\"{escape(title)}\" data-lines='{_attribute(hover)}'>{''.join(parts)}</svg></figure>"
    )


def _attribute(value: object) -> str:
    """For single quotes, which spare JSON's many double ones from being escaped."""
    return escape(json.dumps(value, separators=(",", ":")), quote=False).replace("'", "&#x27;")


def _ticks(low: float, high: float, *, whole: bool) -> list[float]:
    """At least two round numbers, which enclose the range."""
    if high - low <= max(1e-9 * abs(high), 1e-30):
        margin = 1.0 if whole or abs(high) < 1e-30 else abs(high) / 10
        low, high = low - margin, high + margin
    rough = max((high - low) / 5, float(whole))
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Of a long run, each column's lowest and highest point and its first gap, so that no spike is lost."""
    if len(points) <= 2 * _COLUMNS:
        return points
    size, kept = math.ceil(len(points) / _COLUMNS), {points[0][0], points[-1][0]}
    for start in range(0, len(points), size):
        column = points[start : start + size]
        if finite := [point for point in column if math.isfinite(point[1])]:
            kept |= {extreme(finite, key=lambda point: point[1])[0] for extreme in (min, max)}
        kept.update([x for x, y in column if not math.isfinite(y)][:1])
    return [point for point in points if point[0] in kept]
