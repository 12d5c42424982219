"""`tfl optimize`."""

from __future__ import annotations

import contextlib
import copy
import sys
from pathlib import Path
from typing import Any

import click

from tfl.cli.compare import explained, in_one_process
from tfl.cli.endings import CHECK_FAILED
from tfl.cli.graph_output import GraphOutput
from tfl.cli.options import GRAPH, PATH, check_graph_output, shared_options
from tfl.cli.shared import Shared
from tfl.cli.terminal import print_diagnostics, print_json, print_table
from tfl.devices.discovery import Machine
from tfl.engine.graph.build import build_graph
from tfl.engine.optimizer.passes import PASSES, Setting, optimize
from tfl.engine.optimizer.verification import verify
from tfl.engine.runtime.session import HostOnly
from tfl.engine.runtime.snapshots import class_lists, restored_variables
from tfl.engine.tools.made_up_inputs import dimension_sizes
from tfl.engine.tools.node_costs import totals
from tfl.graphio.diagnostics import Diagnostic, byte_size, suggest


def _chosen_passes(text: str | None, fast_math: bool) -> list[str]:
    names = (
        [name.strip() for name in text.split(",") if name.strip()]
        if text is not None
        else [n for n in PASSES if n != "fast-math"]
    )
    for name in names:
        if name not in PASSES:
            raise click.BadParameter(f"there is no pass called {name}; {suggest(name, PASSES)}", param_hint="--passes")
    return [name for name in PASSES if name in names or (fast_math and name == "fast-math")]


@click.command("optimize")
@click.argument("file")
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    help="A .yaml file for people, or a .json file in the long form. Default: print it.",
)
@click.option("--passes", metavar="A,B", help=f"Choose among {', '.join(PASSES)}. Default: all but fast-math.")
@click.option(
    "--freeze", metavar="PATH", type=PATH, help="Turn the variables into this checkpoint's values, and drop training."
)
@click.option("--fast-math", is_flag=True, help="Allow rewrites that can change NaN, infinity or more than rounding.")
@click.option("--verify", "verifies", is_flag=True, help="Run both graphs, and exit 3 if they differ.")
@click.option("--check", is_flag=True, help="Write nothing, and exit 3 if a node that the file names would go.")
@shared_options("fetch", "feed", *GRAPH, "dim", "device", "seed")
def optimize_command(
    file: str,
    output: str | None,
    passes: str | None,
    freeze: Path | None,
    fast_math: bool,
    verifies: bool,
    check: bool,
    **options: Any,
) -> int:
    """Write a graph that gives the same results with less work.

    \b
    Example:
      tfl optimize model.yaml -o small.yaml --verify
    """
    shared, chosen = Shared(**options), _chosen_passes(passes, fast_math)
    check_graph_output(output)
    shared.restore = freeze  # So that the run's --set values and seed apply.
    document, checkpoint = shared.document(file), shared.checkpoint()
    document.keep_only(shared.fetches)
    graph = build_graph(document)
    original = build_graph(copy.copy(document)) if verifies else graph
    frozen = restored_variables(graph, checkpoint, freeze) if checkpoint and freeze else None
    document.classes = class_lists(graph, checkpoint)
    if freeze and shared.seed is not None:
        document.seed = shared.seed
    before = totals(graph, shared.dims)
    optimized = optimize(
        graph, chosen, Setting(HostOnly(Machine("numpy").host), dimension_sizes(graph, shared.dims)), frozen
    )

    written = GraphOutput(optimized, output, freeze)
    to_file, text = written.is_file, written.text
    result = build_graph(written.document())  # Reading it back checks it, and counts it as the next reader will.
    after = totals(result, {name: size for name, size in shared.dims.items() if name in result.dimensions})

    findings = [
        Diagnostic(f"{name} would be removed or merged", at, code="removable", node=name)
        for name, at in optimized.removed.items()
    ]
    findings = findings if check else []
    if verifies:
        sessions = [in_one_process(shared.session(one, None)) for one in (original, result)]
        sessions[0].variables, sessions[0].optimize = dict(frozen or {}), False
        difference = verify(
            sessions[0], sessions[1], shared.feed_values(original, None), shared.dims, frozen is not None
        )
        findings += [explained(difference, "after optimizing")] if difference else []
    prints_graph = not to_file and not check and not findings
    if to_file and not check and not findings:
        written.write()
    report: dict[str, Any] = {
        f"{key}_{when}": values[key] for key in before for when, values in (("before", before), ("after", after))
    }
    report["passes"] = [{"name": name, "changes": count} for name, count in optimized.changes.items()]
    print_diagnostics(findings)
    if shared.as_json:
        print_json(
            report
            | {"ok": not findings, "removed": list(optimized.removed)}
            | ({"graph": text} if prints_graph else {})
        )
    else:
        sys.stdout.write(text if prints_graph else "")
        with contextlib.redirect_stdout(sys.stderr if prints_graph else sys.stdout):
            _print_report(optimized.changes, before, after)
    return CHECK_FAILED if findings else 0


def _print_report(changes: dict[str, int], before: dict[str, int | None], after: dict[str, int | None]) -> None:
    print_table(
        ["pass", "changes", "what it does"],
        [[name, f"{count:,}", PASSES[name].does] for name, count in changes.items()],
        [1],
    )
    for key, label, spell in (
        ("nodes", "nodes", "{:,}".format),
        ("flops", "FLOPs", "{:,}".format),
        ("bytes", "bytes", byte_size),
    ):
        if (old := before[key]) is not None and (new := after[key]) is not None:
            print(f"{label}: {spell(old)} -> {spell(new)}")
