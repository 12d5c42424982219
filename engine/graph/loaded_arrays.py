"""The arrays that a graph's `load` and `setting` nodes name. Each file is read once."""

from __future__ import annotations

from collections.abc import Sequence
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
        self.settings: dict[tuple[str, str], object] = {}

    def __call__(self, node: Node, file: str, key: str | None) -> Array:
        document = self.document
        if key in document.unsaved.get(file, ()):
            return np.asarray(document.unsaved[file][key or ""])
        source = self._source_of(node)
        if (source, file, key) not in self.arrays:
            from tfl.graphio.data.tensors.readers import read_constant

            path = confined_path(file, Path(source).parent, document.roots)
            self.arrays[source, file, key] = read_constant(path, key)
        return self.arrays[source, file, key]

    def setting(self, node: Node, file: str, keys: Sequence[str], optional: bool) -> Array | None:
        from tfl.graphio.data.tensors.settings import has_settings, read_settings, setting_in

        source = self._source_of(node)
        if (source, file) not in self.settings:
            path = confined_path(file, Path(source).parent, self.document.roots)
            if optional and not has_settings(path):
                return None
            self.settings[source, file] = read_settings(path)
        return setting_in(self.settings[source, file], keys, file)

    def _source_of(self, node: Node) -> str:
        return (node.location.source if node.location else self.document.source).path
