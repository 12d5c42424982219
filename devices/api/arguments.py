"""Turns the keywords of `tfl.api` into what the engine takes."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfl.devices.plugins.loading import load_installed
from tfl.engine.model.model import ModelFiles, ModelOptions
from tfl.graphio.diagnostics import TflError

if TYPE_CHECKING:
    from tfl.graphio.syntax.data_source import Source

PathName = str | os.PathLike[str]
Names = Sequence[str] | str


def names_of(value: Names | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def require_whole(least: int, **values: int | None) -> None:
    for name, value in values.items():
        if value is not None and (not hasattr(value, "__index__") or value < least):
            raise TflError(f"{name} must be a whole number from {least}, and is {value!r}", code="argument")


def model_files(
    path: PathName,
    restore: PathName | None,
    restore_skip: Names,
    seed: int | None,
    replacements: Mapping[str, object] | None,
    roots: Sequence[PathName],
) -> ModelFiles:
    load_installed()
    require_whole(0, seed=seed)
    texts = {name: str(value) for name, value in (replacements or {}).items()}
    weights, skip = None if restore is None else Path(restore), names_of(restore_skip)
    files = ModelFiles(os.fspath(path), ModelOptions(texts, list(map(Path, roots)), weights, skip, seed))
    if skip and files.weights_path is None:
        raise TflError("restore_skip needs restore", code="argument")
    return files


def source_of(data: Any, what: str) -> Source:
    """A path, a source's mapping, a DataFrame, or a list of mappings of cells."""
    from tfl.engine.inference.predictions import records_source
    from tfl.graphio.data.sources import parse_source

    if isinstance(data, str | os.PathLike):
        return parse_source(os.fspath(data), what)
    if not isinstance(data, Mapping):
        return records_source(data)
    if not data.keys() & {"file", "folder", "text"}:
        help = "put a single record in a list; a mapping is a source, such as {'file': 'new.csv'}"
        raise TflError(f"{what} must be a list of records, a DataFrame or a path", help=help, code="argument")
    return parse_source(json.dumps(dict(data), ensure_ascii=False, default=os.fspath), what)
