"""Emits elementwise primitives, by the rules by which types and shapes meet."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from tfl.engine.program import dtypes
from tfl.engine.program.dims import Shape, broadcast_size
from tfl.engine.program.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    DType,
    Family,
    dtype_name,
    highest,
    lowest,
    misfit,
)
from tfl.engine.program.errors import OpError, require_family, type_name
from tfl.engine.program.ir import Operand, Tensor, bodies, constant, emit
from tfl.engine.program.open_sizes import same
from tfl.engine.program.registry import PRIMITIVES
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_float, is_half, kind_of

_P = ParamSpec("_P")


def elementwise(name: str, *operands: Operand) -> Tensor:
    prim, first, last = PRIMITIVES[name], operands[0], operands[-1]
    # Most of a model's instructions take one or two tensors that need neither converting nor broadcasting.
    if len(operands) < 3 and type(first) is Tensor and type(last) is Tensor and _are_alike(first, last):
        require_family(first, prim.accepts or dtypes.ANYTHING)
        return emit(
            prim, (first, last)[: len(operands)], BOOL if prim.compares else first.dtype, first.shape or last.shape
        )
    if (prim.compares or name in ("add", "subtract")) and _mix_signs(operands):
        return _with_mixed_signs(name, *operands)
    tensors = same_type(*operands, family=prim.accepts or dtypes.ANYTHING)
    if prim.compares:
        return emit(prim, tensors, BOOL, broadcast_shape(tensors))
    return emit(prim, tensors, tensors[0].dtype, broadcast_shape(tensors), tensors[0].weak)


def _are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether they have one settled type, and one shape unless one is a scalar."""
    return a.dtype is b.dtype and not (a.weak or b.weak) and (not a.shape or not b.shape or same(a.shape, b.shape))


def _mix_signs(operands: Sequence[Operand]) -> bool:
    """Whether they are an `int64` literal and one so large that it is a `uint64`."""
    return {x.dtype.kind for x in operands if isinstance(x, Tensor) and x.weak} == {"i", "u"}


def _with_mixed_signs(name: str, a: Any, b: Any) -> Tensor:
    unsigned = elementwise(name, cast(a, UINT64, True), cast(b, UINT64, True))
    is_negative = (a if a.dtype.kind == "i" else b) < 0
    if PRIMITIVES[name].compares:
        return select(is_negative, elementwise(name, *(int(x.dtype.kind == "u") for x in (a, b))), unsigned)
    values = [constant_value(x) for x in (a, b)]
    if values[0] is not None and values[1] is not None:
        exact = np.asarray(getattr(np, name)(values[0].astype(object), values[1].astype(object)))
        if -(2**63) <= exact.min(initial=0) < 0 and exact.max() < 2**63:
            return cast(unsigned, INT64, True)
        if wrong := [x for x in exact.flat if not 0 <= x < 2**64]:
            raise OpError(f"gives {wrong[0]}, which no integer type holds here", help="write floats", code="type")
    return unsigned


Tensor.elementwise = elementwise


def equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("equal", a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("not_equal", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    return elementwise("minimum", a, b)


def exp(x: Tensor) -> Tensor:
    return elementwise("exp", x)


def log(x: Tensor) -> Tensor:
    return elementwise("log", x)


def sqrt(x: Tensor) -> Tensor:
    return elementwise("sqrt", x)


def rsqrt(x: Tensor) -> Tensor:
    return elementwise("rsqrt", x)


def absolute(x: Tensor) -> Tensor:
    return elementwise("abs", x)


def is_finite(x: Tensor) -> Tensor:
    return absolute(x) < np.inf


def select(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    require_family(condition, dtypes.BOOLEANS)
    a, b = same_type(if_true, if_false)
    return emit("select", (condition, a, b), a.dtype, broadcast_shape((condition, a, b)), a.weak)


def cast(x: Tensor, dtype: DType, weak: bool = False) -> Tensor:
    if x.dtype == dtype and x.weak == weak:
        return x
    result = emit("cast", (x,), dtype, x.shape, weak)
    result.origin = x.origin
    return result


def in_float32(function: Callable[_P, Tensor]) -> Callable[_P, Tensor]:
    """Makes `function` compute in float32 if its first argument is a 16-bit float, so that sums do not round at every
    term. Other arguments of that type are widened too."""
    first = function.__code__.co_varnames[0]

    @functools.wraps(function)
    def widened(*args: _P.args, **keywords: _P.kwargs) -> Tensor:
        x: Any = args[0] if args else keywords[first]
        if not is_half(x.dtype):
            return function(*args, **keywords)

        def wide(value: Any) -> Any:
            return cast(value, FLOAT32) if isinstance(value, Tensor) and value.dtype == x.dtype else value

        return cast(function(*map(wide, args), **{name: wide(value) for name, value in keywords.items()}), x.dtype)

    return widened


def identity(x: Tensor) -> Tensor:
    return emit("identity", (x,), x.dtype, x.shape, x.weak)


def stop_gradient(x: Tensor) -> Tensor:
    return emit("stop_gradient", (x,), x.dtype, x.shape, x.weak)


def literal(value: Any) -> Tensor:
    """A Python number or a size, or a list of them, as a tensor that adapts."""
    array = np.asarray(value)
    if array.dtype.kind == "b":
        return constant(array)
    return constant(array, FLOAT64 if is_float(array.dtype) and array.size else INT64, weak=True)


def settle(x: Tensor) -> Tensor:
    """Gives a literal that met no tensor its own type."""
    return cast(x, settled_type([x]))


def settle_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of one type, as `same_type` gives them, in one settled type."""
    dtype = settled_type(tensors)
    return [cast(x, dtype) for x in tensors]


def settled_type(tensors: Sequence[Tensor]) -> DType:
    """Integer literals are `int32`, unless one of them, or one that they are chosen or computed from, needs more."""
    if not tensors[0].weak or is_float(tensors[0].dtype):
        return FLOAT32 if tensors[0].weak else tensors[0].dtype
    pending, seen = list(tensors), set(tensors)
    while pending:
        x = pending.pop()
        if (value := constant_value(x)) is not None:
            if misfit(value, INT32) is not None:
                return tensors[0].dtype
        elif x.producer:
            sources = [*x.producer.inputs, *(result for body in bodies(x.producer) for result in body.outputs)]
            pending += (new := {t for t in sources if t.weak and t.dtype.kind in "iu"} - seen)
            seen |= new
    return INT32


def adapt(x: Tensor, dtype: DType) -> Tensor:
    """Gives `x` the type `dtype` if it is a literal that fits. A tensor must have that type already."""
    if x.dtype == dtype:
        return cast(x, dtype)
    if not x.weak or (kind_of(dtype) not in "fiu" and x.size != 0):
        raise _mismatch(x, dtype)
    if dtype.kind in "iu":
        value = constant_value(x)
        if value is None and is_float(x.dtype):
            raise _mismatch(x, dtype)
        if value is not None and (wrong := misfit(value, dtype)) is not None:
            help = f"convert the tensor first, with cast(..., {'float32' if x.dtype.kind == 'f' else 'int64'})"
            raise OpError(f"cannot use {wrong} as {dtype_name(dtype)}", help=help, code="type")
    return cast(x, dtype)


def _mismatch(x: Tensor, dtype: DType, *others: Tensor) -> OpError:
    label = x.origin.label if x.origin else "..."
    conversion = f"as_string({label})" if dtype.kind == "T" else f"cast({label}, {dtype_name(dtype)})"
    message = "needs one type" if others else f"needs {dtype_name(dtype)}"
    return OpError(message, *others, x, help=f"convert the {type_name(x).split()[-1]} with {conversion}", code="type")


def same_type(*operands: Operand, family: Family = dtypes.ANYTHING) -> list[Tensor]:
    """The operands in the one type that they must share."""
    lead = next((x for x in operands if isinstance(x, Tensor) and not x.weak), None)
    if lead is None:
        tensors = [x if isinstance(x, Tensor) else literal(x) for x in operands]
        kinds = {x.dtype.kind for x in tensors}
        floating = "f" in family.kinds and ("f" in kinds or "i" not in family.kinds)
        dtype = FLOAT64 if floating else max((x.dtype for x in tensors), key=lambda dtype: dtype.kind)
        for x in tensors if dtype == UINT64 else ():
            adapt(x, dtype)  # For its error, since a negative literal would wrap around.
        tensors = [cast(x, dtype, x.weak) for x in tensors]
        require_family(tensors[0], family)
        return tensors
    require_family(lead, family)
    return [_join(x, lead) for x in operands]


def _join(x: Operand, lead: Tensor) -> Tensor:
    if not isinstance(x, Tensor):
        if type(x) is int and lead.dtype.kind in "iu" and not lowest(lead.dtype) <= x <= highest(lead.dtype):
            raise OpError(f"would count to {x}, which {dtype_name(lead.dtype)} cannot hold", code="limit")
        return constant(x, lead.dtype)
    if x.dtype != lead.dtype and not (x.weak and kind_of(lead.dtype) in "fiu"):
        # Suggest the conversion that loses least.
        worse, better = sorted((x, lead), key=lambda t: ("buifT".index(kind_of(t.dtype)), t.dtype.itemsize))
        error = _mismatch(worse, FLOAT32 if better.weak else better.dtype, better)
        error.tensors = (lead, x)
        raise error
    return adapt(x, lead.dtype)


def typed(x: Tensor, family: Family) -> Tensor:
    """`x`, which must belong to `family`. An integer literal becomes a float where only floats will do."""
    return same_type(x, family=family)[0]


def broadcast_shape(tensors: Sequence[Tensor]) -> Shape:
    shape: Shape | None = tensors[0].shape
    for tensor in tensors[1:]:
        shape = None if shape is None else broadcast_pair(shape, tensor.shape)
    if shape is None:
        raise OpError("cannot broadcast these shapes together", *tensors)
    return shape


def broadcasts_to(out: Tensor, *operands: Tensor) -> bool:
    """For the verifier, which sees only numbers."""
    rank = max(x.rank for x in operands)
    axes = zip(*((1,) * (rank - x.rank) + x.shape for x in operands), strict=True)
    return [set(sizes) - {1} for sizes in axes] == [{size} - {1} for size in out.shape]


def broadcast_pair(a: Shape, b: Shape) -> Shape | None:
    if same(a, b) or not b:
        return a
    rank = max(len(a), len(b))
    sizes = list(map(broadcast_size, (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b))
    shape = tuple(size for size in sizes if size is not None)
    return shape if len(shape) == rank else None
