"""Loops and branches over blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tfl.engine.ops.arguments import Body, Raw, Size, Tensors, stack_tensors, to_tensor
from tfl.engine.ops.checks import fail_if_narrowed
from tfl.engine.ops.data_dependent_sizes import decided_truth, folded, is_folded, new_key
from tfl.engine.ops.driven_loops import Irregular, Loop, can_drive, driven, outlined
from tfl.engine.ops.host_queries import TRIAL, Key
from tfl.engine.ops.loop_variables import trace_body
from tfl.engine.ops.registry import op
from tfl.engine.ops.shapes import unstack
from tfl.engine.ops.step import current_step
from tfl.engine.program import control
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import Checks, report, separate_checks
from tfl.engine.program.dims import NotKnownYet, anonymous, format_shape, may_be_same, shapes_differ
from tfl.engine.program.dtypes import BOOL, INT32, INT64
from tfl.engine.program.elementwise import adapt, cast, equal, literal, same_type, select, settled_type
from tfl.engine.program.errors import OpError, require, require_equal, type_name
from tfl.engine.program.ir import Known, Tensor, constant, next_serial
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import TflError

FAMILY = "Control"


def _flat(value: Tensors) -> list[Tensor]:
    return value if isinstance(value, list) else [value]


@op(internal=True, adapts=True, type_of="like")
def body_input(like: Tensor, sliced: bool = False) -> Tensor:
    """Stands for a loop's state, or for one slice of what it scans, while the body is checked."""
    if sliced and like.rank == 0:
        raise OpError("needs xs with at least one axis", like)
    return control.slice_of(like).parameter if sliced else like.like()


class _State:
    """A loop's state as a flat list. A list of literals is one tensor unless the body gives back a list."""

    def __init__(self, initial: Raw, body: Body) -> None:
        self.given_as_list = isinstance(initial, list)
        self.is_list = self.given_as_list and body.returns_list()
        self.initial = [to_tensor(item, "initial") for item in (initial if self.is_list else [initial])]
        # Literals that meet no typed tensor. They are kept as int32 and computed in 64 bits, so that none wraps around.
        self.counters: set[int] = set()

    def argument(self, flat: list[Tensor]) -> Tensors:
        flat = [cast(x, INT64, weak=True) if i in self.counters else x for i, x in enumerate(flat)]
        return flat if self.is_list else unstack(flat[0]) if self.given_as_list else flat[0]

    def result(self, flat: list[Tensor]) -> Tensors:
        return flat if self.is_list else flat[0]

    def _returned(self, value: Tensors) -> list[Tensor]:
        flat = _flat(value) if self.is_list or not isinstance(value, list) else [stack_tensors(value, 0)]
        require(len(flat) == len(self.initial), f"has a state of {len(self.initial)}, and its body returns {len(flat)}")
        return flat

    def settle(self, key: Key, body: Callable[[Tensors], Tensors], sliced: Sequence[Tensor] = ()) -> None:
        """Gives each literal in the state the type that it meets in the body."""
        if not any(x.weak for x in self.initial):
            return
        step, after = current_step(), list(self.initial)
        with (
            contextlib.suppress(Irregular),
            _trial(key),
            _iteration(Tensor(INT64, ())),
            separate_checks(),
            step.writes_set_aside(),
        ):
            after = self._returned(body(self.argument([x.like() for x in self.initial])))
        integers = [x for x in sliced if x.weak and not is_float(x.dtype)]  # The body sees no value of theirs.
        for i, (x, y) in enumerate(zip(self.initial, after, strict=True)):
            if x.weak:
                self.initial[i] = adapt(x, settled_type([*same_type(x, y), *integers]))
                self.counters |= {i} if y.weak and self.initial[i].dtype == INT32 else set()

    def following(self, value: Tensors, may_grow: bool = False) -> list[Tensor]:
        flat = self._returned(value)
        for before, after in zip(self.initial, flat, strict=True):
            misfits = before.rank != after.rank if may_grow else shapes_differ(before.shape, after.shape)
            if misfits or not (after.weak or after.dtype == before.dtype):
                kinds = [f"{type_name(x)} {format_shape(x.shape)}" for x in (before, after)]
                kept = "rank" if may_grow else "shape"
                raise OpError(f"needs its state to keep its type and {kept}, but {kinds[0]} becomes {kinds[1]}")
        since = next_serial()
        following = [adapt(after, before.dtype) for before, after in zip(self.initial, flat, strict=True)]
        fail_if_narrowed(following, since)
        return following


@contextlib.contextmanager
def _trial(key: Key) -> Iterator[None]:
    """For tracing a body on stand-ins. It raises Irregular if a size in it depends on them."""
    inquiry = current_step().inquiry
    marks = len(inquiry.undecided)
    try:
        with inquiry.within((*key, TRIAL)):
            yield
    except NotKnownYet:
        if len(inquiry.undecided) == marks:
            raise
    if len(inquiry.undecided) > marks:
        del inquiry.undecided[marks:]
        raise Irregular


@contextlib.contextmanager
def _iteration(counter: Tensor) -> Iterator[None]:
    step = current_step()
    outer = step.iterations
    step.iterations = (*outer, counter)
    try:
        yield
    finally:
        step.iterations = outer


@op
def repeat(block: Body, n: Size, x: Raw) -> Tensors:
    """Chains `n` calls of `block`, each with variables of its own, under `NODE.0`, `NODE.1`, ...."""
    raise AssertionError("repeat is expanded while the graph is built")


@op
def scan(block: Body, xs: Tensors, initial: Raw) -> Tensors:
    """Calls `block(state, x)` for each slice `x` of `xs` along axis 0, and stacks the states that it returns."""
    first, *others = inputs = _flat(xs)
    for x in inputs:
        require(x.rank > 0, "needs xs with at least one axis", x)
    for other in others:
        require_equal(first.shape[0], other.shape[0], "the lengths of xs", first, other)
    state, key, length = _State(initial, block), new_key(), first.shape[0]

    def call(current: Tensors, items: list[Tensor]) -> Tensors:
        return block(current, items if isinstance(xs, list) else items[0])

    def advance(flat: list[Tensor], count: Tensor) -> tuple[list[Tensor], Tensor]:
        """The state is followed by its stacks so far."""
        current, stacks = flat[: len(flat) // 2], flat[len(flat) // 2 :]
        with _iteration(count):
            following = state.following(call(state.argument(current), [p.take(x, count) for x in inputs]))
        stacks = [p.concat([stack, p.reshape(x, (1, *x.shape))], 0) for stack, x in zip(stacks, following, strict=True)]
        return following + stacks, count + 1 < literal(length)

    state.settle(key, lambda current: call(current, [control.slice_of(x).parameter for x in inputs]), inputs)
    if key not in current_step().inquiry.replies:
        with contextlib.suppress(Irregular):
            return state.result(_compiled_scan(key, state, inputs, call))
    flat = [*state.initial, *(p.full((0, *x.shape), 0, x.dtype) for x in state.initial)]
    loop = Loop(key, flat, literal(length) > 0, advance, length=length)
    stacks = ((driven(loop) if can_drive(flat + inputs) else None) or outlined(loop))[len(state.initial) :]
    require_equal(stacks[0].shape[0], length, "the lengths of xs and the result")  # So that they become one dimension.
    return state.result([p.reshape(y, (length, *x.shape)) for x, y in zip(state.initial, stacks, strict=True)])


def _compiled_scan(
    key: Key, state: _State, inputs: list[Tensor], call: Callable[[Tensors, list[Tensor]], Tensors]
) -> list[Tensor]:
    length = inputs[0].shape[0]
    counter, slices = control.slice_of(p.iota(length)), [control.slice_of(x) for x in inputs]
    since, parameters = next_serial(), [x.like() for x in state.initial]

    def iterate() -> tuple[list[Tensor], Checks]:
        with _iteration(counter.parameter), separate_checks() as checks:
            return state.following(call(state.argument(parameters), [item.parameter for item in slices])), checks

    with _trial(key):
        body = trace_body(iterate)
    following, checks = body.result
    carried = [*map(control.Carried, state.initial, parameters, following), control.carried_status(checks.status())]
    final, stacked = control.scan([*carried, *body.variables.values()], [counter, *slices], following, length, since)
    if checks.statuses:
        report(final[len(following)])
    body.commit(final)
    return stacked


def _predicate(value: Tensors, what: str) -> Tensor:
    if isinstance(value, list) or value.dtype != BOOL or shapes_differ((value.size,), (1,)):
        found = "a list" if isinstance(value, list) else f"{type_name(value)} {format_shape(value.shape)}"
        raise OpError(f"needs one boolean for {what}, not {found}", code="type")
    return p.reshape(value, ())


@op
def while_loop(condition: Body, body: Body, initial: Raw, maximum_iterations: Size | None = None) -> Tensors:
    """Replaces the state by `body(state)` while `condition(state)` holds, and gives the last state. The state's sizes
    may change. If they do not, its gradient needs `maximum_iterations`."""
    step, state, key = current_step(), _State(initial, body), new_key()

    def holds(flat: list[Tensor], count: Tensor) -> Tensor:
        with _iteration(count):
            return _predicate(condition(state.argument(flat)), "the condition")

    def advance(flat: list[Tensor], count: Tensor) -> tuple[list[Tensor], Tensor]:
        with _iteration(count):
            following = state.following(body(state.argument(flat)), may_grow=True)
        return following, holds(following, count + 1)

    state.settle(key, body)
    with step.inquiry.within((*step.inquiry.path, step.node.name, "start")):
        loop = Loop(key, state.initial, holds(state.initial, constant(0, INT64)), advance, maximum_iterations)
    if key not in step.inquiry.replies:
        with contextlib.suppress(Irregular):
            return state.result(_compiled_while(loop))
    if can_drive([*loop.initial, loop.starting]) and (last := driven(loop)):
        return state.result(last)
    last = outlined(loop)
    for block in (condition, body):
        block.check_again([x.shape for x in last])
    return state.result(last)


def _compiled_while(loop: Loop) -> list[Tensor]:
    since, parameters, count = next_serial(), [x.like() for x in loop.initial], Tensor(INT64, ())

    def iterate() -> tuple[list[Tensor], Tensor, Checks]:
        with separate_checks() as checks:
            following, going = loop.advance(parameters, count)
        for before, after in zip(parameters, following, strict=True):
            if not all(map(may_be_same, before.shape, after.shape)):
                raise Irregular
        return following, going, checks

    with _trial(loop.key):
        traced = trace_body(iterate)
    following, going, checks = traced.result
    status = control.carried_status(checks.status())
    carried = [
        control.Carried(
            loop.starting, loop.starting.like(), going & equal(status.next, 0) if checks.statuses else going
        ),
        control.Carried(constant(0, INT64), count, count + 1),
        status,
        *map(control.Carried, loop.initial, parameters, following),
    ]
    final = control.while_loop([*carried, *traced.variables.values()], loop.limit, since)
    if checks.statuses:
        report(final[2])
    traced.commit(final)
    return final[3 : len(carried)]


@op
def cond(predicate: Tensor, if_true: Body, if_false: Body, x: Raw = None) -> Tensors:
    """Runs only the block that `predicate` chooses, on `x`. The blocks' results may differ in their sizes. If sizes and
    constants alone decide the choice, they may differ in rank too, and the other block need not fit `x`."""
    inquiry, predicate, key = current_step().inquiry, _predicate(predicate, "the predicate"), new_key()
    pending, marks = dict(inquiry.pending), len(inquiry.undecided)
    if key in inquiry.replies and (told := decided_truth(predicate, key)) is not None:
        return (if_true if told else if_false)()
    try:
        return _either(predicate, if_true, if_false, key)
    except (OpError, TflError, NotKnownYet) as error:
        if key in inquiry.pending:
            inquiry.pending = pending | {key: inquiry.pending[key]}
            raise
        # What a block asks, and whether it fits sizes that the data decides, matters only if it is chosen.
        must_choose = inquiry.pending.keys() != pending.keys() or (
            not isinstance(error, NotKnownYet) and (bool(inquiry.replies) or predicate.known != Known.WHEN_RUN)
        )
        inquiry.pending = pending
        chosen: Any = folded(predicate)
        if chosen is None and must_choose and inquiry.asks_from is not None:
            chosen = decided_truth(predicate, key)
            if chosen is None and TRIAL in inquiry.path:
                raise NotKnownYet from None
        if chosen is None:
            raise
    del inquiry.undecided[marks:]
    return (if_true if chosen else if_false)()


def _chosen(predicate: Tensor, pairs: list[list[Tensor]], since: int) -> list[Tensor]:
    """A choice that sizes decide is made now, so that its result can be a shape in turn."""
    if (known := constant_value(predicate)) is not None:
        return [pair[not known] for pair in pairs]
    if current_step().training is None:
        pairs = [_of_either_shape(a, b, index) for index, (a, b) in enumerate(pairs)]
        if predicate.known == Known.ALWAYS:
            return [select(predicate, a, b) for a, b in pairs]
    return control.cond(predicate, [a for a, _ in pairs], [b for _, b in pairs], since)


def _of_either_shape(a: Tensor, b: Tensor, index: int) -> list[Tensor]:
    """While a graph is checked, a size in which the blocks may differ is a new open size, and neither block's."""
    owner = f"{current_step().node.name}:{index}"
    shape = [x if x == y else anonymous(owner, axis) for axis, (x, y) in enumerate(zip(a.shape, b.shape, strict=True))]
    return [p.reshape(a, shape), p.reshape(b, shape)]


def _either(predicate: Tensor, if_true: Body, if_false: Body, key: Key) -> Tensors:
    step, since = current_step(), next_serial()
    results, statuses, writes = [], [], []
    for block in (if_true, if_false):
        with separate_checks() as checks, step.writes_set_aside() as values:
            results.append(block())
        statuses.append(checks.status())
        writes.append(values)
    first, second = _flat(results[0]), _flat(results[1])
    require(
        len(first) == len(second),
        f"needs its blocks to return equally many tensors, not {len(first)} and {len(second)}",
    )
    pairs = [[cast(x, x.dtype, a.weak and b.weak) for x in same_type(a, b)] for a, b in zip(first, second, strict=True)]
    for a, b in pairs:
        may_differ = a.rank == b.rank and not is_folded(predicate)
        require(may_differ or not shapes_differ(a.shape, b.shape), "needs its blocks to return one shape", a, b)
    if any(shapes_differ(a.shape, b.shape) for a, b in pairs):
        decided_truth(predicate, key)  # If it can be asked for, the chosen block is traced alone in the next stage.
        pairs = [_of_either_shape(a, b, index) for index, (a, b) in enumerate(pairs)]
    written = list(writes[0] | writes[1])
    pairs += [[values.get(variable) or step.read(variable) for values in writes] for variable in written]
    pairs.append([status or constant(0, INT64) for status in statuses])
    *outputs, status = _chosen(predicate, pairs, since)
    if any(statuses):
        report(status)
    if written:
        step.write(dict(zip(written, outputs[len(first) :], strict=True)))
    return outputs[: len(first)] if isinstance(results[0], list) else outputs[0]
