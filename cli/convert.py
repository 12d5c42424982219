"""`tfl convert`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from tfl.cli.options import Shared, check_graph_output, shared_options
from tfl.cli.rendering import note, print_json
from tfl.engine.graph.build import build_graph
from tfl.graphio.converting import document_data, tensor_file_beside
from tfl.graphio.document import Document, read_document
from tfl.graphio.files import write_text
from tfl.graphio.importing import WEIGHTS, is_model_file
from tfl.graphio.printing import graph_text
from tfl.graphio.results import write_safetensors

_MARK = "tfl_imported"  # Not `optimize`'s, which would otherwise replace weights that the converted graph needs.


@click.command("convert")
@click.argument("file", metavar="IN")
@click.option("-o", "--output", metavar="OUT", required=True, help="A .yaml or .json file, or - for standard output.")
@click.option("--trainable", is_flag=True, help="Turn an imported model's float weights into variables.")
@shared_options("root")
def convert_command(file: str, output: str, trainable: bool, **options: Any) -> None:
    """Convert a graph between YAML and JSON, or import an ONNX or GraphDef model.

    A model's weights go to a .safetensors file beside OUT.

    \b
    Example:
      tfl convert model.onnx -o model.yaml --trainable
    """
    shared = Shared(**options)
    check_graph_output(output)
    if trainable and not is_model_file(file):
        raise click.UsageError("--trainable needs a .onnx, .pb or .pbtxt file")
    document = build_graph(read_document(file, shared.roots, trainable)).document
    if output == "-":
        if document.unsaved.get(WEIGHTS):
            raise click.BadParameter(f"{file} has weights, which need a file to lie beside", param_hint="-o")
        sys.stdout.write(graph_text(document_data(document, Path()), shared.as_json or file.lower()[-5:] != ".json"))
        return
    weights = _write_graph(document, Path(output))
    if shared.as_json:
        print_json({"output": output} | ({"weights": str(weights)} if weights else {}))
    else:
        note(f"wrote {output}" + (f" and {weights}" if weights else ""))


def _write_graph(document: Document, target: Path) -> Path | None:
    """Gives the file of weights, if it wrote one."""
    tensors = document.unsaved.get(WEIGHTS)
    name = tensor_file_beside(target, _MARK) if tensors else WEIGHTS
    text = graph_text(document_data(document, target.parent, name), target.suffix.lower() == ".json")
    if tensors:
        write_safetensors(target.with_name(name), tensors, {_MARK: "1"})
    write_text(target, text)
    return target.with_name(name) if tensors else None
