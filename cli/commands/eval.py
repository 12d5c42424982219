"""`tfl eval`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tfl.cli.cluster.ranks import current_world
from tfl.cli.command_context import Shared
from tfl.cli.options import DATA, GRAPH, RESTORING, SESSION, on_workers, shared_options
from tfl.cli.output.terminal import format_measures, print_json, print_table, printable
from tfl.engine.graph.objective import require_train_section
from tfl.engine.inference.evaluation import evaluate
from tfl.engine.model.training_folder import TUNING_RUN, saved_graph
from tfl.engine.program.dtypes import Array
from tfl.engine.training.folder import RunFolder
from tfl.engine.training.held_out import held_out_data
from tfl.engine.training.insights import class_scores, columns_in, confusions, importance, true_and_predicted
from tfl.engine.training.language_tuning import measurable
from tfl.engine.training.records import logged_curves
from tfl.graphio.diagnostics import TflError, counted
from tfl.graphio.importers.published.folders import ADAPTER_CONFIG
from tfl.graphio.reports.confusion import draw_confusion
from tfl.graphio.reports.model_page import Findings, model_page
from tfl.graphio.writer import require_writable, write_text

_MOST_CLASSES_PRINTED = 40  # More would fit no terminal.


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
    shared = Shared(**options)
    # An adapter needs its run only for the data that was held out.
    if saved_graph(Path(file, TUNING_RUN)) and not (source and Path(file, ADAPTER_CONFIG).is_file()):
        file = str(Path(file, TUNING_RUN))
    if (files := shared.files(file)).weights_path is None:
        files.as_written()  # A name that is mistyped gets that error.
        raise click.UsageError("eval needs a training folder, or --restore PATH, the trained model to evaluate")
    if (suffix := Path(output or "").suffix.lower()) not in ((".html", ".svg") if output else ("",)):
        raise click.BadParameter("it must end in .html or .svg", param_hint="-o")
    runtime = shared.runtime()
    model = measurable(runtime.open(files) if files.published else files.open(), runtime.build)
    if files.published and model.graph.document.train is None:
        help = "compare its answers with your labels, which predict --keep COLUMN puts beside them"
        raise TflError(f"{file} is a published model without a training run to measure it by", help=help, code="format")
    graph, section, session = model.graph, require_train_section(model.graph), shared.start(model, shares_batches=True)
    require_writable(output)
    overrides, whole = shared.overrides(batch_size=batch_size), shared.source(source) if source else None
    whole = replace(whole, raw=True) if whole and raw else whole
    data, batch_size = held_out_data(model, overrides, whole, shared.training)
    if ranks and len(columns_in(graph, data)) < 2:
        raise TflError("--importance ranks the columns of a table, and the model reads only one", code="argument")
    examples, figures, tables = evaluate(session, data, batch_size, shared.training)
    classes = class_scores(matrices := confusions(graph, tables))
    is_ranked = ranks or (suffix == ".html" and len(columns_in(graph, data)) > 1)
    costs = importance(session, data, batch_size) if is_ranked else None
    if shared.as_json:
        more = {"classes": classes, "importance": costs and ranks and {"figure": costs[0], "costs": costs[1]}}
        usual = {"examples": examples, **figures, **tables}
        print_json(usual | {key: x for key, x in more.items() if x and key not in usual})
    else:
        print(f"{counted(examples, 'example')}: {format_measures(figures)}")
        for name, values in tables.items():
            _print_matrix(name, *matrices[name]) if name in matrices else print(printable(f"{name}: {values}"))
        _print_classes(classes)
        if costs and ranks:
            print(f"\nhow much worse {printable(costs[0])} gets when a column is shuffled")
            print_table(["column", "cost"], ([name, f"{cost:.3g}"] for name, cost in costs[1].items()), [1])
    drawn = {name: (counts.tolist(), names) for name, (counts, names) in matrices.items()}
    if suffix == ".html":
        curves = logged_curves(RunFolder(files.folder, 0)) if files.folder else {}
        curves.pop("learning_rate", None)
        numbers = None if matrices else true_and_predicted(session, data, batch_size)
        about = f"Measured on {counted(examples, 'example')} " + (
            f"of {source}." if source else "of the data that was given." if shared.data else "of the validation data."
        )
        text = model_page(Findings(file, about, figures, classes, costs, drawn, numbers, curves))
    elif output and not matrices:
        help = "add a node confusion_matrix(label, probabilities), and list it under metrics"
        raise TflError("-o draws a confusion matrix, and the metrics hold none", section.location, help, "output")
    if output and not current_world().rank:
        write_text(output, text if suffix == ".html" else draw_confusion(drawn))


def _print_classes(classes: dict[str, dict[str, float | None]]) -> None:
    if 0 < len(classes) <= _MOST_CLASSES_PRINTED:
        print()
        rows = [
            [
                name,
                *("-" if own[key] is None else f"{own[key]:.3f}" for key in ("precision", "recall")),
                f"{own['examples']:,}",
            ]
            for name, own in classes.items()
        ]
        print_table(["class", "precision", "recall", "examples"], rows, [1, 2, 3])


def _print_matrix(name: str, counts: Array, names: list[str]) -> None:
    if len(names) > _MOST_CLASSES_PRINTED:
        print(f"\n{printable(name)} has {len(names):,} classes; draw it with -o FILE.svg, or see --json")
        return
    print(f"\n{printable(name)}: a row for each true class, and a column for each predicted one")
    rows = [[true, *map(str, row)] for true, row in zip(names, counts.tolist(), strict=True)]
    print_table(["", *map(printable, names)], rows, range(1, len(names) + 1))
