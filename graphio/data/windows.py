"""Cuts a series into windows."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tfl.graphio.data.tables.cells import clean, is_missing
from tfl.graphio.data.tables.dates import is_date, parse_date, possible_orders
from tfl.graphio.data.tables.table import Table
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError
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
    """Refuses dates that go back, as in exports that begin with the newest. One column in order is enough."""
    firsts = (next((cell for cell in cells if not is_missing(cell)), "") for cells in zip(*table.sample, strict=True))
    dated = [column for column, cell in enumerate(firsts) if is_date(cell)]
    backward = [_first_step_back(table, column) for column in dated] if table.source.tidy is not False else []
    if backward and all(backward):
        place = table.place(backward[0])
        message = f"{table.described(dated[0])} is not in order of time: row {place.line} goes back"
        help = "sort the rows with the oldest first; if their order is right, say tidy: false in the source"
        raise TflError(message, place, help, "data")


def _first_step_back(table: Table, column: int) -> int:
    """The row, or 0 if the dates are in order under some reading."""
    distinct, codes = table.texts([column])
    cells, rows = list(map(clean, distinct)), []
    for order in possible_orders(cells) or [""]:
        # A clock that is put back in autumn repeats an hour, so only whole days count.
        days = np.array([date.toordinal() if (date := parse_date(cell, order)) else 0 for cell in cells])[codes[:, 0]]
        rows.append(int(np.argmax((days > 0) & (days < np.maximum.accumulate(days)))))
    return min(rows)


def with_one_stride(sources: Mapping[str, Source]) -> dict[str, Source]:
    """Windows from one file belong together, so they share the stride that one gives, or else the longest's length."""
    found = dict(sources)
    for name, source in sources.items():
        others = [other for other in sources.values() if other.window and is_same_series(source, other)]
        strides = {other.stride for other in others if other.stride}
        if source.window and len(strides) > 1:
            message = f"the windows of {source} have different strides, so they would not belong together"
            raise TflError(message, source.location, "give them one stride", "data")
        if source.window and (strides or len({other.window for other in others}) > 1):
            found[name] = replace(source, stride=max(strides or {other.window or 0 for other in others}))
    return found


def is_same_series(one: Source, other: Source) -> bool:
    return (os.path.normpath(one.file), one.key) == (os.path.normpath(other.file), other.key)
