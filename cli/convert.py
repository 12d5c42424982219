"""`tfl convert`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from tfl.cli.options import Shared, check_graph_output, shared_options
from tfl.cli.rendering import note, print_json
from tfl.graphio.converting import document_data
from tfl.graphio.files import write_text
from tfl.graphio.printing import graph_text


@click.command("convert")
@click.argument("file", metavar="IN")
@click.option("-o", "--output", metavar="OUT", required=True, help="A .yaml or .json file, or - for standard output.")
@shared_options("root")
def convert_command(file: str, output: str, **options: Any) -> None:
    """Convert a graph between YAML and JSON.

    \b
    Example:
      tfl convert model.yaml -o model.json
    """
    shared = Shared(**options)
    check_graph_output(output)
    document = shared.graph(file).document
    is_json = (
        shared.as_json or not file.lower().endswith(".json") if output == "-" else output.lower().endswith(".json")
    )
    text = graph_text(document_data(document, Path(output).parent), is_json)
    if output == "-":
        sys.stdout.write(text)
        return
    write_text(output, text)
    print_json({"output": output}) if shared.as_json else note(f"wrote {output}")
