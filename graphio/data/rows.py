"""Cuts the text of a table into rows and cells, whatever separates them."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfl.graphio.data.cells import clean, is_number
from tfl.graphio.diagnostics import Location, SourceFile, TflError

SAMPLE = 200  # How many rows decide a table's layout.
_DELIMITERS = "\t;|,"  # The comma comes last, because it also turns up inside numbers and sentences.
_HINT = re.compile(r"""\s*"?sep=([^"\n])"?[,;]*\n""", re.IGNORECASE)  # Excel's way to name the delimiter.
_END = "\0"  # A last row that no file holds. A quote that is never closed swallows it.


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cleaned(self) -> Row:
        return Row(self.line, [clean(cell) for cell in self.cells])


def name_key(name: str) -> str:
    """What two spellings of one column's name share. numpy writes `# ` before a header."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", clean(name)).removeprefix("# ").casefold())


def holds_names(row: Row, names: Sequence[str]) -> bool:
    return 0 < len(set(names)) <= len(row.cells) and set(map(name_key, names)) <= set(map(name_key, row.cells))


def usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it. Later rows win a tie over titles."""
    width, count = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0] if rows else (0, 0)
    return width, count / max(len(rows), 1)


def split_rows(source: SourceFile, delimiter: str) -> Iterator[Row]:
    """The rows that are not empty."""
    hint = _HINT.match(source.text)
    skipped = hint[0].count("\n") if hint else 0
    lines: Iterator[str] = (match[0] for match in re.finditer(r".*\n|.+", source.text))
    lines = (" ".join(line.removeprefix("# ").split()) + "\n" for line in lines) if delimiter == " " else lines
    reader = csv.reader(itertools.chain(lines, [_END]), delimiter=delimiter, skipinitialspace=True)
    line, problem = 1, "a quote is never closed"
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                break
            if line > skipped and any(map(clean, cells)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        problem = str(error)
    raise TflError(f"cannot read row {line}: {problem}", Location(source, line, 1), "check its quotes", "data")


def _sample(source: SourceFile, delimiter: str) -> list[Row]:
    """As far as it can be read, since a quote may be at fault only under the wrong delimiter."""
    rows: list[Row] = []
    with contextlib.suppress(TflError):
        rows.extend(itertools.islice(split_rows(source, delimiter), SAMPLE))
    return rows


def choose_delimiter(source: SourceFile, names: Sequence[str]) -> str:
    if hint := _HINT.match(source.text):
        return hint[1]

    def merit(delimiter: str) -> tuple[bool, bool]:
        rows = _sample(source, delimiter)
        width, share = usual_width(rows)
        named = any(len(row.cells) == width and holds_names(row, names) for row in rows)
        return named, width > 1 and (share > 0.5 or len(rows[-1].cells) == width)

    merits = {delimiter: merit(delimiter) for delimiter in _DELIMITERS}
    best = max(merits, key=merits.__getitem__)
    return best if any(merits[best]) or not _is_spaced(_sample(source, " ")) else " "


def _is_spaced(rows: list[Row]) -> bool:
    """Whether spaces separate numbers, as in what numpy's savetxt writes, and not words or a number's thousands."""
    later = [row.cleaned().cells for row in rows[len(rows) // 2 :]]
    are_numbers = all(len(cells) > 1 and all(map(is_number, cells)) for cells in later)
    return are_numbers and not all(is_number(" ".join(cells)) for cells in later)
