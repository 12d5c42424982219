"""Works out the types and shapes of a node's outputs, and the values of those that are only arithmetic on sizes.

Rules need these for axes and ranks, and to choose the branch of an `If` that tests a shape.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tfl.graphio.data.tensors.floats import kind_of
from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.importers.onnx.protos import Damaged, read_type, type_proto
from tfl.graphio.importers.onnx.values import Shape, Source, Value

_MOST_KNOWN = 64
_ONNX_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError)


def infer_outputs(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    opsets: Mapping[str, int],
) -> list[Value]:
    """The outputs, without their text. It also checks the node against its schema."""
    given = {name: x for name, x in zip(node.input, inputs, strict=False) if x}
    if node.op_type == "Range":  # Runtimes take lists of one number for its scalars.
        given = {name: x if x.shape == () else Value(x.text, x.dtype, ()) for name, x in given.items()}
    if node.op_type == "STFT" and (signal := inputs[0]) and len(signal.shape or ()) == 2:  # As PyTorch writes it.
        given[node.input[0]] = Value(signal.text, signal.dtype, (*(signal.shape or ()), 1))
    types = {name: type_proto(x.dtype, x.shape) for name, x in given.items()}
    data = {
        name: numpy_helper.from_array(x.known)
        for name, x in given.items()
        if x.known is not None and kind_of(x.known.dtype) in "fiub" and x.known.size <= _MOST_KNOWN
    }
    shapeless = {name: type_proto(x.dtype, None) for name, x in given.items()}
    found = _inferred(schema, node, opsets, [(types, data), (types, {}), (shapeless, {})])
    outputs, source = [], Source(node.op_type, inputs, attributes)
    for name in node.output:
        dtype, shape = read_type(found[name]) if name in found and found[name].WhichOneof("value") else ("", None)
        if node.op_type in _SHAPES and (shape is None or all(size is None for size in shape)):
            shape = _attempt(_SHAPES[node.op_type], inputs, attributes) or shape
        known = _fold(node.op_type, inputs, attributes, dtype) if dtype in ("int64", "int32", "bool") else None
        outputs.append(Value("", dtype, shape if known is None else known.shape, known, source=source))
    return outputs


def _inferred(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, opsets: Mapping[str, int], attempts: Sequence[tuple[Any, Any]]
) -> dict[str, onnx.TypeProto]:
    """Runtimes take forms that ONNX's inference does not, so it is told less and less: the types and constants of each
    attempt. If shapes really do not fit, tfl's own checks say so."""
    imports, errors = [helper.make_opsetid(*item) for item in opsets.items()], []
    for types, data in attempts:
        try:
            return onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
        except _ONNX_ERRORS as error:
            errors.append(str(error).partition("\n")[0])
    raise Damaged(errors[0])


def _attempt(function: Callable[..., Any], inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
    """None where too little is known, which shows as an operation on None."""
    try:
        return function(*inputs, **attributes)
    except (TypeError, AttributeError, ValueError, IndexError, ArithmeticError):
        return None


def _sizes(x: Any) -> Shape:
    return tuple(x.known.tolist()) if x.known is not None else (None,) * min(x.shape[0], _MOST_KNOWN)


def _same_rank(x: Any, *_: object, **__: object) -> Shape:
    return (None,) * len(x.shape)


def _reduced(x: Any, axes: Any, keepdims: int, **_: object) -> Shape:
    return (None,) * (len(x.shape) - (0 if keepdims else axes.shape[0] or len(x.shape)))


# ONNX gives up on these unless their later inputs are constants.
_SHAPES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(("Slice", "Pad", "Tile", "Resize", "Upsample", "Split", "TopK", "MaxUnpool", "DFT"), _same_rank),
    **{f"Reduce{kind}": _reduced for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare")},
    "Reshape": lambda x, shape, **_: tuple(size if size and size > 0 else None for size in _sizes(shape)),
    "ConstantOfShape": lambda shape, **_: _sizes(shape),
    "Expand": lambda x, shape: (None,) * max(len(x.shape), len(_sizes(shape))),
    "Unsqueeze": lambda x, axes: (None,) * (len(x.shape) + len(_sizes(axes))),
    "Squeeze": lambda x, axes: (None,) * (len(x.shape) - len(_sizes(axes))),
    "Range": lambda *_, **__: (None,),
}


def _fold(op: str, inputs: Sequence[Value | None], attributes: Mapping[str, Any], dtype: str) -> Array | None:
    if op in ("Shape", "Size"):
        arrays: list[Any] = [inputs[0] and inputs[0].shape]
    elif op in _FOLDS and all(x is None or (x.known is not None and x.known.size <= _MOST_KNOWN) for x in inputs):
        arrays = [None if x is None or x.known is None else x.known.astype(object) for x in inputs]
    else:
        return None
    if (result := _attempt(_FOLDS[op], arrays, attributes)) is None:
        return None
    array = np.asarray(result, object)
    if array.size > _MOST_KNOWN:
        return None
    return array if any(x is None for x in array.flat) else _attempt(array.astype, [dtype], {})


def _each(function: Callable[..., Any], count: int = 2) -> Callable[..., Any]:
    apply = np.frompyfunc(lambda *numbers: None if None in numbers else function(*numbers), count, 1)
    return lambda *arrays: apply(*arrays)


def _axes(axes: Any) -> tuple[int, ...]:
    return tuple(map(int, np.ravel(axes)))


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    keys = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(_axes(starts), _axes(ends), strict=True)):
        axis = i if axes is None else axes[i]
        keys[axis] = slice(max(start, -x.shape[axis]), end, 1 if steps is None else int(steps[i]))
    return x[tuple(keys)]


def _filled(shape: Array, value: Array) -> Array | None:
    return np.full(_axes(shape), value.item(), object) if 0 <= shape.prod() <= _MOST_KNOWN else None


_FOLDS: dict[str, Callable[..., Any]] = {
    "Shape": lambda shape, start=0, end=None: shape[start:end],
    "Size": lambda shape: np.array(shape, object).prod(),
    "Identity": lambda x: x,
    "Cast": lambda x, **_: x,
    "Gather": lambda x, indices, axis: np.take(x, indices.astype(np.int64), axis),
    "Slice": _slice,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes)),
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else _axes(axes)),
    "Reshape": lambda x, shape, **_: x.reshape(_axes(shape)),
    "ConstantOfShape": _filled,
    "Range": lambda *bounds, **_: list(range(*map(int, bounds))[: _MOST_KNOWN + 1]),
    "Where": _each(lambda condition, x, y: x if condition else y, 3),
    "Div": _each(lambda x, y: x // y if x >= 0 < y else None),
    "Mod": lambda x, y, fmod: _each(lambda x, y: x % y if x >= 0 < y else None)(x, y),
    "Neg": _each(operator.neg, 1),
    "Not": _each(operator.not_, 1),
    **{name: _each(getattr(operator, name.lower())) for name in ("Add", "Sub", "Mul")},
    "And": _each(operator.and_),
    "Or": _each(operator.or_),
    "Equal": _each(operator.eq),
    "Less": _each(operator.lt),
    "Greater": _each(operator.gt),
}
