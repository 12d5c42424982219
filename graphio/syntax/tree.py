"""The values of a YAML or JSON file. Each knows its line and column."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tfl.graphio.diagnostics import Location


@dataclass(slots=True)
class Scalar:
    value: bool | int | float | str | None
    text: str
    location: Location
    quoted: bool = False


@dataclass(slots=True)
class Sequence:
    items: list[Tree]
    location: Location


@dataclass(slots=True)
class Mapping:
    entries: dict[str, Tree]
    keys: dict[str, Location]
    location: Location


Tree = Scalar | Sequence | Mapping


def tree_of(value: Any, location: Location) -> Tree:
    """For data that is parsed already."""
    if isinstance(value, dict):
        entries = {key: tree_of(item, location) for key, item in value.items()}
        return Mapping(entries, dict.fromkeys(value, location), location)
    if isinstance(value, list):
        return Sequence([tree_of(item, location) for item in value], location)
    return Scalar(value, str(value), location, quoted=isinstance(value, str))
