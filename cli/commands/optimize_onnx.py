"""`tfl optimize` when it writes an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
from onnx import ModelProto

from tfl.cli.command_context import Shared
from tfl.cli.commands.convert import exported
from tfl.cli.commands.optimize_report import Outcome, checked, output_errors
from tfl.devices.discovery import Machine
from tfl.engine.export.exporter import write_model
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.nodes import Graph
from tfl.engine.model.model import ModelFiles
from tfl.engine.optimizer.onnx.passes import count_nodes, optimize_model, quantize_model
from tfl.engine.runtime.session import HostOnly
from tfl.engine.tools.node_costs import totals
from tfl.graphio.importers.onnx.model import read_whole_model, translated
from tfl.graphio.models import imported_document
from tfl.graphio.writer import require_writable


def _read_back(model: ModelProto, target: Path) -> Graph:
    """What the next reader of `target` will find."""
    return build_graph(imported_document(translated(model, target, keeps_all=False), target))


def optimize_to_onnx(
    shared: Shared, files: ModelFiles, target: Path, passes: Sequence[str], format: str | None, verifies: bool
) -> Outcome:
    in_bytes = shared.precision == "int8"
    if in_bytes and format not in ("int8", "int4"):
        raise click.UsageError("--precision int8 needs --quantize int8 or int4, or no --quantize")
    shared = replace(shared, precision=None)  # The file is judged by what its own ops give.
    original, host, file = files.open(files.graph(shared.fetches)), HostOnly(Machine("numpy").host), files.given_path
    require_writable(target)
    is_direct = Path(file).suffix.lower() == ".onnx" and not shared.replacements
    model = read_whole_model(Path(file), tuple(shared.roots)) if is_direct else exported(shared, files, {}, "--freeze")
    before = totals(original.graph, shared.dims) | ({"nodes": count_nodes(model)} if is_direct else {})
    model, changes = optimize_model(model, Path(file), passes, shared.fetches if is_direct else (), host)
    outcome = Outcome(changes, before, {})
    if verifies or not format:  # Only `quantize` may change the results, so what comes before it is verified by itself.
        result = _read_back(model, target)
        outcome.findings += checked(shared, original, result, is_frozen=True) if verifies else []
    if format:
        model, changes["quantize"] = quantize_model(model, Path(file), format, in_bytes, host)
        outcome.errors = output_errors(shared, original, result := _read_back(model, target))
    sizes = {name: size for name, size in shared.dims.items() if name in result.dimensions}
    outcome.after = totals(result, sizes) | {"nodes": count_nodes(model)}
    if not outcome.findings:
        write_model(model, target)
    return outcome
