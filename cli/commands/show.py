"""`tfl show`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.options import GRAPH, PATH, shared_options
from tfl.cli.output.terminal import note, print_json, print_table, printable
from tfl.engine.graph.nodes import Graph
from tfl.engine.graph.unsupported_nodes import warn_of_gaps
from tfl.engine.model.training_folder import open_checkpoint, saved_graph
from tfl.engine.program.dims import format_shape
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.tools.description import drawn_nodes, drawn_roots, summarize
from tfl.graphio.data.checkpoints import Checkpoint
from tfl.graphio.data.sources import read_contents
from tfl.graphio.data.tables.parts import TABLE_SUFFIXES
from tfl.graphio.data.tensors.readers import format_suffix, holds_tensors
from tfl.graphio.diagnostics import byte_size, counted
from tfl.graphio.importers.formats import is_model_file
from tfl.graphio.importers.other_formats import refuse_other_formats
from tfl.graphio.importers.published.folders import ADAPTER_CONFIG
from tfl.graphio.reports.drawing.graphviz import dot_text, run_dot
from tfl.graphio.reports.drawing.page import page_text
from tfl.graphio.reports.drawing.picture import picture_of
from tfl.graphio.reports.drawing.profiles import read_profile, timed
from tfl.graphio.writer import atomic_file, clear_leftovers, make_folder, require_writable, together, write_text

_DRAWINGS = (".html", ".svg", ".dot")
_STAGES = ("program", "loops", "source")


@click.command("show")
@click.argument("file")
@click.option("-o", "--output", metavar="FILE", type=PATH, help="Draw the graph as .html, .svg or .dot; - prints DOT.")
@click.option("--logdir", metavar="DIR", type=PATH, help="Write the graph for TensorBoard.")
@click.option("--emit", "stage", type=click.Choice(_STAGES), help="Print a stage of compiling the step.")
@click.option("--train", is_flag=True, help="With --emit: the training step.")
@click.option("--profile", metavar="FILE", type=PATH, help="Shade the page by the times from bench --profile --json.")
@shared_options("device", "target", "threads", "quantize", "precision", "feed", "fetch", *GRAPH, "dim")
def show_command(
    file: str,
    output: Path | None,
    logdir: Path | None,
    stage: str | None,
    train: bool,
    profile: Path | None,
    target: str,
    **options: Any,
) -> None:
    """Summarize or draw a model, or list a checkpoint's tensors.

    \b
    Example:
      tfl show model.yaml -o model.html
    """
    shared, path = Shared(**options), Path(file)
    if output and str(output) != "-" and output.suffix.lower() not in _DRAWINGS:
        raise click.BadParameter("it must end in .html, .svg or .dot", param_hint="-o")
    if stage and (output or logdir):
        raise click.UsageError("--emit prints to standard output, so it cannot have -o or --logdir")
    if profile and not (output and output.suffix.lower() == ".html"):
        raise click.UsageError("--profile needs -o to be a .html file")
    if not stage and (train or shared.feeds or shared.quantize or shared.precision):
        raise click.UsageError("--train, --feed, --quantize and --precision need --emit")
    refuse_other_formats(path)
    is_data = os.path.isdir(path) or holds_tensors(path) or format_suffix(path) in TABLE_SUFFIXES
    if is_data and not is_model_file(path) and not saved_graph(path) and not (path / ADAPTER_CONFIG).is_file():
        if output or logdir or stage:
            raise click.UsageError(f"{file} holds tensors, and only a graph can be drawn or compiled")
        contents = {} if os.path.isdir(path) else read_contents(path)
        checkpoint = Checkpoint(contents) if contents else open_checkpoint(path)
        print_json(_listed(checkpoint)) if shared.as_json else _print_tensors(checkpoint)
        return
    if stage:
        from tfl.cli.commands.emit import stage_text

        text = stage_text(shared, file, stage, train, target)
        print_json({"stage": stage, "text": text}) if shared.as_json else print(printable(text.rstrip()))
        return
    graph = (files := shared.files(file)).graph(shared.fetches)
    require_writable(output)
    warn_of_gaps(graph)
    summary = summarize(graph, shared.dims)
    if output or logdir:
        _draw(graph, shared, output, logdir, profile)
    if shared.as_json:
        print_json(summary | (_listed(files.checkpoint) if files.checkpoint else {}))
    elif not output and not logdir:
        _print_summary(summary)
        if files.checkpoint:
            print(f"saved after step {files.checkpoint.state.get('step', 0)}")


def _draw(graph: Graph, shared: Shared, output: Path | None, logdir: Path | None, profile: Path | None) -> None:
    wanted = [graph.require(name, "--fetch") for name in shared.fetches] or drawn_roots(graph)
    nodes, imported = drawn_nodes(graph, wanted, shared.dims), graph.document.source.imported
    with together() as written:
        if logdir:
            from tfl.graphio.reports.events import EventFile, event_path, graph_drawing

            make_folder(logdir)
            clear_leftovers(logdir)
            with atomic_file(path := event_path(logdir)) as file:
                EventFile(path, file).graph(graph_drawing(nodes))
        if output:
            suffix = output.suffix.lower()
            picture = picture_of(timed(nodes, read_profile(profile)) if profile else nodes, imported)
            text = page_text(graph.document.name, picture) if suffix == ".html" else dot_text(picture)
            write_text(output, run_dot(text, "svg") if suffix == ".svg" else text)
    for one in written.files:
        note(f"wrote {one.name}")


def _row(tensor: dict[str, Any]) -> list[str]:
    return [tensor["name"], tensor["dtype"] or "?", "?" if tensor["shape"] is None else format_shape(tensor["shape"])]


def _print_summary(summary: dict[str, Any]) -> None:
    print(printable(": ".join(filter(None, (summary["name"], summary["description"])))) + "\n")
    rows = [[role, *_row(tensor), ""] for role in ("input", "output") for tensor in summary[f"{role}s"]]
    rows += [
        ["variable" if v["trainable"] else "untrained", *_row(v), "?" if v["count"] is None else f"{v['count']:,}"]
        for v in summary["variables"]
    ]
    print_table(["", "name", "type", "shape", "parameters"], rows, [4])
    print(
        "\n"
        f"{counted(summary['nodes'], 'node')}, {counted(summary['parameters'], 'parameter')} "
        f"({summary['trainable_parameters']:,} trainable)"
    )
    if summary["flops"] is not None:
        sizes = "".join(f", {name}={size}" for name, size in summary["dimensions"].items())
        print(
            printable(
                f"the outputs take {summary['flops']:,} FLOPs{sizes.replace(',', ' at', 1)}\n"
                f"memory: {byte_size(summary['peak_bytes'])} for the weights ({byte_size(summary['weight_bytes'])}), "
                "the inputs, and the most results that are in use at once"
            )
        )


def _listed(checkpoint: Checkpoint) -> dict[str, Any]:
    tensors = [
        {"name": name, "dtype": dtype_name(array.dtype), "shape": list(array.shape), "bytes": array.nbytes}
        for name, array in sorted(checkpoint.tensors.items())
    ]
    return {"tensors": tensors, "state": checkpoint.state}


def _print_tensors(checkpoint: Checkpoint) -> None:
    tensors = _listed(checkpoint)["tensors"]
    print_table(
        ["name", "type", "shape", "size"], [[*_row(tensor), byte_size(tensor["bytes"])] for tensor in tensors], [3]
    )
    if "step" in checkpoint.state:
        print(f"\nsaved after step {checkpoint.state['step']}")
