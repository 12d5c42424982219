"""Reads dates and times as people write them, and takes them apart into numbers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import datetime

_EPOCH = datetime(1970, 1, 1)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = r"(?:(?:T|,? )(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?)? ?(?P<half>[ap]m)?)?"
_ZONE = r"(?: ?(?:Z|UTC|GMT|(?<=\d)[-+]\d\d(?::?\d\d)?))?"
_NAME = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_SURE_FORMS = [
    re.compile(form + _TIME + _ZONE, re.IGNORECASE)
    for form in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
        r"(?P<year>\d{4})-(?P<month>\d\d)",
        rf"(?P<day>\d\d?)[-. ]+{_NAME}[-, ]+{_YEAR}",
        rf"{_NAME} (?P<day>\d\d?),? (?P<year>\d{{4}})",
        rf"{_NAME}[- ](?P<year>\d{{4}})",
    )
]
DAY_FIRST, MONTH_FIRST = "day first", "month first"
_ORDERS = {
    order: re.compile(rf"(?P<{first}>\d\d?)[-/.](?P<{second}>\d\d?)[-/.]{_YEAR}{_TIME}{_ZONE}", re.IGNORECASE)
    for order, first, second in ((DAY_FIRST, "day", "month"), (MONTH_FIRST, "month", "day"))
}
_CENTURY_BREAK = 69  # Two digits stand for a year from 1969 to 2068, as in POSIX.
PARTS: dict[str, Callable[[datetime], float]] = {
    "year": lambda date: date.year,
    "month": lambda date: date.month,
    "day": lambda date: date.day,
    "weekday": datetime.weekday,
    "day_of_year": lambda date: date.timetuple().tm_yday,
    "hour": lambda date: date.hour,
    "minute": lambda date: date.minute,
    "days": lambda date: (date - _EPOCH).total_seconds() / 86400,
}


def parse_date(cell: str, order: str | None = None, pattern: str | None = None) -> datetime | None:
    """The time on the clock that wrote it, whatever its zone. `order` decides 03/04/2020, and `pattern` comes first."""
    try:
        if pattern:
            return datetime.strptime(cell, pattern).replace(tzinfo=None)
    except (ValueError, re.error):
        pass
    forms = [*_SURE_FORMS, *([_ORDERS[order]] if order in _ORDERS else [])]
    if not (match := next(filter(None, (form.fullmatch(cell) for form in forms)), None)):
        return None
    parts = match.groupdict()
    year, month, hour = int(parts["year"]), parts["month"].lower(), int(parts["hour"] or 0)
    try:
        return datetime(
            year if len(parts["year"]) == 4 else year + (1900 if year >= _CENTURY_BREAK else 2000),
            _MONTHS.index(month) + 1 if month in _MONTHS else int(month),
            int(parts.get("day") or 1),
            hour % 12 + 12 * (parts["half"].lower() == "pm") if parts["half"] else hour,
            int(parts["minute"] or 0),
            int(parts["second"] or 0),
        )
    except ValueError:
        return None


def is_date(cell: str, pattern: str | None = None) -> bool:
    return any(parse_date(cell, order, pattern) for order in _ORDERS)


def possible_orders(cells: Sequence[str]) -> list[str]:
    """Those under which the most cells are dates. None is needed if no cell begins with a day or month in digits."""
    doubtful = [cell for cell in cells if _ORDERS[DAY_FIRST].fullmatch(cell)]
    counts = {order: sum(parse_date(cell, order) is not None for cell in doubtful) for order in _ORDERS}
    return [order for order, count in counts.items() if doubtful and count == max(counts.values())]
