"""Settles what `1,234` and `03/02/2024` mean: once for a column of a whole file, and never for a part of it.

Training notes its conventions among what the source has learnt. A later table follows them. If its own cells prove
other conventions, it must look like another program's export, or it is refused: a row of it alone would then be read
in another way than the whole.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence

from tfl.graphio.data.tables.cells import decimal_marks, is_number
from tfl.graphio.data.tables.dates import DAY_FIRST, MONTH_FIRST, parse_date, possible_orders
from tfl.graphio.data.tables.table import Table
from tfl.graphio.diagnostics import TflError

SETTLED = "settled"  # Learnt once a table has been read. Later ones change nothing of the recipe.
DATE_HELP = "write dates as 2024-12-31, or say how they are written, as in date_format: '%d/%m/%Y' in the source"
_DECIMAL_HELP = (
    "write it as a plain number, or say which is the decimal mark, with decimal: '.' or decimal: ',' in the source"
)


class Doubt(TflError):
    """A cell could mean two things."""

    def __init__(self, table: Table, column: int, cell: str, problem: str, help: str) -> None:
        message = f"{table.described(column)} holds {cell}, {problem}"
        if row := next((i for i, cells in enumerate(table.sample, 1) if cells[column] == cell), 0):
            super().__init__(f"row {table.place(row - 1).line}, {message}", table.place(row - 1), help, "data")
        else:
            super().__init__(message, help=help, code="data")


def _learn(table: Table, facts: dict[str, str]) -> None:
    if SETTLED not in table.source.learnt:
        table.source.learnt.update(facts | ({"separator": table.grid.separator} if _has_separator(table) else {}))


def _has_separator(table: Table) -> bool:
    return table.width > 1 and bool(table.grid.separator)


def _is_another_programs(table: Table) -> bool:
    return _has_separator(table) and table.source.learnt.get("separator") not in (None, table.grid.separator)


def _proofs(cells: Iterable[str]) -> dict[str, str]:
    """For each decimal mark, a cell that is a number under that one alone."""
    return {marks: cell for cell in reversed(list(cells)) if len(marks := decimal_marks(cell)) == 1}


def _proofs_of_all(table: Table, cells_of: Callable[[int], list[str]]) -> dict[str, str]:
    """Those of the columns of numbers, if they agree."""
    names = set(table.grid.whole.numeric if table.grid.whole else table.numeric_names())
    numeric = (column for column in range(table.width) if table.column_name(column) in names)
    proofs = _proofs(cell for column in numeric for cell in cells_of(column))
    return proofs if len(proofs) == 1 else {}


def decimal_mark(table: Table, column: int, key: str, seen: Sequence[str] = ()) -> str | None:
    """None if no cell of the column has a mark. `seen` is what the caller has read of it."""
    source = table.source
    if source.decimal:
        return source.decimal
    trained = source.learnt.get(f"decimal {key}")
    # Most large tables cannot hold a decimal comma at all, which spares them a search.
    is_plain = not table.grid.may_hold_commas and not table.grid.whole and trained != ","

    def cells_of(column: int) -> list[str]:
        return list(dict.fromkeys(row[column] for row in table.sample)) if is_plain else table.spellings(column)

    marked = [cell for cell in (*seen, *cells_of(column)) if ("." in cell or "," in cell) and is_number(cell)]
    doubtful, proofs = [cell for cell in marked if len(decimal_marks(cell)) == 2], _proofs(marked)
    if not proofs and (doubtful or SETTLED not in source.learnt):
        if is_plain not in table.proofs:
            table.proofs[is_plain] = _proofs_of_all(table, cells_of)
        proofs = dict(table.proofs[is_plain])
    mark = _mark_for(table, column, doubtful, proofs, trained) if doubtful else next(reversed(proofs), None)
    if mark:
        has_thousands = any({".": ",", ",": "."}[mark] in cell for cell in marked)
        _learn(table, {f"decimal {key}": mark} | ({"thousands": "yes"} if has_thousands else {}))
    return mark if marked else None


def _mark_for(table: Table, column: int, doubtful: Sequence[str], proofs: dict[str, str], trained: str | None) -> str:
    def are_fractions(mark: str) -> bool:
        return all(mark in cell for cell in doubtful)

    # A model that never saw thousands marked has no reason to take a comma for that.
    known = trained if trained and (are_fractions(trained) or "thousands" in table.source.learnt) else None
    is_foreign, usual = _is_another_programs(table), "," if table.grid.separator == ";" else "."
    if proofs and known and known not in proofs and not is_foreign:
        mark, cell = proofs.popitem()
        problem = f"and training's decimal mark was {known!r}, but {cell} here has {mark!r}"
        raise Doubt(table, column, doubtful[0], problem, _DECIMAL_HELP)
    if proofs:
        return next(reversed(proofs))
    if known and (known == usual or not is_foreign):
        return known
    if not known and are_fractions(usual) and (trained in (None, usual) or is_foreign):
        return usual
    cell = next((cell for cell in doubtful if usual not in cell), doubtful[0])
    raise Doubt(table, column, cell, "which could be thousands or a fraction", _DECIMAL_HELP)


def date_order(table: Table, column: int, key: str) -> str | None:
    """None if no cell begins with a day or a month in digits."""
    cells, learnt = table.spellings(column), table.source.learnt
    orders = possible_orders(cells)
    has_dots = bool(orders) and all(re.match(r"\d+\.", cell) for cell in cells if possible_orders([cell]))
    # How a program orders 1.2.2024 says nothing of how another orders 1/2/2024.
    trained = learnt.get(f"date {key}") if has_dots == (f"dotted date {key}" in learnt) else None
    trained = trained if trained in (DAY_FIRST, MONTH_FIRST) else None
    readings = {cell: {parse_date(cell, order) for order in (DAY_FIRST, MONTH_FIRST)} - {None} for cell in cells}
    doubtful = next((cell for cell, dates in readings.items() if len(dates) > 1), None)
    if doubtful and trained and trained not in orders and not _is_another_programs(table):
        problem = f"and training had the {trained}, but other cells here have the {orders[0]}"
        raise Doubt(table, column, doubtful, problem, DATE_HELP)
    if len(orders) > 1 and not trained and not has_dots:
        raise Doubt(table, column, doubtful or cells[0], "in which the day or the month could come first", DATE_HELP)
    order = trained if trained in orders else next(iter(orders), None)
    _learn(table, {f"date {key}": order or "any order"} | ({f"dotted date {key}": "yes"} if has_dots else {}))
    return order
