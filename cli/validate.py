"""`tfl validate`."""

from __future__ import annotations

from typing import Any

import click

from tfl.cli.endings import FAILED
from tfl.cli.options import DATA, GRAPH, RESTORING, shared_options
from tfl.cli.shared import Shared
from tfl.cli.terminal import github_annotation, note, print_diagnostics, print_json, printable
from tfl.engine.graph.nodes import Graph
from tfl.engine.runtime.validation import collecting, validate
from tfl.graphio.diagnostics import Diagnostic, counted


@click.command("validate")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option(
    "--format", "style", type=click.Choice(["text", "github"]), default="text", help="github prints CI annotations."
)
@click.option("--train", is_flag=True, help="Also check the data, and that a gradient reaches every trained variable.")
@shared_options(*GRAPH, *RESTORING, *DATA)
def validate_command(files: tuple[str, ...], strict: bool, style: str, train: bool, **options: Any) -> int:
    """Check names, types, shapes, cycles and writes, without running.

    \b
    Example:
      tfl validate --strict --format github models/*.yaml
    """
    shared = Shared(**options)
    found = {file: _diagnose(file, shared, train) for file in files}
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
    return 0 if ok else FAILED


def _diagnose(file: str, shared: Shared, train: bool) -> list[Diagnostic]:
    diagnostics: list[Diagnostic] = []
    graph = None
    with collecting(diagnostics):
        graph, found = validate(shared.document(file))
        diagnostics += found
    if graph and shared.restore:
        with collecting(diagnostics):
            shared.session(graph, shared.checkpoint(), "numpy")
    if graph and train:
        with collecting(diagnostics):
            _check_training(graph, shared, diagnostics)
    return diagnostics


def _check_training(graph: Graph, shared: Shared, diagnostics: list[Diagnostic]) -> None:
    from tfl.cli.train import overrides_of
    from tfl.engine.graph.objective import build_objective
    from tfl.engine.training.job import plan_job

    job = plan_job(graph, build_objective(graph), overrides_of(shared), diagnostics.append)
    diagnostics += job.unreached("error")
