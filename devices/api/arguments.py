"""Turns the keywords of `tfl.api` into what the engine takes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence, Sized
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


def whole(name: str, value: Any, least: int) -> int | None:
    """As Python's own integer, which a checkpoint can record."""
    if value is not None and not (hasattr(value, "__index__") and least <= value < 2**63):
        raise TflError(f"{name} must be a whole number from {least}, and is {value!r}", code="argument")
    return None if value is None else int(value)


def model_files(
    path: PathName,
    restore: PathName | None,
    restore_skip: Names,
    seed: int | None,
    replacements: Mapping[str, object] | None,
    roots: Sequence[PathName] | PathName,
) -> ModelFiles:
    load_installed()
    if not isinstance(replacements or {}, Mapping):
        raise TflError("set must be a mapping, such as {'width': 64}", code="argument")
    texts = {name: str(value) for name, value in (replacements or {}).items()}
    weights, skip = None if restore is None else Path(restore), names_of(restore_skip)
    folders = [Path(roots)] if isinstance(roots, str | os.PathLike) else list(map(Path, roots))
    files = ModelFiles(os.fspath(path), ModelOptions(texts, folders, weights, skip, whole("seed", seed, 0)))
    if skip and files.weights_path is None:
        raise TflError("restore_skip needs restore", code="argument")
    return files


def source_of(data: Any, what: str) -> Source:
    """A path, a source's mapping, a DataFrame, or a list of mappings of cells."""
    from tfl.engine.inference.predictions import records_source
    from tfl.graphio.data.sources import parse_source

    if isinstance(data, str | os.PathLike):
        return parse_source(os.fspath(data), what)
    is_array = hasattr(data, "ndim") and not hasattr(data, "columns")
    if isinstance(data, Iterable) and not isinstance(data, Mapping) and not is_array:
        return records_source(data if isinstance(data, Sized) else list(data))
    if not isinstance(data, Mapping) or not data.keys() & {"file", "folder", "text"}:
        help = "put a single record in a list, and a column or an array in a DataFrame or a .npy file"
        raise TflError(f"{what} must be a list of records, a DataFrame or a path", help=help, code="argument")
    return parse_source(json.dumps(dict(data), ensure_ascii=False, default=os.fspath), what)
