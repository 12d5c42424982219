"""`tfl optimize` when it writes an ONNX model."""

from __future__ import annotations

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnx import ModelProto

from tfl.cli.command_context import Shared
from tfl.cli.commands.convert import exported
from tfl.cli.commands.optimize_report import Outcome, checked, output_errors
from tfl.devices.discovery import Machine
from tfl.engine.export.exporter import write_model
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import Graph
from tfl.engine.model.restoring import restored_variables
from tfl.engine.optimizer.onnx.passes import count_nodes, optimize_model, quantize_model
from tfl.engine.runtime.session import HostOnly
from tfl.engine.tools.node_costs import totals
from tfl.graphio.files import writing
from tfl.graphio.importers.onnx.model import read_whole_model
from tfl.graphio.models import read_document


@contextlib.contextmanager
def _draft(model: ModelProto, target: Path) -> Iterator[tuple[Path, Graph]]:
    """The model as files beside `target`, and what a reader finds in those very files."""
    with writing(target), tempfile.TemporaryDirectory(".partial", ".", target.resolve().parent) as folder:
        write_model(model, path := Path(folder, target.name))
        document = read_document(path)
        document.source.path = str(target)
        yield path, build_graph(document)


def optimize_to_onnx(
    shared: Shared, file: str, target: Path, passes: Sequence[str], format: str | None, verifies: bool
) -> Outcome:
    document, checkpoint, host = shared.document(file), shared.checkpoint(), HostOnly(Machine("numpy").host)
    document.keep_only(shared.fetches)
    original = build_graph(document)
    frozen = restored_variables(original, checkpoint, shared.restore) if checkpoint and shared.restore else {}
    is_direct = Path(file).suffix.lower() == ".onnx" and not shared.replacements
    model = read_whole_model(Path(file), tuple(shared.roots)) if is_direct else exported(shared, file, {}, "--freeze")
    before = totals(original, shared.dims) | ({"nodes": count_nodes(model)} if is_direct else {})
    model, changes = optimize_model(model, Path(file), passes, shared.fetches if is_direct else (), host)
    outcome = Outcome(changes, before, {})
    with contextlib.ExitStack() as drafts:
        # Only `quantize` may change the results, so what comes before it is verified by itself.
        if verifies or not format:
            path, result = drafts.enter_context(_draft(copy.deepcopy(model) if format else model, target))
            outcome.findings += checked(shared, original, result, frozen, is_frozen=True) if verifies else []
        if format:
            model, changes["quantize"] = quantize_model(model, Path(file), format, host)
            path, result = drafts.enter_context(_draft(model, target))
            outcome.errors = output_errors(shared, original, result, frozen)
        sizes = {name: size for name, size in shared.dims.items() if name in result.dimensions}
        outcome.after = totals(result, sizes) | {"nodes": count_nodes(model)}
        for written in sorted(path.parent.iterdir(), reverse=True) if not outcome.findings else ():  # Weights first.
            os.replace(written, target.with_name(written.name).resolve())
    return outcome
