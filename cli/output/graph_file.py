"""A rewritten graph on its way to `-o OUT`, with its large constants in a file beside it."""

from __future__ import annotations

from pathlib import Path

from tfl.engine.optimizer.graph_writer import Listing
from tfl.engine.optimizer.passes import Optimized
from tfl.graphio.conversion import tensor_file_beside
from tfl.graphio.data.outputs.results import write_safetensors
from tfl.graphio.diagnostics import SourceFile
from tfl.graphio.syntax.document import Document, parse_document
from tfl.graphio.syntax.printer import graph_text
from tfl.graphio.writer import together, write_text

_MARK = "tfl_constants"


class GraphOutput:
    def __init__(self, optimized: Optimized, output: str | None) -> None:
        self.is_file = output not in (None, "-")
        self.path = Path(output if output and self.is_file else "<stdout>.yaml")
        is_json = self.path.suffix.lower() == ".json"
        self._tensor_file = tensor_file_beside(self.path, _MARK) if self.is_file else None
        listing = Listing(optimized, is_json, self.path.parent, self._tensor_file)
        self.text, self._tensors = graph_text(listing.data(), is_json), listing.tensors

    def document(self) -> Document:
        """What its next reader will find."""
        document = parse_document(SourceFile(str(self.path), self.text), self.path.parent)
        document.unsaved = {self._tensor_file: self._tensors} if self._tensor_file else {}
        return document

    @together()
    def write(self) -> Path | None:
        """Gives the file of constants, if there is one."""
        beside = self.path.with_name(self._tensor_file) if self._tensor_file and self._tensors else None
        if beside:
            write_safetensors(beside, self._tensors, {_MARK: self.path.name})
        write_text(self.path, self.text)
        return beside
