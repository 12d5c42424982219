"""A session's state as a checkpoint."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np

from tfl.engine.graph.nodes import Graph
from tfl.engine.model.recipe import Recipe
from tfl.engine.model.restoring import is_optimizer_state
from tfl.engine.model.run_record import run_record
from tfl.engine.model.training_folder import METRICS, MODEL
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.session import Session
from tfl.graphio.data.checkpoints import Checkpoint, write_checkpoint
from tfl.graphio.data.outputs.results import contents_of, weights_error
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.data.tensors.pieces import pieces_of
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.other_formats import holds_model
from tfl.graphio.input_watch import watching_inputs
from tfl.graphio.writer import clear_leftovers_of, require_writable


def snapshot(graph: Graph, values: dict[str, Array], borrowed: Container[str] = (), **state: object) -> Checkpoint:
    """The `borrowed` variables have their values in another model's files."""
    unset = [name for name in graph.variables if name not in values and name not in borrowed]
    return Checkpoint(values, {**state, **Recipe(graph).recorded(), "unset": unset})


def first_not_finite(graph: Graph, values: Mapping[str, Array], names: Container[str]) -> str | None:
    """Of these names, one with NaN, or a trainable variable with an infinity. A running maximum may start as one."""
    trainable = {node.name for node in graph.collection("trainable_variables")}
    floats = (name for name in sorted(values, key=lambda name: name not in trainable) if is_float(values[name].dtype))
    with np.errstate(invalid="ignore"):
        for name in (name for name in floats if name in names):
            pieces = pieces_of(values[name])
            if any(not np.isfinite(piece).all() if name in trainable else np.isnan(piece).any() for piece in pieces):
                return name
    return None


def require_no_model(path: str | Path) -> None:
    """For an output that may have any suffix."""
    with watching_inputs():  # Looking into it does not make it an input.
        if holds_model(Path(path)):
            raise weights_error(path)


def require_savable(graph: Graph, path: str | Path) -> None:
    """A save may replace an earlier save of the same variables, even the one that was restored. It may replace no
    other input, no published weights and nothing that training wrote."""
    old = contents_of(path)
    require_writable(path, may_be_input=old is not None)
    if old is None:
        require_no_model(path)
        return
    with contextlib.suppress(ValueError, KeyError, TypeError):
        state, file = json.loads(old[1]["tfl"])["state"], Path(path)
        is_in_run = file.name == MODEL and file.with_name(METRICS).exists()
        is_trained = is_in_run or "position" in state or "optimizer" in state.get("run", {}) or "step" not in state
        if not is_trained and all(name in graph.variables or is_optimizer_state(name, old[0]) for name in old[0]):
            return
    raise weights_error(path)


def save_session(session: Session, path: str | Path) -> None:
    """All ranks must ask together, and the first writes."""
    graph = session.graph
    with session.lock:
        saved = snapshot(graph, session.values(), step=session.state.step, run=run_record(graph.document, session.seed))
        learns = any(node.op.name == "minimize" for node in graph.nodes)
        if learns and (name := first_not_finite(graph, saved.tensors, session.state.written)):
            help = "find the node that makes it with --check-numerics"
            raise TflError(
                f"{name} holds NaN or an infinity, so it is not saved to {path}", help=help, code="not-finite"
            )
    if not session.devices.world.rank:
        require_savable(graph, path)
        clear_leftovers_of(path)
        write_checkpoint(path, saved)
