"""`tfl predict`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared, task_options
from tfl.cli.options import GRAPH, RESTORING, SESSION, TASKS, shared_options
from tfl.cli.output.terminal import note, print_json
from tfl.graphio.data.outputs.binary_rows import row_writer
from tfl.graphio.data.outputs.rows import ROW_SUFFIXES
from tfl.graphio.diagnostics import counted, listed
from tfl.graphio.writer import atomic_file, require_writable


@click.command("predict")
@click.argument("file", metavar="MODEL")
@click.argument("source")
@click.option("-o", "--output", metavar="FILE", help=f"Write {listed(ROW_SUFFIXES, 'or')}. Default: print CSV.")
@shared_options("keep", "batch-size", *TASKS, *RESTORING, "fetch", "feed", "device", *GRAPH, "quantize", *SESSION)
def predict_command(
    file: str, source: str, keep: tuple[str, ...], output: str | None, batch_size: int | None, **options: Any
) -> None:
    """Write a row of answers for each example of a table or folder.

    SOURCE may also be a text file, a picture, a sound, or - for standard input. It is read as in training.

    \b
    Example:
      tfl predict runs/model new.csv --keep id -o answers.csv
      tfl predict runs/model '{text: "One text, as it is"}'
      tfl predict hf:dslim/bert-base-NER '{file: mail.csv, columns: [body]}' --keep id
      tfl predict hf:sentence-transformers/all-MiniLM-L6-v2 lines.txt -o vectors.npy
      tfl predict hf:HuggingFaceTB/SmolLM2-135M-Instruct prompts.jsonl --max-tokens 200 -o answers.jsonl
    """
    of_task = task_options(options)
    shared, output = Shared(**options), None if output == "-" else output
    suffix = Path(output).suffix.lower() if output else ".jsonl" if shared.as_json else ".csv"
    if suffix not in ROW_SUFFIXES:
        raise click.BadParameter(f"it must end in {listed(ROW_SUFFIXES, 'or')}", param_hint="-o")
    place = shared.source(source)
    if output and place.file and Path(output).resolve() == Path(place.file).resolve():
        raise click.BadParameter("it would replace SOURCE", param_hint="-o")
    prediction = shared.prediction(file, keep, batch_size, of_task)
    require_writable(output)
    with atomic_file(output or "-") as stream:
        writer = row_writer(stream, suffix)
        for rows in prediction.rows(place):
            writer.write(rows)
        writer.finish()
    if output and shared.as_json:
        print_json({"output": output, "rows": writer.count})
    elif output:
        note(f"wrote {counted(writer.count, 'row')} to {output}")
