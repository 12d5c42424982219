"""Resampling. Which elements each result reads, and how much of each, is worked out while the step is built
if the sizes are fixed, and otherwise in the step."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tfl.engine.ops.arguments import Coordinates, Ints, Raw, ResizeMethod, Rounding, Sizes, to_static
from tfl.engine.ops.indexing import take_along
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import only_shape_matters
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, INT32, NUMBERS, DType
from tfl.engine.program.elementwise import (
    absolute,
    cast,
    elementwise,
    equal,
    exp,
    maximum,
    minimum,
    not_equal,
    select,
    settle,
    typed,
)
from tfl.engine.program.errors import normalize_axis, require
from tfl.engine.program.ir import Known, Operand, Tensor, constant
from tfl.engine.program.open_sizes import is_open, same, surely_at_most
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_float

FAMILY = "Networks"
_MOST_UNROLLED = 4
_LONGEST_AXIS = 2**24  # float32 counts no further.


def _floor(x: Tensor) -> Tensor:
    return elementwise("floor", x)


def _cubic(d: Tensor, a: float) -> Tensor:
    return select(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _mitchell(d: Tensor, _: float) -> Tensor:
    return select(d < 1, (7 / 6 * d - 2) * d * d + 8 / 9, ((2 - 7 / 18 * d) * d - 10 / 3) * d + 16 / 9)


def _sinc(d: Tensor) -> Tensor:
    return select(equal(d, 0), 1, elementwise("sin", math.pi * d) / (math.pi * d))


# Each filter's width, and its weight at a distance from its middle.
_FILTERS: dict[str, tuple[int, Callable[[Tensor, float], Tensor]]] = {
    "bilinear": (2, lambda d, _: 1 - d),
    "bicubic": (4, _cubic),
    "mitchellcubic": (4, _mitchell),
    "lanczos3": (6, lambda d, _: _sinc(d) * _sinc(d / 3)),
    "lanczos5": (10, lambda d, _: _sinc(d) * _sinc(d / 5)),
    "gaussian": (3, lambda d, _: exp(-2 * d * d)),
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "half_up": lambda x: _floor(x + 0.5),
    "half_down": lambda x: elementwise("ceil", x - 0.5),
    "floor": _floor,
    "ceil": lambda x: elementwise("ceil", x),
}


def _wide(number: Operand) -> Tensor:
    return cast(number, FLOAT64) if isinstance(number, Tensor) else constant(number, FLOAT64)


def _table(x: Tensor) -> Tensor:
    return x if (value := constant_value(x)) is None else constant(value)


class _Axis(NamedTuple):
    length: int
    size: int
    scale: Operand | None
    region: list[float] | None

    @property
    def zoom(self) -> Tensor:
        return _wide(self.size) / _wide(self.length) if self.scale is None else _wide(self.scale)

    def sources(self, coordinates: str, real: DType) -> Tensor:
        """Where each result lies in the input. Ties fall as in other runtimes only if `real` is float32."""
        i, length, size = cast(p.iota(self.size), real), _wide(self.length), _wide(self.size)

        def shrunk(x: Tensor) -> Tensor:
            if self.scale is not None:
                return x / cast(self.zoom, real)
            return maximum(x * cast(length / size, real), 0)  # Or a compiler might round it with the sum that follows.

        if self.region or coordinates == "align_corners":
            first, last = (bound * (length - 1) for bound in self.region or (0, 1))
            if self.size < 2:
                return i + (cast((first + last) / 2, real) if self.region else 0)
            return cast(first, real) + i * cast(last - first, real) / cast(size - 1, real)
        if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and self.size < 2):
            return shrunk(i)
        centres = shrunk(i + 0.5)
        if coordinates == "half_pixel_symmetric":
            centres = centres + cast(length / 2 * (1 - size / (length * self.zoom)), real)
        return centres if coordinates == "tf_half_pixel_for_nn" else centres - 0.5

    def is_unchanged(self, centres: Tensor, coordinates: str) -> bool:
        if (known := constant_value(centres)) is not None and not is_open(self.length):
            return np.array_equal(known, np.arange(self.length))
        is_whole = self.region in (None, [0, 1]) and coordinates != "tf_half_pixel_for_nn"
        return is_whole and same(self.size, self.length) and self.scale in (None, 1)

    def _shrinks(self) -> bool:
        return self.size < self.length if self.scale is None else bool(to_static(self.scale, "scales") < 1)

    def _taps(self, width: int) -> int:
        """How many elements a filter of this width covers once it is stretched by the shrinking."""
        if self.scale is None:
            return ceil_div(width * self.length, self.size)
        return math.ceil(width / float(to_static(self.scale, "scales")))

    def filtered(self, centres: Tensor, method: str, antialias: bool, cubic: float) -> tuple[Tensor, Tensor]:
        """The positions that each result reads, and their weights."""
        width, weigh = _FILTERS.get(method, (1, None))
        stretches = not weigh or (antialias and self._shrinks())
        stretch = 1 / self.zoom if stretches else _wide(1)
        reach = width * stretch / 2 if weigh else (stretch + 1) / 2
        taps = (self._taps(width) if stretches else width) + (not weigh)
        centres = p.reshape(centres, (self.size, 1))
        positions = _floor(centres - reach) + 1 + cast(p.iota(taps), FLOAT64)
        distances = absolute(positions - centres)
        weights = weigh(distances / stretch, cubic) if weigh else minimum(reach - distances, minimum(stretch, 1))
        return positions, select(distances < reach, weights, 0)

    def inside(self, positions: Tensor) -> Tensor:
        return minimum(maximum(positions, 0), self.length - 1)


def _spread(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return _table(p.reshape(values, (*values.shape, *[1] * (x.rank - axis - 1))))


def _picked(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return take_along(x, _table(cast(positions, INT32)), axis)


@p.in_float32
def _blend(x: Tensor, axis: int, positions: Tensor, weights: Tensor) -> Tensor:
    weights, (size, taps) = cast(weights, x.dtype), weights.shape
    if not surely_at_most(taps, _MOST_UNROLLED):
        return p.total(_picked(x, positions, axis) * _spread(weights, x, axis), [axis + 1])

    def term(tap: int) -> Tensor:
        at, share = (p.reshape(p.slice_axis(table, 1, tap, 1), (size,)) for table in (positions, weights))
        return _picked(x, at, axis) * _spread(share, x, axis)

    return functools.reduce(operator.add, map(term, range(taps)))


def _per_axis(value: Raw, name: str, shape: tuple[int, ...]) -> list[Raw]:
    if value is None:
        return [None] * shape[0]
    array = np.array(to_static(value, name), object)
    fits = array.shape == shape and all(type(item) in (int, float) and math.isfinite(item) for item in array.flat)
    require(fits, f"needs {'a [start, end] pair' if shape[1:] else 'a number'} in {name} for each axis")
    return list(array.tolist())


def _scales(value: Raw, count: int) -> list[Operand | None]:
    """One that open sizes decide stays a tensor."""
    if value is None:
        return [None] * count
    if not isinstance(value, list) or len(value) != count:
        return _per_axis(value, "scales", (count,))
    return [
        item
        if isinstance(item, Tensor) and item.known == Known.ALWAYS and item.rank == 0 and constant_value(item) is None
        else _per_axis([item], "scales", (1,))[0]
        for item in value
    ]


@op
def resize(
    images: Tensor,
    size: Sizes,
    method: ResizeMethod = "bilinear",
    preserve_aspect_ratio: bool = False,
    antialias: bool = False,
    *,
    axes: Ints | None = None,
    coordinates: Coordinates = "half_pixel",
    rounding: Rounding = "half_up",
    cubic: float = -0.5,
    exclude_outside: bool = True,
    scales: Raw = None,
    region: Raw = None,
    extrapolation_value: float = 0.0,
) -> Tensor:
    """Resamples the two axes before the last, or `axes`, to `size`. `method` is `bilinear`, `nearest`, `bicubic`,
    `area`, `lanczos3`, `lanczos5`, `gaussian` or `mitchellcubic`; all but `nearest` turn integers into `float32`.
    The keywords give other tools' conventions: docs/importing.md lists them."""
    x = settle(images if method == "nearest" else typed(images, NUMBERS))
    x = x if method == "nearest" or is_float(x.dtype) else cast(x, FLOAT32)
    axes = [normalize_axis(axis, images) for axis in ((-3, -2) if axes is None else axes)]
    require(len(size) == len(axes) == len(set(axes)), f"needs a size for each of {len(axes)} different axes", images)
    lengths = [x.shape[axis] for axis in axes]
    if preserve_aspect_ratio and 0 not in lengths:
        zoom = min(count / length for count, length in zip(size, lengths, strict=True))
        size = [round(length * zoom) for length in lengths]
    if only_shape_matters(*size, *lengths) or 0 in size:
        for axis, count in zip(axes, size, strict=True):
            x = take_along(x, p.full((count,), 0, INT32), axis)
        return x
    require(0 not in lengths and all(count <= _LONGEST_AXIS for count in size), "cannot reach this size", images)
    zooms, regions = _scales(scales, len(axes)), _per_axis(region, "region", (len(axes), 2))
    fits = all(1 / _LONGEST_AXIS <= zoom <= _LONGEST_AXIS for zoom in zooms if isinstance(zoom, int | float))
    require(fits, f"needs scales above 0, that shrink or grow within the limit of {_LONGEST_AXIS:,} times")
    outside = []
    for axis, along in zip(axes, map(_Axis, lengths, size, zooms, regions), strict=True):
        centres = along.sources(coordinates, FLOAT32 if method == "nearest" else FLOAT64)
        if method in ("gaussian", "mitchellcubic") or not along.is_unchanged(centres, coordinates):
            if method == "nearest":
                x = _picked(x, along.inside(_ROUNDINGS[rounding](centres)), axis)
            else:
                positions, weights = along.filtered(centres, method, antialias, cubic)
                inside = along.inside(positions)
                if exclude_outside:
                    kept = select(equal(positions, inside), weights, 0)
                    weights = select(p.reduce(not_equal(kept, 0), "maximum", [1], keepdims=True), kept, weights)
                x = _blend(x, axis, inside, weights / p.total(weights, [1], keepdims=True))
        outside += [_spread(not_equal(along.inside(centres), centres), x, axis)] if along.region else []
    for beyond in outside:
        x = select(beyond, extrapolation_value, x)
    return x
