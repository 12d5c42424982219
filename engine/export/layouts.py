"""Lays out contractions as ONNX wants them: matrices for MatMul, and channels first for convolutions and pools."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from tfl.engine.export.onnx_primitives import applied, onnx
from tfl.engine.program import primitives as p
from tfl.engine.program.channel_scales import fold_scales
from tfl.engine.program.convolution import Sliding
from tfl.engine.program.dims import at_least, is_symbolic
from tfl.engine.program.ir import Instr, Program, Tensor, all_instrs, bodies, emit, operand, rewritten, with_bodies
from tfl.engine.program.layout import defer_transposes, to_channels_first


def laid_out(program: Program) -> Program:
    program = fold_scales(program)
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
            case "add" if instr.inputs[0].prim == "conv" and uses[instr.inputs[0]] == 1:
                return _with_bias(*inputs) if inputs[0].shape == instr.output.shape else None
        return None

    return _staying_channels_first(applied(program, rule))


def _staying_channels_first(program: Program) -> Program:
    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        return with_bodies(instr, inputs, list(map(_staying_channels_first, bodies(instr))))

    return defer_transposes(
        rewritten(program, rewrite),
        lambda rank: p.inverse_order(to_channels_first(rank)),
        lambda instr: instr.prim.is_elementwise or instr.attrs.get("op") in ("Relu", "Reciprocal"),
    )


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


def _first(x: Tensor) -> Tensor:
    return p.move_axis(x, -1, 1)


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


def _with_bias(images: Tensor, bias: Tensor) -> Tensor | None:
    """The Conv behind `images` again, if it can add `bias` itself."""
    conv, channels = operand(images).producer, images.shape[-1]
    if conv is None or bias.prim != "constant" or bias.shape not in ((), (1,) * (bias.rank - 1) + (channels,)):
        return None
    operands = [*conv.inputs, p.broadcast(p.reshape(bias, (bias.size,)), (channels,))]
    return _last(emit("onnx", operands, images.dtype, conv.output.shape, **conv.attrs))
