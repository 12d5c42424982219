"""Computes a tensor's value while the program is still being built, as shapes and axes need."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program import ratios
from tfl.engine.program.dims import NotKnownYet, anonymous, at_least, is_symbolic, never_negative
from tfl.engine.program.dtypes import INT32, INT64, Array, DType, highest, lowest
from tfl.engine.program.ir import Instr, Known, Tensor, ancestors, kernel_for, next_serial
from tfl.engine.program.open_sizes import current_assumptions, is_open, names_in, typical
from tfl.graphio.data.tensors.floats import is_float, is_half

MOST_FOLDED = 2**22
# Primitives that only move elements or do a polynomial's arithmetic, and so work on symbolic sizes.
_MOVES = frozenset(
    {"identity", "stop_gradient", "reshape", "transpose", "broadcast", "slice", "concat", "split", "take"}
)
_SYMBOLIC = _MOVES | {"add", "subtract", "multiply", "negative", "floordiv", "floormod", "select", "reduce"}
_TRANSPARENT = _MOVES - {"take"} | {"add", "subtract", "multiply", "negative", "cast"}
_MOST_FORMULAS = 64  # A list of sizes is no longer than this.


def _less(a: Any, b: Any) -> bool:
    return never_negative(b - a - 1) or (not never_negative(a - b) and a < b)


# No size is negative, which settles some comparisons.
_COMPARING: dict[str, Callable[[Any, Any], Any]] = {
    "less": _less,
    "less_equal": lambda a, b: not _less(b, a),
    "equal": lambda a, b: not never_negative(a - b - 1) and not _less(a, b) and not _less(b, a),
    "maximum": at_least,
    "minimum": lambda a, b: a + b - at_least(a, b),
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
    if any(not instr.prim.folds or typical(instr.output.size) > MOST_FOLDED for instr in instrs):
        return None
    for instr in instrs:
        try:
            if assumptions and instr.open_dimensions:
                raise NotKnownYet
            values = _run(instr)
        except NotKnownYet:
            if assumptions and may_fix_sizes:
                assumptions.fixed.update(instr.open_dimensions, *map(_dimensions_in, instr.inputs))
            raise
        for output, value in zip(instr.outputs, values, strict=True):
            output.value = value
    value = _value(tensor)
    if assumptions and value.dtype == object and any(isinstance(x, ratios.Ratio) for x in value.flat):
        assumptions.fixed.update(_dimensions_in(tensor) if may_fix_sizes else ())
        raise NotKnownYet
    return value


def _dimensions_in(tensor: Tensor) -> frozenset[str]:
    """Those in its elements."""
    held = tensor.value.flat if tensor.value is not None and tensor.value.dtype == object else ()
    return names_in(size for element in held for size in ratios.sizes_in(element))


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
    return [np.asarray(result) for result in (results if instr.prim.gives_list else [results])]


def _run_symbolic(instr: Instr, values: list[Array]) -> list[Array]:
    dtype = instr.output.dtype
    has_floats = any(is_float(x.dtype) for x in (*instr.inputs, instr.output))
    if has_floats and instr.prim not in _MOVES and any(ratios.depends_on_sizes(x) for v in values for x in v.flat):
        return [_plain_if_possible(_run_on_ratios(instr, values), dtype)]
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
    return [_plain_if_possible(result, dtype) for result in (results if instr.prim.gives_list else [results])]


def _plain_if_possible(result: Any, dtype: DType) -> Array:
    array = np.asarray(result, object)
    return array if any(is_symbolic(x) or ratios.depends_on_sizes(x) for x in array.flat) else array.astype(dtype)


def _run_on_ratios(instr: Instr, values: list[Array]) -> Any:
    def element(*operands: Any) -> Any:
        if any(is_symbolic(x) or ratios.depends_on_sizes(x) for x in operands):
            return ratios.computed(instr.prim, instr.output.dtype, *operands)
        typed = [np.array(x, tensor.dtype) for x, tensor in zip(operands, instr.inputs, strict=True)]
        return np.asarray(kernel_for(instr)(*typed)).item()

    # A float16 counts exactly only to 2048, and a condition there would cause more compiling than it saves.
    if instr.prim not in ratios.FOLLOWED or any(is_half(x.dtype) for x in (*instr.inputs, instr.output)):
        raise NotKnownYet
    with np.errstate(all="ignore"):
        return np.frompyfunc(element, len(values), 1)(*values)
