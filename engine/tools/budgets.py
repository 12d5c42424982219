"""Limits on what a graph may cost. They are counted and never timed, so no noise moves them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tfl.engine.graph.nodes import Graph, error_at, needed_by
from tfl.engine.tools.node_costs import heaviest, measure, totals
from tfl.engine.tools.synthetic_inputs import dimension_sizes
from tfl.engine.tools.weights import constant_weights, element_count
from tfl.graphio.diagnostics import Diagnostic, TflError, announce, byte_size, listed

_NAMED = 3  # The largest parts that a finding names.
# By the key of `totals`: its flag, how an amount is spelled, and its unit.
_BUDGETS: dict[str, tuple[str, Callable[[int], str], str]] = {
    "parameters": ("--max-parameters", "{:,}".format, "parameters"),
    "flops": ("--max-flops", "{:,}".format, "FLOPs"),
    "peak_bytes": ("--max-memory", byte_size, "of memory"),
}


def over_budget(graph: Graph, limits: Mapping[str, int], dims: Mapping[str, int]) -> list[Diagnostic]:
    outputs, path = [graph.require(name, "outputs") for name in graph.outputs], graph.document.source.path
    weights = {node: element_count(node) for node in (*graph.variables.values(), *constant_weights(graph))}
    amounts, findings = totals(graph, dims), []
    costs, sizes = measure(graph, outputs, dims), dimension_sizes(graph, dims)
    if costs and costs.assumed and limits.keys() - {"parameters"}:
        announce(f"sizes in {path} depend on values, so it is counted as if {listed(costs.assumed)} held only ones")
    loops = [node for node in needed_by(outputs) if node.op.name == "while_loop"]
    for loop in (node for node in loops if "flops" in limits and node.args.get("maximum_iterations") is None):
        message = f"--max-flops cannot be checked, since only running tells how often {loop.name} repeats"
        raise error_at(loop, message, "give it maximum_iterations, or choose earlier nodes with --fetch", "unsupported")
    for key, limit in limits.items():
        (flag, spell, unit), amount = _BUDGETS[key], amounts[key]
        if amount is None or (key == "parameters" and None in weights.values()):
            message = f"{flag} cannot be checked, since the sizes in {path} depend on what is fed"
            raise TflError(
                message,
                help="give the inputs shapes, name a trained folder, or choose earlier nodes with --fetch",
                code="unsupported",
            )
        if amount <= limit:
            continue
        parts = weights if key == "parameters" or not costs else costs.flops if key == "flops" else costs.bytes
        at = "".join(f"{', ' if i else ' at '}{name}={n}" for i, (name, n) in enumerate(sizes.items())) * (
            key != "parameters"
        )
        largest = listed(f"{name} ({spell(count)})" for name, count in heaviest(parts, _NAMED))
        message = f"{path} takes {spell(amount)} {unit}{at}, and {flag} allows {spell(limit)}"
        findings.append(Diagnostic(message, code="budget", notes=(f"the largest: {largest}",)))
    return findings
