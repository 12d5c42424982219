"""The arrays that a graph's `load` nodes name. Each is read once."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tfl.engine.graph.nodes import Node
from tfl.engine.program.dtypes import Array
from tfl.graphio.files import confined_path
from tfl.graphio.syntax.document import Document


class LoadedArrays:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.arrays: dict[tuple[str, str, str | None], Array] = {}

    def __call__(self, node: Node, file: str, key: str | None) -> Array:
        document = self.document
        if key in document.unsaved.get(file, ()):
            return np.asarray(document.unsaved[file][key or ""])
        source = (node.location.source if node.location else document.source).path
        if (source, file, key) not in self.arrays:
            from tfl.graphio.data.tensors import read_constant

            path = confined_path(file, Path(source).parent, document.roots)
            self.arrays[source, file, key] = read_constant(path, key)
        return self.arrays[source, file, key]
