"""Chooses what separates a table's cells.

DuckDB's own sniffer prefers the most columns, so it splits `1,5;2,5` at its decimal commas and drops the header above.
Here it splits the first lines at each candidate, and the most even result wins.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfl.graphio.data.tables.cells import is_number
from tfl.graphio.data.tables.grid import SAMPLE, Row
from tfl.graphio.data.tables.headers import holds_names
from tfl.graphio.data.tables.text_grid import TextGrid
from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax.data_source import Source

_SEPARATORS = "\t;|,"  # The comma comes last, because it also turns up inside numbers and sentences.
_MOST_LINES, _LONGEST_HEAD = 50_000, 2**21  # Of the sample, whose cells may hold many lines.
_HINT = re.compile(r"""\s*"?sep=([^"\n])"?[,;]*\n""", re.IGNORECASE)  # Excel's way to name the separator.


class _Merit(NamedTuple):
    holds_names: bool = False
    is_table: bool = False
    share_of_even_rows: float = 0.0
    share_of_numbers: float = 0.0


def read_grid(pieces: Iterator[str], name: str, source: Source) -> TextGrid:
    first, separator = next(pieces, ""), source.separator
    while first.count('"') % 2 and len(first) < _LONGEST_HEAD and (following := next(pieces, "")):
        first += following
    if hint := _HINT.match(first):
        first, separator = "\n" * hint[0].count("\n") + first[hint.end() :], separator or hint[1]
    separator = separator or _best_separator(_head(first), name, source)
    return TextGrid(name, itertools.chain([first], pieces), separator, source.quotes)


def _head(text: str) -> str:
    """Enough lines for a sample, ending outside any quotes."""
    lines = text.lstrip("\n").split("\n", _MOST_LINES)[:_MOST_LINES]
    quotes = itertools.accumulate(line.count('"') for line in lines)
    ends = list(itertools.islice((count for count, total in enumerate(quotes, 1) if total % 2 == 0), 2 * SAMPLE))
    is_enough = ends and 2 * ends[-1] > min(len(lines), 2 * SAMPLE)  # Or else some quote is never closed.
    return "\n".join(lines[: ends[-1] if is_enough else 2 * SAMPLE])


def _best_separator(head: str, name: str, source: Source) -> str:
    def sample(separator: str) -> list[Row]:
        for quotes in (source.quotes, False):  # A quote may be at fault only under the wrong separator.
            with contextlib.suppress(TflError):
                return TextGrid(name, [head], separator, quotes).first_rows()
        return []

    # One that the text lacks stands for a single column.
    absent = [separator for separator in _SEPARATORS if separator not in head][:1]
    candidates = [separator for separator in _SEPARATORS if separator in head or separator in absent]
    merits = {separator: _merit(sample(separator), source.names) for separator in candidates}
    best = max(merits, key=merits.__getitem__)
    if merits[best].is_table:
        if rival := next((other for other in merits if other != best and merits[other] == merits[best]), None):
            help = f"say which it is in the source, as in separator: {rival!r}".replace("'", '"')
            raise TflError(f"{name} could be split at {best!r} or at {rival!r}", source.location, help, "data")
    elif not merits[best].holds_names and " " in head and _is_spaced(sample(" "), name, source):
        return " "
    return best


def _merit(rows: Sequence[Row], names: Sequence[str]) -> _Merit:
    if not rows:
        return _Merit()
    width, count = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]  # Later rows beat titles.
    is_named = any(len(row.cells) == width and holds_names(row.cells, names) for row in rows)
    if width == 1 or (2 * count <= len(rows) and len(rows[-1].cells) != width):
        return _Merit(is_named)
    cells = [cell for cell in rows[len(rows) // 2].cleaned().cells if cell]
    return _Merit(is_named, True, count / len(rows), sum(map(is_number, cells)) / max(len(cells), 1))


def _is_spaced(rows: Sequence[Row], name: str, source: Source) -> bool:
    """Whether spaces separate numbers, as in what numpy's savetxt writes, and not words or a number's thousands."""
    later = [row.cleaned().cells for row in rows[len(rows) // 2 :]]
    if not all(len(cells) > 1 and all(map(is_number, cells)) for cells in later):
        return False
    if not all(is_number(" ".join(cells)) for cells in later):
        return True
    if len({len(row.cells) for row in rows}) > 1:
        return False
    help = 'say separator: " " in the source for several columns, or separator: ";" for one'
    message = f"the spaces in {' '.join(later[0])} of {name} could separate columns or thousands"
    raise TflError(message, source.location, help, "data")
