"""Constants, and ops that report or change a shape."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfl.graphio.data.tensors.readers import Array
from tfl.graphio.importers.onnx.protos import dtype_name
from tfl.graphio.importers.onnx.rules import Node, chosen, rule, templates
from tfl.graphio.importers.onnx.values import (
    Value,
    as_type,
    call,
    constant_text,
    spelled,
)

_PAD_MODES = {"constant": None, "reflect": "REFLECT", "edge": "EDGE", "wrap": "WRAP"}

templates({"Size": "size({0}, int64)"})


@rule("Constant", typed=True)
def _constant(
    n: Node,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        "float32": (value_float, value_floats),
        "int64": (value_int, value_ints),
        "T": (value_string, value_strings),
    }
    (array,) = (np.asarray(x, dtype) for dtype, pair in forms.items() for x in pair if x is not None)
    return n.writer.literal(f"{n.name}/value", array)


@rule("ConstantOfShape", sizing=[0])
def _constant_of_shape(n: Node, shape: Value, *, value: Array | None = None) -> str:
    return (
        call("zeros", shape.static) if value is None else call("fill", shape.static, constant_text(value.reshape(())))
    )


@rule("Identity", typed=True)
def _identity(n: Node, x: Value) -> Value:
    return x


@rule("Shape")
def _shape(n: Node, x: Value, *, start: int = 0, end: int | None = None) -> str:
    return f"shape({x}, int64)" + (f"[{start}:{'' if end is None else end}]" if start or end is not None else "")


@rule("Range", sizing=[0, 1, 2])
def _range(n: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> str:
    """A limit that lies behind the start gives no numbers."""
    wide = "float32" if start.dtype.endswith("float16") and stash_type == 1 else start.dtype
    first, last, step = (
        as_type(x, wide) if x.shape == () else f"reshape({as_type(x, wide)}, [])" for x in (start, limit, delta)
    )
    rising, falling = call("maximum", last, first), call("minimum", last, first)
    if isinstance(delta.constant, int | float):
        return call("range", first, rising if delta.constant > 0 else falling, step, start.dtype)
    return call("range", first, f"where({step} > 0, {rising}, {falling})", step, start.dtype)


@rule("EyeLike")
def _eye_like(n: Node, x: Value, *, k: int, dtype: int | None = None) -> str:
    return f"cast(range({x.size(0)})[:, None] + {k} == range({x.size(1)}), {dtype_name(dtype) if dtype else x.dtype})"


@rule("Reshape", sizing=[1])
def _reshape(n: Node, x: Value, shape: Value, *, allowzero: int = 0) -> str:
    may_copy = not allowzero and (shape.constant is None or 0 in shape.numbers)
    return call("reshape", x, shape.static, copy_zeros=may_copy)


def as_matrix(x: Value, axis: int) -> str:
    if axis == 1:
        return call("flatten", x)
    return call("reshape", x, [f"reduce_prod(shape({x})[:{axis}])", f"reduce_prod(shape({x})[{axis}:])"])


@rule("Flatten")
def _flatten(n: Node, x: Value, *, axis: int) -> str:
    return as_matrix(x, axis)


@rule("Transpose")
def _transpose(n: Node, x: Value, *, perm: list[int] | None = None) -> str:
    return call("transpose", x, perm=perm)


@rule("Squeeze", sizing=[1])
def _squeeze(n: Node, x: Value, given: Value | None = None, *, axes: list[int] | None = None) -> str:
    return call("squeeze", x, axis=given.static if given else axes)


@rule("Unsqueeze", sizing=[1])
def _unsqueeze(n: Node, x: Value, given: Value | None = None, *, axes: Sequence[Any] = ()) -> str:
    axes = given.numbers if given else axes
    if len(axes) > 1 and all(isinstance(axis, int) and axis >= 0 for axis in axes):
        axes = sorted(axes)
    elif len(axes) > 1:
        ascending = n.let("axes", f"sort({spelled(axes)} % (rank({x}) + {len(axes)}))")
        axes = [f"{ascending}[{i}]" for i in range(len(axes))]
    return functools.reduce(lambda text, axis: call("expand_dims", text, axis), axes, x.text)


@rule("Expand", sizing=[1])
def _expand(n: Node, x: Value, shape: Value) -> str:
    return f"broadcast_to({x}, broadcast_dynamic_shape(shape({x}), {shape.static}))"


@rule("Tile", sizing=[1])
def _tile(n: Node, x: Value, repeats: Value) -> str:
    return call("tile", x, repeats.static)


@rule("Concat")
def _concat(n: Node, *parts: Value, axis: int) -> str:
    return call("concat", parts, axis)


@rule("Split", sizing=[1])
def _split(
    n: Node, x: Value, given: Value | None = None, *, axis: int, split: Any = None, num_outputs: int | None = None
) -> list[str]:
    count, length = len(n.outputs), x.size(axis)
    sizes = given.static if given else split or count
    if num_outputs and not given and not (isinstance(length, int) and length % count == 0):
        sizes = [*[f"({length} + {count - 1}) // {count}"] * (count - 1), -1]
    parts = n.let("parts", call("split", x, sizes, axis))
    return [f"{parts}[{i}]" for i in range(count)]


def per_axis(x: Value, axes: Sequence[Any], numbers: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """A number for each axis of `x`: from `numbers` for `axes`, which may be expressions, and else from `others`."""
    result = list(others)
    for axis, number in zip(axes, numbers, strict=True):
        if isinstance(axis, int):
            result[axis] = number
        else:
            result = [f"where({axis} % {x.rank} == {i}, {number}, {other})" for i, other in enumerate(result)]
    return result


@rule("Pad", sizing=[1, 3])
def _pad(
    n: Node,
    x: Value,
    given: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
    pads: Sequence[Any] = (),
    value: float = 0,
) -> str:
    """A negative amount cuts off."""
    pads = given.numbers if given else pads
    ends = [pads[: len(pads) // 2], pads[len(pads) // 2 :]]
    ends = [per_axis(x, axes.numbers, amounts, [0] * x.rank) for amounts in ends] if axes else ends
    pairs = list(zip(*ends, strict=True))
    word = chosen("the mode", mode, _PAD_MODES)
    filling = value or None if fill is None or fill.length == 0 or fill.numbers == [0] else f"reshape({fill}, [])"
    paddings = [[_at_least_0(amount) for amount in pair] for pair in pairs]
    if not any(map(_may_cut, pairs)):
        return call("pad", x, paddings, mode=word, constant_values=filling)
    if word:
        return call("pad", _cut(x.text, pairs), paddings, word)
    return _cut(n.let("padded", call("pad", x, paddings, constant_values=filling)), pairs)  # It may cut padding.


def _may_cut(pair: Sequence[int | str]) -> bool:
    return any(isinstance(amount, str) or amount < 0 for amount in pair)


def _cut(x: str, pairs: Sequence[Sequence[int | str]]) -> str:
    spans = [
        f"{_at_least_0(pair[0], '-')}:shape({x})[{axis}] - {_at_least_0(pair[1], '-')}" if _may_cut(pair) else ":"
        for axis, pair in enumerate(pairs)
    ]
    return f"{x}[{', '.join(spans)}]"


def _at_least_0(amount: int | str, sign: str = "") -> int | str:
    return f"maximum({sign}{amount}, 0)" if isinstance(amount, str) else max(-amount if sign else amount, 0)


@rule("DepthToSpace")
def _depth_to_space(n: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> str:
    b, batch, height, width = blocksize, x.size(0), x.size(2), x.size(3)
    depth = f"{x.size(1)} // {b * b}"
    cut, order = chosen(
        "the mode", mode, {"DCR": ([b, b, depth], [0, 3, 4, 1, 5, 2]), "CRD": ([depth, b, b], [0, 1, 4, 2, 5, 3])}
    )
    blocks = call("transpose", call("reshape", x, [batch, *cut, height, width]), order)
    return call("reshape", blocks, [batch, depth, f"{height} * {b}", f"{width} * {b}"])


@rule("SpaceToDepth")
def _space_to_depth(n: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> str:
    b, batch, depth = blocksize, x.size(0), x.size(1)
    height, width = f"{x.size(2)} // {b}", f"{x.size(3)} // {b}"
    order = chosen("the mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    blocks = call("transpose", call("reshape", x, [batch, depth, height, b, width, b]), order)
    return call("reshape", blocks, [batch, f"{depth} * {b * b}", height, width])
