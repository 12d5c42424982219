"""Opens a model, whether it is a graph file or another tool's."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from tfl.graphio.diagnostics import SourceFile, TflError
from tfl.graphio.files import is_gguf
from tfl.graphio.importers.formats import WEIGHTS, Imported, import_model, is_model_file
from tfl.graphio.importers.other_formats import refuse_data, refuse_other_formats
from tfl.graphio.syntax.document import Document, parse_document, read_graph_file
from tfl.graphio.syntax.printer import json_text


def read_document(path: str | Path, roots: Sequence[Path] = (), trainable: bool = False) -> Document:
    refuse_other_formats(Path(path))
    refuse_data(Path(path))
    if is_gguf(path) or (os.path.isfile(Path(path, "config.json")) and not is_model_file(path)):
        from tfl.graphio.importers.published.families import published_document

        return published_document(Path(path), roots)
    if os.path.isdir(path) and not is_model_file(path):
        help = "name one run's folder, or a .yaml or .onnx file; a folder of weights goes after --restore"
        raise TflError(
            f"{path} is a folder, and not a SavedModel, a training folder or a published model", help=help, code="file"
        )
    if not is_model_file(path):
        return read_graph_file(path, roots)
    return imported_document(import_model(Path(path), tuple(roots), trainable), path)


def imported_document(imported: Imported, path: str | Path) -> Document:
    document = parse_document(SourceFile(str(path), json_text(imported.data), imported=True), Path(path).parent)
    document.unsaved = {WEIGHTS: imported.tensors}
    return document
