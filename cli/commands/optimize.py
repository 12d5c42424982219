"""`tfl optimize`."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.commands.optimize_report import Outcome, checked, output_errors
from tfl.cli.exit_codes import CHECK_FAILED
from tfl.cli.options import GRAPH, PATH, check_graph_output, shared_options
from tfl.cli.output.graph_file import GraphOutput
from tfl.cli.output.terminal import print_diagnostics, print_json, warn
from tfl.devices.discovery import Machine
from tfl.engine.graph.build import build_graph
from tfl.engine.graph.unsupported_nodes import require_supported
from tfl.engine.graph.warnings import roots
from tfl.engine.model.model import ModelFiles
from tfl.engine.optimizer.narrow_weights import quantize
from tfl.engine.optimizer.passes import PASSES, Setting, optimize
from tfl.engine.runtime.session import HostOnly
from tfl.engine.tools.loose_dimensions import untied
from tfl.engine.tools.node_costs import totals
from tfl.engine.tools.synthetic_inputs import dimension_sizes
from tfl.graphio.diagnostics import Diagnostic, suggest, warning
from tfl.graphio.importers.formats import import_with_extra
from tfl.graphio.writer import require_writable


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
@click.argument("file", metavar="MODEL")
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    help="A .yaml file for people, a .json file in the long form, or a .onnx model. Default: print it.",
)
@click.option("--passes", metavar="A,B", help=f"Choose among {', '.join(PASSES)}. Default: all but fast-math.")
@click.option(
    "--freeze", metavar="PATH", type=PATH, help="Turn the variables into this checkpoint's values, and drop training."
)
@click.option("--fast-math", is_flag=True, help="Allow rewrites that can change NaN, infinity or more than rounding.")
@click.option("--verify", "verifies", is_flag=True, help="Run both graphs, and exit 3 if they differ.")
@click.option("--check", is_flag=True, help="Write nothing, and exit 3 if a node that the file names would go.")
@shared_options("fetch", "feed", *GRAPH, "dim", "restore-skip", "device", "seed", "quantize", "precision")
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
      tfl optimize model.onnx -o small.onnx --verify
    """
    shared, chosen = Shared(**options, restore=freeze), _chosen_passes(passes, fast_math)
    format = shared.runtime().weight_format
    shared.quantize = None  # The sessions that verify must not apply it again.
    check_graph_output(output, (".yaml", ".json", ".onnx"))
    files = shared.files(file)
    if output and output.lower().endswith(".onnx") and not check:
        module = import_with_extra("tfl.cli.commands.optimize_onnx", "onnx", f"writing {output}")
        outcome: Outcome = module.optimize_to_onnx(shared, files, Path(output), chosen, format, verifies)
    else:
        outcome = _optimize_to_graph(shared, files, output, chosen, format, verifies, check)
    if format and not outcome.changes.get("quantize"):
        help = "it takes large float32 constants of products and tables; --freeze makes constants of variables"
        warn(warning("--quantize found no weight to store in fewer bits", help=help))
    print_diagnostics(outcome.findings)
    if shared.as_json:
        print_json(outcome.to_json())
    else:
        sys.stdout.write(outcome.text or "")
        with contextlib.redirect_stdout(sys.stderr if outcome.text else sys.stdout):
            outcome.print_report()
    return CHECK_FAILED if outcome.findings else 0


def _optimize_to_graph(
    shared: Shared,
    files: ModelFiles,
    output: str | None,
    passes: Sequence[str],
    format: str | None,
    verifies: bool,
    check: bool,
) -> Outcome:
    document, freeze = untied(files.document(), True), files.weights_path
    document.keep_only(shared.fetches)
    graph = build_graph(document)
    require_supported(graph, roots(graph))
    require_writable(None if check else output)
    original = files.open(build_graph(copy.copy(document)) if verifies or format else graph)
    frozen = original.widened_weights() if freeze else None
    if freeze:
        document.seed = original.seed
    before = totals(graph, shared.dims)
    setting = Setting(HostOnly(Machine("numpy").host), dimension_sizes(graph, shared.dims))
    optimized = optimize(graph, passes, setting, frozen)
    outcome = Outcome(optimized.changes, before, {}, removed=list(optimized.removed))
    for name, at in optimized.removed.items() if check else ():
        outcome.findings.append(Diagnostic(f"{name} would be removed or merged", at, code="removable", node=name))

    written = GraphOutput(optimized, output)
    result = build_graph(written.document())  # Reading it back checks it, and counts it as the next reader will.
    outcome.findings += checked(shared, original, result, frozen is not None) if verifies else []
    if format:
        outcome.changes["quantize"] = quantize(optimized, format, shared.dims)
        result = build_graph((written := GraphOutput(optimized, output)).document())
        outcome.errors = output_errors(shared, original, result)
    outcome.after = totals(result, {name: size for name, size in shared.dims.items() if name in result.dimensions})
    if not check and not outcome.findings:
        if written.is_file:
            written.write()
        else:
            outcome.text = written.text
    return outcome
