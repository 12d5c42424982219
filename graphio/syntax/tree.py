"""The values of a YAML or JSON file. Each knows its line and column."""

from __future__ import annotations

from dataclasses import dataclass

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
