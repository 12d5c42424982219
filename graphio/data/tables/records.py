"""Reads records: JSON Lines, a JSON list, and Python's mappings and data frames."""

from __future__ import annotations

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tfl.graphio.data.tables.cell_grid import RecordGrid
from tfl.graphio.data.tables.headers import name_key
from tfl.graphio.data.tensors.file_bytes import Contents
from tfl.graphio.data.tensors.literals import parse_json
from tfl.graphio.data.tensors.readers import json_in
from tfl.graphio.diagnostics import Excerpt, Location, TflError
from tfl.graphio.syntax.data_source import Source

_SPACE = rb"[\s\0\xef\xbb\xbf\xfe\xff]*"  # In any encoding.


def is_record_list(data: Contents) -> bool:
    return bool(re.match(_SPACE + rb"\[" + _SPACE + rb"\{", bytes(data[:4096])))


def begins_with_record(data: Contents) -> bool:
    return bool(re.match(_SPACE + rb"\{", bytes(data[:4096])))


def is_json_table(data: Contents, source: Source) -> bool:
    """A mapping is a record to a source that wants texts or named columns. To any other, it holds tensors by name."""
    if is_record_list(data):
        return True
    holds_a_tensor = re.match(_SPACE + rb'\{\s*"[^"]*"\s*:\s*\[', bytes(data[:4096]))
    wants_records = (source.is_tokenized and not source.window) or (source.names and not holds_a_tensor)
    return bool(wants_records) and source.key is None and begins_with_record(data)


def is_indented_record(data: Contents) -> bool:
    """As editors and jq write one, where JSON Lines has each on a line."""
    return bool(re.match(_SPACE + rb"\{[ \0]*[\r\n]", bytes(data[:4096])))


def record_grid(records: Sequence[Any], name: str, keys: Sequence[str] = (), rows_before: int = 0) -> RecordGrid:
    """A key that some records lack is a gap in those. `keys` are those of the whole file, if this is a part."""
    for row, record in enumerate(records, rows_before + 1):
        if not isinstance(record, Mapping):
            help = 'write each as a mapping, such as {"height": 1.8, "town": "Bern"}'
            raise TflError(f"record {row} of {name} is no mapping from columns to cells", help=help, code="data")
    if not (names := dict.fromkeys([*keys, *(key for record in records for key in record)])):
        raise TflError(f"{name} has no {'columns' if records else 'rows'}", code="data")
    spellings = defaultdict[str, list[Any]](list)
    for key in names:
        spellings[name_key(str(key))].append(key)

    def cells(key: Any) -> list[Any]:
        """A record that spells the key in another way means what it would mean alone."""
        if len(alike := spellings[name_key(str(key))]) == 1:
            return [record.get(key) for record in records]
        return [next((record[other] for other in (key, *alike) if other in record), None) for record in records]

    return RecordGrid(name, {str(key): cells(key) for key in names}, rows_before)


def python_grid(records: Any, name: str) -> RecordGrid:
    """Of mappings, or of a data frame. pandas writes a gap as NaN or NaT, the values that are unequal to themselves."""
    if hasattr(records, "columns"):
        if len(set(records.columns)) < len(records.columns):
            raise TflError(f"two columns of {name} have one name", help="rename one", code="data")
        records = records.to_dicts() if hasattr(records, "to_dicts") else records.to_dict("records")
    if isinstance(records, Mapping) or not isinstance(records, Iterable):
        raise TflError(f"{name} must be a list, with a mapping for each example", code="data")

    def with_gaps(record: Any) -> Any:
        if not isinstance(record, Mapping):
            return record
        return {key: None if (cell != cell) is True or _is_na(cell) else cell for key, cell in record.items()}

    return record_grid(list(map(with_gaps, records)), name)


def _is_na(cell: Any) -> bool:
    """pandas' NA and numpy's NaN, whose comparisons give no plain True."""
    return type(cell).__name__ == "NAType" or (getattr(cell, "ndim", None) == 0 and bool(cell != cell))


def json_list_grid(data: Contents, name: str, source: Source) -> RecordGrid:
    """Of a list of records, or of one by itself."""
    value = json_in(data, name, source.encoding)
    return record_grid(value if isinstance(value, list) else [value], name)


def json_texts(data: Contents, name: str, encoding: str | None) -> list[str]:
    value = json_in(data, name, encoding)
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        help = 'write it as ["one text", "another"], or as records such as {"text": "one text"}'
        raise TflError(f"{name} is no list of texts", help=help, code="data")
    return value


def json_lines_grids(pieces: Iterable[str], name: str, rows: int | None, keys: Sequence[str]) -> Iterator[RecordGrid]:
    lines = enumerate((line for piece in pieces for line in piece.removesuffix("\n").split("\n")), 1)
    records, done = (_record(line, number, name) for number, line in lines if line.strip()), 0
    while (part := list(itertools.islice(records, rows))) or not done:
        yield record_grid(part, name, keys, done)
        done += len(part)


def _record(line: str, number: int, name: str) -> Any:
    try:
        return parse_json(line, f"line {number} of {name}")
    except (ValueError, RecursionError) as error:
        is_syntax = isinstance(error, json.JSONDecodeError)
        place = Location(Excerpt(name, number, line), number, getattr(error, "colno", 1))
        message = f"{name} is damaged: line {number} is not valid JSON" + f": {getattr(error, 'msg', '')}" * is_syntax
        raise TflError(message, place, "write one mapping on each line", "damaged") from None
