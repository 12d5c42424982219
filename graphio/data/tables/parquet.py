"""Reads Parquet files, through DuckDB."""

from __future__ import annotations

import base64
import contextlib
import datetime
import json
import re
import tempfile
import zoneinfo
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfl.graphio.data.tables.cell_grid import Cells, RecordGrid
from tfl.graphio.data.tables.text_copy import temporary_path
from tfl.graphio.data.tables.text_grid import connection, sql_text
from tfl.graphio.data.tensors.file_bytes import Contents
from tfl.graphio.diagnostics import TflError
from tfl.graphio.writer import writing

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_AS_IT_IS = re.compile(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|DOUBLE|BOOLEAN|.*\]|(STRUCT|MAP)\(.*", re.DOTALL)
_ZONED = "TIMESTAMP WITH TIME ZONE"
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def is_parquet(data: Contents) -> bool:
    return data[:4] == b"PAR1" == data[-4:]


class ParquetFile:
    def __init__(self, data: Contents, name: str) -> None:
        """DuckDB gets a copy, since it takes a path for a pattern or an address, and the file may change meanwhile."""
        if data[:4] != b"PAR1":
            raise TflError(f"{name} is not a Parquet file, or is damaged", help="get or save it again", code="damaged")
        self.name, self.path = name, temporary_path(self)
        with writing(f"a copy of {name} to {tempfile.gettempdir()}"), open(self.path, "wb") as file:
            file.write(data)
        self.scan = f"read_parquet({sql_text(self.path)}, hive_partitioning = false)"

    def _query(self, query: str, as_arrays: bool = False) -> list[Any]:
        import duckdb

        try:
            result = connection().execute(query)
            return list(result.fetchnumpy().values() if as_arrays else result.fetchall())
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except (duckdb.Error, UnicodeError, OverflowError) as error:
            cause = re.sub(r"^[\w ]+Error: ", "", str(error).partition("\n")[0]).replace(self.path, self.name)
            message = f"{self.name} is damaged: {cause[:300]}"
            raise TflError(message, help="get or save it again", code="damaged") from None

    def grids(self, rows: int | None) -> Iterator[RecordGrid]:
        kinds = [row[1] for row in self._query(f"DESCRIBE FROM {self.scan}")]
        ((count,),) = self._query(f"SELECT count(*) FROM {self.scan}")
        if not count:
            raise TflError(f"{self.name} has no rows", help="export or save it again", code="data")
        chosen = ", ".join(f"{_converted(f'#{i}', kind)} AS c{i}" for i, kind in enumerate(kinds, 1))
        names = self._names()
        for first in range(0, count, rows or count):
            arrays = self._query(f"SELECT {chosen} FROM {self.scan} LIMIT {rows or count} OFFSET {first}", True)
            columns = {
                name: self._local_times(array, name) if kind == _ZONED else _cells(array)
                for name, kind, array in zip(names, kinds, arrays, strict=False)
                if not _PANDAS_INDEX.fullmatch(name)
            }
            yield RecordGrid(self.name, columns, first)

    def _names(self) -> list[str]:
        """From the file's own schema, since DuckDB renames columns that differ only in their case."""
        names, nested = [], 0
        for name, children in self._query(f"SELECT name, num_children FROM parquet_schema({sql_text(self.path)})")[1:]:
            names += [] if nested else [name]
            nested = max(nested - 1, 0) + (children or 0)
        if len(set(names)) < len(names):
            raise TflError(f"two columns of {self.name} have one name", help="rename one", code="data")
        return names

    def _local_times(self, microseconds: Any, column: str) -> list[str | None]:
        """On the clock that wrote them, as a CSV file would show them, and not on this machine's."""
        try:
            zone = self._zone_of(column)
            times = [x if x is None else _EPOCH + datetime.timedelta(microseconds=x) for x in microseconds.tolist()]
            return [str(time.astimezone(zone)) if time else None for time in times]
        except (ValueError, KeyError, TypeError, OverflowError, OSError) as error:
            message = f"cannot read the times in column {column} of {self.name}: {error}"
            raise TflError(message, help="save them as text, or in UTC", code="data") from None

    def _zone_of(self, column: str) -> datetime.tzinfo:
        """Parquet holds instants. Their zone is in what pandas notes of each column, or else in Arrow's schema."""
        notes = dict(self._query(f"SELECT key, value FROM parquet_kv_metadata({sql_text(self.path)})"))
        described = json.loads(notes.get(b"pandas", b"{}")).get("columns", [])
        zones = {(c["metadata"] or {}).get("timezone") for c in described if c["field_name"] == column} - {None}
        if not zones:
            words = re.findall(rb"\0([A-Z][\w/+-]+|[+-]\d\d:\d\d)\0", base64.b64decode(notes.get(b"ARROW:schema", b"")))
            known = zoneinfo.available_timezones() if words else set()
            zones = {word for word in map(bytes.decode, words) if word in known or word[0] in "+-"}
        if len(zones) > 1:
            raise ValueError("the file has several time zones, and tfl cannot tell which is this column's")
        zone = str(zones.pop()) if zones else "+00:00"
        with contextlib.suppress(ValueError):
            return datetime.datetime.strptime(zone.removeprefix("UTC") or "Z", "%z").tzinfo or datetime.UTC
        return zoneinfo.ZoneInfo(zone)


def _converted(column: str, kind: str) -> str:
    """A short float goes through text, so that 0.1 is the 0.1 of any other format."""
    if kind == _ZONED:
        return f"epoch_us({column})"
    if kind == "FLOAT" or (kind.startswith("DECIMAL") and not kind.endswith((",0)", "]"))):
        return f"{column}::VARCHAR::DOUBLE"
    return column if _AS_IT_IS.fullmatch(kind) else f"{column}::VARCHAR"


def _cells(array: Any) -> Cells:
    return np.ma.asarray(array) if array.dtype.kind in "iuf" else list(array.tolist())
