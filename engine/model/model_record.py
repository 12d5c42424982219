"""What travels with a model besides its variables: its class lists, and how each placeholder's data is read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfl.graphio.diagnostics import Location, SourceFile
from tfl.graphio.syntax.data_source import Source, read_inputs
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.tree import tree_of

if TYPE_CHECKING:
    from tfl.graphio.data.checkpoints import Checkpoint

_RECORDED = Location(SourceFile("the restored run", "its inputs"), 1, 1, len("its inputs"))


def adopt(document: Document, checkpoint: Checkpoint | None) -> None:
    """Gives the document what the checkpoint's run learnt from its data, in place of its own."""
    state = checkpoint.state if checkpoint else {}
    document.classes = document.classes | state.get("classes", {})
    if "position" in state or "run" in state:  # A run that recorded no inputs read what the file says.
        document.inputs = (document.train.data if document.train else {}) | document.inputs
    document.inputs = document.inputs | read_inputs(tree_of(state.get("inputs", {}), _RECORDED))


def recorded_inputs(sources: Mapping[str, Source]) -> dict[str, dict[str, Any]]:
    """For a checkpoint. Columns that were chosen by number go by their names, if they had any."""
    recorded = {}
    for name, source in sources.items():
        learnt = dict(source.learnt)
        columns = tuple(learnt.pop(f"column {i}", column) for i, column in enumerate(source.columns))
        recorded[name] = replace(source, columns=columns, learnt=learnt).settings()
    return recorded
