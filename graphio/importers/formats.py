"""Finds the importer for another tool's model file. An importer gives what a graph file would hold."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any, NamedTuple

from tfl.graphio.extras import needing_extra

WEIGHTS = "weights.safetensors"  # The file that an imported graph's `load` nodes name.


class Imported(NamedTuple):
    data: dict[str, Any]  # The mapping of a graph file.
    tensors: dict[str, Any]  # The arrays in `WEIGHTS`, by key.


class _Importer(NamedTuple):
    module: str  # Has `import_model(path, roots, trainable) -> Imported`.
    extra: str


_IMPORTERS = {
    ".onnx": _Importer("tfl.graphio.importers.onnx.model", "onnx"),
    ".pb": _Importer("tfl.graphio.importers.tensorflow.graphdef", "graphdef"),
    ".pbtxt": _Importer("tfl.graphio.importers.tensorflow.graphdef", "graphdef"),
}


def model_file(path: str | Path) -> Path:
    """The file that holds the graph. A SavedModel is a folder."""
    inside = (Path(path, name) for name in ("saved_model.pb", "saved_model.pbtxt"))
    return next(filter(os.path.isfile, inside), Path(path))


def is_model_file(path: str | Path) -> bool:
    return model_file(path).suffix.lower() in _IMPORTERS


def import_with_extra(module: str, extra: str, purpose: str) -> Any:
    """Imports a module of tfl that needs an optional package."""
    with needing_extra(purpose, extra):
        return importlib.import_module(module)


def import_model(path: Path, roots: tuple[Path, ...], trainable: bool) -> Imported:
    """With `trainable`, float weights become variables."""
    path = model_file(path)
    module, extra = _IMPORTERS[path.suffix.lower()]
    imported: Imported = import_with_extra(module, extra, f"reading {path}").import_model(path, roots, trainable)
    return imported
