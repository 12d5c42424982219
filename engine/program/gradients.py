"""Reverse-mode differentiation. Rules emit ordinary primitives, so gradients nest to any order."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

from tfl.engine.program import primitives as p
from tfl.engine.program.elementwise import cast
from tfl.engine.program.errors import OpError
from tfl.engine.program.ir import Gradients, Instr, Program, Tensor, ancestors, bodies, current_origin, on_behalf_of
from tfl.graphio.data.tensors.floats import is_float


def backpropagate(outputs: Sequence[Tensor], seeds: Gradients, targets: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient at each target, given that at each output. None where no path reaches it."""
    since = min((target.producer.serial if target.producer else -1 for target in targets), default=0)
    instrs = ancestors(outputs, since=since)
    active = set(targets)
    for instr in instrs:
        if instr.prim != "stop_gradient" and not active.isdisjoint(instr.inputs):
            active.update(output for output in instr.outputs if is_float(output.dtype))
    found: dict[Tensor, Tensor] = {}

    def accumulate(tensors: Sequence[Tensor], gradients: Gradients) -> None:
        for tensor, gradient in zip(tensors, gradients, strict=False):
            if gradient is not None and tensor in active:
                gradient = cast(p.sum_to(gradient, tensor.shape), tensor.dtype)  # Undoes broadcasting.
                found[tensor] = found[tensor] + gradient if tensor in found else gradient

    accumulate(outputs, seeds)
    with on_behalf_of(None):
        for instr in reversed(instrs):
            incoming = [found.get(output) for output in instr.outputs]
            wanted = [tensor in active for tensor in instr.inputs]
            if any(wanted) and any(incoming):
                current_origin.set(instr.origin)
                accumulate(instr.inputs, _differentiate(instr, incoming, wanted))
    return [found.get(target) for target in targets]


def _differentiate(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Any:
    if (rule := instr.prim.gradient) is None:
        raise OpError(f"cannot go through {instr.prim}, which has no derivative", code="argument")
    if not bodies(instr):
        return instr.apply(rule, incoming if instr.prim.gives_list else incoming[0])
    reached = reached_operands(instr, [gradient is not None for gradient in incoming])
    wanted = [is_wanted and is_reached for is_wanted, is_reached in zip(wanted, reached, strict=True)]
    return rule(instr, incoming, wanted) if any(wanted) else []


def reached_operands(instr: Instr, reached: list[bool]) -> list[bool]:
    """The operands of a loop or branch that a gradient comes to, if one comes to the results that are `reached`.

    The others must get none at all. Zeros would not do, since zero times an infinite derivative is NaN.
    """
    carried = instr.carried
    while True:  # What reaches a state in one iteration reaches the result of the iteration before.
        flags = [any(pair) for pair in zip(*(_reached_inputs(body, reached) for body in bodies(instr)), strict=True)]
        states = [now or before for now, before in zip(flags[:carried], reached, strict=False)]
        if states == reached[:carried]:
            return [False, *flags] if instr.prim == "cond" else states + flags[carried:]
        reached = states + reached[carried:]


def _reached_inputs(body: Program, outputs: list[bool]) -> list[bool]:
    reached = set(compress(body.outputs, outputs))
    for instr in reversed(body.instrs):
        results = [output in reached and is_float(output.dtype) for output in instr.outputs]
        if any(results) and instr.prim != "stop_gradient":
            reached.update(compress(instr.inputs, reached_operands(instr, results)) if bodies(instr) else instr.inputs)
    return [tensor in reached and is_float(tensor.dtype) for tensor in body.inputs]
