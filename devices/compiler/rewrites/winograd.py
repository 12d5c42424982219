"""Winograd's convolution (Lavin and Gray, 2016), forward and backward, where it is estimated to be quicker.

Squares of the images and of the filters are transformed, so that their convolution becomes one matrix product for each
place in a square. A square of 6 x 6 gives 4 x 4 results of a 3 x 3 filter with a quarter of the multiplications.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from tfl.devices.compiler.loops.storage import behind_views
from tfl.devices.compiler.loops.transforms import Matrix, transformed
from tfl.devices.compiler.rewrites.chunks import Chunk, largest_chunk, map_chunks
from tfl.devices.compiler.target import Target
from tfl.engine.program import primitives as p
from tfl.engine.program.convolution import Padding, Sliding, spatial_windows
from tfl.engine.program.dims import Shape, ceil_div
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.ir import Instr, Tensor, copy_instr
from tfl.engine.program.open_sizes import is_open

# By a square's side: where its polynomials are evaluated, besides infinity. These keep the rounding errors lowest of
# those whose powers float32 holds exactly.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
# Cycles of a core, beside one for each vector's multiply-add. They were fitted to ResNet, VGG and Inception layers.
_TRANSFORM_CYCLES = 0.9  # For each element of a square, which also goes to a cache and comes back.
_WEIGHT_CYCLES = 0.7  # For each element of a filter, which comes from memory.
_BFLOAT16_SHARE = 0.65  # Of its time in float32, that a plain convolution takes. This one stays in float32.
_LEAST_GAIN = 1.15  # The estimate is rough, and a plain convolution rounds less.
_LEAST_CYCLES = 500_000  # Of a convolution that repays compiling three more kernels.
_CHUNK_BYTES, _CHUNK_FILTER_BYTES = 320 * 1024, 640 * 1024
_LEAST_CHUNKS = 8
# In a chunk. Each chunk reads all the transformed filters, or in their gradient writes as much.
_LEAST_SQUARES, _LEAST_SUMMED_SQUARES = 12, 64
_ROW, _COLUMN, _GROUP, _CHANNEL, _PANEL, _FILTER, _SQUARE = range(7)  # Labels.


class _Algorithm(NamedTuple):
    side: int  # Of a square of the image.
    taps: int  # Along a side of the filter.

    @property
    def results(self) -> int:
        return self.side - self.taps + 1


class _Matrices(NamedTuple):
    """Along one axis, the results are `results @ ((filters @ w) * (images @ x))`."""

    images: Matrix
    filters: Matrix
    results: Matrix


@functools.cache
def _matrices(algorithm: _Algorithm) -> _Matrices:
    points = _POINTS[algorithm.side]
    others = [[q for q in points if q != point] for point in points]

    def evaluating(terms: int) -> list[list[float]]:
        return [[point**power for power in range(terms)] for point in points] + [[0.0] * (terms - 1) + [1.0]]

    images = [[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]]
    scales = [math.prod(point - q for q in roots) for point, roots in zip(points, others, strict=True)] + [1]
    filters = np.divide(evaluating(algorithm.taps), np.c_[scales])
    results = np.transpose(evaluating(algorithm.results))
    return _Matrices(*(tuple(map(tuple, np.array(m, float).tolist())) for m in (images, filters, results)))


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _choice(filters: Shape, results: Shape, groups: int, is_steady: bool, target: Target) -> _Algorithm | None:
    (taps, _, channels, outputs), lanes = filters, target.lanes(FLOAT32)
    # Thin products, and channels that end in the middle of a vector, run too far below the estimate.
    if any(count < lanes or count % ceil_div(lanes, 2) for count in (channels, outputs // groups)):
        return None
    batch = 1 if is_open(results[0]) else results[0]
    products = channels * groups * ceil_div(outputs // groups, lanes)
    moved = lanes * (ceil_div(channels * groups, lanes) + ceil_div(outputs, lanes))
    weights = channels * outputs * (_WEIGHT_CYCLES if is_steady else _TRANSFORM_CYCLES)

    def cycles(algorithm: _Algorithm) -> float:
        squares = batch * math.prod(ceil_div(size, algorithm.results) for size in results[1:3])
        return algorithm.side**2 * (squares * (products + _TRANSFORM_CYCLES * moved) + weights)

    plain = taps**2 * (batch * results[1] * results[2] * products + channels * outputs * _WEIGHT_CYCLES)
    plain *= _BFLOAT16_SHARE if target.precision == "bfloat16" else 1
    best = min((_Algorithm(side, taps) for side in _POINTS if side > taps), key=cycles)
    return best if plain > max(_LEAST_GAIN * cycles(best), _LEAST_CYCLES) else None


def with_winograd(instr: Instr, inputs: list[Tensor], steady: Collection[Tensor], target: Target) -> Sequence[Tensor]:
    if not instr.prim.is_convolution or instr.output.dtype != FLOAT32 or instr.output.rank != 4:
        return copy_instr(instr, inputs)
    (a, b), shape, sliding = inputs, instr.output.shape, instr.attrs["sliding"]
    filters = shape if instr.prim == "conv_filter_grad" else b.shape
    is_plain = {*sliding.strides, *sliding.dilations} == {1} and behind_views(b).prim != "decode"
    sizes = [size for x in (a, b, instr.output) for size in x.shape[1:]]
    if not is_plain or any(map(is_open, (*sizes, *filters))) or 0 in sizes or filters[:2] not in ((3, 3), (5, 5)):
        return copy_instr(instr, inputs)
    weight, padding = behind_views(instr.inputs[1]), sliding.padding
    is_steady = weight in steady or weight.prim == "constant"
    if instr.prim == "conv_filter_grad":
        if algorithm := _choice(filters, b.shape, sliding.groups, False, target):
            return [_filter_gradient(a, b, shape, sliding, algorithm, target)]
        return copy_instr(instr, inputs)
    if instr.prim == "conv_input_grad":  # It is a convolution too, with the filters turned round.
        b, padding = (
            _turned_round(b, sliding.groups),
            tuple((filters[0] - 1 - i, filters[0] - 1 - j) for i, j in padding),
        )
    algorithm = _choice(b.shape, shape, sliding.groups, is_steady, target) if min(map(min, padding)) >= 0 else None
    return (
        [_convolved(a, b, shape, padding, sliding.groups, algorithm, target)]
        if algorithm
        else copy_instr(instr, inputs)
    )


def _turned_round(filters: Tensor, groups: int) -> Tensor:
    taps, _, channels, outputs = filters.shape
    grouped = p.reshape(p.flip(p.flip(filters, 0), 1), (taps, taps, channels, groups, outputs // groups))
    return p.reshape(p.transpose(grouped, (0, 1, 4, 3, 2)), (taps, taps, outputs // groups, groups * channels))


def _padded(x: Tensor, padding: Padding, counts: Sequence[int], step: int, side: int) -> Tensor:
    """To just so many squares, which begin every `step` places."""
    sizes = zip(padding, counts, x.shape[1:3], strict=True)
    borders = [(before, (count - 1) * step + side - before - size) for (before, _), count, size in sizes]
    return p.pad(x, [(0, 0), *borders, (0, 0)], 0)


def _squares(x: Tensor, step: int, matrix: Matrix, groups: int) -> Tensor:
    """Transforms the squares of padded images. Gives [side, side, squares, groups, channels]."""
    side = len(matrix[0])
    counts = [(size - side) // step + 1 for size in x.shape[1:3]]
    windows = spatial_windows(x, (side, side), counts, Sliding((step, step), (1, 1), ((0, 0), (0, 0))))
    squares = transformed(p.transpose(windows, (2, 4, 0, 1, 3, 5)), matrix, (0, 1))
    return p.reshape(squares, (*squares.shape[:2], x.shape[0] * math.prod(counts), groups, x.shape[3] // groups))


def _chunk(batch: int, counts: Sequence[int], filters: Shape, channels: int, side: int, least: int) -> Chunk | None:
    """None unless its squares, and the transformed filters that each chunk reads or writes, fit in a core's cache.
    It does not depend on the processor, since it decides how a filter's gradient is summed."""
    squares = max(least, _CHUNK_BYTES // (4 * side**2 * (channels + filters[3])))
    chunk = largest_chunk(batch, counts[0], squares // counts[1])
    fits = 4 * side**2 * filters[2] * filters[3] <= _CHUNK_FILTER_BYTES
    is_even = chunk.examples * chunk.rows * counts[1] >= least
    return chunk if fits and is_even and chunk.count(batch, counts[0]) >= _LEAST_CHUNKS else None


def _convolved(
    x: Tensor, filters: Tensor, shape: Shape, padding: Padding, groups: int, algorithm: _Algorithm, target: Target
) -> Tensor:
    matrices, (side, taps), step, lanes = _matrices(algorithm), algorithm, algorithm.results, target.lanes(FLOAT32)
    batch, height, width, outputs = shape
    counts = [ceil_div(height, step), ceil_div(width, step)]
    # In panels as wide as a register tile, so that the product need not pack them.
    panel = 2 * lanes if outputs // groups % (2 * lanes) == 0 else outputs // groups
    panels = p.reshape(filters, (taps, taps, filters.shape[2], groups, outputs // groups // panel, panel))

    def convolve(images: Tensor, weights: Tensor) -> Tensor:
        products = p.dot(
            _squares(images, step, matrices.images, groups),
            weights,
            (_ROW, _COLUMN, _SQUARE, _GROUP, _CHANNEL),
            (_ROW, _COLUMN, _GROUP, _PANEL, _CHANNEL, _FILTER),
            (_ROW, _COLUMN, _SQUARE, _GROUP, _PANEL, _FILTER),
        )
        grid = (images.shape[0], (images.shape[1] - side) // step + 1, counts[1])
        squares = p.transpose(p.reshape(products, (side, side, *grid, outputs)), (2, 3, 0, 4, 1, 5))
        return transformed(squares, matrices.results, (2, 4))

    images = _padded(x, padding, counts, step, side)
    weights = transformed(p.transpose(panels, (0, 1, 3, 4, 2, 5)), matrices.filters, (0, 1))
    chunk = _chunk(batch, counts, filters.shape, x.shape[3], side, _LEAST_SQUARES) if target.runs_in_process else None
    if chunk and chunk.count(batch, counts[0]) >= target.units:
        whole = map_chunks(convolve, [chunk.of(images, step, side)], [weights])
    else:
        whole = convolve(images, weights)
    whole = p.reshape(whole, (batch, counts[0] * step, counts[1] * step, outputs))
    return p.slice_axis(p.slice_axis(whole, 1, 0, height), 2, 0, width)


def _filter_gradient(
    x: Tensor, slopes: Tensor, shape: Shape, sliding: Sliding, algorithm: _Algorithm, target: Target
) -> Tensor:
    matrices, side, step = _matrices(algorithm), algorithm.side, algorithm.results
    counts = [ceil_div(size, step) for size in slopes.shape[1:3]]

    def multiply(images: Tensor, slopes: Tensor) -> Tensor:
        return p.dot(
            _squares(images, step, matrices.images, sliding.groups),
            _squares(slopes, step, _transposed(matrices.results), sliding.groups),
            (_ROW, _COLUMN, _SQUARE, _GROUP, _CHANNEL),
            (_ROW, _COLUMN, _SQUARE, _GROUP, _FILTER),
            (_ROW, _COLUMN, _CHANNEL, _GROUP, _FILTER),
        )

    images = _padded(x, sliding.padding, counts, step, side)
    slopes = _padded(slopes, ((0, 0), (0, 0)), counts, step, step)
    if target.runs_in_process and (chunk := _chunk(x.shape[0], counts, shape, x.shape[3], side, _LEAST_SUMMED_SQUARES)):
        products = p.total(map_chunks(multiply, [chunk.of(images, step, side), chunk.of(slopes, step, step)]), [0, 1])
    else:
        products = multiply(images, slopes)
    return p.reshape(transformed(products, _transposed(matrices.filters), (0, 1)), shape)
