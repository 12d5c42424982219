"""Rules for loops, branches, and the lists of tensors that loops fill.

A function becomes a block of `state`, which a loop changes, and `outer`, which is all else that it is passed.
A list is a tensor whose first axis counts its items. Until one is set, it has no other axis.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tfl.graphio.importers.tensorflow.nodes import (
    ARGUMENT,
    LOOPS,
    VARIABLES,
    Function,
    Node,
    Port,
    Unsupported,
    origin,
    reached,
)
from tfl.graphio.importers.tensorflow.roles import variable_behind
from tfl.graphio.importers.tensorflow.scope import Op, Rule, Scope, listing

_BLANK_LISTS = ("TensorListReserve", "TensorArrayV3")
_ON_SIZES = ("Const", "Shape", "StridedSlice", "Identity", "Cast", "Max", "Maximum", "Minimum", "Range", "Rank", "Pack")


def _block(op: Op, key: str, carried: Sequence[int], outer: Sequence[int], results: Sequence[Port]) -> str:
    """Writes the function in an attribute as a block. `carried` and `outer` are positions among its arguments."""
    function: Function = op.attrs[key]
    model, first = op.scope.model, len(op.node.inputs) - len(carried) - len(outer)
    if len(function.arguments) != len(carried) + len(outer):
        raise ValueError(f"its inputs do not match its {key}")
    spellings = {function.arguments[at]: f"state[{i}]" for i, at in enumerate(carried)}
    spellings |= {function.arguments[at]: f"outer[{i}]" for i, at in enumerate(outer)}
    known = {function.arguments[at]: op.value(first + at) for at in outer}
    scope = Scope(model, function.nodes, spellings or {"": ""}, known)
    after = scope.effects(function.effects)
    returned = [scope.spell(port) for port in results] or ["true"]
    returned = [f"identity({text}, after={listing(after)})" for text in returned] if after else returned
    body = scope.definitions([*results, *map(Port, function.effects)]) | {
        "return": returned[0] if key == "cond" else listing(returned)
    }
    name = re.sub(r"\W", "_", f"_{op.node.name}_{key}_{len(model.blocks)}", flags=re.ASCII)
    model.blocks[f"{name}({'state, ' * bool(carried)}outer)"] = body
    return name


def _passed(op: Op, index: int) -> str:
    """An input of a function. A variable is passed as itself, so that the function can write it."""
    nodes, port = op.scope.nodes, op.node.inputs[index]
    source = nodes[origin(nodes, port).node]
    behind = nodes[variable_behind(nodes, port).node]
    is_variable = behind.op == "VarHandleOp" or source.op == ARGUMENT or nodes[port.node].op in VARIABLES
    return op.variable(index) if is_variable else op.input(index)


def _branch(op: Op) -> str:
    outer = range(len(op.node.inputs) - 1)
    blocks = [_block(op, key, (), outer, op.attrs[key].results) for key in ("then_branch", "else_branch")]
    passed = listing(_passed(op, 1 + i) for i in outer)
    return f"cond(cast({op.input(0)}, bool), {', '.join(blocks)}, outer={passed})"


def _loop(op: Op) -> str:
    body, nodes = op.attrs["body"], op.scope.nodes
    outer = body.unchanged
    carried = [i for i in range(len(op.node.inputs)) if i not in outer]
    if not carried:
        raise Unsupported("that changes nothing but variables")
    condition = _block(op, "cond", carried, outer, op.attrs["cond"].results)
    step = _block(op, "body", carried, outer, [body.results[i] for i in carried])
    start, passed = listing(map(op.input, carried)), listing(_passed(op, i) for i in outer)
    # One trial of the body, which is checked and not run, gives the blank lists the shape of their items.
    blank = [nodes[origin(nodes, op.node.inputs[i]).node].op in _BLANK_LISTS for i in carried]
    if any(blank):
        states = [
            f"shaped_like(state[{i}], trial[{i}])" if is_blank else f"state[{i}]" for i, is_blank in enumerate(blank)
        ]
        trial = {"trial": f"{step}(state, outer)", "return": listing(states)}
        op.scope.model.blocks[f"{step}_start(state, outer)"] = trial
        start = f"{step}_start({start}, {passed})"
    most = _most_iterations(op)  # Its gradient needs this.
    return f"while_loop({condition}, {step}, {start}, {f'maximum({most}, 0), ' if most else ''}outer={passed})"


def _most_iterations(op: Op) -> str | None:
    """The `n` of a condition `i < n`, where `i` counts from 0 and constants and shapes decide `n`."""
    test, body, nodes = op.attrs["cond"], op.attrs["body"], op.scope.nodes

    def at(function: Function, port: Port) -> Node:
        return function.nodes[origin(function.nodes, port).node]

    def counts(i: int) -> bool:
        step = at(body, body.results[i])
        adds = step.op in ("Add", "AddV2") and at(body, step.inputs[0]).name == body.arguments[i]
        return adds and op.value(i) == 0 and Scope(op.scope.model, body.nodes).value(step.inputs[1]) == 1

    def is_fixed(port: Port) -> bool:
        behind = reached([port.node], lambda name: () if nodes[name].op == "Shape" else nodes[name].sources)
        return all(nodes[name].op in _ON_SIZES for name in behind)

    terms = [at(test, test.results[0])]
    for term in terms:
        operands = [at(test, port) for port in term.inputs]
        terms += [x for x in operands if x not in terms] if term.op == "LogicalAnd" else []
        if term.op == "Less" and all(x.op == ARGUMENT for x in operands):
            counter, bound = (test.arguments.index(x.name) for x in operands)
            if bound in body.unchanged and counts(counter) and is_fixed(op.node.inputs[bound]):
                return op.static(bound)
    return None


def _reserve(op: Op) -> str:
    shape = op.value(0)
    sizes = shape if isinstance(shape, list) and -1 not in shape else []
    return op.format(f"zeros({listing(['{1}', *map(str, sizes)])}, {{element_dtype}})")


def _set_item(op: Op) -> str:
    if op.attrs.get("resize_if_index_out_of_bounds"):
        return op.format("with_item(with_length({0}, maximum(shape({0})[0], {1} + 1)), {1}, {2})")
    return op.format("with_item({0}, {1}, {2})")


def _array(op: Op) -> list[str]:
    """A handle and a flow. The flow, which every op on the array takes and each write gives, holds the items."""
    if op.attrs.get("dynamic_size"):
        raise Unsupported("with dynamic_size")
    return [op.format("identity({0})"), op.format("zeros([{0}], {dtype})")]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("If", "StatelessIf"), _branch),
    **dict.fromkeys(LOOPS, _loop),
    "TensorListReserve": _reserve,
    "TensorListResize": "with_length({0}, {1})",
    "TensorListSetItem": _set_item,
    **dict.fromkeys(("TensorListGetItem", "TensorListGather"), "gather({0}, {1})"),
    "TensorListLength": "shape({0}, int32)[0]",
    "TensorArrayV3": _array,
    "TensorArrayWriteV3": "with_item({3}, {1}, {2})",
    "TensorArrayScatterV3": "with_items({3}, {1}, {2})",
    **dict.fromkeys(("TensorArrayReadV3", "TensorArrayGatherV3"), "gather({2}, {1})"),
    "TensorArraySizeV3": "shape({1}, int32)[0]",
}
