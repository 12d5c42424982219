"""Draws training curves as an SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tfl.graphio.reports.axes import HEIGHT, LEFT, RIGHT, WIDTH, Axes, ticks
from tfl.graphio.reports.svg import svg_page, svg_text

Points = Sequence[tuple[float, float]]
_COLOURS = {"training": "#2563eb", "validation": "#ea580c"}
_PALETTE = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#dc2626", "#0891b2", "#a16207", "#db2777", "#4b5563")
_LINE = 16
_MOST_POINTS = 300


def draw_curves(charts: Mapping[str, Mapping[str, Points]]) -> str:
    """One chart a quantity, each with lines of (step, value): `training` and `validation`, or one for each run."""
    names = list(dict.fromkeys(name for lines in charts.values() for name in lines))
    colours = {name: _COLOURS.get(name, _PALETTE[i % len(_PALETTE)]) for i, name in enumerate(names)}
    drawn = [chart for title, lines in charts.items() if (chart := _chart(title, lines, colours))]
    columns = max(1, min(2, len(drawn)))
    width, height = columns * WIDTH, max(1, math.ceil(len(drawn) / columns)) * HEIGHT
    body = [
        f'<g transform="translate({i % columns * WIDTH} {i // columns * HEIGHT})">{chart}</g>'
        for i, chart in enumerate(drawn)
    ]
    if any(name not in _COLOURS for name in names):  # Runs have long names, which go below the charts.
        for i, name in enumerate(names):
            body.append(
                f'<text x="{LEFT}" y="{height + _LINE * (i + 1)}" fill="{colours[name]}">— {svg_text(name)}</text>'
            )
        height += _LINE * (len(names) + 1)
    return svg_page(width, height, body)


def _smoothed(points: Points) -> Points:
    finite = [point for point in points if math.isfinite(point[1])]
    size = math.ceil(len(finite) / _MOST_POINTS) or 1
    groups = [finite[start : start + size] for start in range(0, len(finite), size)]
    return [(group[-1][0], sum(value / len(group) for _, value in group)) for group in groups]


def _chart(title: str, lines: Mapping[str, Points], colours: Mapping[str, str]) -> str:
    lines = {name: smoothed for name, points in lines.items() if (smoothed := _smoothed(points))}
    if not lines:
        return ""
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    axes = Axes(ticks(0, max(steps)), ticks(min(values), max(values)))
    x, y, parts = axes.x, axes.y, [axes.drawn(title, "step")]
    for i, (name, points) in enumerate(lines.items()):
        path, colour = " ".join(f"{x(step)},{y(value)}" for step, value in points), colours[name]
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{colour}"/>' for s, v in points if len(points) <= 30]
        if name in _COLOURS:
            parts.append(f'<text x="{WIDTH - RIGHT - 64 * i}" y="22" text-anchor="end" fill="{colour}">{name}</text>')
    return "".join(parts)
