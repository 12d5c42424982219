"""Reads single settings from a JSON file, such as a published model's config.json."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfl.graphio.data.tensors.file_bytes import parsing
from tfl.graphio.data.tensors.literals import array_of
from tfl.graphio.data.tensors.readers import Array, json_in
from tfl.graphio.diagnostics import TflError
from tfl.graphio.files import is_gguf, read_bytes
from tfl.graphio.text import decode_text


def _is_gguf_member(path: Path) -> bool:
    if not is_gguf(path.parent):
        return False
    from tfl.graphio.data.gguf.members import MEMBERS

    return path.name in MEMBERS


def has_settings(path: Path) -> bool:
    """Whether the file exists, or a GGUF file stands for it."""
    return path.exists() or _is_gguf_member(path)


def settings_text(path: Path) -> str:
    if _is_gguf_member(path):
        return json.dumps(read_settings(path), ensure_ascii=False)
    return decode_text(read_bytes(path), str(path))


def read_settings(path: Path) -> Any:
    if _is_gguf_member(path):
        from tfl.graphio.data.gguf.members import member_settings

        return member_settings(path)
    with parsing(str(path)):
        return json_in(read_bytes(path), str(path))


def optional_settings(path: Path) -> dict[str, Any]:
    """A file's mapping, which is empty if there is no such file."""
    settings = read_settings(path) if has_settings(path) else {}
    if not isinstance(settings, dict):
        raise TflError(f"{path} holds no mapping of settings", help="get or save it again", code="data")
    return settings


def setting_in(settings: Any, keys: Sequence[str], file: str) -> Array | None:
    """None if it is missing or null. A mapping whose keys count from 0, such as `id2label`, is a list."""
    for key in keys:
        if isinstance(settings, list):
            settings = {str(index): item for index, item in enumerate(settings)}
        settings = settings.get(key) if isinstance(settings, dict) else None
    if isinstance(settings, dict) and settings.keys() == set(numbers := [str(i) for i in range(len(settings))]):
        settings = [settings[number] for number in numbers]
    return None if settings is None else array_of(settings, f"{'.'.join(keys)} in {file}", as_text=True)
