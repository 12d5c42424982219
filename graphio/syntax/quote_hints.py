"""Shows how to quote a line where YAML's own punctuation cut an expression short."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

_ENTRY = re.compile(r"""(\s*(?:- )?(?:"[^"]*"|'[^']*'|[^:{\["'][^:]*):\s+|\s*- )(.*)""")
_NEEDS_QUOTES = re.compile(r"[,\[\]{}]|: | #|^[*&!%@`|>]")
_PLAIN_LIST = re.compile(r"\[(?!.*\bfor\b)[\w\s.,+\-]*\]")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


def quoting_help(line: str) -> str | None:
    """Help that shows `line` with its expressions quoted, if that could be the trouble."""
    match = _ENTRY.fullmatch(line)
    if not match:
        return None
    key, value = match.groups()
    comment = next((at for at, _ in _unquoted(value) if value.startswith(" #", at)), len(value))
    value = value[:comment].strip()
    if sum(map(value.count, "([{")) != sum(map(value.count, ")]}")) or _quoted(value) == value:
        return None
    return f"YAML reads part of this expression as its own punctuation, so quote it: {key.lstrip()}{_quoted(value)}"


def _unquoted(text: str) -> Iterator[tuple[int, int]]:
    """Each position outside quotes, with its depth in brackets."""
    depth, quote = 0, ""
    for at, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"":
            quote = character
        else:
            depth += (character in "([{") - (character in ")]}")
            yield at, depth


def _quoted(value: str, depth: int = 0) -> str:
    if value.startswith("{") and value.endswith("}") and depth < 10:
        inner = value[1:-1]
        commas = [at for at, level in _unquoted(inner) if level == 0 and inner[at] == ","]
        entries = [inner[start + 1 : end].strip() for start, end in zip([-1, *commas], [*commas, None], strict=True)]
        pairs = [entry.partition(": ") for entry in entries]
        return "{" + ", ".join(key + colon + _quoted(item.strip(), depth + 1) for key, colon, item in pairs) + "}"
    if _QUOTED.fullmatch(value) or _PLAIN_LIST.fullmatch(value):
        return value
    if _NEEDS_QUOTES.search(value) or value.startswith(("'", '"')):
        return json.dumps(value, ensure_ascii=False)
    return value
