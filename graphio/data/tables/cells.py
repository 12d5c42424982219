"""Numbers and words as people and spreadsheets spell them."""

from __future__ import annotations

import re
import unicodedata

_MISSING = frozenset({
    "", "na", "n/a", "null", "none", "?", "\\n", "<na>", "-", "--", "\u2013", "\u2014",
    "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!",
})  # fmt: skip
_WORDS = {"true": "1", "false": "0"} | {
    sign + word: sign + word for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")
}
# Full-width letters and digits, minus signs and apostrophes become ASCII, and invisible marks go.
_PLAIN_FORMS = (
    {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
    | {0x2212: ord("-"), 0x2019: ord("'")}
    | dict.fromkeys((0xFEFF, 0x200B, 0x200E, 0x200F, 0xAD))
)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_CURRENCY = "[$€£¥₹]"


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping} '][0-9]{{3}})+"
    digits = rf"(?:(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)"
    return re.compile(rf"[-+]?{digits}(?:[eE][-+]?[0-9]+)?|\({digits}\)|{digits}-")  # Accountants write (1) or 1-.


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_QUANTITY = re.compile(
    "|".join(
        [
            rf"[-+(]? ?{_CURRENCY}? ?-?[0-9][0-9.,' ]*(?:%|{_CURRENCY}|[)-]| ?°[CF]?|(?<= )[a-z]{{1,3}})?",
            r"[-+]?[0-9]+[.,][0-9]+ ?[^\W\d]\S*",
            r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}.*|[0-9]{1,2}:[0-9]{2}(?::.*| ?[ap]m)?",
            rf"[0-9]{{1,2}}[-. ]+{_MONTH}[-., ]+[0-9]{{2,4}}|{_MONTH}\.? [0-9]{{1,2}}, [0-9]{{4}}",
        ]
    ),
    re.IGNORECASE,
)


def clean(cell: str) -> str:
    """The cell without the differences that a reader cannot see."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).translate(_PLAIN_FORMS)
    cell = " ".join((_COLOUR_CODE.sub("", cell) if "\x1b" in cell else cell).split())
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell  # How Excel is told to keep zeros.


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def decimal_marks(cell: str) -> str:
    """The decimal marks under which the cell is a number: none, one or both of `.` and `,`."""
    if cell.lower() in _WORDS:
        return ".,"
    return "".join(mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(decimal_marks(cell))


def is_quantity(cell: str) -> bool:
    """Whether it is an amount, a date or a time, such as `12%` or `$5`: not a number, and surely no class either."""
    return bool(_QUANTITY.fullmatch(cell))


def number_of(cell: str, decimal: str = ".") -> int | float:
    """The value of a cell that is a number under this decimal mark. Integers keep every digit."""
    text = _WORDS.get(cell.lower()) or re.sub(r"[ ',]" if decimal == "." else r"[ '.]", "", cell).replace(",", ".")
    if text.endswith((")", "-")):
        text = "-" + text.strip("()-")
    return int(text) if len(text) <= 21 and text.lstrip("+-").isdigit() else float(text)
