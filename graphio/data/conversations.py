"""Reads what a language model is to answer: `messages`, a `prompt`, or the lines of a text."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tfl.graphio.data.examples import Need
from tfl.graphio.data.folders import kind_of
from tfl.graphio.data.sources import Reader
from tfl.graphio.data.tables.columns import read_texts
from tfl.graphio.data.tables.grid import Grid
from tfl.graphio.data.tables.headers import holds_names
from tfl.graphio.data.tables.table import Table, read_table
from tfl.graphio.data.text.chat import Message, checked_messages
from tfl.graphio.data.text.columns import text_table
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source

Cell = str | list[Message] | None


class Prompt(NamedTuple):
    given: str | list[Message]
    where: str  # Such as "row 3 of prompts.jsonl".


class Part(NamedTuple):
    prompts: list[Prompt]
    table: Table | None = None
    names: dict[str, list[str]] | None = None  # What tells the prompts apart where there is no table.


def read_prompts(reader: Reader, source: Source) -> Iterator[Part]:
    """`source` has the model's tokenizer. A long table comes in several parts."""
    if not reader.is_table(source):
        yield _of_texts(reader, source)
        return
    for grid in reader.table_parts(source, False):
        source = _with_columns(grid, source)
        table = read_table(grid, source)
        columns = zip(*(cells_of(table, column) for column in table.select(source.columns)), strict=True)
        prompts = [_prompt(cells, row_name(table, row)) for row, cells in enumerate(columns)]
        systems = zip(prompts, system_texts(table), strict=True)
        yield Part([Prompt(with_system(given, system, where), where) for (given, where), system in systems], table)


def system_texts(table: Table) -> list[str | None]:
    """Each row's cell in the column `system`, unless that is one of the source's own."""
    found = table.select(["system"]) if holds_names(table.header or [], ["system"]) else []
    if not found or found[0] in table.select(table.source.columns):
        return [None] * len(table.indices)
    return _texts_in(table, found[0])


def with_system(given: str | list[Message], system: str | None, where: str) -> str | list[Message]:
    """A text becomes a user's turn after it."""
    if system is None:
        return given
    messages: list[Message] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    own = [message["content"] for message in messages if message["role"] == "system"]
    if own and system not in own:
        message = f"{where} has a system, and another system message among its messages"
        raise TflError(message, help="keep one of them", code="data")
    return messages if own else [{"role": "system", "content": system}, *messages]


def row_name(table: Table, row: int) -> str:
    return f"row {table.place(row).line:,} of {table.grid.name}"


def require_texts(reader: Reader, source: Source) -> None:
    is_folder = not source.file and source.text is None
    if (kind := reader.files(source.folder or "").kind if is_folder else kind_of(source.file)) in ("picture", "sound"):
        raise TflError(f"the model reads texts, and {source} holds a {kind}", help="give it texts", code="data")


def _of_texts(reader: Reader, source: Source) -> Part:
    if source.text is not None:
        return Part([Prompt(source.text, "the text")], names={"text": [source.text]})
    require_texts(reader, source)
    texts = reader.texts(source)
    if source.file:
        return Part([Prompt(text, f"text {i:,} of {source}") for i, text in enumerate(texts, 1)], names={"text": texts})
    paths = list(map(reader.files(source.folder or "").path, range(len(texts))))
    return Part(list(map(Prompt, texts, paths)), names={"path": paths})


def _with_columns(grid: Grid, source: Source) -> Source:
    if len(source.columns) > 1 and tuple(source.columns) != ("messages", "prompt"):
        raise TflError(f"a prompt is one column, and {len(source.columns)} are named", source.location, code="data")
    top = [row.cleaned().cells for row in grid.first_rows()] if source.header is not False else []
    usual = tuple(name for name in ("messages", "prompt") if any(holds_names(row, [name]) for row in top[:1]))
    if source.columns or usual:
        return replace(source, columns=source.columns or usual)
    if top and holds_names(top[0], ["role", "content"]):
        help = 'put them in one record, as {"messages": [...]}, or for a prompt each, name columns: [content]'
        raise TflError(f"the rows of {grid.name} are the messages of a conversation", help=help, code="data")
    return text_table(grid, replace(source, pairs=False))


def cells_of(table: Table, column: int) -> list[Cell]:
    """None for a gap. A column of messages holds lists, or in CSV their JSON."""
    spelled = table.data_rows(table.grid.cells([column]))[:, 0].tolist()
    is_named = holds_names([table.column_name(column)], ["messages"])
    if not is_named and not all(cell.startswith('[{"') and '"role"' in cell for cell in spelled):
        return [*_texts_in(table, column)]
    return [messages_in(cell, row_name(table, row)) if cell.strip() else None for row, cell in enumerate(spelled)]


def _texts_in(table: Table, column: int) -> list[str | None]:
    chosen = replace(table, source=replace(table.source, columns=(table.header[column] if table.header else column,)))
    return [text if text.strip() else None for (text,) in read_texts(chosen, Need())]


def messages_in(cell: str, where: str) -> list[Message]:
    try:
        found = json.loads(cell)
    except (ValueError, RecursionError):
        found = None
    return checked_messages(found, where)


def _prompt(cells: Sequence[Cell], where: str) -> Prompt:
    given = [cell for cell in cells if cell is not None]
    if not given:
        raise TflError(f"{where} has no prompt", help="fill it in, or remove the row", code="data")
    if len(given) > 1:
        raise TflError(f"{where} has both messages and a prompt", help="give each row one or the other", code="data")
    return Prompt(given[0], where)
