"""What a graph's nodes cost, without running them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfl.engine.graph.nodes import Graph, Node, Ref, needed_by
from tfl.engine.ops.step import Variable
from tfl.engine.program import cost
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.ir import Origin, Program, Tensor, bodies
from tfl.engine.program.simplify import simplify
from tfl.engine.runtime.step_program import Mode, lower
from tfl.engine.tools.made_up_inputs import blank_inputs, dimension_sizes
from tfl.graphio.diagnostics import TflError


class Costs(NamedTuple):
    flops: Counter[Origin | None]
    bytes: dict[Node, int]  # Of each node's result.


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
                add(body, times * cost.iterations(instr))
            flops[instr.origin] += 0 if bodies(instr) else times * cost.instr_flops(instr)

    def size(value: object) -> int:
        value = value.start if isinstance(value, Variable) else value
        if isinstance(value, list):
            return sum(map(size, value))
        return value.nbytes if isinstance(value, Tensor) and not is_symbolic(value.nbytes) else 0

    add(simplify(program, optimize=False), 1)
    values = {**lowered.tracer.values, **{ref.node: tensor for ref, tensor in lowered.feeds.items()}}
    return Costs(flops, {node: size(values.get(node)) for node in needed_by(fetches) if node.op.name != "list"})


def totals(graph: Graph, dims: Mapping[str, int]) -> dict[str, int | None]:
    """The nodes in the file, once its blocks are expanded, and the FLOPs and bytes that its outputs take."""
    costs = measure(graph, [graph.require(name, "outputs") for name in graph.outputs], dims)
    return {
        "nodes": sum(node.op.name not in ("list", "body_input") for node in graph.nodes),
        "flops": costs and sum(costs.flops.values()),
        "bytes": costs and sum(costs.bytes.values()),
    }
