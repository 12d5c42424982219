"""Lays out contractions as ONNX wants them: matrices for MatMul, and channels first for convolutions and pools.

A convolution's result is transposed back to channels last. That transpose moves down past elementwise work,
paddings and the like, until it meets the next convolution's and cancels it.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from tfl.engine.export.onnx_primitives import applied, onnx, operand
from tfl.engine.program import primitives as p
from tfl.engine.program.channel_scales import swallows
from tfl.engine.program.dims import at_least, is_symbolic
from tfl.engine.program.ir import Instr, Program, Tensor, all_instrs, emit
from tfl.engine.program.primitives import Sliding
from tfl.engine.program.static_values import constant_value


def laid_out(program: Program) -> Program:
    uses = Counter([*program.outputs, *(tensor for instr in all_instrs(program) for tensor in instr.inputs)])

    def rule(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
        match instr.prim:
            case "dot":
                return _product(instr, *inputs)
            case "conv" | "conv_input_grad":
                convolve = _convolution if instr.prim == "conv" else _transposed_convolution
                filters = p.transpose(inputs[1], [inputs[1].rank - 1, inputs[1].rank - 2, *range(inputs[1].rank - 2)])
                return _last(convolve(_first(inputs[0]), filters, _first_shape(instr.output), instr.attrs["sliding"]))
            case "pool":
                return _last(
                    emit("onnx", [_first(inputs[0])], instr.output.dtype, _first_shape(instr.output), **instr.attrs)
                )
        if not any(_is_moved(x) and x.rank == max(x.rank for x in inputs) for x in inputs):
            return None
        return (uses[instr.inputs[0]] == 1 and _folded(instr, inputs)) or _on_channels_first(instr, inputs)

    return applied(program, rule)


def _product(instr: Instr, a: Tensor, b: Tensor) -> Tensor:
    left, right, result = instr.attrs["labels"]
    size = dict(zip(right + left, b.shape + a.shape, strict=True))
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))
    inner = [label for label in left if label not in result]
    # With one matrix on the right, the left operand's rows may stay several axes.
    stack = [[label] for label in batch]
    row_axes = [[label] for label in rows] if rows and not batch else [rows]

    def shape(groups: list[list[int]]) -> tuple[int, ...]:
        return tuple(math.prod(size[label] for label in group) for group in groups)

    def matrices(x: Tensor, labels: tuple[int, ...], groups: list[list[int]]) -> Tensor:
        return p.reshape(p.transpose(x, [labels.index(label) for group in groups for label in group]), shape(groups))

    operands = [matrices(a, left, [*stack, *row_axes, inner]), matrices(b, right, [*stack, inner, columns])]
    product, made = onnx("MatMul", operands, a.dtype, shape([*stack, *row_axes, columns])), batch + rows + columns
    return p.transpose(p.reshape(product, [size[label] for label in made]), [made.index(label) for label in result])


def _is_moved(x: Tensor) -> bool:
    """Whether it is a transpose from channels first."""
    return x.rank > 2 and x.producer is not None and x.producer.attrs.get("order") == (0, *range(2, x.rank), 1)


def _first(x: Tensor) -> Tensor:
    return operand(x) if _is_moved(x) else p.move_axis(x, -1, 1)


def _last(x: Tensor) -> Tensor:
    return p.move_axis(x, 1, -1)


def _first_shape(x: Tensor) -> tuple[int, ...]:
    return (x.shape[0], x.shape[-1], *x.shape[1:-1])


def _moves(sliding: Sliding) -> dict[str, Any]:
    return {"strides": list(sliding.strides), "dilations": list(sliding.dilations), "group": sliding.groups}


def _convolution(x: Tensor, filters: Tensor, shape: tuple[int, ...], sliding: Sliding) -> Tensor:
    pads = [amount for side in zip(*sliding.padding, strict=True) for amount in side]
    if any(map(is_symbolic, pads)):
        x, pads = p.pad(x, [(0, 0), (0, 0), *sliding.padding]), [0] * len(pads)
    return onnx("Conv", [x, filters], x.dtype, shape, pads=pads, **_moves(sliding))


def _transposed_convolution(x: Tensor, filters: Tensor, shape: tuple[int, ...], sliding: Sliding) -> Tensor:
    """Makes all that the filters touch, and then pads and cuts it to size."""
    axes = zip(x.shape[2:], filters.shape[2:], sliding.strides, sliding.dilations, strict=True)
    touched = [(count - 1) * stride + (taps - 1) * dilation + 1 for count, taps, stride, dilation in axes]
    result = onnx("ConvTranspose", [x, filters], x.dtype, (*shape[:2], *touched), **_moves(sliding))
    for axis, (before, _) in enumerate(sliding.padding, 2):
        result = p.pad_axis(result, axis, 0, at_least(before + shape[axis] - result.shape[axis], 0))
        result = p.slice_axis(result, axis, before, shape[axis])
    return result


def _folded(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    """Takes a bias, or a batch norm's shift or scale, into the convolution before it."""
    if instr.prim not in ("add", "subtract", "multiply") or not _is_moved(inputs[0]):
        return None
    (images, number), convolution = inputs, operand(inputs[0]).producer
    if not convolution or convolution.attrs.get("op") != "Conv" or images.shape != instr.output.shape:
        return None
    if (
        number.prim != "constant"
        or math.prod(number.shape[:-1]) != 1
        or not np.isfinite(np.asarray(number.value)).all()
    ):
        return None
    x, filters, *bias = convolution.inputs
    if bias and not _joins_bias(bias[0], number, is_added=instr.prim != "multiply"):
        return None
    vector = p.broadcast(p.reshape(number, (number.size,)), images.shape[-1:])
    if instr.prim == "multiply":
        filters, bias = (
            filters * p.reshape(vector, p.kept_shape(filters.shape, range(1, x.rank))),
            [b * vector for b in bias],
        )
    else:
        bias = [sum(bias, vector if instr.prim == "add" else -vector)]
    return _last(emit("onnx", [x, filters, *bias], x.dtype, convolution.output.shape, **convolution.attrs))


def _joins_bias(bias: Tensor, number: Tensor, is_added: bool) -> bool:
    """A scalar after a bias belongs to a formula, whose order matters. So does an addend that it would swallow."""
    total = constant_value(bias)
    return number.size > 1 and not (is_added and (total is None or swallows(total, np.ravel(np.asarray(number.value)))))


def _on_channels_first(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    out, attrs, rank = instr.output, instr.attrs, max(x.rank for x in inputs)
    order = [0, rank - 1, *range(1, rank - 1)]
    if instr.prim == "reduce":
        kept = [axis for axis in order if axis not in attrs["axes"]]
        reduced = p.reduce(_first(inputs[0]), attrs["kind"], [order.index(axis) for axis in attrs["axes"]])
        return p.transpose(reduced, [kept.index(axis) for axis in sorted(kept)])
    if instr.prim in ("concat", "slice"):
        attrs = {**attrs, "axis": order.index(attrs["axis"])}
    elif instr.prim == "pad":
        attrs = {**attrs, "before": tuple(attrs["before"][axis] for axis in order)}
    elif not instr.prim.is_elementwise and attrs.get("op") not in ("Relu", "Reciprocal"):
        return None
    operands = [_first(p.reshape(x, (1,) * (rank - x.rank) + x.shape)) if x.rank else x for x in inputs]
    return _last(emit(instr.prim, operands, out.dtype, _first_shape(out), **attrs))
