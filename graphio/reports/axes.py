"""The frame of a chart."""

from __future__ import annotations

import math
from typing import NamedTuple

from tfl.graphio.reports.svg import svg_text

WIDTH, HEIGHT, LEFT, RIGHT, _TOP, _BOTTOM = 480, 280, 64, 20, 36, 40


def ticks(least: float, most: float) -> list[float]:
    """Round numbers that span the range."""
    span = most - least if most - least > 1e-9 * abs(most) else abs(most) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= 6)
    first = math.floor(least / step)
    return [i * step for i in range(first, max(math.ceil(most / step), first + 1) + 1)]


class Axes(NamedTuple):
    across: list[float]  # The ticks.
    up: list[float]

    def x(self, value: float) -> str:
        return f"{LEFT + (value - self.across[0]) / (self.across[-1] - self.across[0]) * (WIDTH - LEFT - RIGHT):.1f}"

    def y(self, value: float) -> str:
        return f"{HEIGHT - _BOTTOM - (value - self.up[0]) / (self.up[-1] - self.up[0]) * (HEIGHT - _TOP - _BOTTOM):.1f}"

    def drawn(self, title: str, label: str) -> str:
        """`label` says what runs across."""
        parts = [f'<text x="{LEFT}" y="22" font-size="14" font-weight="bold">{svg_text(title)}</text>']
        for tick in self.up:
            parts.append(f'<path d="M{LEFT} {self.y(tick)}H{WIDTH - RIGHT}" stroke="#e5e7eb"/>')
            parts.append(f'<text x="{LEFT - 6}" y="{self.y(tick)}" dy="4" text-anchor="end">{tick:.6g}</text>')
        for tick in self.across:
            parts.append(f'<text x="{self.x(tick)}" y="{HEIGHT - _BOTTOM + 16}" text-anchor="middle">{tick:.8g}</text>')
        return "".join(parts) + f'<text x="{WIDTH - RIGHT}" y="{HEIGHT - 8}" text-anchor="end">{label}</text>'
