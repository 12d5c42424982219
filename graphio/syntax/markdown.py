"""A graph or a table that is copied from a Markdown page may bring its code fence along."""

from __future__ import annotations

import re


def unfenced(text: str) -> str:
    """Its lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```\w* *(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text
