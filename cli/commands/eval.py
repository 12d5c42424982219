"""`tfl eval`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.commands.train import overrides_of
from tfl.cli.options import DATA, GRAPH, POSITIVE, RESTORING, SESSION, on_workers, shared_options
from tfl.cli.output.terminal import format_measures, print_json, print_table, printable, warn
from tfl.engine.graph.nodes import Graph, needed_by
from tfl.engine.graph.objective import require_train_section
from tfl.engine.model.run_record import compare_training, record_of
from tfl.engine.program.dtypes import Array
from tfl.engine.runtime.lowering.step_program import Mode
from tfl.engine.training.job import batch_size_for, check_data, evaluation_data, measures
from tfl.engine.training.steps import evaluate, shared_out
from tfl.graphio.diagnostics import TflError, counted
from tfl.graphio.files import require_writable, write_text
from tfl.graphio.reports.confusion import draw_confusion

_MOST_CLASSES_PRINTED = 40  # More would fit no terminal.


@click.command("eval")
@click.argument("file")
@click.argument("source", required=False)
@click.option("--batch-size", metavar="N", type=POSITIVE, help="Examples in a step.")
@click.option("-o", "--output", metavar="FILE", help="Draw the confusion matrix among the metrics as .svg.")
@shared_options(*RESTORING, *DATA, "device", "devices", *GRAPH, "training", "quantize", *SESSION)
@on_workers
def eval_command(file: str, source: str | None, batch_size: int | None, output: str | None, **options: Any) -> None:
    """Measure the loss and metrics on the validation data, or on the table or folder SOURCE, or on --data.

    \b
    Example:
      tfl eval model.yaml test.csv --restore runs/model
    """
    shared = Shared(**options)
    if shared.restore is None:
        raise click.UsageError("eval needs --restore PATH, the trained model to evaluate")
    if output and Path(output).suffix.lower() != ".svg":
        raise click.BadParameter("it must end in .svg", param_hint="-o")
    require_writable(output)
    graph, checkpoint = shared.graph(file), shared.checkpoint()
    section, replicas, mode = require_train_section(graph), shared.replicas(graph), Mode(shared.training)
    session = shared.session(graph, checkpoint, replicas=replicas)
    data = evaluation_data(graph, overrides_of(shared), shared.source(source) if source else None)
    if section.held_out_share and not (source or shared.data or shared.validation):
        compare_training(record_of(checkpoint), {"data": data.fingerprints()})  # Other examples would be held out.
    batch_size = batch_size_for(graph, data, batch_size, warn)
    check_data(graph, data, list(measures(graph).values()), batch_size, mode)
    session.step = checkpoint.state.get("step", 0) if checkpoint else 0
    session.expected_steps = math.ceil(len(data) / batch_size)
    examples, figures, tables = evaluate(session, data, batch_size, shared_out(mode, data.columns, replicas))
    matrices = {
        name: (counts, _class_names(graph, name, len(counts)))
        for name, counts in tables.items()
        if counts.shape == (len(counts),) * 2 and counts.dtype.kind in "iu"
    }
    if shared.as_json:
        print_json({"examples": examples, **figures, **tables})
    else:
        print(f"{counted(examples, 'example')}: {format_measures(figures)}")
        for name, values in tables.items():
            _print_matrix(name, *matrices[name]) if name in matrices else print(printable(f"{name}: {values}"))
    if output and not matrices:
        help = "add a node confusion_matrix(label, probabilities), and list it under metrics"
        raise TflError("-o draws a confusion matrix, and the metrics hold none", section.location, help, "output")
    if output and not replicas.rank:
        write_text(output, draw_confusion({name: (m.tolist(), names) for name, (m, names) in matrices.items()}))


def _class_names(graph: Graph, metric: str, count: int) -> list[str]:
    """Those of the first placeholder that the metric needs, which is its labels, if it has so many."""
    labels = next((node for node in needed_by([measures(graph)[metric]]) if node.op.name == "placeholder"), None)
    names = graph.document.classes.get(labels.name if labels else "", {}).get("0", [])
    return names if len(names) == count else list(map(str, range(count)))


def _print_matrix(name: str, counts: Array, names: list[str]) -> None:
    if len(names) > _MOST_CLASSES_PRINTED:
        print(f"\n{printable(name)} has {len(names):,} classes; draw it with -o FILE.svg, or see --json")
        return
    print(f"\n{printable(name)}: a row for each true class, and a column for each predicted one")
    rows = [[true, *map(str, row)] for true, row in zip(names, counts.tolist(), strict=True)]
    print_table(["", *map(printable, names)], rows, range(1, len(names) + 1))
