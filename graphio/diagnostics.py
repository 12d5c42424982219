"""Errors and warnings that know their place in the user's file."""

from __future__ import annotations

import contextlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class SourceFile:
    """A file's name as the user gave it, and its text."""

    def __init__(self, path: str, text: str, shipped: bool = False, imported: bool = False) -> None:
        self.path = path
        self.text = text
        self.shipped = shipped  # Part of tfl itself, so errors point at the user's call instead.
        self.imported = imported  # An importer wrote the text, one node a line. The user's file has no such lines.

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def line(self, number: int) -> str:
        return self.lines[number - 1] if 0 < number <= len(self.lines) else ""


class Excerpt(SourceFile):
    """One line of a file that is too large to keep."""

    def __init__(self, path: str, number: int, text: str) -> None:
        super().__init__(path, text)
        self.number = number

    def line(self, number: int) -> str:
        return self.text if number == self.number else ""


class Location(NamedTuple):
    """A stretch of one line. Lines and columns count from 1."""

    source: SourceFile
    line: int
    column: int
    width: int = 1

    def __str__(self) -> str:
        if not self.source.imported:
            return f"{self.source.path}:{self.line}"
        key = re.match(r'\s*("(?:[^"\\]|\\.)*"):', self.source.line(self.line))
        return f"{self.source.path}, node {json.loads(key[1])}" if key else self.source.path

    @property
    def with_column(self) -> str:
        return str(self) if self.source.imported else f"{self}:{self.column}"


@dataclass
class Diagnostic:
    message: str
    location: Location | None = None
    help: str | None = None
    code: str = "error"
    node: str | None = None
    notes: tuple[str, ...] = ()
    severity: str = "error"

    def to_json(self) -> dict[str, object]:
        at = self.location
        in_text = at if at and not at.source.imported else None
        return {
            "severity": self.severity,
            "code": self.code,
            "message": self.message,
            "file": at.source.path if at else None,
            "line": in_text.line if in_text else None,
            "column": in_text.column if in_text else None,
            "node": self.node,
            "help": self.help,
            "notes": list(self.notes),
        }


class TflError(Exception):
    """A fault in the user's graph, data or run. It is shown without a traceback."""

    def __init__(
        self,
        message: str,
        location: Location | None = None,
        help: str | None = None,
        code: str = "error",
        node: str | None = None,
    ) -> None:
        super().__init__(message)
        self.diagnostics = [Diagnostic(message, location, help, code, node)]

    @classmethod
    def of(cls, diagnostics: list[Diagnostic]) -> TflError:
        error = cls("\n".join(diagnostic.message for diagnostic in diagnostics))
        error.diagnostics = diagnostics
        return error

    @property
    def first(self) -> Diagnostic:
        return self.diagnostics[0]

    def at(self, location: Location | None) -> TflError:
        """Gives a place to an error that was raised without one."""
        self.first.location = self.first.location or location
        return self


def warning(
    message: str,
    location: Location | None = None,
    help: str | None = None,
    code: str = "warning",
    node: str | None = None,
) -> Diagnostic:
    return Diagnostic(message, location, help, code, node, severity="warning")


class Notice(UserWarning):
    """What tfl left out of a file, or assumed. The command line prints each once."""

    diagnostic: Diagnostic  # No argument, so that a Notice can be sent to another process like any warning.


_recorded: ContextVar[list[Diagnostic] | None] = ContextVar("recorded_notices", default=None)


@contextlib.contextmanager
def recording_notices() -> Iterator[list[Diagnostic]]:
    """They are given as usual too."""
    notices: list[Diagnostic] = []
    token = _recorded.set(notices)
    try:
        yield notices
    finally:
        _recorded.reset(token)


def notify(diagnostic: Diagnostic) -> None:
    if (notices := _recorded.get()) is not None:
        notices.append(diagnostic)
    notice = Notice("; ".join(filter(None, (diagnostic.message, diagnostic.help))))
    notice.diagnostic = diagnostic
    warnings.warn(notice, stacklevel=2)


def announce(message: str, help: str | None = None) -> None:
    notify(warning(message, help=help, code="assumed"))


def did_you_mean(word: str, candidates: Iterable[str]) -> str | None:
    import difflib

    if len(word) > 200:  # Comparing takes the square of the length.
        return None
    by_folded = {name.casefold(): name for name in candidates if abs(len(name) - len(word)) <= max(4, len(word))}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.6)
    return f"did you mean {by_folded[matches[0]]}?" if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The nearest choice, or else the choices."""
    names = list(choices)
    return did_you_mean(word, names) or (f"choose from {listed(names, 'or')}" if names else "there are none")


def listed(words: Iterable[object], conjunction: str = "and", most: int = 16) -> str:
    items = [str(word) for word in words]
    if len(items) > most:
        items[most:] = [f"{len(items) - most} more"]
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if len(items) > 1 else "".join(items)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            break
        count /= 1024 if unit != "TiB" else 1
    return f"{count:,.0f} {unit}" if unit == "bytes" else f"{count:,.1f} {unit}"
