"""`tfl diff`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import click
import numpy as np

from tfl.cli.command_context import Shared
from tfl.cli.exit_codes import CHECK_FAILED
from tfl.cli.options import shared_options
from tfl.cli.output.terminal import print_json, print_table, printable
from tfl.engine.graph.nodes import Graph, needed_by
from tfl.engine.graph.unsupported_nodes import warn_of_gaps
from tfl.engine.graph.warnings import roots
from tfl.engine.model.model import Model
from tfl.engine.runtime.device import to_host
from tfl.engine.tools.differences import Change, differences
from tfl.engine.tools.node_costs import totals
from tfl.engine.tools.synthetic_inputs import check_dimensions, dimension_sizes
from tfl.graphio.diagnostics import byte_size, counted

_MOST_SHOWN = 100  # JSON has them all.
_TOTALS = {"nodes": "nodes", "parameters": "parameters", "flops": "FLOPs", "peak_bytes": "memory"}
_NOT_OPS = ("identity", "list", "body_input", "literal", "constant", "load")


@click.command("diff")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option(
    "--format", "style", type=click.Choice(["text", "markdown", "json"]), default="text", help="How to print it."
)
@click.option("--check", is_flag=True, help="Exit 3 if anything differs.")
@shared_options("root", "dim")
def diff_command(first: str, second: str, style: str, check: bool, **options: Any) -> int:
    """Say what changed between two graphs, whatever was renamed.

    \b
    Example:
      tfl diff old.onnx new.onnx --format markdown
    """
    shared = Shared(**options)
    models = [shared.files(file).open() for file in (first, second)]
    graphs = [model.graph for model in models]
    for graph in graphs:
        warn_of_gaps(graph)
    changes, renamed = differences(*graphs)
    changes += _trained_changes(*models)
    sizes = _sizes(graphs, shared.dims)
    amounts = [totals(graph, own) for graph, own in zip(graphs, sizes, strict=True)]
    old, new = (Counter(node.op.name for node in needed_by(roots(graph))) for graph in graphs)
    report: dict[str, Any] = {
        "same": not changes,
        "changes": [change._asdict() for change in changes],
        "renamed": renamed,
        "ops": {
            op: {"before": old[op], "after": new[op]}
            for op in sorted(old | new)
            if old[op] != new[op] and op not in _NOT_OPS
        },
        "totals": {key: {"before": amounts[0][key], "after": amounts[1][key]} for key in _TOTALS},
        "dimensions": sizes[1],
    }
    if shared.as_json or style == "json":
        print_json(report)
    else:
        _print_report(report, changes, first, second, style == "markdown")
    return CHECK_FAILED if check and changes else 0


def _trained_changes(old: Model, new: Model) -> Iterator[Change]:
    """Between the variables of training folders."""
    for name in old.graph.variables | new.graph.variables:
        a, b = (to_host(model.weights[name]) if name in model.weights else None for model in (old, new))
        if (a is None) != (b is None):
            yield Change("weight", name, *("untrained" if x is None else "trained" for x in (a, b)))
        elif (
            a is not None and b is not None and not np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f")
        ):
            yield Change("weight", name, None, None, "its trained values differ")


def _sizes(graphs: Sequence[Graph], dims: dict[str, int]) -> list[dict[str, int]]:
    """A dimension that was renamed has the size that `--dim` gives it under either name."""
    old, new = ([name for name in a.dimensions if name not in b.dimensions] for a, b in (graphs, graphs[::-1]))
    given = {b: dims[a] for pair in zip(old, new, strict=False) for a, b in (pair, pair[::-1]) if a in dims} | dims
    check_dimensions(graphs[0], {name: size for name, size in dims.items() if name not in graphs[1].dimensions})
    return [dimension_sizes(graph, {k: n for k, n in given.items() if k in graph.dimensions}) for graph in graphs]


def _amount_row(label: str, before: int | None, after: int | None) -> list[str]:
    spell = byte_size if label == "memory" else "{:,}".format
    share = f"{after / before - 1:+.1%}" if before and after is not None and after != before else ""
    return [label, *("?" if amount is None else spell(amount) for amount in (before, after)), share]


def _code(text: str) -> str:
    """Users' text, as a span in which Markdown and its tables see no markup."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " * ("`" in text)
    return text and fence + padding + " ".join(printable(text).split()).replace("|", "\\|") + padding + fence


def _print_report(report: dict[str, Any], changes: list[Change], first: str, second: str, as_markdown: bool) -> None:
    quote = _code if as_markdown else printable

    def described(change: Change) -> str:
        return change.detail or " -> ".join(quote(text) for text in (change.before, change.after) if text)

    def table(header: list[str], rows: list[list[str]], numbers: Sequence[int] = ()) -> None:
        print()
        if as_markdown:
            rule = ["---:" if i in numbers else "---" for i in range(len(header))]
            print("\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)))
        else:
            print_table(header, rows, numbers)

    print(
        f"{counted(len(changes), 'change') if changes else 'no difference'} between {quote(first)} and {quote(second)}"
    )
    if changes:
        table(["change", "node", "what"], [[x.kind, quote(x.node), described(x)] for x in changes[:_MOST_SHOWN]])
        if rest := changes[_MOST_SHOWN:]:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(x.kind for x in rest).most_common())
            print(f"\nand {len(rest):,} more ({kinds}), which --json lists")
        if report["ops"]:
            table(
                ["op", "before", "after"],
                [[op, *map(str, pair.values())] for op, pair in report["ops"].items()],
                [1, 2],
            )
        table(
            ["total", "before", "after", "change"],
            [_amount_row(label, **report["totals"][key]) for key, label in _TOTALS.items()],
            [1, 2, 3],
        )
        if sizes := ", ".join(f"{name}={size}" for name, size in report["dimensions"].items()):
            print(f"\nFLOPs and memory are at {quote(sizes)}")
    if renamed := ", ".join(f"{quote(old)} as {quote(new)}" for old, new in report["renamed"].items()):
        print(f"\ncallers know {renamed} now")
