"""Reads Parquet and JSON Lines. DuckDB spells their cells out, and they are then judged like any other table's."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from tfl.graphio.data.tables.grid import Grid, connection, sql_text
from tfl.graphio.data.tensors.file_bytes import Contents
from tfl.graphio.diagnostics import Excerpt, Location, TflError
from tfl.graphio.files import writing
from tfl.graphio.syntax.data_source import Source
from tfl.graphio.text import text_pieces

RECORD_SUFFIXES = (".parquet", ".pq", ".jsonl", ".ndjson")
_ROWS_A_PIECE = 20_000
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_NUMBER_LIST = re.compile(r"(FLOAT|DOUBLE|U?(TINY|SMALL|BIG)INT|U?INTEGER|BOOLEAN)\[\d*\]")
_LONGEST_LIST = 10_000  # Each item becomes a column.


class RecordGrid(Grid):
    """Its first row holds the names, which the file keeps elsewhere, so rows are counted from its second."""

    def __init__(self, name: str, pieces: Iterator[str], lists: dict[str, list[str]], rows_before: int = 0) -> None:
        super().__init__(name, pieces, ",", True, rows_before)
        self.lists = lists

    def line_of(self, row: int) -> int:
        return row + self.lines_before

    def place(self, line: int) -> Location:
        text = ", ".join(self.rows([line - self.lines_before])[0].cells).replace("\n", " ")
        return Location(Excerpt(self.name, line, text), line, 1, len(text))

    def settle(self, source: Source) -> Source:
        """Nothing about these files needs a guess. The name of a column of lists stands for all its items."""
        columns = tuple(item for name in source.columns for item in self.lists.get(str(name), [name]))
        return replace(source, columns=columns, header=True, tidy=False, quotes=True, decimal=".")


def is_parquet(data: Contents) -> bool:
    return data[:4] == b"PAR1" == data[-4:]


def record_grids(data: Contents, path: str, name: str, source: Source, rows_a_grid: int | None) -> Iterator[Grid]:
    """The file's rows, in one grid or in several of about `rows_a_grid`."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="tfl-") as folder, connection().cursor() as cursor:
        try:
            scan = _scan(data, path, name, source, os.path.join(folder, "copy"))
            types = {row[0]: row[1] for row in cursor.execute(f"DESCRIBE FROM {scan}").fetchall()}
            cells, lists = _cells(scan, types)
            header = ",".join('"' + column.replace('"', '""') + '"' for column in cells) + "\n"
            line = "concat_ws(',', " + ", ".join(cells.values()) + ")"
            result, done = cursor.execute(f"SELECT {line} FROM {scan}"), 0

            def pieces(rows: list[tuple[str]]) -> Iterator[str]:
                nonlocal done
                yield header
                start = done
                while rows:
                    done += len(rows)
                    yield "".join(f"{row[0]}\n" for row in rows).replace("\r\n", "\n").replace("\r", "\n")
                    rows = [] if rows_a_grid and done - start >= rows_a_grid else result.fetchmany(_ROWS_A_PIECE)

            while rows := result.fetchmany(_ROWS_A_PIECE):
                yield RecordGrid(name, pieces(rows), lists, done)
            if not done:
                raise TflError(f"{name} has no rows", help="export or save it again", code="data")
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except duckdb.Error as error:
            cause = re.sub(r"^[\w ]+Error: ", "", str(error).partition("\n")[0]).replace(folder + "/copy", name)
            raise TflError(f"{name} is damaged: {cause[:300]}", help="get or save it again", code="damaged") from None


def _scan(data: Contents, path: str, name: str, source: Source, copy: str) -> str:
    """DuckDB takes a path for a pattern or an address, and reads only UTF-8, so it mostly gets a copy."""
    is_plain = (
        os.path.isfile(path) and os.path.getsize(path) == len(data) and not re.search(r"[*?\[]", os.path.abspath(path))
    )
    if data[:4] == b"PAR1" and is_plain:
        return f"read_parquet({sql_text(os.path.abspath(path))}, hive_partitioning = false)"
    with writing(f"a copy of {name} to {tempfile.gettempdir()}"), open(copy, "wb") as file:
        if data[:4] == b"PAR1":
            file.write(data)
            return f"read_parquet({sql_text(copy)}, hive_partitioning = false)"
        if not name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
            raise TflError(f"{name} is not a Parquet file, or is damaged", help="get or save it again", code="damaged")
        file.writelines(piece.encode(errors="replace") for piece in text_pieces(bytes(data), name, source.encoding))
    # Every line has a say in the columns, and text that looks like a date stays as it is written.
    options = "records = true, sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
    return f"read_ndjson({sql_text(copy)}, {options}, dateformat = '%Y%%', timestampformat = '%Y%%')"


def _cells(scan: str, types: dict[str, str]) -> tuple[dict[str, str], dict[str, list[str]]]:
    """For each column, the SQL that spells it as in a CSV file. Also the columns that each list of numbers became."""
    cells, lists = dict[str, str](), dict[str, list[str]]()
    for position, (name, kind) in enumerate(types.items(), 1):
        if _PANDAS_INDEX.fullmatch(name):
            continue
        column = f"#{position}"
        if _NUMBER_LIST.fullmatch(kind):
            least, most = connection().execute(f"SELECT min(len({column})), max(len({column})) FROM {scan}").fetchone()
            if least and least == most <= _LONGEST_LIST:
                lists[name] = [f"{name}_{i}" for i in range(most)]
                cells |= {item: f"coalesce({column}[{i + 1}]::VARCHAR, '')" for i, item in enumerate(lists[name])}
                continue
        text = f"({column} ->> '$')" if kind == "JSON" else f"{column}::VARCHAR"
        cells[name] = f"""coalesce('"' || replace(replace({text}, chr(0), ''), '"', '""') || '"', '')"""
    return cells, lists
