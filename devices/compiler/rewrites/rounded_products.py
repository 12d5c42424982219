"""The precision int8: products and convolutions with a quantized weight take their activations rounded to bytes.

A group of activations must meet one group of the weight. So the product has to sum over just the weight's inner side,
in that side's order. Any other stays in float32. loops/byte_products.py describes the two primitives.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tfl.devices.compiler.loops.byte_products import RECORD
from tfl.devices.compiler.loops.index import Var, flatten, is_long, joint, unflatten
from tfl.engine.program import primitives as p
from tfl.engine.program.convolution import Sliding, spatial_windows
from tfl.engine.program.dims import Shape
from tfl.engine.program.dtypes import FLOAT32, INT32
from tfl.engine.program.ir import Instr, Tensor, copy_instr, emit
from tfl.engine.program.open_sizes import is_open, same
from tfl.engine.program.storage_formats import FORMATS, GROUP, LANES


class _Weight(NamedTuple):
    """An operand that is a view of a quantized weight."""

    words: Tensor
    format: str
    outputs: list[int]  # Its axes that make up the weight's outputs, outermost first. Those of size 1 are left out.
    inner: list[int]


def _weight(operand: Tensor) -> _Weight | None:
    if any(map(is_open, operand.shape)):
        return None
    axes = [Var(size) for size in operand.shape]
    at, made = [axis.index for axis in axes], operand.producer
    while made and made.prim in ("reshape", "transpose"):
        if made.prim == "reshape":
            at = unflatten(flatten(at, made.output.shape), made.inputs[0].shape)
        else:
            at = [at[axis] for axis in p.inverse_order(made.attrs["order"])]
        made = made.inputs[0].producer
    if not made or made.prim != "decode" or made.inputs[0].prim not in (None, "constant"):
        return None
    sides = [sorted((a for a in axes if a in index.vars), key=lambda a: -(index.stride(a) or 0)) for index in at]
    is_plain = all(index == joint(side) for index, side in zip(at, sides, strict=True))
    if not is_plain or not FORMATS[made.attrs["format"]].is_scaled or made.output.shape[0] < LANES:
        return None
    return _Weight(made.inputs[0], made.attrs["format"], *([axes.index(a) for a in side] for side in sides))


def _records(x: Tensor, weight: _Weight) -> Tensor:
    """The weight's last group is filled up with zeros too."""
    x = p.pad_axis(x, x.rank - 1, 0, -x.shape[-1] % GROUP)
    shape = (*x.shape[:-1], x.shape[-1] // GROUP, RECORD)
    in_halves = (blocks := FORMATS[weight.format].ggml) is not None and blocks.span < GROUP
    return emit("round_groups", [x], INT32, shape, for_nibbles=weight.format == "int4", in_halves=in_halves)


def _product(records: Tensor, weight: _Weight, shape: Shape) -> Tensor:
    return emit("dot_groups", [records, weight.words], FLOAT32, shape, format=weight.format)


def _dot(x: Tensor, operand: Tensor, labels: Sequence[p.Labels], shape: Shape) -> Tensor | None:
    (own, theirs, result), weight = labels, _weight(operand)
    if not weight:
        return None
    outputs, inner = ([theirs[axis] for axis in side] for side in (weight.outputs, weight.inner))
    if not inner or any(label in result for label in inner) or any(label in own for label in outputs):
        return None
    sizes = dict(zip(own, x.shape, strict=True)) | dict(zip(theirs, operand.shape, strict=True))
    rows = [label for label in result if label in own and is_long(sizes[label])]
    order = [label for label in own if label not in (*rows, *inner)] + rows + inner
    row_sizes = [sizes[label] for label in rows]
    x = p.transpose(x, [own.index(label) for label in order])
    x = p.reshape(x, (*row_sizes, math.prod(sizes[label] for label in inner)))
    total = _product(_records(x, weight), weight, (*row_sizes, math.prod(sizes[label] for label in outputs)))
    found = [*rows, *outputs]
    total = p.reshape(total, [sizes[label] for label in found])
    return p.reshape(p.transpose(total, [found.index(label) for label in result if label in found]), shape)


def _convolution(x: Tensor, filters: Tensor, shape: Shape, sliding: Sliding) -> Tensor | None:
    """Each pixel is rounded once, and the windows are taken of the records."""
    weight, (*taps, channels, _) = _weight(filters), filters.shape
    if not weight or sliding.groups > 1 or weight.outputs != [filters.rank - 1] or weight.inner != sorted(weight.inner):
        return None
    if channels % GROUP and math.prod(taps) > 1:  # A group of the weight would span two pixels.
        return None
    records = _records(p.pad(x, [(0, 0), *sliding.padding, (0, 0)], 0), weight)
    pixels = p.reshape(records, (*records.shape[:-2], records.shape[-2] * RECORD))
    windows = spatial_windows(pixels, taps, shape[1:-1], sliding._replace(padding=((0, 0),) * len(taps)))
    last = windows.rank - 1
    windows = p.transpose(windows, [0, *range(1, last, 2), *range(2, last, 2), last])
    return _product(p.reshape(windows, (*windows.shape[:-1], *records.shape[-2:])), weight, shape)


def with_rounded_activations(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
    if instr.prim not in ("dot", "conv") or instr.output.dtype != FLOAT32 or same(instr.output.size, 0):
        return copy_instr(instr, inputs)
    (a, b), shape = inputs, instr.output.shape
    if instr.prim == "conv":
        found = None if same(a.size, 0) else _convolution(a, b, shape, instr.attrs["sliding"])
    else:
        left, right, result = instr.attrs["labels"]
        found = _dot(a, b, (left, right, result), shape) or _dot(b, a, (right, left, result), shape)
    return [found] if found else copy_instr(instr, inputs)
