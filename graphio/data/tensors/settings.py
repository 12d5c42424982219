"""Reads single settings from a JSON file, such as a published model's config.json."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.literals import array_of
from tfl.graphio.data.tensors.readers import Array, json_in
from tfl.graphio.files import read_bytes


def read_settings(path: Path) -> Any:
    with parsing(str(path)):
        return json_in(read_bytes(path), str(path))


def setting_in(settings: Any, keys: Sequence[str], file: str) -> Array | None:
    """None if it is missing or null."""
    for key in keys:
        settings = settings.get(key) if isinstance(settings, dict) else None
    return None if settings is None else array_of(settings, f"{'.'.join(keys)} in {file}", as_text=True)
