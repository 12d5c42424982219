"""Numbers as people and spreadsheets spell them."""

from __future__ import annotations

import re

_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "?", "-", "--", "–", "—"})  # noqa: RUF001
_WORDS = {
    "true": "1",
    "false": "0",
    "nan": "nan",
    "inf": "inf",
    "+inf": "inf",
    "-inf": "-inf",
    "infinity": "inf",
    "-infinity": "-inf",
}
_SPACERS = " '\u00a0\u202f\u2009\u2019"


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}{_SPACERS}][0-9]{{3}})+"
    return re.compile(rf"[-+\u2212]?(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_WITH_UNIT = re.compile(
    r"[-+(]?\s*[$€£¥]?\s*-?[0-9][0-9.,\s]*(?:[%$€£¥)-]|\s[A-Za-z]{1,3})?|[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}.*"
)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def decimal_marks(cell: str) -> str:
    """The decimal marks under which the cell is a number: none, one or both of `.` and `,`."""
    return (
        ".,"
        if cell.lower() in _WORDS
        else "".join(mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell))
    )


def is_number(cell: str) -> bool:
    return bool(decimal_marks(cell))


def is_quantity(cell: str) -> bool:
    """Whether it is an amount or a date, such as `12%` or `$5`: not a number, and surely no class either."""
    return bool(_WITH_UNIT.fullmatch(cell))


def plain_number(cell: str, decimal: str) -> str:
    """A number as Python spells it."""
    grouping = "," if decimal == "." else "."
    plain = cell.translate({ord(c): None for c in grouping + _SPACERS} | {ord(decimal): ".", 0x2212: "-"})
    return _WORDS.get(cell.lower(), plain)
