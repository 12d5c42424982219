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
from tfl.graphio.diagnostics import Excerpt, Location, TflError, suggest
from tfl.graphio.syntax.data_source import Source

_SPACE = rb"[\s\0\xef\xbb\xbf\xfe\xff]*"  # In any encoding.


def is_record_list(data: Contents) -> bool:
    return bool(re.match(_SPACE + rb"\[" + _SPACE + rb"\{", bytes(data[:4096])))


def is_one_json_value(data: Contents) -> bool:
    """A list of records or of conversations, or an indented record. JSON Lines has a whole value on its first line."""
    start = bytes(data[:4096])
    if re.match(_SPACE + rb"\{[ \0]*[\r\n]", start) or re.match(_SPACE + rb"\[" + _SPACE + rb"\[", start):
        return True
    return is_record_list(data) and not re.match(rb"[^\n]*\][ \r]*\n\s*\[", data)


def begins_with_record(data: Contents) -> bool:
    return bool(re.match(_SPACE + rb"\{", bytes(data[:4096])))


def is_json_table(data: Contents, name: str, source: Source) -> bool:
    """A mapping is a record to a source that wants texts or named columns. To any other, it holds tensors by name."""
    wants_texts, start = source.is_tokenized and not source.window, bytes(data[:4096])
    if is_record_list(data) or (wants_texts and re.match(_SPACE + rb"\[" + _SPACE + rb"\[" + _SPACE + rb"\{", start)):
        return True
    if not (wants_texts or source.names) or not begins_with_record(data):
        return False
    if source.key is not None:
        entry = _json_entry(data, name, source)
        return isinstance(entry, list) and any(isinstance(item, dict) for item in entry[:1])
    return wants_texts or not re.match(_SPACE + rb'\{\s*"[^"]*"\s*:\s*\[\s*[^{\s]', start)


def _json_entry(data: Contents, name: str, source: Source) -> Any:
    """The whole value, unless the source has a `key`."""
    value = json_in(data, name, source.encoding)
    if source.key is None:
        return value
    if not isinstance(value, dict) or source.key not in value:
        help = suggest(source.key, value) if isinstance(value, dict) else "leave the key out"
        raise TflError(f"{name} has no entry called {source.key}", help=help, code="data")
    return value[source.key]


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
    value = _json_entry(data, name, source)
    return record_grid(list(map(_as_record, value)) if isinstance(value, list) else [value], name)


def _as_record(value: Any) -> Any:
    """A list of messages stands for a conversation."""
    is_conversation = isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)
    return {"messages": value} if is_conversation else value


def json_texts(data: Contents, name: str, source: Source) -> list[str]:
    value = _json_entry(data, name, source)
    if not _are_texts(value):
        help = 'write it as ["one text", "another"], or as records such as {"text": "one text"}'
        raise TflError(f"{source} is no list of texts", help=help, code="data")
    return list(value)


def spelled_texts(text: str) -> list[str] | None:
    """Those of a JSON list, or of a JSON string on each line, if that is all that `text` holds."""
    is_list = text.lstrip().startswith("[")
    try:
        value = json.loads(text) if is_list else [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError):
        return None
    return value if value and _are_texts(value) else None


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def json_lines_grids(pieces: Iterable[str], name: str, rows: int | None, keys: Sequence[str]) -> Iterator[RecordGrid]:
    lines = enumerate((line for piece in pieces for line in piece.removesuffix("\n").split("\n")), 1)
    records, done = (_record(line, number, name) for number, line in lines if line.strip()), 0
    while (part := list(itertools.islice(records, rows))) or not done:
        yield record_grid(part, name, keys, done)
        done += len(part)


def _record(line: str, number: int, name: str) -> Any:
    try:
        return _as_record(parse_json(line, f"line {number} of {name}"))
    except (ValueError, RecursionError) as error:
        is_syntax = isinstance(error, json.JSONDecodeError)
        place = Location(Excerpt(name, number, line), number, getattr(error, "colno", 1))
        message = f"{name} is damaged: line {number} is not valid JSON" + f": {getattr(error, 'msg', '')}" * is_syntax
        raise TflError(message, place, "write one mapping on each line", "damaged") from None
