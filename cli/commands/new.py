"""`tfl new`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from tfl.cli.options import PATH, shared_options
from tfl.cli.output.terminal import print_json, print_table
from tfl.graphio.diagnostics import TflError, suggest
from tfl.graphio.models import read_document
from tfl.graphio.writer import atomic_file, make_folder, together
from tfl.samples import CHATS, CHATS_DESCRIPTION, sample_files, sample_graphs

_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@click.command("new")
@click.argument("name", required=False)
@click.argument("folder", type=PATH, required=False)
@shared_options()
def new_command(name: str | None, folder: Path | None, as_json: bool) -> None:
    """Copy a sample and its data, or list the samples.

    The sample NAME goes into FOLDER, which is ./NAME by default.

    \b
    Example:
      tfl new digits && tfl train digits/digits.yaml
    """
    graphs = sample_graphs()
    if name is None:
        described = [{"name": key, "description": read_document(path).description} for key, path in graphs.items()]
        described.append({"name": CHATS, "description": CHATS_DESCRIPTION})
        if as_json:
            print_json({"samples": described})
        else:
            print_table(["sample", "description"], [list(sample.values()) for sample in described])
        return
    if name not in (names := [*graphs, CHATS]):
        raise TflError(f"there is no sample called {name}", help=suggest(name, names), code="unknown-name")
    folder = folder or Path(name)
    copies = {folder / path: content for path, content in sample_files(name).items()}
    for copy in copies:
        if copy.exists():
            raise TflError(f"{copy} already exists", help=f"name another folder: tfl new {name} FOLDER", code="file")
    with together():
        for copy, content in copies.items():
            make_folder(copy.parent)
            with atomic_file(copy) as file:
                file.write(content)
    graph = folder / graphs[name].name if name in graphs else None
    if as_json:
        print_json({"graph": graph and str(graph), "files": [str(copy) for copy in copies]})
    else:
        for entry in dict.fromkeys(copy.relative_to(folder).parts[0] for copy in copies):
            print(f"wrote {folder / entry}")
        if graph is None:
            print(f"next: tfl train hf:{_SMALL_MODEL} {shlex.quote(str(next(iter(copies))))} --lora 8 --out tuned")
        elif graph.read_text("utf-8").startswith("# hf download"):  # It needs published weights first.
            print(f"next: the commands at the top of {graph}")
        else:
            print(f"next: tfl {'train' if read_document(graph).train else 'run'} {shlex.quote(str(graph))}")
