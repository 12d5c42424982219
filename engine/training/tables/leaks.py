"""Finds a column that gives the target away."""

from __future__ import annotations

import numpy as np

from tfl.engine.program.dtypes import Array

_MOST_ROWS, _LEAST_ROWS = 20_000, 30
# What is left of the target's spread once the column is known, for classes and for a number.
_LEAST_LEFT = {True: 0.03, False: 0.003}


def gives_away(keys: Array, target: Array, are_classes: bool) -> bool:
    """Whether rows that are neighbours by the column nearly always agree on the target. A gap is a value too."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(target)))[:_MOST_ROWS]
    if len(rows) < _LEAST_ROWS:
        return False
    values = target[rows] if are_classes else np.searchsorted(np.sort(target[rows]), target[rows]).astype(np.float64)

    def spread(in_order: Array) -> float:
        return float(np.mean(np.diff(in_order) != 0 if are_classes else np.square(np.diff(in_order))))

    order = np.argsort(keys[rows], kind="stable")
    # Even the target itself changes between neighbours, wherever one class ends.
    unavoidable = spread(np.sort(values))
    return spread(values[order]) - unavoidable < _LEAST_LEFT[are_classes] * (spread(values) - unavoidable)
