"""Draws training curves as an SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from tfl.graphio.reports.svg import svg_page, svg_text

Points = Sequence[tuple[float, float]]
_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 480, 280, 64, 36, 20, 40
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
    width, height = columns * _WIDTH, max(1, math.ceil(len(drawn) / columns)) * _HEIGHT
    body = [
        f'<g transform="translate({i % columns * _WIDTH} {i // columns * _HEIGHT})">{chart}</g>'
        for i, chart in enumerate(drawn)
    ]
    if any(name not in _COLOURS for name in names):  # Runs have long names, which go below the charts.
        for i, name in enumerate(names):
            body.append(
                f'<text x="{_LEFT}" y="{height + _LINE * (i + 1)}" fill="{colours[name]}">— {svg_text(name)}</text>'
            )
        height += _LINE * (len(names) + 1)
    return svg_page(width, height, body)


def _smoothed(points: Points) -> Points:
    finite = [point for point in points if math.isfinite(point[1])]
    size = math.ceil(len(finite) / _MOST_POINTS) or 1
    groups = [finite[start : start + size] for start in range(0, len(finite), size)]
    return [(group[-1][0], sum(value / len(group) for _, value in group)) for group in groups]


def _ticks(least: float, most: float) -> list[float]:
    """Round numbers that span the range."""
    span = most - least if most - least > 1e-9 * abs(most) else abs(most) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= 6)
    first = math.floor(least / step)
    return [i * step for i in range(first, max(math.ceil(most / step), first + 1) + 1)]


def _chart(title: str, lines: Mapping[str, Points], colours: Mapping[str, str]) -> str:
    lines = {name: smoothed for name, points in lines.items() if (smoothed := _smoothed(points))}
    if not lines:
        return ""
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    across, up = _ticks(0, max(steps)), _ticks(min(values), max(values))

    def x(step: float) -> str:
        return f"{_LEFT + step / across[-1] * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_HEIGHT - _BOTTOM - (value - up[0]) / (up[-1] - up[0]) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    parts = [f'<text x="{_LEFT}" y="22" font-size="14" font-weight="bold">{svg_text(title)}</text>']
    for tick in up:
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.6g}</text>')
    parts += [
        f'<text x="{x(tick)}" y="{_HEIGHT - _BOTTOM + 16}" text-anchor="middle">{tick:.8g}</text>' for tick in across
    ]
    parts.append(f'<text x="{_WIDTH - _RIGHT}" y="{_HEIGHT - 8}" text-anchor="end">step</text>')
    for i, (name, points) in enumerate(lines.items()):
        path, colour = " ".join(f"{x(step)},{y(value)}" for step, value in points), colours[name]
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5" fill="{colour}"/>' for s, v in points if len(points) <= 30]
        if name in _COLOURS:
            parts.append(f'<text x="{_WIDTH - _RIGHT - 64 * i}" y="22" text-anchor="end" fill="{colour}">{name}</text>')
    return "".join(parts)
