"""How errors, tables and results look in a terminal."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import click

from tfl.graphio.diagnostics import Diagnostic, Location, Notice

_COLOURS = {"error": "red", "warning": "yellow"}
_LONGEST_LINE = 140


def use_colour(stream: IO[str]) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """Users' text must not be able to drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def _columns(text: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _excerpt(location: Location) -> tuple[str, int, int]:
    """The line, cut down if it is long, and where and how far to underline it."""
    line, start = location.source.line(location.line).replace("\t", " "), location.column - 1
    if len(line) > _LONGEST_LINE:
        cut = max(0, start - _LONGEST_LINE // 3)
        line = (
            ("..." if cut else "")
            + line[cut : cut + _LONGEST_LINE]
            + ("..." if cut + _LONGEST_LINE < len(line) else "")
        )
        start += (3 if cut else 0) - cut
    marked = line[start : start + location.width] if location.width else line[start:]
    return printable(line), _columns(line[:start]), max(1, _columns(marked))


def render_diagnostic(diagnostic: Diagnostic, colour: bool = False) -> str:
    def styled(text: str, foreground: str | None = None) -> str:
        return click.style(text, fg=foreground, bold=True) if colour else text

    accent = _COLOURS[diagnostic.severity]
    lines = [styled(diagnostic.severity, accent) + styled(f": {printable(diagnostic.message)}")]
    if (at := diagnostic.location) and at.source.imported:
        lines.append(f"  {styled('-->', 'blue')} {printable(str(at))}")
    elif at:
        text, indent, width = _excerpt(at)
        margin = " " * (len(str(at.line)) + 1)
        lines += [
            f"{margin}{styled('-->', 'blue')} {printable(at.source.path)}:{at.line}:{at.column}",
            styled(f"{margin} |", "blue"),
            styled(f" {at.line} |", "blue") + f" {text}",
            styled(f"{margin} |", "blue") + " " * (indent + 1) + styled("^" * width, accent),
        ]
    lines += [f"{styled('note')}: {printable(note)}" for note in diagnostic.notes]
    return "\n".join(lines + ([f"{styled('help', 'cyan')}: {printable(diagnostic.help)}"] if diagnostic.help else []))


def render_diagnostics(diagnostics: Iterable[Diagnostic]) -> str:
    return "\n\n".join(render_diagnostic(diagnostic, use_colour(sys.stderr)) for diagnostic in diagnostics)


def print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    if text := render_diagnostics(diagnostics):
        print(text, file=sys.stderr)


def warn(diagnostic: Diagnostic) -> None:
    print_diagnostics([diagnostic])


@contextlib.contextmanager
def showing_notices() -> Iterator[None]:
    """Prints each of the readers' notices once, as a warning."""

    def show(message: Warning | str, *details: Any) -> None:
        if not isinstance(message, Notice):
            show_other(message, *details)
        elif str(message) not in shown:
            shown.add(str(message))
            warn(message.diagnostic)

    shown: set[str] = set()
    with warnings.catch_warnings(action="always", category=Notice):
        show_other, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
        yield


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def github_annotation(diagnostic: Diagnostic) -> str:
    def escaped(text: str, special: str = "") -> str:
        return "".join(f"%{ord(c):02X}" if c in "%\r\n" + special else c for c in text)

    at = diagnostic.location
    fields: dict[str, object] = {"file": at.source.path} if at else {}
    notes = diagnostic.notes
    if at and at.source.imported:
        notes = (f"in {at}", *notes)
    elif at:
        fields |= {"line": at.line, "col": at.column, "endColumn": at.column + max(at.width, 1)}
    properties = ",".join(
        f"{key}={escaped(str(value), ':,')}" for key, value in {**fields, "title": diagnostic.code}.items()
    )
    text = "\n".join([diagnostic.message, *notes, *([f"help: {diagnostic.help}"] if diagnostic.help else [])])
    return f"::{diagnostic.severity} {properties}::{escaped(text)}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[int] = ()) -> None:
    """Plain aligned columns, so that a line can be piped to grep or awk. The columns in `right` hold numbers."""
    cells, numeric = [list(header), *([printable(cell) for cell in row] for row in rows)], set(right)
    widths = [max(_columns(row[i]) for row in cells) for i in range(len(header))]
    for number, row in enumerate(cells):
        padded = [(" " * (width - _columns(cell)), cell) for cell, width in zip(row, widths, strict=True)]
        line = "  ".join(
            space + cell if i in numeric else cell + space for i, (space, cell) in enumerate(padded)
        ).rstrip()
        print(click.style(line, bold=True) if number == 0 and use_colour(sys.stdout) else line)


def terminal_width() -> int:
    return shutil.get_terminal_size((100, 24)).columns  # A log has no width, and most show this much.


def fitted(names: Sequence[str], width: int) -> str:
    """As many of the names as there is room for. One that is too long keeps its end, which says the most."""
    for count in range(len(names), 0, -1) if len(names) < width else range(width, 0, -1):
        rest = f" +{len(names) - count}" if count < len(names) else ""
        if len(text := ", ".join(names[:count]) + rest) <= width:
            return text
    return "..." + text[-max(width - 3, 1) :] if names else ""


def print_json(value: Any) -> None:
    from tfl.graphio.data.tensors.literals import to_json

    print(to_json(value), flush=True)


def format_measures(values: dict[str, float]) -> str:
    return "  ".join(f"{printable(name)} {value:.4g}" for name, value in values.items())
