"""Class lists: the texts that a model's input numbers stand for."""

from __future__ import annotations

# For each text column, by its position among those chosen. Under `COLUMN_NAMES`, those of a table that was read whole.
Classes = dict[str, list[str]]
COLUMN_NAMES = "columns"


def class_names(classes: Classes) -> list[str]:
    return [name for key, names in classes.items() if key != COLUMN_NAMES for name in names]
