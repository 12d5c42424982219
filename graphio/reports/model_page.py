"""Writes how well a model does as one page of HTML, which needs no network and no script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.reports.confusion import Matrix, draw_confusion
from tfl.graphio.reports.curves import Points, draw_curves
from tfl.graphio.reports.residuals import draw_residuals
from tfl.graphio.reports.svg import svg_text as escaped

_MOST_DRAWN_CLASSES = 60
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #111827; background: white; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 2.2rem 0 0 } p { color: #4b5563; margin: .2rem 0 .8rem }
table { border-collapse: collapse } th, td { padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #e5e7eb }
th { text-align: right } td { text-align: right; font-variant-numeric: tabular-nums }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
.bar { height: .9rem; background: #2563eb } td:has(.bar) { width: 22rem } .drawing { overflow-x: auto }
"""


class Findings(NamedTuple):
    title: str
    about: str  # Which examples were measured.
    figures: Mapping[str, float]
    classes: Mapping[str, Mapping[str, float | None]]
    importance: tuple[str, Mapping[str, float]] | None
    matrices: Mapping[str, Matrix]
    residuals: tuple[Array, Array] | None  # The true numbers, and the predicted ones.
    curves: Mapping[str, Mapping[str, Points]]


def model_page(found: Findings) -> str:
    figures = _table(list(map(escaped, found.figures)), [[f"{value:.4g}" for value in found.figures.values()]])
    parts = [f"<h1>{escaped(found.title)}</h1><p>{escaped(found.about)}</p>{figures}"]
    if found.classes:
        about = "Precision is how often a choice of the class is right. Recall is how much of the class is found."
        rows = [
            [escaped(name), _percent(own["precision"]), _percent(own["recall"]), f"{own['examples']:,}"]
            for name, own in found.classes.items()
        ]
        parts.append(_section("Each class", about, _table(["class", "precision", "recall", "examples"], rows)))
    if matrices := {name: one for name, one in found.matrices.items() if len(one[1]) <= _MOST_DRAWN_CLASSES}:
        about = "A row for each true class, and a column for each predicted one."
        parts.append(_section("Confusions", about, draw_confusion(matrices)))
    if found.residuals:
        about = "A residual is the true value minus the predicted one."
        parts.append(_section("Residuals", about, draw_residuals(*found.residuals)))
    if found.importance:
        parts.append(_importance(*found.importance))
    if found.curves:
        parts.append(_section("Training", "The figures while the model was trained.", draw_curves(found.curves)))
    head = f'<meta charset="utf-8"><title>{escaped(found.title)}</title>'
    return f'<!doctype html>\n<html lang="en">{head}<style>{_STYLE}</style>\n' + "\n".join(parts) + "\n</html>\n"


def _importance(figure: str, costs: Mapping[str, float]) -> str:
    most = max((cost for cost in costs.values() if np.isfinite(cost) and cost > 0), default=1)
    rows = [
        [
            escaped(name),
            f"{cost:.3g}",
            f'<div class="bar" style="width: {np.nan_to_num(100 * cost / most).clip(0, 100):.1f}%"></div>',
        ]
        for name, cost in costs.items()
    ]
    about = f"How much worse {escaped(figure)} gets when a column is shuffled. Columns that are alike share that."
    return _section("Importance", about, _table(["column", "cost", ""], rows))


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _section(title: str, about: str, body: str) -> str:
    return f'<h2>{title}</h2><p>{about}</p><div class="drawing">{body}</div>'


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    lines = [
        "".join(f"<th>{cell}</th>" for cell in header),
        *("".join(f"<td>{cell}</td>" for cell in row) for row in rows),
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
