"""Writes predictions as they are made, a row for each example."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tfl.graphio.data.outputs.results import text_cell, without_formula
from tfl.graphio.data.tensors.literals import json_value
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError

ROW_SUFFIXES = (".csv", ".tsv", ".jsonl", ".npy", ".parquet")
_SIGNED = re.compile(r" *(?:[-+][0-9.,]+(?:[eE][-+]?[0-9]+)?%?|-+) *")  # -1,5 is no formula, nor a dash for a gap.
_NEEDS_QUOTES = re.compile(r'[,;\t\r\n"]')


class Rows(NamedTuple):
    kept: Mapping[str, list[str]]  # A table's own cells, as text.
    made: Mapping[str, Array]  # Outputs, and the paths or texts that tell the examples apart.

    def records(self) -> list[dict[str, Any]]:
        """A mapping for each example, as JSON holds it."""
        columns = {**self.kept, **{name: json_value(values) for name, values in self.made.items()}}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class RowWriter:
    def __init__(self, file: BinaryIO, suffix: str) -> None:
        self.file, self.suffix, self.count = file, suffix, 0
        self._header: list[str] | None = None

    def write(self, rows: Rows) -> None:
        lines = self._json_lines(rows) if self.suffix == ".jsonl" else self._table_lines(rows)
        self.file.write(("\n".join(lines) + "\n").encode(errors="backslashreplace"))
        self.count += len(next(iter(rows.made.values())))

    def finish(self) -> None:
        """Called after the last rows."""

    def _json_lines(self, rows: Rows) -> list[str]:
        return [json.dumps(record, ensure_ascii=False) for record in rows.records()]

    def _table_lines(self, rows: Rows) -> list[str]:
        header, columns = _as_text(list(rows.kept)), [_as_text(cells) for cells in rows.kept.values()]
        for name, values in rows.made.items():
            shape = values.shape[1:] if values.size > len(values) else ()
            header += [text_cell("_".join([name, *map(str, index)])) for index in np.ndindex(shape)]
            columns += map(_spelled, values.reshape(len(values), -1).T)
        separator = "\t" if self.suffix == ".tsv" else ","
        lines = [separator.join(header)] if self._header is None else []
        if header != (self._header or header):
            help = "write .jsonl, whose rows may differ in length"
            raise TflError(
                "the outputs change their size from batch to batch, which a table cannot", help=help, code="output"
            )
        self._header = header
        return [*lines, *(separator.join(row) or '""' for row in zip(*columns, strict=True))]


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def _as_text(cells: list[str]) -> list[str]:
    """So that a spreadsheet shows each, and runs none."""
    spelled = {cell: _quoted(cell if _SIGNED.fullmatch(cell) else without_formula(cell)) for cell in set(cells)}
    return [spelled[cell] for cell in cells]


def _spelled(values: Array) -> list[str]:
    if values.dtype.kind in "TO":  # A list, such as a text's entities, is a cell of JSON.
        return _as_text([x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values.tolist()])
    if values.dtype.kind == "b":
        return ["true" if value else "false" for value in values.tolist()]
    # numpy gives a float the fewest digits that tell it from the others of its type.
    numbers = values if values.dtype.kind in "iuf" else values.astype(np.float32)
    return list(numbers.astype(str).tolist())
