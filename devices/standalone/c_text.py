"""Users' text and numbers as C. Text only ever becomes a string literal or an identifier, never a comment."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path
from string import Template

_PLAIN = frozenset(range(32, 127)) - set(b'"\\?')  # Two question marks could begin a trigraph.


def c_string(text: str) -> str:
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in text.encode(errors="replace")) + '"'


def identifier(text: str) -> str:
    return re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """One for each name, and no two alike."""
    taken: list[str] = []
    for name in names:
        word = f"{prefix}_{identifier(name)}"
        while word in taken:
            word += "_"
        taken.append(word)
    return taken


def row(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def numbers(declaration: str, values: Iterable[object]) -> str:
    """An array, filled into lines."""
    lines = textwrap.wrap(", ".join(map(str, values)), 116, break_on_hyphens=False)
    return f"static const {declaration}[] = {{\n  " + "\n  ".join(lines) + "\n};"


def rows(declaration: str, items: Iterable[str]) -> str:
    """An array, with a line for each item."""
    return f"static const {declaration}[] = {{\n" + "".join(f"  {item},\n" for item in items) + "};"


def filled(template: str, **fields: str) -> str:
    return Template(Path(__file__).with_name(template).read_text("utf-8")).substitute(fields)
