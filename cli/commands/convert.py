"""`tfl convert`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tfl.cli.command_context import Shared, warn_of_random_weights
from tfl.cli.options import GRAPH, RESTORING, check_graph_output, shared_options
from tfl.cli.output.terminal import note, print_json
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.unsupported_nodes import require_supported
from tfl.engine.graph.warnings import roots
from tfl.engine.model.model import ModelFiles
from tfl.graphio.conversion import copy_published, document_data, tensor_file_beside
from tfl.graphio.data.outputs.results import write_safetensors
from tfl.graphio.diagnostics import TflError
from tfl.graphio.importers.formats import WEIGHTS, import_with_extra, is_model_file
from tfl.graphio.syntax.document import Document
from tfl.graphio.syntax.printer import graph_text
from tfl.graphio.writer import require_writable, together, write_text

if TYPE_CHECKING:
    from onnx import ModelProto

_MARK = "tfl_imported"  # Not `optimize`'s, which would otherwise replace weights that the converted graph needs.


@click.command("convert")
@click.argument("file", metavar="IN")
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    help="A .yaml, .json or .onnx file, - for standard output, or an adapter's merged folder.",
)
@click.option("--trainable", is_flag=True, help="Turn an imported model's float weights into variables.")
@shared_options("fetch", *GRAPH, "dim", *RESTORING)
def convert_command(file: str, output: str, trainable: bool, **options: Any) -> None:
    """Write a model as YAML, JSON or ONNX, or merge an adapter.

    An imported model's weights go beside OUT. --fetch, --set, --dim and --restore choose
    what goes into an ONNX file.

    \b
    Example:
      tfl convert model.onnx -o model.yaml --trainable
      tfl convert hf:microsoft/resnet-50 -o resnet.yaml
      tfl convert runs/model -o model.onnx
      tfl convert adapter -o merged
    """
    shared = Shared(**options)
    files = shared.files(file)
    if files.adapter and not output.lower().endswith(".onnx"):
        if trainable or shared.fetches or shared.replacements or shared.dims:
            raise click.UsageError("--trainable, --fetch, --set and --dim do not go with merging an adapter")
        _merge(files, files.adapter.folder, output)
        _report(shared, output, None)
        return
    check_graph_output(output, (".yaml", ".json", ".onnx"))
    if output.lower().endswith(".onnx"):
        if trainable:
            raise click.UsageError("--trainable needs OUT to be a .yaml or .json file")
        _report(shared, output, _export(shared, files, Path(output)))
        return
    if files.folder:
        _freeze(shared, files, output)
        return
    if shared.fetches or shared.replacements or shared.dims or shared.restore:
        raise click.UsageError("--fetch, --set, --dim and --restore need OUT to be a .onnx file")
    if trainable and not is_model_file(file):
        raise click.UsageError("--trainable needs a .onnx, .pb or .pbtxt file, or a SavedModel")
    graph = build_graph(document := files.as_written(trainable))
    require_supported(graph, roots(graph))
    if files.published:
        _write_published(shared, document, files.published, output)
        return
    if output == "-":
        if document.unsaved.get(WEIGHTS):
            raise click.BadParameter(f"{file} has weights, which need a file to lie beside", param_hint="-o")
        sys.stdout.write(graph_text(document_data(document, Path()), shared.as_json or file.lower()[-5:] != ".json"))
        return
    _report(shared, output, _write_graph(document, Path(output)))


def _report(shared: Shared, output: str, weights: Path | None) -> None:
    if shared.as_json:
        print_json({"output": output} | ({"weights": str(weights)} if weights else {}))
    else:
        note(f"wrote {output}" + (f" and {weights}" if weights else ""))


def _write_published(shared: Shared, document: Document, source: Path, output: str) -> None:
    """The graph still reads its settings, tokenizer and weights from the model's own files."""
    if output == "-":
        sys.stdout.write(graph_text(document_data(document, source), shared.as_json))
        return
    target = Path(output)
    require_writable(target)
    with together():
        folder = copy_published(source, target)
        data = document_data(document, target.parent, files_in=folder)
        write_text(target, graph_text(data, target.suffix.lower() == ".json"))
    is_copy = (target.parent / folder).resolve() != source.resolve()
    _report(shared, output, target.parent / folder if is_copy else None)


def _merge(files: ModelFiles, adapter: Path, output: str) -> None:
    from tfl.graphio.importers.published.tuned import write_merged

    base, out = Path(files.given_path), Path(output)
    if output == "-" or out.suffix.lower() in (".yaml", ".yml", ".json", ".gguf", ".safetensors"):
        raise click.BadParameter(f"{adapter} is an adapter, so name a folder to merge it into", param_hint="-o")
    if not base.is_dir():
        help = "name the Hugging Face folder that it was made of as base_model_name_or_path in adapter_config.json"
        raise TflError(
            f"the base of {adapter} is {base}, which is no folder to merge into", help=help, code="unsupported"
        )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TflError(f"{out} already exists", help="name a new folder", code="used-folder")
    write_merged(base, adapter, files.open().widened_weights(), out)


def _freeze(shared: Shared, files: ModelFiles, output: str) -> None:
    """A training folder's graph alone would have lost its weights."""
    from tfl.cli.output.graph_file import GraphOutput
    from tfl.devices.discovery import Machine
    from tfl.engine.optimizer.passes import Setting, optimize
    from tfl.engine.runtime.session import HostOnly

    model = files.open(files.graph(shared.fetches))
    model.graph.document.seed = model.seed
    frozen = optimize(model.graph, [], Setting(HostOnly(Machine("numpy").host), {}), model.widened_weights())
    if (written := GraphOutput(frozen, output)).is_file:
        _report(shared, output, written.write())
    else:
        sys.stdout.write(written.text)


def _export(shared: Shared, files: ModelFiles, target: Path) -> Path | None:
    """Gives the file of weights, if they need one."""
    exporter = import_with_extra("tfl.engine.export.exporter", "onnx", f"writing {target}")
    weights: Path | None = exporter.write_model(exported(shared, files, shared.dims, "--restore"), target)
    return weights


def exported(shared: Shared, files: ModelFiles, fixed: Mapping[str, int], restoring_flag: str) -> ModelProto:
    from tfl.engine.export.exporter import export_model
    from tfl.engine.tools.synthetic_inputs import check_dimensions
    from tfl.graphio.importers.onnx.protos import read_model

    source, file = files.open(), files.given_path
    graph = source.graph
    check_dimensions(graph, shared.dims)
    require_supported(graph, [graph.require(name, "--fetch") for name in shared.fetched(graph)])
    model = export_model(shared.start(source, "numpy"), shared.fetched(graph), fixed)
    warn_of_random_weights(source, shared.fetched(graph), restoring_flag)
    if Path(file).suffix.lower() == ".onnx":
        own = {entry.key for entry in model.metadata_props}
        model.metadata_props.extend(entry for entry in read_model(Path(file)).metadata_props if entry.key not in own)
    return model


@together()
def _write_graph(document: Document, target: Path) -> Path | None:
    """Gives the file of weights, if it wrote one."""
    tensors = document.unsaved.get(WEIGHTS)
    name = tensor_file_beside(target, _MARK) if tensors else WEIGHTS
    text = graph_text(document_data(document, target.parent, name), target.suffix.lower() == ".json")
    if tensors:
        write_safetensors(target.with_name(name), tensors, {_MARK: target.name})
    write_text(target, text)
    return target.with_name(name) if tensors else None
