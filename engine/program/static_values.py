"""Computes a tensor's value while the program is still being built, as shapes and axes need."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program.dims import NotKnownYet, anonymous, at_least, is_symbolic, never_negative
from tfl.engine.program.dtypes import INT32, INT64, Array, highest, lowest
from tfl.engine.program.ir import Instr, Known, Tensor, ancestors, next_serial
from tfl.engine.program.open_sizes import current_assumptions, is_open, names_in, typical
from tfl.engine.program.reference import REFERENCE, kernel_for

MOST_FOLDED = 2**22
# Primitives that only move elements or do a polynomial's arithmetic, and so work on symbolic sizes.
_SYMBOLIC = frozenset({
    "add", "subtract", "multiply", "negative", "floordiv", "floormod", "select", "reduce", "identity",
    "stop_gradient", "reshape", "transpose", "broadcast", "slice", "concat", "split", "take",
})  # fmt: skip
_TRANSPARENT = {*_SYMBOLIC, "cast"} - {"select", "take", "reduce", "floordiv", "floormod"}
_MOST_FORMULAS = 64  # A list of sizes is no longer than this.


def _less(a: Any, b: Any) -> bool:
    return never_negative(b - a - 1) or (not never_negative(a - b) and a < b)


def _larger(a: Any, b: Any) -> Any:
    return a if never_negative(a - b) else b if never_negative(b - a) else at_least(a, b)


# No size is negative, which settles some comparisons.
_COMPARING: dict[str, Callable[[Any, Any], Any]] = {
    "less": _less,
    "less_equal": lambda a, b: not _less(b, a),
    "equal": lambda a, b: not never_negative(a - b - 1) and not _less(a, b) and not _less(b, a),
    "maximum": _larger,
    "minimum": lambda a, b: a + b - _larger(a, b),
}


class FedValues(NamedTuple):
    values: Mapping[Tensor, Array]
    consulted: set[Tensor]  # The program is specialised to these. Other feeds can change without building it again.


fed_values: ContextVar[FedValues | None] = ContextVar("fed_values", default=None)


class _HasValue:
    def __contains__(self, tensor: Any) -> bool:
        return tensor.value is not None


def evaluate(tensor: Tensor, may_fix_sizes: bool = True) -> Array | None:
    """The value of a tensor that constants and feeds decide, or None if only a step can tell.

    What cannot be worked out in open sizes raises NotKnownYet, and asks for the step to be traced with those fixed.
    """
    if tensor.known == Known.WHEN_RUN:
        return None
    instrs, assumptions = ancestors([tensor], _HasValue()), current_assumptions()
    if any(instr.prim not in REFERENCE or typical(instr.output.size) > MOST_FOLDED for instr in instrs):
        return None
    for instr in instrs:
        try:
            if assumptions and instr.open_dimensions:
                raise NotKnownYet
            values = _run(instr)
        except NotKnownYet:
            if assumptions and may_fix_sizes:
                held = [x.value.flat for x in instr.inputs if x.value is not None and x.value.dtype == object]
                assumptions.fixed.update(instr.open_dimensions, *map(names_in, held))
            raise
        for output, value in zip(instr.outputs, values, strict=True):
            output.value = value
    return _value(tensor)


def _value(tensor: Tensor) -> Array:
    if tensor.value is not None:
        return tensor.value
    fed = fed_values.get()
    if fed is None or tensor not in fed.values:
        raise NotKnownYet
    fed.consulted.add(tensor)
    return fed.values[tensor]


def plain_value(tensor: Tensor) -> Array | None:
    """Its value if that can be had now, in plain numbers and without fixing a size."""
    try:
        value = evaluate(tensor, may_fix_sizes=False)
    except NotKnownYet:
        return None
    return None if value is None or value.dtype == object else value


def constant_value(tensor: Tensor) -> Array | None:
    """The value of a tensor that is the same whatever is fed, or None."""
    return plain_value(tensor) if tensor.known == Known.ALWAYS else None


class _Opaque:
    """The tensors that `formulas_of` does not look behind."""

    def __contains__(self, tensor: Any) -> bool:
        if tensor.known == Known.ALWAYS or tensor.prim not in _TRANSPARENT:
            return True
        return not all(
            x.dtype in (INT32, INT64) and type(x.size) is int and x.size <= _MOST_FORMULAS
            for x in (tensor, *tensor.producer.inputs)
        )


def formulas_of(tensor: Tensor, unknowns: dict[Tensor, Array]) -> Array:
    """A few integers, written in sizes and in a symbol for each element that only a step can compute. `unknowns`
    remembers those symbols."""
    values: dict[Tensor, Array] = {}

    def value_of(x: Tensor) -> Array:
        if x not in values and x.known == Known.ALWAYS and (value := evaluate(x)) is not None:
            return value.astype(object)
        if x not in values and x not in unknowns:
            owner, shape = str(next_serial()), tuple(map(int, x.shape))
            unknowns[x] = np.array([anonymous(owner, i) for i in range(math.prod(shape))], object).reshape(shape)
        return values[x] if x in values else unknowns[x]

    for instr in ancestors([tensor], _Opaque()):
        results = _run_symbolic(instr, list(map(value_of, instr.inputs)))
        values |= {output: result.astype(object) for output, result in zip(instr.outputs, results, strict=True)}
    return value_of(tensor)


def is_sizes(tensor: Tensor) -> bool:
    """Whether every element is known to be 0 or more, whatever is fed."""
    try:
        value = evaluate(tensor, may_fix_sizes=False) if tensor.known == Known.ALWAYS else None
    except NotKnownYet:
        return False
    return value is not None and all(map(never_negative, value.flat))


def _run(instr: Instr) -> list[Array]:
    values = [_value(operand) for operand in instr.inputs]
    if any(value.dtype == object for value in values):
        return _run_symbolic(instr, values)
    with np.errstate(all="ignore"):
        results = kernel_for(instr)(*values)
    return [np.asarray(result) for result in (results if instr.prim == "split" else [results])]


def _run_symbolic(instr: Instr, values: list[Array]) -> list[Array]:
    dtype = instr.output.dtype
    if dtype.kind == "f" and any(is_open(x) for value in values for x in value.flat):
        raise NotKnownYet
    if instr.prim == "cast" and dtype.kind in "iu":
        if not all(lowest(dtype) <= x <= highest(dtype) for x in values[0].flat if is_open(x)):
            raise NotKnownYet
        return values
    chooser = {"take": 1, "select": 0}.get(instr.prim)  # The operand that says which elements, and must be known.
    if instr.prim not in {*_SYMBOLIC, *_COMPARING} or (chooser is not None and values[chooser].dtype == object):
        raise NotKnownYet
    if instr.prim == "reduce":
        results = getattr(np, instr.attrs["kind"]).reduce(values[0], instr.attrs["axes"])
    elif instr.prim in _COMPARING:
        results = np.frompyfunc(_COMPARING[instr.prim], 2, 1)(*values)
    else:
        results = kernel_for(instr)(*values)
    arrays = [np.asarray(result, object) for result in (results if instr.prim == "split" else [results])]
    return [array if any(is_symbolic(x) or is_open(x) for x in array.flat) else array.astype(dtype) for array in arrays]
