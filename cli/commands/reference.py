"""`tfl ops` and `tfl schema`."""

from __future__ import annotations

import textwrap

import click

from tfl.cli.options import shared_options
from tfl.cli.output.terminal import print_json
from tfl.engine.graph.reference import entries, find_entry, markdown
from tfl.engine.graph.schema import graph_schema
from tfl.graphio.data.tensors.literals import to_json


@click.command("ops")
@click.argument("name", required=False)
@click.option("--markdown", "as_markdown", is_flag=True, help="Print the whole reference as a Markdown page.")
@shared_options()
def ops_command(name: str | None, as_markdown: bool, as_json: bool) -> None:
    """List the ops and built-in blocks, or describe one.

    \b
    Example:
      tfl ops conv2d
    """
    if as_markdown:
        print(markdown(), end="")
    elif as_json:
        print_json(find_entry(name)._asdict() if name else {"ops": [entry._asdict() for entry in entries()]})
    elif name:
        entry = find_entry(name)
        also = f" Also called {', '.join(entry.aliases)}." if entry.aliases else ""
        print(f"{entry.usage}\n\n{textwrap.fill(entry.doc + also, 100, initial_indent='  ', subsequent_indent='  ')}")
    else:
        for family in dict.fromkeys(entry.family for entry in entries()):
            names = " ".join(
                word for entry in entries() if entry.family == family for word in (entry.name, *entry.aliases)
            )
            print(f"{family}\n{textwrap.fill(names, 100, initial_indent='  ', subsequent_indent='  ')}")


@click.command("schema")
@shared_options()
def schema_command(as_json: bool) -> None:
    """Print the JSON Schema of graph files, for editors.

    \b
    Example:
      tfl schema > tfl.schema.json
    """
    print(to_json(graph_schema(), indent=None if as_json else 2))
