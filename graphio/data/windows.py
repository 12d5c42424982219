"""Cuts a series into windows."""

from __future__ import annotations

import numpy as np

from tfl.graphio.data.tensors import Array
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source


def windows_of(values: Array, source: Source, window: int) -> Array:
    """[windows, window], and then the columns if there are several. It is a view, so overlaps take no memory."""
    if values.ndim == 0:
        raise TflError(f"window needs a series, and {source} is a scalar", code="data")
    if len(values) - source.offset < window:
        raise TflError(f"{source} has {len(values)} elements, too few for a window of {window}", code="data")
    series = values.reshape(-1) if values.size == len(values) else values
    windows = np.lib.stride_tricks.sliding_window_view(series[source.offset :], window, axis=0)
    return np.moveaxis(windows, -1, 1)[:: source.stride or window]
