"""Cuts a series into windows."""

from __future__ import annotations

import numpy as np

from tfl.graphio.data.tables.dates import is_date, parse_date, possible_orders
from tfl.graphio.data.tables.table import Table
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, announce
from tfl.graphio.syntax.data_source import Source


def windows_of(values: Array, source: Source, window: int) -> Array:
    """[windows, window], and then the columns if there are several. It is a view, so overlaps take no memory."""
    if values.ndim == 0:
        raise TflError(f"window needs a series, and {source} is a scalar", code="data")
    if len(values) - source.offset < window:
        raise TflError(f"{source} has {len(values)} elements, too few for a window of {window}", code="data")
    series = values.reshape(-1) if values.size == len(values) else values
    if series.dtype.kind == "T":
        help = "give it a tokenizer or a vocabulary, or make the placeholder an integer for classes"
        raise TflError(f"window needs numbers, and {source} gives strings", help=help, code="data")
    windows = np.lib.stride_tricks.sliding_window_view(series[source.offset :], window, axis=0)
    return np.moveaxis(windows, -1, 1)[:: source.stride or window]


def check_order(table: Table) -> None:
    """Warns if the first rows have dates that go back, as in exports that begin with the newest."""
    for column, cells in enumerate(zip(*table.sample, strict=True)):
        orders = possible_orders(cells) or [""] if is_date(cells[0]) else []
        readings = [list(filter(None, (parse_date(cell, order) for cell in cells))) for order in orders]
        if any(dates == sorted(dates) for dates in readings):
            return
        if readings:
            message = f"column {table.column_name(column)} of {table.grid.name} is not in order of time"
            announce(message, "windows follow the rows, so sort them with the oldest first")
            return
