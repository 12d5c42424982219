"""Finds the texts in a table, for a model that has never seen one like it."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import replace

from tfl.graphio.data.tables.cells import is_number
from tfl.graphio.data.tables.grid import Grid
from tfl.graphio.data.tables.headers import holds_names, name_key
from tfl.graphio.data.tables.table import Table, read_table
from tfl.graphio.data.tensors.file_bytes import Contents
from tfl.graphio.diagnostics import TflError, announce, listed, recording_notices
from tfl.graphio.syntax.data_source import Source

# The usual names of columns. The first that a table has counts.
_PAIRS = (
    *(("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b"), ("sentence1", "sentence2")),
    *(("premise", "hypothesis"), ("question1", "question2")),
    *((first, second) for first in ("question", "query") for second in ("context", "passage", "document", "text")),
)
_TEXTS = ("text", "sentence")
_OBVIOUS = ("review", "comment", "message", "body", "content", "prompt")  # The only column of prose needs no remark.
_HEADINGS = {*_TEXTS, *_OBVIOUS, *(name for pair in _PAIRS for name in pair), "id", "label"}
TUNED_ON = "tuned on"  # In what a source has learnt: the JSON of the `columns` and the `target` of a fine-tuning.
TUNED_RAW = "tuned raw"  # There too, if a language model was tuned on prompts without its chat template.
_HEADING = re.compile(r"[\w#%()/.:-]+(?: [\w#%()/.:-]+){0,3}")
_NAME = re.compile(r"[^\W\d][\w.-]{0,39}(?<!\.)")


def begins_as_table(data: Contents) -> bool:
    """For a pipe, which has no suffix: JSON records, or a header above rows that are as wide."""
    start = bytes(data[:4096]).decode("utf-8-sig", "replace")
    if re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', start):
        return True
    line = start.partition("\n")[0].strip()
    separator = max(",;\t", key=line.count)
    cells = [cell.strip('"') for cell in line.split(separator)]
    if len(cells) == 1:
        return cells[0] in (*_TEXTS, "prompt")
    if not all(_HEADING.fullmatch(cell.strip('" ')) for cell in cells[not cells[0] :]):  # pandas leaves one blank.
        return False
    if not _HEADINGS.isdisjoint(name_key(cell.strip('" ')) for cell in cells):
        return True
    # Prose has a space after its commas.
    rows = list(csv.reader(io.StringIO(start.replace("\0", "")), delimiter=separator))
    rows = [row for row in rows[: -1 if len(data) > 4096 else None] if row]
    return len(rows) > 1 and all(len(row) == len(cells) for row in rows) and all(c == c.strip() for c in cells)


def text_table(grid: Grid, source: Source, target: str | None = None) -> Source:
    """`source`, with the column of its texts or the two of its pairs. The `target` column is never one of them."""
    rows = [row.cleaned().cells for row in grid.first_rows()]
    usual = [*(_PAIRS if source.pairs is not False else ()), *((name,) for name in _TEXTS if not source.pairs)]
    tuned = json.loads(source.learnt.get(TUNED_ON, "{}"))
    if not target and rows and tuned.get("target") and holds_names(rows[0], [tuned["target"]]):
        target, source = tuned["target"], replace(source, header=source.header is not False)
    usual = [names for names in usual if name_key(target or "") not in names]
    top = rows[0] if rows and source.header is not False else []
    has_pairs = holds_names(top, _PAIRS[0]) and name_key(target or "") not in _PAIRS[0]
    if has_pairs and source.pairs is False:
        help = f"give each text by itself, or {_choice(source)}"
        raise TflError(f"the model takes single texts, and {grid.name} has pairs", help=help, code="data")
    own = tuple(tuned.get("columns", ()))
    # A pair that comes as a list has just these two columns, and training on `text` is no reason to drop the second.
    if holds_names(top, own) and not (has_pairs and len(top) == 2):
        return replace(source, columns=own)
    if names := next((names for names in usual if holds_names(top, names)), None):
        if len(names) == 2 and source.pairs is None and names[1] == "text":
            announce(f"the columns {listed(names)} of {grid.name} are read as pairs", _choice(source))
        elif own and source.records is None and len(rows[0]) > len(names):
            announce(
                f"{grid.name} lacks {listed(own)}, which training read, so tfl reads {listed(names)}", _choice(source)
            )
        return replace(source, columns=names)
    if source.header is None and grid.has_header is None and _is_header(rows):
        source = replace(source, header=True)
    with recording_notices():
        table = read_table(grid, source)
    others = [column for column in range(table.width) if not target or column not in table.select([target])]
    worded = _worded_columns(table, others)
    if own and table.header and len(worded) > len(own):
        message = f"{grid.name} lacks {listed(own)}, which training read, and has {listed(table.header)}"
        raise TflError(message, help=f"rename its column, or {_choice(source)}", code="data")
    chosen = _text_columns(table, worded, source.pairs)
    may_be_pair = source.pairs or (source.pairs is None and table.width <= 3)  # Perhaps beside an id or a label.
    if not (may_be_pair if len(chosen) == 2 else len(chosen) == 1 and not source.pairs):
        wanted = "two columns hold the pairs of texts" if source.pairs else "column holds the texts"
        columns = listed(map(table.column_name, range(table.width)))
        message = f"nothing says which {wanted} in {grid.name}, which has {columns}"
        raise TflError(message, help=_help(source), code="data")
    if own and table.header:
        read = listed(map(table.column_name, chosen))
        announce(f"{grid.name} lacks {listed(own)}, which training read, so tfl reads {read}", _choice(source))
    elif table.width > 1 and (len(chosen) == 2 or name_key(table.column_name(chosen[0])) not in _OBVIOUS):
        what = "as pairs of texts" if len(chosen) == 2 else "as the texts"
        announce(f"reading {listed(map(table.column_name, chosen))} of {grid.name} {what}", _help(source))
    header = table.header or [""] * table.width
    return replace(source, columns=tuple(header[column] or column for column in chosen))


def _help(source: Source) -> str:
    return f"call {'them question and context' if source.pairs else 'the column text'}, or {_choice(source)}"


def _choice(source: Source) -> str:
    place = source.file if source.records is None else "FILE"
    return f"choose with '{{file: {place}, columns: [{'A, B' if source.pairs else 'NAME'}]}}'"


def _is_prose(cell: str) -> bool:
    return (" " in cell and sum(map(str.isalpha, cell)) > len(cell) / 2) or (len(cell) > 8 and not cell.isascii())


def _is_header(rows: Sequence[Sequence[str]]) -> bool:
    """A row of names above prose."""
    if len(rows) < 2:
        return False
    if not _HEADINGS.isdisjoint(map(name_key, rows[0])):
        return True
    is_plain = all(not cell or (cell.isascii() and _NAME.fullmatch(cell)) for cell in rows[0])
    return is_plain and all(any(map(_is_prose, row)) for row in rows[1:] if any(row))


def _cells(table: Table, column: int) -> list[str]:
    return [row[column] for row in table.sample if row[column]]


def _worded_columns(table: Table, among: Sequence[int]) -> list[int]:
    return [column for column in among if len(among) == 1 or not all(map(is_number, _cells(table, column)))]


def _text_columns(table: Table, worded: list[int], pairs: bool | None) -> list[int]:
    """Those of prose, or else all."""
    prose = [c for c in worded if 2 * sum(map(_is_prose, _cells(table, c))) >= len(_cells(table, c))]
    return prose if len(prose) > bool(pairs) else worded
