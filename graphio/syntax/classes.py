"""Class lists: the texts that a model's numbers stand for."""

from __future__ import annotations

from tfl.graphio.diagnostics import TflError
from tfl.graphio.syntax import fields
from tfl.graphio.syntax.tree import Mapping, Scalar, Tree

# For each text column, by its position among those chosen. Under `COLUMN_NAMES`, those of a table that was read whole.
Classes = dict[str, list[str]]
COLUMN_NAMES = "columns"
ONNX_KEYS = {"classes": "tfl.classes", "inputs": "tfl.inputs"}  # The sections among an ONNX model's metadata.


def class_names(classes: Classes) -> list[str]:
    return [name for key, names in classes.items() if key != COLUMN_NAMES for name in names]


def read_classes(tree: Tree) -> dict[str, Classes]:
    """The `classes` section of a graph file, by placeholder. A bare list is that of the first column."""
    found = {}
    for name, entry in fields.mapping(tree, "classes").entries.items():
        columns = entry.entries if isinstance(entry, Mapping) else {"0": entry}
        for key in (key for key in columns if key != COLUMN_NAMES and not key.isdecimal()):
            help = "write a list, or lists under the columns' numbers, from 0"
            raise TflError(f"the classes of {name} have no key called {key}", entry.location, help, "unknown-key")
        found[name] = {key: _names(names) for key, names in columns.items()}
    return found


def _names(tree: Tree) -> list[str]:
    names: dict[str, None] = {}
    for item in fields.items(tree):
        if not isinstance(item, Scalar) or item.text in names:
            raise fields.wrong_value(item, "a class", "text that the list holds once")
        names[item.text] = None
    return list(names)
