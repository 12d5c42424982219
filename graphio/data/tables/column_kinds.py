"""Decides what each column of a table is: a number, a category, a date, a text, or nothing to learn from."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl.graphio.data.tables.cells import clean, decimal_marks, is_missing, is_quantity, number_of
from tfl.graphio.data.tables.dates import is_date
from tfl.graphio.data.tables.table import Table
from tfl.graphio.diagnostics import TflError, counted, listed

NUMBER, CATEGORY, DATE, TEXT, IGNORE = KINDS = ("number", "category", "date", "text", "ignore")

_JUDGED = 2000  # Different cells, of those that are no plain numbers.
_FEW = 50  # Different values, which are a category whatever they look like.
_MOST_GAP_WORDS, _MOSTLY = 3, 0.9
_NEARLY_ALL_DIFFERENT = 0.95
_ID_NAME = re.compile(r"(?i:(?:^|[\W_])(?:id|uuid|guid|key|no|nr|number|index|rownames?)$|^id[\W_])|[a-z](?:Id|ID)$")
_CODE_NAME = re.compile(r"(?i)(?:^|[\W_])(?:zip|zip_?code|post(?:al)?[ _]?code)$")
_LEADING_ZERO = re.compile(r"0[0-9]+")
_WORD = re.compile(r"[^\W\d_]{2,}")
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


@dataclass
class Profile:
    """A column, as far as deciding needs it."""

    name: str
    position: int
    keys: NDArray[
        Any
    ]  # For each row a number that equal cells share, in the order of numbers. NaN is a blank or a gap.
    others: Counter[str]  # The cells that are no plain numbers, with how often each occurs.
    first_cells: list[str]
    date_format: str | None
    kind: str = NUMBER
    reason: str = ""
    gap_words: tuple[str, ...] = ()  # Which stand among its numbers.

    @property
    def distinct(self) -> int:
        return len(np.unique(self.keys[~np.isnan(self.keys)]))

    @property
    def filled(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.keys)))


def profile_of(table: Table, column: int) -> Profile:
    everything = table.grid.plain_numbers([column], ".")[:, 0]
    keys, cells = np.array(table.data_rows(everything)), Counter[str]()
    if np.isnan(keys).any():
        distinct, codes = table.grid.other_cells([column], ".")
        used, codes, counts = np.unique(
            codes[table.kept[np.isnan(everything)]], return_inverse=True, return_counts=True
        )
        cleaned = [clean(distinct[code]) for code in used.tolist()]
        for cell, count in zip(cleaned, counts.tolist(), strict=True):
            cells[cell] += count
        beyond = float(np.abs(keys[np.isfinite(keys)]).max(initial=0)) * 2 + 1
        key_of = {cell: _key(cell, beyond + i) for i, cell in enumerate(cells)}
        keys[np.isnan(keys)] = np.array([key_of[cell] for cell in cleaned])[codes]
    others = Counter({cell: count for cell, count in cells.items() if not is_missing(cell) and cell.lower() != "nan"})
    first_cells = [row[column] for row in table.sample]
    return Profile(table.column_name(column), column, keys, others, first_cells, table.source.date_format)


def _key(cell: str, otherwise: float) -> float:
    if is_missing(cell):
        return np.nan
    return float(number_of(cell, marks[0])) if (marks := decimal_marks(cell)) else otherwise


def _words(profile: Profile) -> Counter[str]:
    return Counter({cell: count for cell, count in profile.others.most_common(_JUDGED) if not decimal_marks(cell)})


def share_of_words(profile: Profile) -> float:
    """Of the cells that are no gaps."""
    judged = sum(count for _, count in profile.others.most_common(_JUDGED))
    return _words(profile).total() / max(judged, 1) * profile.others.total() / max(profile.filled, 1)


def decide(profile: Profile, kind: str | None, table_name: str) -> None:
    """Sets its kind and the reason for it. `kind` is the user's choice."""
    words, share = _words(profile), share_of_words(profile)
    are_gaps = len(words) <= _MOST_GAP_WORDS and not any(map(is_quantity, words))
    if kind is None and not profile.filled:
        profile.kind, profile.reason = IGNORE, "empty"
    elif kind is None and profile.distinct == 1 and profile.filled == len(profile.keys):
        profile.kind, profile.reason = IGNORE, "always the same"
    elif kind is None and (share <= 1 - _MOSTLY or (are_gaps and profile.distinct > _FEW)):
        profile.kind, profile.reason = _kind_of_numbers(profile)
    elif kind is None:
        profile.kind, profile.reason = _kind_of_words(profile, words, table_name)
    else:
        profile.kind, profile.reason = kind, "as asked"
    if profile.kind == NUMBER and words and are_gaps and share < 1:
        profile.gap_words = tuple(words)
        profile.reason = f"{listed(map(repr, words))} as a gap"


def _kind_of_numbers(profile: Profile) -> tuple[str, str]:
    values, cells = profile.keys[~np.isnan(profile.keys)], [cell for cell in profile.first_cells if cell]
    are_whole, distinct = bool((values == np.rint(values)).all()), profile.distinct
    is_named = bool(_ID_NAME.search(profile.name))
    is_code = bool(_CODE_NAME.search(profile.name)) or (
        any(map(_LEADING_ZERO.fullmatch, cells)) and min(map(len, cells)) > 2
    )
    if are_whole and distinct >= _NEARLY_ALL_DIFFERENT * len(profile.keys) and distinct > 10:
        is_numbering = distinct == len(values) and (bool((np.diff(values) > 0).all()) or np.ptp(values) == distinct - 1)
        if is_named or is_code or is_numbering:
            return IGNORE, "an identifier"
    if are_whole and (is_code or (is_named and profile.name.lower().endswith("id"))):
        return CATEGORY, counted(distinct, "code")
    return NUMBER, ""


def _kind_of_words(profile: Profile, words: Counter[str], table_name: str) -> tuple[str, str]:
    some, distinct = list(words)[:200], profile.distinct
    if sum(is_date(cell, profile.date_format) for cell in some) > _MOSTLY * len(some):
        return DATE, ""
    lengths = [
        len(_WORD.findall(cell)) + len(_UNSPACED.findall(cell)) / 2
        for cell in some
        if " " in cell or not cell.isascii()
    ]
    is_mostly_different = distinct >= _NEARLY_ALL_DIFFERENT * profile.filled and distinct > 10
    if (distinct > _FEW or is_mostly_different) and sum(lengths) >= 3 * len(some) and distinct > profile.filled / 20:
        return TEXT, ""
    if distinct > _FEW and sum(map(is_quantity, some)) > _MOSTLY * len(some):
        message = (
            f"column {profile.name} of {table_name} holds amounts or times such as {some[0]!r}, and no plain numbers"
        )
        help = f"save them as numbers, or pass --column '{profile.name}=ignore' or '{profile.name}=category'"
        raise TflError(message, help=help, code="data")
    return (IGNORE, "an identifier") if is_mostly_different else (CATEGORY, counted(distinct, "value"))
