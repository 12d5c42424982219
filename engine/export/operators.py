"""The ONNX nodes for each primitive that the other rewrites leave."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx.helper import np_dtype_to_tensor_dtype

from tfl.engine.export.expansions import window_places
from tfl.engine.export.onnx_primitives import onnx, scalar, sizes
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import Shape, is_symbolic
from tfl.engine.program.dtypes import FLOAT32, INT64, lowest, reduction_identity
from tfl.engine.program.elementwise import cast
from tfl.engine.program.ir import Instr, Tensor, constant
from tfl.graphio.data.tensors.floats import is_bfloat16

_NAMESAKES = """Abs Acos Add And Asin Atan Ceil Cos Cosh Det Equal Erf Exp Floor Less Log Not Or Pow Round Sigmoid Sign
    Sin Sinh Sqrt Tan Tanh"""
_PLAIN = {
    **{name.lower(): name for name in _NAMESAKES.split()},
    **{f"bitwise_{name.lower()}": f"Bitwise{name}" for name in ("And", "Or", "Xor")},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "select": "Where",
}
_REDUCTIONS = {"add": "ReduceSum", "multiply": "ReduceProd", "maximum": "ReduceMax", "minimum": "ReduceMin"}


def _like(out: Tensor, op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
    return onnx(op, inputs, out.dtype, out.shape, **attributes)


def _target(shape: Shape) -> Tensor:
    """A Reshape works one size out by itself, which saves computing it."""
    is_one_open = sum(map(is_symbolic, shape)) == 1 and 0 not in shape
    return sizes([-1 if is_one_open and is_symbolic(size) else size for size in shape])


def _slice(out: Tensor, x: Tensor, axis: int, start: int, step: int) -> Tensor:
    count = out.shape[axis]
    end = start + count * step
    if is_symbolic(step) or (step < 0 and (is_symbolic(start) or is_symbolic(end))):
        return _like(out, "Gather", x, scalar(start) + p.iota(count, INT64) * scalar(step), axis=axis)
    end = int(lowest(INT64)) if step < 0 and end < 0 else end  # -1 would count from the end.
    return _like(out, "Slice", x, *(sizes([number]) for number in (start, end, axis, step)))


def _pad(out: Tensor, x: Tensor, before: Sequence[int], value: Any) -> Tensor:
    after = [padded - size - start for padded, size, start in zip(out.shape, x.shape, before, strict=True)]
    return _like(out, "Pad", x, sizes([*before, *after]), constant(value, x.dtype))


def _scatter(out: Tensor, updates: Tensor, indices: Tensor, kind: str) -> Tensor:
    rows = p.reshape(updates, (indices.size, *out.shape[1:]))
    places = p.broadcast(p.reshape(indices, p.kept_shape(rows.shape, range(1, rows.rank))), rows.shape)
    blank = p.full(out.shape, reduction_identity(kind, out.dtype), out.dtype)
    return _like(out, "ScatterElements", blank, places, rows, reduction=kind[:3])  # add, mul, max or min


def _argsort(out: Tensor, x: Tensor, descending: bool) -> Tensor:
    """TopK keeps equal values in their order."""
    outputs = [x.like(), Tensor(INT64, x.shape)]
    Instr("onnx", [x, sizes(x.shape[-1:])], outputs, {"op": "TopK", "attributes": {"largest": int(descending)}})
    return cast(outputs[1], out.dtype)


def _broadcast(out: Tensor, x: Tensor) -> Tensor:
    wide = cast(x, FLOAT32) if is_bfloat16(x.dtype) else x  # onnxruntime has no Expand for bfloat16.
    return cast(onnx("Expand", [wide, sizes(out.shape)], wide.dtype, out.shape), out.dtype)


def _iota(out: Tensor) -> Tensor:
    return cast(onnx("Range", list(map(scalar, (0, out.size, 1))), INT64, out.shape), out.dtype)


# Each takes the result's type and shape, the inputs and the attributes. It may use other primitives.
_RULES: dict[str, Callable[..., Tensor]] = {
    "iota": _iota,
    "cast": lambda out, x: _like(out, "Cast", x, to=np_dtype_to_tensor_dtype(out.dtype)),
    "reshape": lambda out, x: _like(out, "Reshape", x, _target(out.shape), allowzero=1),
    "transpose": lambda out, x, order: _like(out, "Transpose", x, perm=list(order)),
    "broadcast": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "concat": lambda out, *parts, axis: _like(out, "Concat", *parts, axis=axis),
    "take": lambda out, x, indices: _like(out, "Gather", x, indices),
    "scatter": _scatter,
    "reduce": lambda out, x, kind, axes: _like(out, _REDUCTIONS[kind], x, sizes(axes), keepdims=0),
    "cumsum": lambda out, x, axis: _like(out, "CumSum", x, scalar(axis)),
    "argsort": _argsort,
}


def as_onnx(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    if instr.prim == "windows":
        return _like(instr.output, "Gather", *inputs, window_places(instr, instr.output), axis=instr.attrs["axis"])
    if instr.prim in _PLAIN:
        return _like(instr.output, _PLAIN[instr.prim], *inputs)
    return _RULES[instr.prim](instr.output, *inputs, **instr.attrs) if instr.prim in _RULES else None
