"""Runs the examples of several requests in the same steps.

Each request was read by itself, so that its cells mean what they would mean alone. Only numbers and tokens are joined.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tfl.engine.inference.dataset import Column, Dataset
from tfl.engine.inference.predictions import Prediction, Reading
from tfl.engine.inference.serving.instances import request_source
from tfl.graphio.data.examples import Examples, Values, in_memory
from tfl.graphio.data.media.log_mel import Spectrograms
from tfl.graphio.data.outputs.rows import Rows
from tfl.graphio.data.text.tokens import Tokens

_MOST_JOINED = 32  # Examples of one request. With more, it fills its steps alone.


def kind_of_reading(prediction: Prediction, reading: Reading) -> tuple[object, ...] | None:
    """Readings of one kind can be joined. One of no kind runs alone."""
    columns = reading.data.columns
    if prediction.mixes_examples or len(reading.data) > _MOST_JOINED or any(map(_stays_alone, columns.values())):
        return None
    return tuple((ref, type(column.values), column.values.dtype, column.example) for ref, column in columns.items())


def _stays_alone(column: Column) -> bool:
    values = column.values
    is_uneven = isinstance(values, Examples) and values.is_ragged and not isinstance(values, Tokens)
    return is_uneven or isinstance(values, Spectrograms)


def answered_together(prediction: Prediction, readings: Sequence[Reading]) -> list[list[Rows]]:
    """Each one's rows."""
    starts, found = np.cumsum([0, *(len(reading.data) for reading in readings)]), [list[Rows]() for _ in readings]
    columns = {
        ref: column._replace(values=_joined([reading.data.columns[ref] for reading in readings]))
        for ref, column in readings[0].data.columns.items()
    }
    for rows, results in prediction.results(Dataset(columns, np.arange(starts[-1])), request_source([]), 0):
        owners = np.searchsorted(starts, rows, "right") - 1
        for owner in np.unique(owners).tolist():
            own = {name: values[owners == owner] for name, values in results.items()}
            found[owner].append(readings[owner].rows(rows[owners == owner] - starts[owner], own))
    return found


def answered_alone(prediction: Prediction, reading: Reading) -> Iterator[Rows]:
    return (reading.rows(*results) for results in prediction.results(reading.data, request_source([]), 0))


def _joined(columns: Sequence[Column]) -> Values:
    parts: list[Any] = [column.values for column in columns]
    if isinstance(parts[0], Tokens):
        return parts[0].followed_by(parts[1:])
    return np.concatenate([in_memory(part).reshape(len(part), *(columns[0].example or ())) for part in parts])
