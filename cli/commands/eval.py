"""`tfl eval`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.options import DATA, GRAPH, RESTORING, SESSION, on_workers, shared_options
from tfl.cli.output.evaluation import print_evaluation, print_importance
from tfl.cli.output.terminal import print_json
from tfl.engine.graph.objective import require_train_section
from tfl.engine.inference.evaluation import evaluate
from tfl.engine.model.model import Model, ModelFiles
from tfl.engine.model.training_folder import TUNING_RUN, saved_graph
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.held_out import held_out_data
from tfl.engine.training.insights import (
    class_scores,
    columns_in,
    confusions,
    figures_of,
    importance,
    true_and_predicted,
)
from tfl.engine.training.language_tuning import measurable
from tfl.engine.training.records import logged_curves
from tfl.graphio.diagnostics import TflError, counted
from tfl.graphio.importers.published.folders import ADAPTER_CONFIG
from tfl.graphio.reports.confusion import draw_confusion
from tfl.graphio.reports.curves import Points
from tfl.graphio.reports.model_page import Findings, model_page
from tfl.graphio.writer import require_writable, write_text


@click.command("eval")
@click.argument("file", metavar="MODEL")
@click.argument("source", required=False)
@click.option("-o", "--output", metavar="FILE", help="Write a report as .html, or the confusion matrix as .svg.")
@click.option("--importance", "ranks", is_flag=True, help="Rank the columns by what shuffling each one costs.")
@shared_options("batch-size", "raw", *RESTORING, *DATA, "device", "devices", *GRAPH, "training", "quantize", *SESSION)
@on_workers
def eval_command(
    file: str, source: str | None, batch_size: int | None, raw: bool, ranks: bool, output: str | None, **options: Any
) -> None:
    """Measure a trained model's loss and metrics.

    It is measured on its validation data, or on the table or folder SOURCE, or on --data.

    \b
    Example:
      tfl eval runs/model test.csv --importance -o report.html
      tfl eval hf:HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl
    """
    shared, suffix = Shared(**options), Path(output or "").suffix.lower()
    if output and suffix not in (".html", ".svg"):
        raise click.BadParameter("it must end in .html or .svg", param_hint="-o")
    files, model = _open(shared, file, has_source=bool(source))
    graph, section, session = model.graph, require_train_section(model.graph), shared.start(model, shares_batches=True)
    require_writable(output)
    overrides, whole = shared.overrides(batch_size=batch_size), shared.source(source) if source else None
    whole = replace(whole, raw=True) if whole and raw else whole
    data, batch_size = held_out_data(model, overrides, whole, shared.training)
    has_columns = (ranks or suffix == ".html") and len(columns_in(graph, data)) > 1
    if ranks and not has_columns:
        raise TflError("--importance ranks the columns of a table, and the model reads only one", code="argument")
    found = evaluate(session, data, batch_size, shared.training)
    matrices = confusions(graph, found.tables)
    costs = importance(session, data, batch_size) if has_columns else None
    if shared.as_json:
        figures = figures_of(graph, found)
        if costs and ranks:
            figures.setdefault("importance", {"figure": costs[0], "costs": costs[1]})
        print_json(figures)
    else:
        print_evaluation(found, matrices)
        if costs and ranks:
            print_importance(*costs)
    if not output:
        return
    drawn = {name: (counts.tolist(), names) for name, (counts, names) in matrices.items()}
    if suffix == ".html":
        origin = source or ("the data that was given" if shared.data else "the validation data")
        about = f"Measured on {counted(found.examples, 'example')} of {origin}."
        numbers = None if matrices else true_and_predicted(session, data, batch_size)
        classes = class_scores(matrices)
        text = model_page(Findings(file, about, found.figures, classes, costs, drawn, numbers, _curves(files)))
    elif matrices:
        text = draw_confusion(drawn)
    else:
        help = "add a node confusion_matrix(label, probabilities), and list it under metrics"
        raise TflError("-o draws a confusion matrix, and the metrics hold none", section.location, help, "output")
    if not current_world().rank:
        write_text(output, text)


def _open(shared: Shared, file: str, has_source: bool) -> tuple[ModelFiles, Model]:
    """A tuned model is measured by its run's graph. An adapter needs that only for the data that was held out."""
    if saved_graph(Path(file, TUNING_RUN)) and not (has_source and Path(file, ADAPTER_CONFIG).is_file()):
        file = str(Path(file, TUNING_RUN))
    if (files := shared.files(file)).weights_path is None:
        files.as_written()  # A name that is mistyped gets that error.
        raise click.UsageError("eval needs a training folder, or --restore PATH, the trained model to evaluate")
    runtime = shared.runtime()
    model = measurable(runtime.open(files) if files.published else files.open(), runtime.build)
    if files.published and model.graph.document.train is None:
        help = "compare its answers with your labels, which predict --keep COLUMN puts beside them"
        raise TflError(f"{file} is a published model without a training run to measure it by", help=help, code="format")
    return files, model


def _curves(files: ModelFiles) -> dict[str, dict[str, Points]]:
    curves = logged_curves(RunFolder(files.folder, 0)) if files.folder else {}
    return {name: curve for name, curve in curves.items() if name != "learning_rate"}
