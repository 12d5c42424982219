"""What a graph's nodes cost, without running them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfl.engine.graph.nodes import Graph, Node, Ref, needed_by
from tfl.engine.ops.step import Variable
from tfl.engine.program import cost
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.ir import Origin, Program, Tensor, bodies
from tfl.engine.program.simplify import simplify
from tfl.engine.runtime.lowering.step_program import Mode, lower
from tfl.engine.tools.synthetic_inputs import blank_inputs, dimension_sizes
from tfl.engine.tools.weights import parameter_count, stored_bytes
from tfl.graphio.diagnostics import TflError


class Costs(NamedTuple):
    flops: Counter[Origin | None]
    bytes: dict[Node, int]  # Of each node's result.
    peak_bytes: int  # The weights, the inputs, and the most results that are in use at once.
    assumed: list[str]  # The inputs whose values decide sizes. They are taken to hold ones.


def measure(graph: Graph, fetches: Sequence[Ref], dims: Mapping[str, int]) -> Costs | None:
    """The cost of one step as it is written, or None if that depends on what is fed."""
    mode = Mode(sizes=tuple(dimension_sizes(graph, dims).items()))
    try:
        lowered, program = lower(graph, fetches, blank_inputs(graph, fetches, {}, dims), mode, asks_from=None)
    except TflError:
        return None
    flops: Counter[Origin | None] = Counter()

    def add(program: Program, times: int) -> None:
        for instr in program.instrs:
            for body in bodies(instr):
                add(body, times * (instr.attrs.get("limit") or cost.iterations(instr)))
            flops[instr.origin] += 0 if bodies(instr) else times * cost.instr_flops(instr)

    def size(value: object) -> int:
        value = value.start if isinstance(value, Variable) else value
        if isinstance(value, list):
            return sum(map(size, value))
        return value.nbytes if isinstance(value, Tensor) and not is_symbolic(value.nbytes) else 0

    add(program := simplify(program, optimize=False), 1)
    values = {**lowered.tracer.values, **{ref.node: tensor for ref, tensor in lowered.feeds.items()}}
    sizes = {node: size(values.get(node)) for node in needed_by(fetches) if node.op.name != "list"}
    return Costs(flops, sizes, cost.peak_bytes(program)[0], list(lowered.fixed))


def heaviest(amounts: Mapping[Any, int | None], count: int) -> list[tuple[str, int]]:
    """The named nodes with the largest amounts. Those of the nodes inside an expression count for its name."""
    by_name: Counter[str] = Counter()
    for node, amount in amounts.items():
        if isinstance(node, Node) and amount:
            by_name[node.owner.removesuffix(".return")] += amount
    return by_name.most_common(count)


def totals(graph: Graph, dims: Mapping[str, int]) -> dict[str, int | None]:
    """The nodes in the file, once its blocks are expanded, what its outputs take, and its weights."""
    costs = measure(graph, [graph.require(name, "outputs") for name in graph.outputs], dims)
    return {
        "nodes": sum(node.op.name not in ("list", "body_input") for node in graph.nodes),
        "flops": costs and sum(costs.flops.values()),
        "bytes": costs and sum(costs.bytes.values()),
        "peak_bytes": costs and costs.peak_bytes,
        "parameters": parameter_count(graph),
        "weight_bytes": stored_bytes(graph),
    }
