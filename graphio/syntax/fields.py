"""Takes typed values out of a tree, with an error at the value's place when it is something else."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tfl.graphio.diagnostics import Location, TflError, suggest
from tfl.graphio.syntax.tree import Mapping, Scalar, Sequence, Tree


class Reference(NamedTuple):
    """A name or pattern, and where it was written."""

    name: str
    location: Location | None = None


def wrong_value(tree: Tree, what: str, expected: str) -> TflError:
    found = (tree.text or "nothing") if isinstance(tree, Scalar) else f"a {_KINDS[type(tree)]}"
    help = "quotes make it text, so remove them" if isinstance(tree, Scalar) and tree.quoted and tree.text else None
    return TflError(f"{what} must be {expected}, not {found[:80]}", tree.location, help, "format")


_KINDS = {Sequence: "list", Mapping: "mapping"}


def is_null(tree: Tree | None) -> bool:
    return tree is None or (isinstance(tree, Scalar) and tree.value in (None, ""))


def mapping(tree: Tree, what: str, keys: Collection[str] | None = None) -> Mapping:
    if not isinstance(tree, Mapping):
        error = wrong_value(tree, what, "a mapping of `name: value` entries")
        error.first.help = "write each entry on a line of its own, with a space after the colon and no dash before it"
        raise error
    if keys is not None:
        errors = [
            TflError(f"{what} has no key called {key}", place, suggest(key, keys), "unknown-key").first
            for key, place in tree.keys.items()
            if key not in keys
        ]
        if errors:
            raise TflError.of(errors)
    return tree


def text(tree: Tree, what: str) -> str:
    if not isinstance(tree, Scalar) or not tree.text:
        raise wrong_value(tree, what, "text")
    return tree.text


def integer(tree: Tree, what: str, least: int) -> int:
    value = tree.value if isinstance(tree, Scalar) else None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**63:
        raise wrong_value(tree, what, f"a whole number of at least {least}")
    return value


def boolean(tree: Tree, what: str) -> bool:
    if not isinstance(tree, Scalar) or not isinstance(tree.value, bool):
        raise wrong_value(tree, what, "true or false")
    return tree.value


def items(tree: Tree | None) -> list[Tree]:
    """A list's items. One value stands for a list of one."""
    if tree is None or is_null(tree):
        return []
    return tree.items if isinstance(tree, Sequence) else [tree]


def references(tree: Tree | None, what: str) -> tuple[Reference, ...]:
    return tuple(Reference(text(item, f"each item of {what}"), item.location) for item in items(tree))
