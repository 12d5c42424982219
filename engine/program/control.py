"""Loops and branches.

A body is traced like any other code, on tensors that stand for its parameters, and is then closed into a
Program. What it uses from outside becomes further operands, which come last.

    scan    operands: carried, sliced, captured.  results: carried, stacked.
    while   operands: carried, captured.  results: carried. It runs while the first is true, at most `limit` times.
    cond    operands: predicate, captured.  Its bodies, if true and if false, take what is captured.

A reference gets the bodies as functions of a list of arrays. A gradient rule gets the instruction, the gradients at its
results, and which operands want one.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program import primitives as p
from tfl.engine.program.checks import first_failure, report, separate_checks
from tfl.engine.program.dtypes import INT64, Array
from tfl.engine.program.elementwise import identity
from tfl.engine.program.errors import OpError
from tfl.engine.program.gradients import backpropagate, reached_operands
from tfl.engine.program.ir import (
    Gradients,
    Instr,
    Program,
    Tensor,
    ancestors,
    behind,
    bodies,
    constant,
    copy_instr,
    next_serial,
    replay,
)
from tfl.engine.program.open_sizes import same
from tfl.engine.program.registry import Kind, Primitive, any_types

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


def carried_status(status: Tensor | None) -> Carried:
    """Carries the first failure of a body's checks out of its loop."""
    before = Tensor(INT64, ())
    return Carried(constant(0, INT64), before, first_failure([before, status]) if status else before)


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
    kept = parameters[: len(carried)] + _kept_for_gradient(inside, results)
    outputs = [item.parameter.like() for item in carried]
    outputs += [Tensor(tensor.dtype, (length, *tensor.shape), tensor.weak) for tensor in (*stacked, *kept)]
    body = Program(parameters + captured, results + kept)
    attrs = {"bodies": [body], "carried": len(carried), "sliced": len(sliced), "length": length, "reverse": reverse}
    Instr("scan", [item.initial for item in carried] + [item.whole for item in sliced] + captured, outputs, attrs)
    return outputs[: len(carried)], outputs[len(carried) : len(results)]


def _kept_for_gradient(instrs: Sequence[Instr], results: Sequence[Tensor]) -> list[Tensor]:
    """The costly results. Where one is only added to something, the sum is kept, so the gradient reads neither term."""
    users = defaultdict(list)
    for instr in instrs:
        for tensor in instr.inputs:
            users[tensor].append(instr)
    kept: dict[Tensor, None] = {}
    for tensor in (instr.output for instr in instrs if instr.prim in _KEPT_FOR_GRADIENT):
        while len(own := users[tensor]) == 1 and own[0].prim == "add" and tensor not in results:
            if not same(own[0].output.shape, tensor.shape):
                break
            tensor = own[0].output
        kept[tensor] = None
    return list(kept)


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


def _scan(
    outs: Sequence[Tensor], *operands: Array, bodies: Any, carried: int, sliced: int, length: int, reverse: bool
) -> Any:
    state, varying = list(operands[:carried]), carried + sliced
    stacks = [np.empty(out.shape, out.dtype) for out in outs[carried:]]
    for i in range(length)[:: -1 if reverse else 1]:
        results = bodies[0]([*state, *(whole[i, ...] for whole in operands[carried:varying]), *operands[varying:]])
        state = results[:carried]
        for stack, result in zip(stacks, results[carried:], strict=True):
            stack[i] = result
    return state + stacks


def _while(outs: Sequence[Tensor], *operands: Array, bodies: Any, carried: int, limit: int | None) -> list[Array]:
    state, count = list(operands[:carried]), 0
    while state[0] and count != limit:
        state, count = bodies[0]([*state, *operands[carried:]]), count + 1
    return state


def _bodies_fit(outs: Sequence[Tensor], *operands: Tensor, bodies: list[Program], **loop: Any) -> bool:
    def types_of(tensors: Sequence[Tensor], stacked: range = range(0)) -> list[object]:
        return [(x.dtype, [loop.get("length")] * (i in stacked) + list(x.shape)) for i, x in enumerate(tensors)]

    carried = loop.get("carried", 0)
    sliced, stacked = range(carried, carried + loop.get("sliced", 0)), range(carried, len(outs) if loop else 0)
    return types_of(operands[:carried]) == types_of(outs[:carried]) and all(
        types_of(body.inputs, sliced) == types_of(operands) and types_of(body.outputs, stacked) == types_of(outs)
        for body in bodies
    )


def _spread(gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
    remaining = iter(gradients)
    return [next(remaining) if want else None for want in wanted]


def _cond_gradient(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Gradients:
    def backward(taken: bool) -> list[Tensor]:
        inputs = [identity(tensor) for tensor in instr.body_operands]
        targets = list(compress(inputs, wanted[1:]))
        with separate_checks() as checks:
            gradients = backpropagate(replay(bodies(instr)[not taken], inputs), incoming, targets)
        return [*p.or_zeros(gradients, targets), *([checks.status() or constant(0, INT64)] * checks.of_gradients)]

    results = branch(instr.inputs[0], backward)
    for status in results[sum(wanted[1:]) :]:
        report(status)
    return _spread(results, wanted)


def _while_gradient(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Gradients:
    """Differentiates the same loop written as a scan, whose spare iterations do nothing."""
    if (limit := instr.attrs["limit"]) is None:
        raise OpError("cannot go through a while_loop that has no maximum_iterations", code="argument")
    count = instr.carried
    inputs = [identity(tensor) for tensor in instr.inputs]
    since = next_serial()
    state = [tensor.like() for tensor in instr.outputs]
    after = branch(state[0], lambda going: replay(bodies(instr)[0], state + inputs[count:]) if going else state)
    final, _ = scan(list(map(Carried, inputs, state, after)), [], [], limit, since)
    return _spread(backpropagate(final, incoming, list(compress(inputs, wanted))), wanted)


def _scan_gradient(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Gradients:
    """A scan in the other direction, which redoes each iteration from what the forward one kept."""
    (body,), carried = bodies(instr), instr.carried
    varying = carried + instr.sliced
    kept = dict(zip(body.outputs[carried:], instr.outputs[carried:], strict=True))
    since = next_serial()
    sliced = [
        slice_of(whole) for whole in (*map(kept.__getitem__, body.inputs[:carried]), *instr.inputs[carried:varying])
    ]
    inputs = [identity(tensor) for tensor in (*(item.parameter for item in sliced), *instr.inputs[varying:])]
    outputs = _replay_with_kept(body, inputs, kept, sliced)

    flowing = reached_operands(instr, [gradient is not None for gradient in incoming])[:carried]
    seeds = [tensor.like() if flows else None for tensor, flows in zip(instr.outputs, flowing, strict=False)]
    for gradient in incoming[carried:]:
        sliced += [slice_of(gradient)] if gradient else []
        seeds.append(sliced[-1].parameter if gradient else None)
    asked = flowing + wanted[carried:]
    with separate_checks() as checks:
        gradients = _spread(backpropagate(outputs, seeds, list(compress(inputs, asked))), asked)

    loop: dict[int | str, Carried] = {"status": carried_status(checks.status())} if checks.statuses else {}
    stacked: dict[Tensor, None] = {}
    for i, (tensor, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        if i < carried and (seed := seeds[i]):
            loop[i] = Carried(incoming[i] or p.zeros_like(tensor), seed, gradient or p.zeros_like(tensor))
        elif gradient and i < varying:
            stacked[gradient] = None
        elif gradient and gradient.producer and gradient.prim == "dot":
            stacked |= dict.fromkeys(gradient.producer.inputs)  # A weight: one large product afterwards is faster.
        elif gradient:
            so_far = gradient.like()
            loop[i] = Carried(p.zeros_like(tensor), so_far, so_far + gradient)
    length, reverse = instr.attrs["length"], not instr.attrs["reverse"]
    wholes = {item.parameter: item.whole for item in sliced}
    stack = {tensor: wholes[source] for tensor in stacked if (source := behind(tensor, "identity")) in wholes}
    made = [tensor for tensor in stacked if tensor not in stack]
    finals, stacks = scan(list(loop.values()), sliced, made, length, since, reverse)
    final, stack = dict(zip(loop, finals, strict=True)), stack | dict(zip(made, stacks, strict=True))
    if checks.statuses:
        report(final["status"])
    return [
        final[i] if i in final else gradient and (stack[gradient] if i < varying else _summed_product(gradient, stack))
        for i, gradient in enumerate(gradients)
    ]


def _replay_with_kept(
    body: Program, inputs: list[Tensor], kept: dict[Tensor, Tensor], sliced: list[Sliced]
) -> list[Tensor]:
    """Replays `body`, reading the values that were kept rather than computing them. Adds those to `sliced`."""

    def rewrite(instr: Instr, operands: list[Tensor]) -> Sequence[Tensor]:
        results = copy_instr(instr, operands)
        if len(results) > 1 or instr.output not in kept:
            return results
        sliced.append(slice_of(kept[instr.output]))
        return [p.standing_for(sliced[-1].parameter, results[0])]

    return replay(body, inputs, rewrite)


def _summed_product(product: Tensor, stack: dict[Tensor, Tensor]) -> Tensor:
    assert product.producer
    (a, b), (left, right, result) = product.producer.inputs, product.producer.attrs["labels"]
    return p.dot(stack[a], stack[b], (-1, *left), (-1, *right), result)


_control = functools.partial(Primitive, types_fit=any_types, compiles=True, folds=False, gives_list=True)
_LOOP = {"bodies": list, "carried": int}
_SCAN = _LOOP | {"sliced": int, "length": int, "reverse": bool}
_control("scan", Kind.CONTROL, _SCAN, reference=_scan, gradient=_scan_gradient, shapes_fit=_bodies_fit)
_control(
    "while",
    Kind.CONTROL,
    _LOOP | {"limit": int | None},
    reference=_while,
    gradient=_while_gradient,
    shapes_fit=_bodies_fit,
)
_control(
    "cond",
    Kind.CONTROL,
    {"bodies": list},
    reference=lambda outs, predicate, *captured, bodies: bodies[not predicate](captured),
    gradient=_cond_gradient,
    shapes_fit=lambda outs, predicate, *captured, bodies: _bodies_fit(outs, *captured, bodies=bodies),
)
