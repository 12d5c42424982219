"""Draws confusion matrices as an SVG."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tfl.graphio.reports.svg import svg_page, svg_text

Matrix = tuple[Sequence[Sequence[int]], Sequence[str]]  # The counts, and the classes' names.
_CELL, _MARGIN, _TITLE = 44, 24, 36
_CHARACTER = 7  # About how wide one is.
_LONGEST_NAME = 30
_DARK = 0.55  # From this share on, a cell needs white text.


def draw_confusion(matrices: Mapping[str, Matrix]) -> str:
    """One below the other. A cell's shade is its share of its row, so that a rare class shows as well as any."""
    body, width, height = [], 0, 0
    for title, (counts, names) in matrices.items():
        names = [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in names]
        edge = 2 * _MARGIN + _CHARACTER * max(map(len, names))
        body.append(f'<g transform="translate(0 {height})">{_matrix(title, counts, names, edge)}</g>')
        side = edge + _CELL * len(names) + _MARGIN
        width, height = max(width, side, 2 * _MARGIN + 9 * len(title)), height + _TITLE + side
    return svg_page(width, height, body)


def _matrix(title: str, counts: Sequence[Sequence[int]], names: Sequence[str], edge: int) -> str:
    top, half = _TITLE + edge, _CELL * len(names) // 2
    parts = [
        f'<text x="{_MARGIN}" y="24" font-size="14" font-weight="bold">{svg_text(title)}</text>',
        f'<text x="{edge + half}" y="{_TITLE + 16}" text-anchor="middle" font-weight="bold">predicted</text>',
        f'<text transform="translate({_MARGIN} {top + half}) rotate(-90)" text-anchor="middle" font-weight="bold">'
        "true</text>",
        f'<rect x="{edge}" y="{top}" width="{2 * half}" height="{2 * half}" fill="none" stroke="#d1d5db"/>',
    ]
    for row, (name, cells) in enumerate(zip(map(svg_text, names), counts, strict=True)):
        y, middle, total = top + row * _CELL, _CELL // 2, sum(cells)
        parts.append(f'<text x="{edge - 6}" y="{y + middle}" dy="4" text-anchor="end">{name}</text>')
        parts.append(
            f'<text transform="translate({edge + row * _CELL + middle + 4} {top - 6}) rotate(-90)">{name}</text>'
        )
        for column, count in ((column, count) for column, count in enumerate(cells) if count):
            x, share = edge + column * _CELL, count / max(total, 1)
            parts.append(
                f'<rect x="{x}" y="{y}" width="{_CELL}" height="{_CELL}" fill="#1d4ed8" fill-opacity="{share:.3f}"/>'
                f'<text x="{x + middle}" y="{y + middle}" dy="4" text-anchor="middle" '
                f'fill="{"white" if share > _DARK else "black"}">{count}</text>'
            )
    return "".join(parts)
