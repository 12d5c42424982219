"""Writes predictions as .npy and Parquet. Both need their size first, so the rows wait in a temporary file."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from tfl.graphio.data.outputs.rows import Rows, RowWriter
from tfl.graphio.data.tables.text_copy import temporary_path
from tfl.graphio.data.tensors.floats import is_float, without_bfloat16
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.diagnostics import TflError, listed

_SQL_INTEGERS = {1: "TINYINT", 2: "SMALLINT", 4: "INTEGER", 8: "BIGINT"}
_SQL_SCALARS = {str: "VARCHAR", int: "BIGINT", float: "DOUBLE", bool: "BOOLEAN"}


def row_writer(file: BinaryIO, suffix: str) -> RowWriter:
    return {".npy": _NpyWriter, ".parquet": _ParquetWriter}.get(suffix, RowWriter)(file, suffix)


class _NpyWriter(RowWriter):
    """The one output that is numbers, such as an embedding."""

    def __init__(self, file: BinaryIO, suffix: str) -> None:
        super().__init__(file, suffix)
        self._path = temporary_path(self)
        self._layout: tuple[np.dtype[Any], tuple[int, ...]] | None = None

    def write(self, rows: Rows) -> None:
        outputs = {name: values for name, values in rows.made.items() if values.dtype.kind != "O"}
        if rows.kept or len(outputs) != 1 or any(values.dtype.kind == "T" for values in outputs.values()):
            message = f"a .npy file holds one array of numbers, and the rows have {listed([*rows.kept, *rows.made])}"
            raise TflError(message, help="choose one output with --fetch, or write .parquet or .csv", code="output")
        (values,) = map(without_bfloat16, outputs.values())
        if (layout := (values.dtype, values.shape[1:])) != (self._layout or layout):
            help = "write .parquet or .jsonl, whose rows may differ in length"
            raise TflError(
                "the output changes its size from row to row, which an array cannot", help=help, code="output"
            )
        with open(self._path, "ab") as waiting:
            waiting.write(values.tobytes())
        self._layout, self.count = layout, self.count + len(values)

    def finish(self) -> None:
        dtype, shape = self._layout or (np.dtype(np.float32), ())
        header = {"descr": dtype.str, "fortran_order": False, "shape": (self.count, *shape)}
        np.lib.format.write_array_header_1_0(self.file, header)
        with open(self._path, "rb") as waiting:
            shutil.copyfileobj(waiting, self.file)


class _ParquetWriter(RowWriter):
    """An output with several values for each example is a column of lists."""

    def __init__(self, file: BinaryIO, suffix: str) -> None:
        super().__init__(file, suffix)
        self._path = temporary_path(self)
        self._types: dict[str, str | None] = {}

    def write(self, rows: Rows) -> None:
        types = dict.fromkeys(rows.kept, "VARCHAR") | {name: _sql_type(values) for name, values in rows.made.items()}
        self._types = {name: self._types.get(name) or found for name, found in types.items()}
        with open(self._path, "ab") as waiting:
            for record in rows.records():  # By position, since DuckDB's names ignore letter case.
                line = json.dumps({f"c{i}": cell for i, cell in enumerate(record.values())}, ensure_ascii=False)
                waiting.write(line.encode(errors="replace") + b"\n")
                self.count += 1

    def finish(self) -> None:
        import duckdb

        from tfl.graphio.data.tables.text_grid import connection, sql_text

        columns = ", ".join(f"c{i}: {sql_text(kind or 'VARCHAR[]')}" for i, kind in enumerate(self._types.values()))
        names = ", ".join(f"c{i} AS {_sql_name(name)}" for i, name in enumerate(self._types))
        rows = f"read_json({sql_text(self._path)}, format = 'newline_delimited', columns = {{{columns}}})"
        with tempfile.TemporaryDirectory(prefix="tfl-") as folder:
            path = f"{folder}/rows.parquet"
            try:
                connection().sql(f"SELECT {names} FROM {rows}").write_parquet(path)
            except duckdb.Error as error:
                raise OSError(str(error).partition("\n")[0]) from None
            with open(path, "rb") as written:
                shutil.copyfileobj(written, self.file)


def _sql_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _sql_type(values: Array) -> str | None:
    """None for lists that are all empty so far."""
    dtype = values.dtype
    if dtype.kind == "O":
        return next(filter(None, map(_type_of_cell, values.tolist())), None)
    if is_float(dtype):
        kind = "DOUBLE" if dtype.itemsize == 8 else "FLOAT"
    else:
        kind = {"T": "VARCHAR", "b": "BOOLEAN"}.get(dtype.kind) or "U" * (dtype.kind == "u") + _SQL_INTEGERS[
            dtype.itemsize
        ]
    return kind + "[]" * (values.ndim - 1)


def _type_of_cell(cell: Any) -> str | None:
    if isinstance(cell, list):
        return f"{_type_of_cell(cell[0])}[]" if cell else None
    if isinstance(cell, Mapping):
        return f"STRUCT({', '.join(f'{_sql_name(key)} {_type_of_cell(item)}' for key, item in cell.items())})"
    return _SQL_SCALARS.get(type(cell), "VARCHAR")
