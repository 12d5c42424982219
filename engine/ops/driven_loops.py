"""Loops whose sizes differ between iterations. The host drives them: each iteration is a stage (see `host_queries.py`),
whose answer is the next state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tfl.engine.ops.data_dependent_sizes import ask, can_ask, unknown
from tfl.engine.ops.host_queries import TRIAL, Answer, Key, Reply
from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import separate_checks
from tfl.engine.program.dims import NotKnownYet, anonymous, may_be_same
from tfl.engine.program.dtypes import INT64, Array
from tfl.engine.program.elementwise import literal
from tfl.engine.program.errors import OpError
from tfl.engine.program.ir import Tensor, constant
from tfl.engine.program.open_sizes import same, text_of
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_float

Advance = Callable[[list[Tensor], Tensor], tuple[list[Tensor], Tensor]]


class Loop(NamedTuple):
    key: Key
    initial: list[Tensor]
    starting: Tensor  # Whether it runs at all.
    advance: Advance  # From a state and the number of iterations before it, to the next and whether to go on.
    limit: int | None = None
    length: int | None = None  # The number of iterations, if that is known.


class _Form(NamedTuple):
    """What a trace must know of a state."""

    axes: tuple[tuple[int | None, ...], ...]  # Which of the answer's sizes each has. None if it is the initial one.
    written: tuple[str, ...]  # The variables whose values follow the state.
    is_counted: bool  # Whether the loop is to be unrolled once its length is known.
    is_going: bool = True
    length: int | None = None


def can_drive(initial: Sequence[Tensor]) -> bool:
    inquiry = current_step().inquiry
    return not inquiry.is_muted and TRIAL not in inquiry.path and can_ask(initial)


def driven(loop: Loop) -> list[Tensor] | None:
    """The last state, or None if the body uses something that no stage can compute."""
    step = current_step()
    if step.replicas:
        raise OpError("changes its sizes from one iteration to the next, so workers cannot share its batch")
    # A gradient needs every iteration in one program.
    unrolls = step.node in step.inquiry.differentiated and any(is_float(x.dtype) for x in loop.initial)
    reply = step.inquiry.replies.get(loop.key)
    length = reply.facts.length if reply else loop.length if unrolls else None
    if length is not None:
        return _unrolled(loop, length)
    state, count, going = loop.initial, constant(0, INT64), _within_limit(loop, loop.starting, constant(0, INT64))
    written: dict[Variable, Tensor] = {}
    if reply:
        state, count, written = _received(loop, reply)
        going = constant(reply.facts.is_going)
    is_going = constant_value(going)
    if is_going is not None and not is_going:
        step.write(written)
        return state
    if is_going:
        with step.inquiry.within(loop.key), step.writes_set_aside() as after:
            step.carry_in(written)
            state, going = loop.advance(state, count)
        count, written = count + 1, after
        going = _within_limit(loop, going, count)
    form = _Form(_axes(loop.initial, state), tuple(variable.name for variable in written), unrolls)
    ask(loop.key, functools.partial(_as_state, form), [going, count, *state, *written.values()])
    return None


def _within_limit(loop: Loop, going: Tensor, count: Tensor) -> Tensor:
    return going if loop.limit is None else going & (count < literal(loop.limit))


def _unrolled(loop: Loop, length: int) -> list[Tensor]:
    state = loop.initial
    for count in range(length):
        with current_step().inquiry.within((*loop.key, "unrolled", count)):
            state, _ = loop.advance(state, constant(count, INT64))
    return state


def _axes(initial: Sequence[Tensor], state: Sequence[Tensor]) -> tuple[tuple[int | None, ...], ...]:
    """Axes that have grown alike, as those of a decoder's caches do, share a size."""
    numbers: dict[str, int] = {}
    return tuple(
        tuple(
            None if same(first, size) else numbers.setdefault(text_of(size), len(numbers))
            for first, size in zip(before.shape, after.shape, strict=True)
        )
        for before, after in zip(initial, state, strict=True)
    )


def _as_state(form: _Form, going: Array, count: Array, *arrays: Array) -> Answer:
    if not going and form.is_counted:
        return Answer(facts=form._replace(length=int(count)))
    sizes = {
        number: size
        for axes, array in zip(form.axes, arrays, strict=False)
        for number, size in zip(axes, array.shape, strict=True)
        if number is not None
    }
    return Answer(list(sizes.values()), [count, *arrays], form._replace(is_going=bool(going)))


def _received(loop: Loop, reply: Reply) -> tuple[list[Tensor], Tensor, dict[Variable, Tensor]]:
    form: _Form = reply.facts
    variables = [current_step().variables.get(name) for name in form.written]
    if None in variables:
        raise OpError("changes its sizes from one iteration to the next, so it cannot keep an optimizer's state")
    shapes = [
        tuple(size if number is None else reply.sizes[number] for size, number in zip(x.shape, axes, strict=True))
        for x, axes in zip(loop.initial, form.axes, strict=True)
    ]
    state = [reply.take(i, shape) for i, shape in enumerate(shapes, 1)]
    written = {v: reply.take(i, v.start.shape) for i, v in enumerate(variables, 1 + len(state)) if v}
    return state, reply.take(0, ()), written


def outlined(loop: Loop) -> list[Tensor]:
    """Stand-ins for the last state, in which each size that may change is symbolic."""
    step = current_step()
    state, loose = [x.like() for x in loop.initial], set[tuple[int, int]]()
    while True:
        marks = len(step.inquiry.undecided)
        with step.inquiry.within((*loop.key, TRIAL)), separate_checks(), step.writes_set_aside() as written:
            following, _ = loop.advance(state, Tensor(INT64, ()))
        agree = same if len(step.inquiry.undecided) > marks else may_be_same
        changed = {
            (i, axis)
            for i, (before, after) in enumerate(zip(state, following, strict=True))
            for axis, sizes in enumerate(zip(before.shape, after.shape, strict=True))
            if not agree(*sizes)
        }
        if changed <= loose:
            break
        loose |= changed
        for i, axis in changed:
            size = anonymous(f"{step.node.name}:{i}", axis)
            state[i] = Tensor(state[i].dtype, p.with_size(state[i].shape, axis, size))
    step.inquiry.undecided.append(step.node)
    step.write({variable: variable.start.like() for variable in written})
    return [unknown([*loop.initial, *following], x.dtype, x.shape) for x in state]


class Irregular(NotKnownYet):
    """A loop cannot be compiled whole."""
