"""Loops and branches.

A body is traced like any other code, on tensors that stand for its parameters, and is then closed into a
Program. What it uses from outside becomes further operands, which come last.

    scan    operands: carried, sliced, captured.  results: carried, stacked.
    while   operands: carried, captured.  results: carried. It runs while the first is true, at most `limit` times.
    cond    operands: predicate, captured.  Its bodies, if true and if false, take what is captured.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfl.engine.program.ir import Instr, Program, Tensor, ancestors, next_serial

# Too costly to compute again for a gradient, so a scan keeps them. Unused ones are dropped later.
_KEPT_FOR_GRADIENT = ("dot", "conv")


class Carried(NamedTuple):
    initial: Tensor
    parameter: Tensor
    next: Tensor


class Sliced(NamedTuple):
    whole: Tensor
    parameter: Tensor


def slice_of(whole: Tensor) -> Sliced:
    return Sliced(whole, Tensor(whole.dtype, whole.shape[1:], whole.weak))


def _loop_body(parameters: Sequence[Tensor], results: Sequence[Tensor], since: int) -> tuple[list[Instr], list[Tensor]]:
    """The instructions that differ between iterations, and what they capture. The rest is hoisted."""
    varying, inside = set(parameters), []
    for instr in ancestors(results, since=since):
        if not varying.isdisjoint(instr.inputs):
            varying.update(instr.outputs)
            inside.append(instr)
    used = [*(tensor for instr in inside for tensor in instr.inputs), *results]
    return inside, list(dict.fromkeys(tensor for tensor in used if tensor not in varying))


def scan(
    carried: Sequence[Carried],
    sliced: Sequence[Sliced],
    stacked: Sequence[Tensor],
    length: int,
    since: int,
    reverse: bool = False,
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carried values, and `stacked` over all iterations. The body was traced after serial `since`."""
    parameters = [item.parameter for item in carried] + [item.parameter for item in sliced]
    results = [*(item.next for item in carried), *stacked]
    inside, captured = _loop_body(parameters, results, since)
    kept = parameters[: len(carried)] + [instr.output for instr in inside if instr.prim in _KEPT_FOR_GRADIENT]
    outputs = [item.parameter.like() for item in carried]
    outputs += [Tensor(tensor.dtype, (length, *tensor.shape), tensor.weak) for tensor in (*stacked, *kept)]
    body = Program(parameters + captured, results + kept)
    attrs = {"bodies": [body], "carried": len(carried), "sliced": len(sliced), "length": length, "reverse": reverse}
    Instr("scan", [item.initial for item in carried] + [item.whole for item in sliced] + captured, outputs, attrs)
    return outputs[: len(carried)], outputs[len(carried) : len(results)]


def while_loop(carried: Sequence[Carried], limit: int | None, since: int) -> list[Tensor]:
    parameters, results = [item.parameter for item in carried], [item.next for item in carried]
    _, captured = _loop_body(parameters, results, since)
    outputs = [parameter.like() for parameter in parameters]
    attrs = {"bodies": [Program(parameters + captured, results)], "carried": len(carried), "limit": limit}
    Instr("while", [item.initial for item in carried] + captured, outputs, attrs)
    return outputs


def cond(predicate: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor], since: int) -> list[Tensor]:
    """Computes only the chosen results, as far as they were traced after serial `since`."""
    results = [*if_true, *if_false]
    used = [*(tensor for instr in ancestors(results, since=since) for tensor in instr.inputs), *results]
    captured = list(dict.fromkeys(t for t in used if t.producer is None or t.producer.serial < since))
    outputs = [tensor.like() for tensor in if_true]
    Instr(
        "cond", [predicate, *captured], outputs, {"bodies": [Program(captured, if_true), Program(captured, if_false)]}
    )
    return outputs


def branch(predicate: Tensor, body: Callable[[bool], Sequence[Tensor]]) -> list[Tensor]:
    since = next_serial()
    return cond(predicate, body(True), body(False), since)
