"""Sums of products: `dot`, and convolutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfl.engine.program.dims import Shape, broadcast_size
from tfl.engine.program.dtypes import Array
from tfl.engine.program.elementwise import in_float32
from tfl.engine.program.ir import Gradients, Instr, Tensor, emit_like
from tfl.engine.program.registry import Kernel, Kind, Primitive

Labels = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


@in_float32
def dot(a: Tensor, b: Tensor, a_labels: Sequence[int], b_labels: Sequence[int], labels: Sequence[int]) -> Tensor:
    """An einsum of two operands, in which each label stands in at least two of the three lists, once in each."""
    sizes: dict[int, Any] = {}
    for label, size in zip((*a_labels, *b_labels), a.shape + b.shape, strict=True):
        sizes[label] = broadcast_size(sizes.get(label, 1), size)  # An open size may be a 1 that is then dropped.
    # Numbered as they first appear, so that equal contractions have equal attributes.
    number = {label: i for i, label in enumerate(dict.fromkeys((*a_labels, *b_labels)))}
    canonical = tuple(tuple(number[label] for label in group) for group in (a_labels, b_labels, labels))
    return emit_like("dot", a, [sizes[label] for label in labels], b, labels=canonical)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The product of matrices whose leading axes agree."""
    batch = range(3, a.rank + 1)
    return dot(a, b, (*batch, 0, 1), (*batch, 1, 2), (*batch, 0, 2))


def dot_kernel(instr: Instr, matmul: Kernel = np.matmul) -> Kernel:
    """Lays both operands out as stacks of matrices, for BLAS."""
    left, right, result = instr.attrs["labels"]
    if (left, right, result) == ((0, 1), (1, 2), (0, 2)):
        return matmul
    sizes = dict(zip(left + right, instr.inputs[0].shape + instr.inputs[1].shape, strict=True))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    inner = [label for label in left if label not in result]

    def as_matrices(labels: tuple[int, ...], first: list[int], second: list[int]) -> Callable[[Array], Array]:
        # Keep the axis that is contiguous in memory last: BLAS takes a transposed matrix as it is.
        swapped = bool(labels) and labels[-1] in first
        groups = (batch, second, first) if swapped else (batch, first, second)
        order = [labels.index(label) for group in groups for label in group]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return lambda x: x.transpose(order).reshape(shape).swapaxes(1, 2 if swapped else 1)

    of_a, of_b, made = as_matrices(left, rows, inner), as_matrices(right, inner, columns), batch + rows + columns
    shape, order = [sizes[label] for label in made], [made.index(label) for label in result]
    return lambda x, y: matmul(of_a(x), of_b(y)).reshape(shape).transpose(order)


def _dot_gradient(g: Tensor, out: Tensor, a: Tensor, b: Tensor, labels: tuple[Labels, ...]) -> Gradients:
    left, right, result = labels
    return dot(g, b, result, right, left), dot(a, g, left, result, right)


def _dot_flops(out: Tensor, a: Tensor, b: Tensor, labels: tuple[Labels, ...]) -> int:
    return 2 * math.prod(dict(zip(labels[0] + labels[1], a.shape + b.shape, strict=True)).values())


def _dot_fits(out: Tensor, a: Tensor, b: Tensor, labels: tuple[Labels, ...]) -> bool:
    every, sizes = sum(labels, ()), a.shape + b.shape + out.shape
    is_paired = len(every) == len(sizes) and all(every.count(label) > 1 for label in every)
    return is_paired and len(set(zip(every, sizes, strict=True))) == len(set(every))


Primitive(
    "dot",
    Kind.DOT,
    {"labels": tuple[Labels, ...]},  # Of the two operands' axes, and of the result's.
    specialize=dot_kernel,
    gradient=_dot_gradient,
    flops=_dot_flops,
    shapes_fit=_dot_fits,
    compiles=True,
)


class Sliding(NamedTuple):
    """How a filter moves over images laid out as [batch, *spatial, channels]."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding
    groups: int = 1


@in_float32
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


# These have no reference, since each device first expands them into `windows` and `dot` (`convolution.py`).
_conv = functools.partial(Primitive, kind=Kind.CONVOLUTION, attributes={"sliding": Sliding}, compiles=True)
_conv("conv", gradient=_conv_gradient, flops=lambda y, x, w, sliding: _conv_flops(y, w))
_conv("conv_input_grad", gradient=_input_grad_gradient, flops=lambda dx, dy, w, sliding: _conv_flops(dy, w))
_conv("conv_filter_grad", gradient=_filter_grad_gradient, flops=lambda dw, x, dy, sliding: _conv_flops(dy, dw))
