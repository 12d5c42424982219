"""The convolution primitives, and how they are written as `windows` and `dot`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tfl.engine.program import primitives as p
from tfl.engine.program.dims import Shape
from tfl.engine.program.ir import Gradients, Instr, Tensor, copy_instr, emit_like
from tfl.engine.program.open_sizes import typical
from tfl.engine.program.registry import Kind, Primitive

Padding = tuple[tuple[int, int], ...]
# Labels. Positions along spatial axis i are 10 + i, and filter taps 20 + i.
_BATCH, _GROUP, _CHANNEL, _FILTER = range(4)


class Sliding(NamedTuple):
    """How a filter moves over images laid out as [batch, *spatial, channels]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding
    groups: int = 1


@p.in_float32
def convolution(a: Tensor, b: Tensor, prim: str, shape: Shape, sliding: Sliding) -> Tensor:
    """`conv` of images and filters, `conv_input_grad` of a gradient and filters, or `conv_filter_grad` of images
    and a gradient. Each is linear in both operands, and the three are one another's derivatives."""
    return emit_like(prim, a, shape, b, sliding=sliding)


def _conv_gradient(g: Tensor, out: Tensor, x: Tensor, w: Tensor, sliding: Sliding) -> Gradients:
    return convolution(g, w, "conv_input_grad", x.shape, sliding), convolution(
        x, g, "conv_filter_grad", w.shape, sliding
    )


def _input_grad_gradient(g: Tensor, out: Tensor, dy: Tensor, w: Tensor, sliding: Sliding) -> Gradients:
    return convolution(g, w, "conv", dy.shape, sliding), convolution(g, dy, "conv_filter_grad", w.shape, sliding)


def _filter_grad_gradient(g: Tensor, out: Tensor, x: Tensor, dy: Tensor, sliding: Sliding) -> Gradients:
    return convolution(dy, g, "conv_input_grad", x.shape, sliding), convolution(x, g, "conv", dy.shape, sliding)


def _conv_flops(result: Tensor, filters: Tensor) -> int:
    return 2 * result.size * math.prod(filters.shape[:-1])


# These have no reference, since each device first rewrites them with `expand_convolution`.
_conv = functools.partial(Primitive, kind=Kind.CONVOLUTION, attributes={"sliding": Sliding}, compiles=True)
_conv("conv", gradient=_conv_gradient, flops=lambda y, x, w, sliding: _conv_flops(y, w))
_conv("conv_input_grad", gradient=_input_grad_gradient, flops=lambda dx, dy, w, sliding: _conv_flops(dy, w))
_conv("conv_filter_grad", gradient=_filter_grad_gradient, flops=lambda dw, x, dy, sliding: _conv_flops(dy, dw))


def spatial_windows(
    x: Tensor, sizes: Sequence[int], counts: Sequence[int], sliding: Sliding, fill: float = 0
) -> Tensor:
    """Images as [batch, position, tap, position, tap, ..., channels]."""
    x = p.pad(x, [(0, 0), *sliding.padding, (0, 0)], fill)
    for i, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        x = p.windows(x, 1 + 2 * i, count, size, sliding.strides[i], sliding.dilations[i])
    return x


def merge_windows(x: Tensor, shape: Sequence[int], sliding: Sliding) -> Tensor:
    """The transpose of `spatial_windows`, giving images of `shape`."""
    for i, (before, after) in reversed(list(enumerate(sliding.padding))):
        x = p.overlap_add(x, 1 + 2 * i, before + shape[1 + i] + after, sliding.strides[i], sliding.dilations[i])
        x = p.slice_axis(x, 1 + 2 * i, before, shape[1 + i])
    return x


class _Layout:
    """The labels of the three tensors, whose last axes are split by group."""

    def __init__(self, sliding: Sliding) -> None:
        spatial = range(len(sliding.strides))
        self.groups = sliding.groups
        self.positions, self.taps = [10 + i for i in spatial], [20 + i for i in spatial]
        self.windows = [_BATCH, *(label for i in spatial for label in (10 + i, 20 + i)), _GROUP, _CHANNEL]
        self.filters = [*self.taps, _CHANNEL, _GROUP, _FILTER]
        self.result = [_BATCH, *self.positions, _GROUP, _FILTER]

    def grouped(self, x: Tensor) -> Tensor:
        return p.reshape(x, (*x.shape[:-1], self.groups, x.shape[-1] // self.groups))


def _forward(x: Tensor, w: Tensor, shape: Sequence[int], sliding: Sliding) -> Tensor:
    at = _Layout(sliding)
    patches = at.grouped(spatial_windows(x, w.shape[:-2], shape[1:-1], sliding))
    return p.reshape(p.dot(patches, at.grouped(w), at.windows, at.filters, at.result), shape)


def _filter_gradient(x: Tensor, dy: Tensor, shape: Sequence[int], sliding: Sliding) -> Tensor:
    at = _Layout(sliding)
    patches = at.grouped(spatial_windows(x, shape[:-2], dy.shape[1:-1], sliding))
    return p.reshape(p.dot(patches, at.grouped(dy), at.windows, at.result, at.filters), shape)


def _input_gradient(dy: Tensor, w: Tensor, shape: Sequence[int], sliding: Sliding) -> Tensor:
    at = _Layout(sliding)
    spans = [(size - 1) * dilation for size, dilation in zip(w.shape, sliding.dilations, strict=False)]
    padding = tuple((span - before, span - after) for span, (before, after) in zip(spans, sliding.padding, strict=True))
    # As a convolution with the flipped filter, it multiplies the padding's zeros too.
    little_waste = (
        typical(math.prod(shape[1:-1])) <= 1.5 * typical(math.prod(dy.shape[1:-1])) and typical(shape[-1]) >= 8
    )
    if set(sliding.strides) == {1} and min(map(min, padding)) >= 0 and little_waste:
        for axis in range(len(spans)):
            w = p.flip(w, axis)
        patches = at.grouped(spatial_windows(dy, w.shape[:-2], shape[1:-1], sliding._replace(padding=padding)))
        swapped = [*at.taps, _FILTER, _GROUP, _CHANNEL]
        return p.reshape(p.dot(patches, at.grouped(w), at.windows, swapped, at.result), shape)
    order = [_BATCH, *at.positions, *at.taps, _GROUP, _CHANNEL]
    patches = p.dot(at.grouped(dy), at.grouped(w), at.result, at.filters, order)
    patches = p.transpose(patches, [order.index(label) for label in at.windows])
    return merge_windows(p.reshape(patches, (*patches.shape[:-2], shape[-1])), shape, sliding)


_EXPANSIONS = {"conv": _forward, "conv_input_grad": _input_gradient, "conv_filter_grad": _filter_gradient}


def expand_convolution(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
    """A rewrite that expands convolutions and leaves all else as it is."""
    if not instr.prim.is_convolution:
        return copy_instr(instr, inputs)
    if any(tensor.size == 0 for tensor in (*inputs, instr.output)):
        return [p.zeros_like(instr.output)]
    return [_EXPANSIONS[instr.prim](inputs[0], inputs[1], instr.output.shape, instr.attrs["sliding"])]
