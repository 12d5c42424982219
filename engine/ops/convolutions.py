"""Convolutions. Images are [batch, *spatial, channels] and filters [*spatial, in, out]."""

from __future__ import annotations

from collections.abc import Sequence

from tfl.engine.ops.arguments import DataFormat, Ints, Padding, Sizes
from tfl.engine.ops.registry import op
from tfl.engine.ops.shapes import padding_pairs
from tfl.engine.program import primitives as p
from tfl.engine.program.convolution import Sliding, convolution
from tfl.engine.program.dims import (
    Shape,
    at_least,
    ceil_div,
    differ,
    format_shape,
    is_negative,
    is_symbolic,
    shapes_differ,
)
from tfl.engine.program.dtypes import FLOATS, NUMBERS
from tfl.engine.program.elementwise import same_type, settle_together
from tfl.engine.program.errors import require, require_equal, require_rank
from tfl.engine.program.ir import Tensor

FAMILY = "Networks"


class Layout:
    """Reads per-axis arguments, and moves images to and from channels-last, by `data_format`."""

    def __init__(self, rank: int, data_format: str | None) -> None:
        require(data_format is None or len(data_format) == rank, f"cannot use {data_format} on images of rank {rank}")
        self.channels = 1 if data_format and data_format.startswith("NC") else rank - 1
        self.spatial = [axis for axis in range(1, rank) if axis != self.channels]

    def inward(self, x: Tensor) -> Tensor:
        return p.move_axis(x, self.channels, -1)

    def outward(self, x: Tensor) -> Tensor:
        return p.move_axis(x, -1, self.channels)

    def per_axis(self, values: Ints | None, name: str) -> tuple[int, ...]:
        values, count = (1,) if values is None else values, len(self.spatial)
        if len(values) == count + 2:
            require(values[0] == values[self.channels] == 1, f"needs {name} of 1 along the batch and the channels")
            values = [values[axis] for axis in self.spatial]
        require(len(values) in (1, count), f"needs 1, {count} or {count + 2} numbers for {name}")
        require(not any(is_negative(value - 1) for value in values), f"needs {name} of at least 1")
        require(all(is_symbolic(value) or value < 2**31 for value in values), f"needs {name} below 2 ** 31")
        return tuple(values) * (count // len(values))

    def sliding(
        self, x: Tensor, window: Sequence[int], strides: Ints | None, padding: Padding, dilations: Ints | None = None
    ) -> tuple[Sliding, Shape]:
        """How a window moves over channels-last images, and how many places it takes along each axis."""
        steps, gaps = self.per_axis(strides, "strides"), self.per_axis(dilations, "dilations")
        require(0 not in window, "needs a window that is not empty")
        spans = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
        axes = list(zip(x.shape[1:-1], spans, steps, strict=True))
        if padding == "SAME":
            counts = [ceil_div(length, step) for length, _, step in axes]
            needed = [
                at_least((n - 1) * step + span - length, 0)
                for n, (length, span, step) in zip(counts, axes, strict=True)
            ]
            return Sliding(steps, gaps, tuple((n // 2, n - n // 2) for n in needed)), tuple(counts)
        pairs = [(0, 0)] * x.rank if padding == "VALID" else padding_pairs(padding, x)
        require(pairs[0] == pairs[self.channels] == (0, 0), "cannot pad the batch or the channels")
        pairs = [pairs[axis] for axis in self.spatial]
        counts = [
            (length + sum(pair) - span + step) // step for pair, (length, span, step) in zip(pairs, axes, strict=True)
        ]
        require(
            not any(map(is_negative, counts)),
            f"cannot fit a window of {format_shape(spans)}",
            x,
            help="use padding=SAME",
        )
        return Sliding(steps, gaps, tuple(pairs)), tuple(counts)


def _operands(images: Tensor, filters: Tensor, rank: int) -> list[Tensor]:
    require_rank(images, rank, "the images, [batch, ..., channels],")
    require_rank(filters, rank, "the filters, [..., in, out],")
    return settle_together(same_type(images, filters, family=FLOATS if images.weak else NUMBERS))


def _groups(channels: int, filters: Tensor) -> int:
    """How many groups the channels form, or 0 if the filters do not fit them."""
    depth, count = filters.shape[-2:]
    groups = 1 if depth in (0, channels) or is_symbolic(channels - depth) else channels // depth
    return groups if groups > 0 and not differ(groups * depth, channels) and not differ(count % groups, 0) else 0


def _convolve(
    rank: int,
    images: Tensor,
    filters: Tensor,
    strides: Ints,
    padding: Padding,
    data_format: str | None,
    dilations: Ints | None,
) -> Tensor:
    layout, (x, w) = Layout(rank, data_format), _operands(images, filters, rank)
    x = layout.inward(x)
    groups, count = _groups(x.shape[-1], w), w.shape[-1]
    message = "needs the filters' input depth to divide the images' channels into equal groups"
    require(groups > 0, message, images, filters)
    sliding, counts = layout.sliding(x, w.shape[:-2], strides, padding, dilations)
    return layout.outward(convolution(x, w, "conv", (x.shape[0], *counts, count), sliding._replace(groups=groups)))


@op
def conv1d(
    input: Tensor,
    filters: Tensor,
    stride: Ints = (1,),
    padding: Padding = "VALID",
    data_format: DataFormat | None = None,
    dilations: Ints | None = None,
) -> Tensor:
    """Convolves [batch, width, in] with filters [width, in, out]."""
    return _convolve(3, input, filters, stride, padding, data_format, dilations)


def _convolution(name: str, rank: int, doc: str) -> None:
    @op(name=name, doc=doc)
    def function(
        input: Tensor,
        filters: Tensor,
        strides: Ints = (1,),
        padding: Padding = "VALID",
        data_format: DataFormat | None = None,
        dilations: Ints | None = None,
    ) -> Tensor:
        return _convolve(rank, input, filters, strides, padding, data_format, dilations)


_convolution(
    "conv2d",
    4,
    """Convolves [batch, height, width, in] with filters [height, width, in, out]. If the filters' `in` divides the
    images', the channels form groups. `padding` is `VALID`, `SAME` or a [before, after] pair for each axis.""",
)
_convolution("conv3d", 5, "Convolves [batch, depth, height, width, in] with filters [depth, height, width, in, out].")


@op
def depthwise_conv2d(
    input: Tensor,
    filter: Tensor,
    strides: Ints = (1,),
    padding: Padding = "VALID",
    data_format: DataFormat | None = None,
    dilations: Ints | None = None,
) -> Tensor:
    """Convolves each channel with its own filters, [height, width, in, multiplier]."""
    x, w = _operands(input, filter, 4)
    require_equal(x.shape[Layout(4, data_format).channels], w.shape[2], "the channels", input, filter)
    return _convolve(
        4, x, p.reshape(w, (*w.shape[:2], 1, w.shape[2] * w.shape[3])), strides, padding, data_format, dilations
    )


def _transposed_convolution(rank: int, doc: str) -> None:
    @op(name=f"conv{rank - 2}d_transpose", doc=doc)
    def function(
        input: Tensor,
        filters: Tensor,
        output_shape: Sizes,
        strides: Ints = (1,),
        padding: Padding = "VALID",
        data_format: DataFormat | None = None,
        dilations: Ints | None = None,
    ) -> Tensor:
        layout, (x, w) = Layout(rank, data_format), _operands(input, filters, rank)
        require(len(output_shape) == rank, f"needs {rank} sizes for output_shape")
        x, result = layout.inward(x), layout.inward(Tensor(x.dtype, tuple(output_shape)))
        sliding, counts = layout.sliding(result, w.shape[:-2], strides, padding, dilations)
        groups = _groups(result.shape[-1], w)
        fits = groups > 0 and not shapes_differ(x.shape, (result.shape[0], *counts, w.shape[-1]))
        require(fits, f"cannot give {format_shape(output_shape)} with these strides and padding", input, filters)
        return layout.outward(convolution(x, w, "conv_input_grad", result.shape, sliding._replace(groups=groups)))


_transposed_convolution(3, "The transpose of `conv1d`. The filters are [width, out, in].")
_transposed_convolution(
    4, "The transpose of `conv2d`, which enlarges images. The filters are [height, width, out, in]."
)
_transposed_convolution(5, "The transpose of `conv3d`. The filters are [depth, height, width, out, in].")
