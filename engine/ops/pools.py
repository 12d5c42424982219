"""Pools. Images are [batch, *spatial, channels]."""

from __future__ import annotations

import math
from collections.abc import Callable

from tfl.engine.ops.arguments import DataFormat, Ints, Padding
from tfl.engine.ops.convolutions import Layout
from tfl.engine.ops.reductions import as_index_type
from tfl.engine.ops.registry import op
from tfl.engine.program import primitives as p
from tfl.engine.program.convolution import merge_windows, spatial_windows
from tfl.engine.program.dtypes import FLOATS, INT32, INT64, NUMBERS, DType, highest, lowest
from tfl.engine.program.elementwise import equal, not_equal, select, settle, typed
from tfl.engine.program.errors import require
from tfl.engine.program.ir import Tensor, constant
from tfl.engine.program.open_sizes import same

FAMILY = "Networks"


class _Pool:
    def __init__(
        self,
        x: Tensor,
        ksize: Ints,
        strides: Ints | None,
        padding: Padding,
        data_format: str | None,
        dilations: Ints | None,
    ) -> None:
        require(3 <= x.rank <= 5, "needs images of rank 3, 4 or 5, [batch, ..., channels]", x)
        self.layout = Layout(x.rank, data_format)
        self.window = self.layout.per_axis(ksize, "ksize")
        self.sliding, self.counts = self.layout.sliding(
            self.layout.inward(x), self.window, strides or ksize, padding, dilations
        )
        self.taps = [2 + 2 * i for i in range(len(self.window))]

    def windows(self, x: Tensor, fill: float = 0) -> Tensor:
        return spatial_windows(x, self.window, self.counts, self.sliding, fill)

    def named(self, name: str, result: Tensor, x: Tensor, rule: Callable[..., list[Tensor]] | None = None) -> Tensor:
        return p.composite(name, result, [x], rule, window=self.window, sliding=self.sliding)

    def gradient_to_first_maximum(self, g: Tensor, out: Tensor, x: Tensor) -> list[Tensor]:
        windows = self.windows(x, lowest(x.dtype))
        kept = p.kept_shape(windows.shape, self.taps)
        tap = constant(0, INT32)
        for axis in self.taps:
            tap = tap * windows.shape[axis] + p.positions(windows.shape, axis)
        winners = equal(windows, p.reshape(out, kept)) | not_equal(windows, windows)
        first = p.reduce(select(winners, tap, math.prod(self.window)), "minimum", self.taps, keepdims=True)
        return [merge_windows(select(equal(tap, first), p.reshape(g, kept), 0), x.shape, self.sliding)]


@op
def max_pool(
    input: Tensor,
    ksize: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    data_format: DataFormat | None = None,
    *,
    dilations: Ints | None = None,
) -> Tensor:
    """The largest value in each window. `strides` defaults to `ksize`."""
    pool = _Pool(input, ksize, strides, padding, data_format, dilations)
    x = pool.layout.inward(settle(typed(input, NUMBERS)))
    result = p.reduce(pool.windows(x, lowest(x.dtype)), "maximum", pool.taps)
    return pool.layout.outward(pool.named("max_pool", result, x, pool.gradient_to_first_maximum))


@op
def max_pool_with_argmax(
    input: Tensor,
    ksize: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    data_format: DataFormat | None = None,
    output_dtype: DType = INT64,
    include_batch_in_index: bool = False,
    *,
    dilations: Ints | None = None,
) -> list[Tensor]:
    """`max_pool`, and where the first largest value of each window lies in its flattened image, or batch."""
    require(output_dtype.kind in "iu", "needs an integer output_dtype")
    pool = _Pool(input, ksize, strides, padding, data_format, dilations)
    largest = max_pool(input, ksize, strides, padding, data_format, dilations=dilations)
    numbered = input.shape if include_batch_in_index else (1, *input.shape[1:])
    places = pool.windows(pool.layout.inward(p.reshape(p.iota(math.prod(numbered), INT64), numbered)), highest(INT64))
    windows = pool.windows(pool.layout.inward(settle(input)))
    best = p.reshape(pool.layout.inward(largest), p.kept_shape(windows.shape, pool.taps))
    winners = select(equal(windows, best) | not_equal(windows, windows), places, highest(INT64))
    first = pool.layout.outward(p.reduce(winners, "minimum", pool.taps))
    return [largest, as_index_type(first, math.prod(numbered), output_dtype)]


@op
def avg_pool(
    input: Tensor,
    ksize: Ints,
    strides: Ints | None = None,
    padding: Padding = "VALID",
    data_format: DataFormat | None = None,
    *,
    dilations: Ints | None = None,
) -> Tensor:
    """The mean of each window, not counting padding. `strides` defaults to `ksize`."""
    pool = _Pool(input, ksize, strides, padding, data_format, dilations)
    return pool.layout.outward(_average(pool.layout.inward(settle(typed(input, FLOATS))), pool))


@p.in_float32
def _average(x: Tensor, pool: _Pool) -> Tensor:
    if all(same(pair, (0, 0)) for pair in pool.sliding.padding):
        return pool.named("avg_pool", p.mean(pool.windows(x), pool.taps), x)
    inside = p.full((1, *x.shape[1:-1], 1), 1, x.dtype)
    return pool.named("avg_pool", p.total(pool.windows(x), pool.taps) / p.total(pool.windows(inside), pool.taps), x)
