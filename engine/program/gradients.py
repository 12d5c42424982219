"""Reverse-mode differentiation. Rules emit ordinary primitives, so gradients nest to any order."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from tfl.engine.program import primitives as p
from tfl.engine.program.checks import current_checks, fail_unless_finite, first_failure, report, separate_checks
from tfl.engine.program.elementwise import cast, equal, select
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
    blames: dict[Tensor, Tensor] = {}
    is_checked = (checks := current_checks.get()) and checks.of_gradients

    def accumulate(tensors: Sequence[Tensor], gradients: Gradients) -> list[Tensor]:
        """Gives the tensors that got one."""
        pairs = [(x, gradient) for x, gradient in zip(tensors, gradients, strict=False) if gradient and x in active]
        for tensor, gradient in pairs:
            gradient = cast(p.sum_to(gradient, tensor.shape), tensor.dtype)  # Undoes broadcasting.
            found[tensor] = found[tensor] + gradient if tensor in found else gradient
        return [tensor for tensor, _ in pairs]

    accumulate(outputs, seeds)
    with on_behalf_of(None):
        for instr in reversed(instrs):
            incoming = [found.get(output) for output in instr.outputs]
            wanted = [tensor in active for tensor in instr.inputs]
            if any(wanted) and any(incoming):
                current_origin.set(instr.origin)
                with separate_checks() if is_checked else contextlib.nullcontext() as inner:
                    reached = accumulate(instr.inputs, _differentiate(instr, incoming, wanted))
                if inner:
                    _pass_blame(blames, instr, {tensor: found[tensor] for tensor in reached}, inner.statuses)
    for status in filter(None, map(blames.get, targets)):
        report(status)
    return [found.get(target) for target in targets]


def _pass_blame(
    blames: dict[Tensor, Tensor], instr: Instr, gradients: Mapping[Tensor, Tensor], in_bodies: Sequence[Tensor]
) -> None:
    """A tensor's blame is a status that names the node that made its gradient NaN or infinite, or 0 if it is finite.
    Only the targets' are reported, so an infinity that a later `where` drops is no error, and is blamed for none."""
    op = getattr(getattr(instr.origin, "op", None), "name", instr.prim)
    for tensor, gradient in gradients.items():
        causes = [*(blames[x] for x in (tensor, *instr.outputs) if x in blames), *in_bodies]
        # Gradients are looked at where they leave a node, which takes far fewer checks than at each instruction.
        if tensor.origin or not tensor.producer or tensor.producer.origin is not instr.origin:
            with separate_checks() as own:
                fail_unless_finite(gradient, f"the gradient of {op} makes")
            if status := own.status():
                causes = [select(equal(status, 0), 0, first_failure([*causes, status]))]
        if causes:
            blames[tensor] = first_failure(list(dict.fromkeys(causes)))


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
