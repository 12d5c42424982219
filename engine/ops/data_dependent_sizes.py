"""How an op gets a size that the data decides. `host_queries.py` explains the stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tfl.engine.ops.host_queries import Answer, Key, Question, Reply, Solver
from tfl.engine.ops.step import current_step
from tfl.engine.program.dims import NotKnownYet, Shape, anonymous, is_symbolic
from tfl.engine.program.dtypes import INT64, Array, DType
from tfl.engine.program.elementwise import cast
from tfl.engine.program.errors import OpError, require
from tfl.engine.program.ir import Known, Tensor, ancestors, constant, emit, has_symbolic_size
from tfl.engine.program.static_values import evaluate, formulas_of, plain_value

_T = TypeVar("_T")
DECIDED = -1  # In the shape of a result, stands for the size that the data decides.
_MOST_SIZES = 1024  # In one argument. Each becomes a dimension.
_LARGEST_OPEN = 2**31 - 1  # Exporters write "to the end" as a bound this large or larger, which is no size.


def can_ask(tensors: Sequence[Tensor]) -> bool:
    """Whether a stage can compute them. It cannot if they depend on an unfed placeholder, or on a loop's stand-in."""
    step = current_step()
    if step.inquiry.asks_from is None or (step.inquiry.is_muted and any(x.known == Known.WHEN_RUN for x in tensors)):
        return False
    instrs = ancestors(tensors)
    given = {step.number, step.seed, step.share, step.weight, *(v.start for v in step.variables.values())}
    used = [*tensors, *(tensor for instr in instrs for tensor in instr.inputs)]
    if any(instr.prim == "unknown" for instr in instrs) or any(map(has_symbolic_size, used)):
        return False
    return all(x.producer or x in given or x in step.inquiry.inputs for x in used)


def ask(key: Key, solve: Solver, tensors: Sequence[Tensor]) -> None:
    """Puts the node off until the next stage. It returns only if that cannot be done, and notes so."""
    step = current_step()
    if can_ask(tensors):
        step.inquiry.pending[key] = Question(solve, [cast(x, x.dtype) for x in tensors])
        raise NotKnownYet
    step.inquiry.undecided.append(step.node)


def reply_to(key: Key, solve: Solver, tensors: Sequence[Tensor]) -> Reply | None:
    """The reply if there is one yet, and otherwise as `ask`."""
    reply = current_step().inquiry.replies.get(key)
    # What seemed the same in every iteration stops being so once the loop is seen to write a variable.
    if reply and (not current_step().iterations or can_ask(tensors)):
        return reply
    ask(key, solve, tensors)
    return None


def new_key() -> Key:
    step = current_step()
    return step.inquiry.new_key(step.node)


def unknown(sources: Sequence[Tensor], dtype: DType, shape: Shape) -> Tensor:
    """Stands for a result where only its type and shape are wanted."""
    result = emit("unknown", sources, dtype, shape)
    result.known = Known.WHEN_RUN
    return result


def each(convert: Callable[[Any], _T], values: Iterable[Any]) -> list[_T]:
    """Like `map`, but goes on after one is put off, so that a single stage answers them all."""
    results, is_put_off = [], False
    for value in values:
        try:
            results.append(convert(value))
        except NotKnownYet:
            is_put_off = True
    if is_put_off:
        raise NotKnownYet
    return results


def decided(solve: Solver, operands: Sequence[Tensor], *shapes: Shape) -> list[Tensor]:
    """The `int64` arrays of these shapes that `solve` makes on the host. Its one size stands for `DECIDED`."""
    key, inquiry = new_key(), current_step().inquiry
    # Feeds are folded only where there are no stages, since a step would be compiled for each value of them.
    values = [plain_value(x) if x.known == Known.ALWAYS or inquiry.asks_from is None else None for x in operands]
    if all(value is not None for value in values):
        return [constant(array, INT64) for array in solve(*values).arrays]
    reply = reply_to(key, solve, operands)
    count = reply.sizes[0] if reply else anonymous(f"{current_step().node.name}:{key[-1]}", 0)
    sized = [tuple(count if size is DECIDED else size for size in shape) for shape in shapes]
    return [reply.take(i, shape) if reply else unknown(operands, INT64, shape) for i, shape in enumerate(sized)]


def is_folded(tensor: Tensor) -> bool:
    """Whether its value is worked out while tracing, which ties the step to any feeds that it depends on."""
    step = current_step()
    folds_feeds = step.training is not None and step.inquiry.asks_from != Known.WHEN_FED
    return tensor.known <= (Known.WHEN_FED if folds_feeds else Known.ALWAYS)


def folded(tensor: Tensor) -> Array | None:
    """Its value, if that needs no stage."""
    return evaluate(tensor) if is_folded(tensor) else None


def decided_integers(tensor: Tensor) -> Array:
    """The elements as sizes, which may be open or symbolic."""
    key, inquiry = new_key(), current_step().inquiry
    if (value := folded(tensor)) is not None:
        return value
    require(int(tensor.size) <= _MOST_SIZES, f"takes at most {_MOST_SIZES} sizes from the data", tensor)
    # So that in `[batch, n]` only `n` is new, and so that `n` is the same dimension wherever it is used.
    formulas = formulas_of(tensor, inquiry.unknowns)
    sizes = [inquiry.sizes.get(x, x) if is_symbolic(x) else x for x in formulas.flat]
    if any(map(is_symbolic, sizes)) and (reply := reply_to(key, _as_sizes, [tensor])):
        for i, (size, (sign, offset)) in enumerate(zip(reply.sizes, reply.facts, strict=True)):
            if is_symbolic(sizes[i]):
                sizes[i] = inquiry.sizes.setdefault(sizes[i], sign * size + offset)
    return np.array(sizes, object).reshape(formulas.shape)


def _as_sizes(values: Array) -> Answer:
    """Each number is `sign * size + offset`. -1 often has a meaning of its own."""
    numbers = values.ravel().tolist()
    forms = tuple((0, x) if x == -1 or abs(x) >= _LARGEST_OPEN else (-1 if x < 0 else 1, 0) for x in numbers)
    return Answer([sign * x for x, (sign, _) in zip(numbers, forms, strict=True)], facts=forms)


def decided_truth(predicate: Tensor, key: Key) -> bool | None:
    """None if it cannot be asked for."""
    if current_step().replicas:  # They would run different numbers of stages, and wait for each other for ever.
        raise OpError("has blocks whose sizes depend on the data, so workers cannot share its batch")
    reply = reply_to(key, _as_truth, [predicate])
    return reply.facts if reply else None


def _as_truth(value: Array) -> Answer:
    return Answer(facts=bool(value))
