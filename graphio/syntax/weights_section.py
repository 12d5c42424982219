"""The `weights` section: where a graph's weights are, and how their stored names differ from its variables'."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tfl.graphio.syntax import fields
from tfl.graphio.syntax.tree import Tree

WEIGHTS_KEYS = ("file", "prefix", "rename", "tied", "unused", "optional")


@dataclass(frozen=True)
class Weights:
    file: str | None = None  # What is restored unless the user names something else.
    prefix: str = ""  # A stored name may have it where the variable has not, or the reverse.
    rename: dict[str, str] = field(default_factory=dict)  # From a stored name to the variable's. Each may hold one *.
    tied: dict[str, tuple[str, ...]] = field(default_factory=dict)  # The other names that a variable may be stored by.
    unused: tuple[str, ...] = ()  # Patterns of stored tensors that have no say in the results.
    optional: tuple[str, ...] = ()  # Variables that keep their initial values if they are not stored.

    def stored_names(self, stored: Iterable[str], variables: Collection[str]) -> dict[str, str]:
        """The stored name for each name of the graph. A tensor that is neither used nor `unused` keeps its own."""
        known = {*variables, *(other for others in self.tied.values() for other in others)}
        found: dict[str, str] = {}
        for key in stored:
            name = self._renamed(key)
            spellings = [name, name.removeprefix(self.prefix), self.prefix + name]
            if own := next((spelling for spelling in spellings if spelling in known), None):
                found[own if own not in found else f"{key} (a second {own})"] = key
            elif not any(_matched(pattern, spelling) for pattern in self.unused for spelling in spellings):
                found[name] = key
        for name, others in self.tied.items():
            copies = [found[other] if other in variables else found.pop(other) for other in others if other in found]
            if copies and name in variables:
                found.setdefault(name, copies[0])
        return found

    def _renamed(self, name: str) -> str:
        for old, new in self.rename.items():
            if match := _matched(old, name):
                name = new.replace("*", "".join(match.groups()))
        return name


def _matched(pattern: str, name: str) -> re.Match[str] | None:
    return re.fullmatch("(.*)".join(map(re.escape, pattern.split("*", 1))), name)


def read_weights(tree: Tree) -> Weights:
    entries = fields.mapping(tree, "weights", WEIGHTS_KEYS).entries

    def mapping(key: str) -> dict[str, Tree]:
        return fields.mapping(entries[key], key).entries if key in entries else {}

    def names(tree: Tree | None, what: str) -> tuple[str, ...]:
        return tuple(reference.name for reference in fields.references(tree, what))

    return Weights(
        fields.text(entries["file"], "file") if "file" in entries else None,
        fields.text(entries["prefix"], "prefix") if "prefix" in entries else "",
        {old: fields.text(new, "a new name") for old, new in mapping("rename").items()},
        {name: names(others, "tied") for name, others in mapping("tied").items()},
        names(entries.get("unused"), "unused"),
        names(entries.get("optional"), "optional"),
    )
