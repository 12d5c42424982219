"""Writes predictions as they are made, a row for each example."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from tfl.graphio.data.outputs.results import text_cell, without_formula
from tfl.graphio.data.tensors.literals import json_value
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError

ROW_SUFFIXES = (".csv", ".tsv", ".jsonl")
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")  # A class such as -1 is no formula.
_NEEDS_QUOTES = re.compile(r'[,;\t\r\n"]')


class Rows(NamedTuple):
    kept: Mapping[str, list[str]]  # A table's own cells, which stay exactly as they were.
    made: Mapping[str, Array]  # Outputs, and the paths or texts that tell the examples apart.


class RowWriter:
    def __init__(self, file: BinaryIO, suffix: str) -> None:
        self.file, self.suffix, self.count = file, suffix, 0
        self._header: list[str] | None = None

    def write(self, rows: Rows) -> None:
        lines = self._json_lines(rows) if self.suffix == ".jsonl" else self._table_lines(rows)
        self.file.write(("\n".join(lines) + "\n").encode(errors="backslashreplace"))
        self.count += len(next(iter(rows.made.values())))

    def _json_lines(self, rows: Rows) -> list[str]:
        columns = {**rows.kept, **{name: json_value(values) for name, values in rows.made.items()}}
        return [
            json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False)
            for row in zip(*columns.values(), strict=True)
        ]

    def _table_lines(self, rows: Rows) -> list[str]:
        header, columns = list(map(_quoted, rows.kept)), [_each_quoted(cells) for cells in rows.kept.values()]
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


def _each_quoted(cells: list[str]) -> list[str]:
    return list(map(_quoted, cells)) if _NEEDS_QUOTES.search("".join(cells)) else cells


def _spelled(values: Array) -> list[str]:
    if values.dtype.kind in "TO":
        texts = values.tolist()
        spelled = {text: text if _NEGATIVE.fullmatch(text) else _quoted(without_formula(text)) for text in set(texts)}
        return [spelled[text] for text in texts]
    if values.dtype.kind == "b":
        return ["true" if value else "false" for value in values.tolist()]
    # numpy gives a float the fewest digits that tell it from the others of its type.
    numbers = values if values.dtype.kind in "iuf" else values.astype(np.float32)
    return list(numbers.astype(str).tolist())
