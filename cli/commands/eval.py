"""`tfl eval`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.options import DATA, GRAPH, POSITIVE, RESTORING, SESSION, on_workers, shared_options
from tfl.cli.output.terminal import format_measures, print_json, print_table, printable
from tfl.engine.graph.nodes import Graph, needed_by
from tfl.engine.graph.objective import require_train_section
from tfl.engine.inference.evaluation import measures
from tfl.engine.model.training_folder import TUNING_RUN, saved_graph
from tfl.engine.program.dtypes import Array
from tfl.engine.training.held_out import evaluate_model
from tfl.engine.training.language_tuning import measurable
from tfl.graphio.diagnostics import TflError, counted
from tfl.graphio.importers.published.folders import ADAPTER_CONFIG
from tfl.graphio.reports.confusion import draw_confusion
from tfl.graphio.writer import require_writable, write_text

_MOST_CLASSES_PRINTED = 40  # More would fit no terminal.


@click.command("eval")
@click.argument("file", metavar="MODEL")
@click.argument("source", required=False)
@click.option("--batch-size", metavar="N", type=POSITIVE, help="Examples in a step.")
@click.option("--raw", is_flag=True, help="Take prompts and completions as plain text, without the chat template.")
@click.option("-o", "--output", metavar="FILE", help="Draw the confusion matrix among the metrics as .svg.")
@shared_options(*RESTORING, *DATA, "device", "devices", *GRAPH, "training", "quantize", *SESSION)
@on_workers
def eval_command(
    file: str, source: str | None, batch_size: int | None, raw: bool, output: str | None, **options: Any
) -> None:
    """Measure the loss and metrics on the validation data, or on the table or folder SOURCE, or on --data.

    \b
    Example:
      tfl eval runs/model test.csv
      tfl eval hf:HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl
    """
    shared = Shared(**options)
    # An adapter needs its run only for the data that was held out.
    if saved_graph(Path(file, TUNING_RUN)) and not (source and Path(file, ADAPTER_CONFIG).is_file()):
        file = str(Path(file, TUNING_RUN))
    if (files := shared.files(file)).weights_path is None:
        raise click.UsageError("eval needs a training folder, or --restore PATH, the trained model to evaluate")
    if output and Path(output).suffix.lower() != ".svg":
        raise click.BadParameter("it must end in .svg", param_hint="-o")
    runtime = shared.runtime()
    model = measurable(runtime.open(files) if files.published else files.open(), runtime.build)
    if files.published and model.graph.document.train is None:
        help = "compare its answers with your labels, which predict --keep COLUMN puts beside them"
        raise TflError(f"{file} is a published model without a training run to measure it by", help=help, code="format")
    graph, section, session = model.graph, require_train_section(model.graph), shared.start(model, shares_batches=True)
    require_writable(output)
    overrides, whole = shared.overrides(batch_size=batch_size), shared.source(source) if source else None
    whole = replace(whole, raw=True) if whole and raw else whole
    examples, figures, tables = evaluate_model(model, session, overrides, whole, shared.training)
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
    if output and not current_world().rank:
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
