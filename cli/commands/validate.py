"""`tfl validate`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import click

from tfl.cli.command_context import Shared
from tfl.cli.exit_codes import CHECK_FAILED, FAILED
from tfl.cli.options import DATA, GRAPH, RESTORING, shared_options
from tfl.cli.output.terminal import github_annotation, note, print_diagnostics, print_json, printable
from tfl.engine.graph.nodes import Graph
from tfl.engine.model.model import Model
from tfl.engine.runtime.lowering.validation import collecting, validate
from tfl.graphio.diagnostics import Diagnostic, counted

_FINDINGS = ("budget", "not-causal", "not-independent")  # The codes of checks that were asked for.
_MULTIPLES = {"": 1} | {
    f"{letter}{binary}": (1024 if binary else 1000) ** power
    for power, letter in enumerate("kmgtp", 1)
    for binary in ("", "i")
}


def _amount(ctx: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    number = r"(\d{1,3}(?:,\d{3})+|\d[\d_]*(?:\.\d*)?(?:e\+?\d\d?)?)"
    unit = "b?" if parameter.name == "peak_bytes" else ""
    if not (match := re.fullmatch(rf"{number} ?((?:[kmgtp]i?)?){unit}", text.strip().lower())):
        raise click.BadParameter(f"write a number such as {'512MiB' if unit else '25M'} or 2.5e9, not {text}")
    return int(Decimal(re.sub("[,_]", "", match[1])) * _MULTIPLES[match[2]])


@click.command("validate")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--format", "style", type=click.Choice(["text", "github"]), default="text", help="github prints CI annotations."
)
@click.option("--train", is_flag=True, help="Also check the data, and that a gradient reaches every trained variable.")
@click.option(
    "--max-flops", "flops", metavar="N", callback=_amount, help="Exit 3 if the outputs take more, such as 2G."
)
@click.option(
    "--max-parameters", "parameters", metavar="N", callback=_amount, help="Exit 3 if it has more, such as 25M."
)
@click.option(
    "--max-memory", "peak_bytes", metavar="SIZE", callback=_amount, help="Exit 3 if it needs more, such as 512MiB."
)
@click.option(
    "--causal", metavar="DIM", help="Run it, and exit 3 if a later position along DIM reaches an earlier one."
)
@click.option("--independent", metavar="DIM", help="Run it, and exit 3 if one example along DIM reaches another.")
@shared_options(*GRAPH, *RESTORING, *DATA, "dim", "fetch", "feed", "training")
def validate_command(
    files: tuple[str, ...],
    strict: bool,
    style: str,
    train: bool,
    causal: str | None,
    independent: str | None,
    **options: Any,
) -> int:
    """Check names, types, shapes, cycles, writes and budgets.

    \b
    Example:
      tfl validate --strict --format github models/*.yaml
      tfl validate model.onnx --max-parameters 25M --independent batch
    """
    limits = {key: limit for key in ("parameters", "flops", "peak_bytes") if (limit := options.pop(key)) is not None}
    shared, isolations = Shared(**options), {True: causal, False: independent}
    found = {file: _diagnose(file, shared, train, limits, isolations) for file in files}
    diagnostics = [diagnostic for group in found.values() for diagnostic in group]
    errors = sum(diagnostic.severity == "error" for diagnostic in diagnostics)
    ok = not (diagnostics if strict else errors)
    if shared.as_json:
        entries = [d.to_json() | ({} if d.location else {"file": file}) for file, group in found.items() for d in group]
        print_json({"ok": ok, "diagnostics": entries})
    elif style == "github":
        print("".join(github_annotation(diagnostic) + "\n" for diagnostic in diagnostics), end="")
    else:
        print_diagnostics(diagnostics)
        for file, group in found.items():
            if not any(strict or diagnostic.severity == "error" for diagnostic in group):
                print(f"{printable(file)}: ok")
        if len(diagnostics) > 1:
            note(f"\n{counted(errors, 'error')}, {counted(len(diagnostics) - errors, 'warning')}")
    is_sound = all(d.code in _FINDINGS for d in diagnostics if strict or d.severity == "error")
    return 0 if ok else CHECK_FAILED if is_sound else FAILED


def _diagnose(
    file: str, shared: Shared, train: bool, limits: Mapping[str, int], isolations: Mapping[bool, str | None]
) -> list[Diagnostic]:
    """`isolations` has the dimension of `--causal` under True, and that of `--independent` under False."""
    diagnostics: list[Diagnostic] = []
    graph = None
    with collecting(diagnostics):
        graph, found = validate((files := shared.files(file)).document(shared.fetches))
        found = [diagnostic for diagnostic in found if not (shared.fetches and diagnostic.code == "unused-node")]
        diagnostics += found
    model = None
    with collecting(diagnostics):
        model = graph and files.open(graph)
    if graph and train:
        with collecting(diagnostics):
            _check_training(graph, shared, diagnostics)
    if graph and limits:
        from tfl.engine.tools.budgets import over_budget

        with collecting(diagnostics):
            diagnostics += over_budget(graph, limits, shared.dims)
    for is_causal, dimension in isolations.items():
        with collecting(diagnostics):
            diagnostics += _leaks(model, shared, dimension, is_causal) if model and dimension else []
    return diagnostics


def _leaks(model: Model, shared: Shared, dimension: str, is_causal: bool) -> list[Diagnostic]:
    from tfl.engine.graph.warnings import roots
    from tfl.engine.runtime.session import anywhere
    from tfl.engine.tools.leaks import find_leak
    from tfl.engine.tools.synthetic_inputs import check_dimensions

    check_dimensions(graph := model.graph, shared.dims)
    session = shared.start(model, "numpy", device_of=anywhere)
    ends = [graph.require(name, "--fetch") for name in shared.fetches]
    ends = ends or [ref for ref in roots(graph) if ref.node.body is None and not ref.node.collections]
    feeds = session.conformed(shared.feed_values(model))
    leak = find_leak(session, ends, dimension, is_causal, feeds, shared.dims, shared.training)
    return [leak] if leak else []


def _check_training(graph: Graph, shared: Shared, diagnostics: list[Diagnostic]) -> None:
    from tfl.engine.graph.objective import build_objective
    from tfl.engine.training.job import plan_job

    job = plan_job(graph, build_objective(graph), shared.overrides(), diagnostics.append)
    diagnostics += job.unreached("error") + job.faults()
