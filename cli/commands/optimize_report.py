"""What `tfl optimize` finds out about its result, and how it says so."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from tfl.cli.command_context import Shared
from tfl.cli.commands.compare import explained, in_one_process
from tfl.cli.output.terminal import print_table, printable
from tfl.engine.graph.nodes import Graph
from tfl.engine.model.model import Model
from tfl.engine.optimizer.passes import PASSES
from tfl.engine.optimizer.verification import OutputError, measure_errors, verify
from tfl.engine.runtime.session import Session
from tfl.graphio.diagnostics import Diagnostic, byte_size


@dataclass
class Outcome:
    changes: dict[str, int]
    before: dict[str, int | None]
    after: dict[str, int | None]
    findings: list[Diagnostic] = field(default_factory=list)  # If there are any, nothing was written.
    errors: dict[str, OutputError] = field(default_factory=dict)  # What `--quantize` does to each output.
    removed: list[str] = field(default_factory=list)
    text: str | None = None  # The graph, if it is to be printed.

    def to_json(self) -> dict[str, Any]:
        sides = {"before": self.before, "after": self.after}
        report: dict[str, Any] = {f"{key}_{when}": side[key] for key in self.before for when, side in sides.items()}
        report["passes"] = [{"name": name, "changes": count} for name, count in self.changes.items()]
        report |= {"errors": {name: error._asdict() for name, error in self.errors.items()}} if self.errors else {}
        return report | {"ok": not self.findings, "removed": self.removed} | ({"graph": self.text} if self.text else {})

    def print_report(self) -> None:
        does = {name: one.does for name, one in PASSES.items()} | {"quantize": "stores large weights in fewer bits"}
        rows = [[name, f"{count:,}", does[name]] for name, count in self.changes.items()]
        print_table(["pass", "changes", "what it does"], rows, [1])
        for key, label, spell in (
            ("nodes", "nodes", "{:,}".format),
            ("flops", "FLOPs", "{:,}".format),
            ("peak_bytes", "memory", byte_size),
            ("weight_bytes", "weights", byte_size),
        ):
            if (old := self.before[key]) is not None and (new := self.after[key]) is not None:
                print(f"{label}: {spell(old)} -> {spell(new)}")
        for name, error in self.errors.items():
            print(printable(f"error of {name}: {error}"))


def _sessions(shared: Shared, original: Model, result: Graph) -> tuple[Session, Session]:
    as_written = replace(shared, no_optimize=True, precision=None)
    result.document.given_seed = original.seed
    return in_one_process(as_written, replace(original, step=0)), in_one_process(shared, Model(result))


def checked(shared: Shared, original: Model, result: Graph, is_frozen: bool) -> list[Diagnostic]:
    sessions = _sessions(replace(shared, precision=None), original, result)  # It judges the passes alone.
    difference = verify(*sessions, shared.feed_values(original), shared.dims, is_frozen)
    return [explained(difference, "after optimizing")] if difference else []


def output_errors(shared: Shared, original: Model, result: Graph) -> dict[str, OutputError]:
    return measure_errors(*_sessions(shared, original, result), shared.feed_values(original), shared.dims)
