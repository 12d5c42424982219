"""Draws a model's predicted numbers beside the true ones, as an SVG."""

from __future__ import annotations

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.reports.axes import HEIGHT, WIDTH, Axes, ticks
from tfl.graphio.reports.svg import svg_page

_MOST_DOTS = 2000


def draw_residuals(true: Array, predicted: Array) -> str:
    shown = np.flatnonzero(np.isfinite(true) & np.isfinite(predicted))
    shown = np.random.default_rng(0).permutation(shown)[:_MOST_DOTS]
    if not len(shown):
        return ""
    true, predicted = true[shown].astype(np.float64), predicted[shown].astype(np.float64)
    both, residuals = ticks(min(true.min(), predicted.min()), max(true.max(), predicted.max())), true - predicted
    across, reach = ticks(predicted.min(), predicted.max()), np.abs(residuals).max()
    charts = [
        _chart("true", Axes(both, both), predicted, true, (both[0], both[-1])),
        _chart("residual", Axes(across, ticks(-reach, reach)), predicted, residuals, (0, 0)),
    ]
    return svg_page(
        2 * WIDTH, HEIGHT, [f'<g transform="translate({i * WIDTH} 0)">{x}</g>' for i, x in enumerate(charts)]
    )


def _chart(title: str, axes: Axes, across: Array, up: Array, ideal: tuple[float, float]) -> str:
    """`ideal` is where a perfect model's line meets the two sides."""
    dots = "".join(f"M{axes.x(x)} {axes.y(y)}h0" for x, y in zip(across.tolist(), up.tolist(), strict=True))
    line = f"M{axes.x(axes.across[0])} {axes.y(ideal[0])}L{axes.x(axes.across[-1])} {axes.y(ideal[1])}"
    style = 'stroke="#2563eb" stroke-width="4" stroke-linecap="round" stroke-opacity="0.5"'
    return f'{axes.drawn(title, "predicted")}<path d="{dots}" {style}/><path d="{line}" stroke="#ea580c"/>'
