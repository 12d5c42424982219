"""Reverse-mode differentiation. Rules emit ordinary primitives, so gradients nest to any order."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.engine.program import control
from tfl.engine.program import primitives as p
from tfl.engine.program.attributes import Scan, While
from tfl.engine.program.derivatives import DERIVATIVES, Gradients
from tfl.engine.program.elementwise import cast, identity
from tfl.engine.program.errors import OpError
from tfl.engine.program.ir import (
    Instr,
    Program,
    Tensor,
    ancestors,
    bodies,
    copy_instr,
    current_origin,
    next_serial,
    on_behalf_of,
    replay,
)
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


def _differentiate(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Gradients:
    if bodies(instr):
        reached = _reached_operands(instr, [gradient is not None for gradient in incoming])
        wanted = [is_wanted and is_reached for is_wanted, is_reached in zip(wanted, reached, strict=True)]
        return _STRUCTURED[instr.prim](instr, incoming, wanted) if any(wanted) else []
    if len(instr.outputs) > 1 or instr.prim == "split":
        return DERIVATIVES[instr.prim](incoming, instr.outputs, *instr.inputs, **instr.attrs)
    return DERIVATIVES[instr.prim](incoming[0], instr.output, *instr.inputs, **instr.attrs)


def _reached_operands(instr: Instr, reached: list[bool]) -> list[bool]:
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
    reached = set(_chosen(body.outputs, outputs))
    for instr in reversed(body.instrs):
        results = [output in reached and is_float(output.dtype) for output in instr.outputs]
        if any(results) and instr.prim != "stop_gradient":
            reached.update(_chosen(instr.inputs, _reached_operands(instr, results)) if bodies(instr) else instr.inputs)
    return [tensor in reached and is_float(tensor.dtype) for tensor in body.inputs]


def or_zeros(gradients: Gradients, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [gradient or p.zeros_like(tensor) for gradient, tensor in zip(gradients, tensors, strict=True)]


def _spread(gradients: Gradients, wanted: Sequence[bool]) -> Gradients:
    remaining = iter(gradients)
    return [next(remaining) if want else None for want in wanted]


def _chosen(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [tensor for tensor, want in zip(tensors, wanted, strict=True) if want]


def _cond_gradient(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Gradients:
    def backward(taken: bool) -> list[Tensor]:
        inputs = [identity(tensor) for tensor in instr.body_operands]
        targets = _chosen(inputs, wanted[1:])
        return or_zeros(backpropagate(replay(bodies(instr)[not taken], inputs), incoming, targets), targets)

    return _spread(control.branch(instr.inputs[0], backward), wanted)


def _while_gradient(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Gradients:
    """Differentiates the same loop written as a scan, whose spare iterations do nothing."""
    if (limit := instr.typed(While)["limit"]) is None:
        raise OpError("cannot go through a while_loop that has no maximum_iterations", code="argument")
    count = instr.carried
    inputs = [identity(tensor) for tensor in instr.inputs]
    since = next_serial()
    state = [tensor.like() for tensor in instr.outputs]
    after = control.branch(state[0], lambda going: replay(bodies(instr)[0], state + inputs[count:]) if going else state)
    final, _ = control.scan(list(map(control.Carried, inputs, state, after)), [], [], limit, since)
    return _spread(backpropagate(final, incoming, _chosen(inputs, wanted)), wanted)


def _scan_gradient(instr: Instr, incoming: Gradients, wanted: list[bool]) -> Gradients:
    """A scan in the other direction, which redoes each iteration from what the forward one kept."""
    (body,), carried = bodies(instr), instr.carried
    varying = carried + instr.sliced
    kept = dict(zip(body.outputs[carried:], instr.outputs[carried:], strict=True))
    since = next_serial()
    sliced = [
        control.slice_of(whole)
        for whole in (*map(kept.__getitem__, body.inputs[:carried]), *instr.inputs[carried:varying])
    ]
    inputs = [identity(tensor) for tensor in (*(item.parameter for item in sliced), *instr.inputs[varying:])]
    outputs = _replay_with_kept(body, inputs, kept, sliced)

    flowing = _reached_operands(instr, [gradient is not None for gradient in incoming])[:carried]
    seeds = [tensor.like() if flows else None for tensor, flows in zip(instr.outputs, flowing, strict=False)]
    for gradient in incoming[carried:]:
        sliced += [control.slice_of(gradient)] if gradient else []
        seeds.append(sliced[-1].parameter if gradient else None)
    asked = flowing + wanted[carried:]
    gradients = _spread(backpropagate(outputs, seeds, _chosen(inputs, asked)), asked)

    loop: dict[int, control.Carried] = {}
    stacked: dict[Tensor, None] = {}
    for i, (tensor, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        if i < carried and (seed := seeds[i]):
            loop[i] = control.Carried(incoming[i] or p.zeros_like(tensor), seed, gradient or p.zeros_like(tensor))
        elif gradient and i < varying:
            stacked[gradient] = None
        elif gradient and gradient.producer and gradient.prim == "dot":
            stacked |= dict.fromkeys(gradient.producer.inputs)  # A weight: one large product afterwards is faster.
        elif gradient:
            so_far = gradient.like()
            loop[i] = control.Carried(p.zeros_like(tensor), so_far, so_far + gradient)
    length, reverse = instr.typed(Scan)["length"], not instr.typed(Scan)["reverse"]
    finals, stacks = control.scan(list(loop.values()), sliced, list(stacked), length, since, reverse)
    final, stack = dict(zip(loop, finals, strict=True)), dict(zip(stacked, stacks, strict=True))
    return [
        final[i] if i in final else gradient and (stack[gradient] if i < varying else _summed_product(gradient, stack))
        for i, gradient in enumerate(gradients)
    ]


def _replay_with_kept(
    body: Program, inputs: list[Tensor], kept: dict[Tensor, Tensor], sliced: list[control.Sliced]
) -> list[Tensor]:
    """Replays `body`, reading the values that were kept rather than computing them. Adds those to `sliced`."""

    def rewrite(instr: Instr, operands: list[Tensor]) -> Sequence[Tensor]:
        results = copy_instr(instr, operands)
        if len(results) > 1 or instr.output not in kept:
            return results
        sliced.append(control.slice_of(kept[instr.output]))
        return [p.standing_for(sliced[-1].parameter, results[0])]

    return replay(body, inputs, rewrite)


def _summed_product(product: Tensor, stack: dict[Tensor, Tensor]) -> Tensor:
    assert product.producer
    (a, b), (left, right, result) = product.producer.inputs, product.producer.attrs["labels"]
    return p.dot(stack[a], stack[b], (-1, *left), (-1, *right), result)


_STRUCTURED = {"scan": _scan_gradient, "while": _while_gradient, "cond": _cond_gradient}
