"""Fills a column's gaps with what the training rows say."""

from __future__ import annotations

import numpy as np

from tfl.graphio.data.examples import Need
from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source


def filled(values: Array, source: Source, need: Need, key: str, name: str) -> Array:
    """`values` has NaN for each gap. The fill is learnt even if it has none, since a later table may."""
    if (entry := f"fill {key}") not in source.learnt:
        if not need.learns and not np.isnan(values).any():
            return values
        need.require_learning(f"fill for the gaps in {name}")
        taught = values[need.training_rows(len(values))]
        if not len(taught := taught[np.isfinite(taught)]):
            raise TflError(f"{name} has no value from which to learn a fill", help="leave it out", code="data")
        if key in need.classes:
            source.learnt[entry] = str(np.bincount(taught.astype(np.int64)).argmax())
        else:
            source.learnt[entry] = repr(float(np.median(taught) if source.fill == "median" else taught.mean()))
    is_gap = np.isnan(values)
    if source.fill == "previous":  # Only gaps before the first value are left.
        values = values[np.maximum.accumulate(np.where(is_gap, 0, np.arange(len(values))))]
        is_gap = np.isnan(values)
    with parsing(f"the model's fill for {name}"):
        return np.where(is_gap, float(source.learnt[entry]), values) if is_gap.any() else values
