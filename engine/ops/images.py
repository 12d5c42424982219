"""Resampling. Which elements each result reads, and how much of each, is worked out while the step is built."""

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
from tfl.engine.program.dtypes import FLOAT32, INT32, NUMBERS, Array
from tfl.engine.program.elementwise import cast, select, settle, typed
from tfl.engine.program.errors import normalize_axis, require
from tfl.engine.program.ir import Tensor, constant

FAMILY = "Networks"
_MOST_UNROLLED = 4
_LONGEST_AXIS = 2**24  # float32 counts no further.


def _cubic(d: Array, a: float) -> Array:
    return np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


def _mitchell(d: Array, _: float) -> Array:
    return np.where(d < 1, (7 / 6 * d - 2) * d * d + 8 / 9, ((2 - 7 / 18 * d) * d - 10 / 3) * d + 16 / 9)


# Each filter's radius, and its weight at a distance within that.
_FILTERS: dict[str, tuple[float, Callable[[Array, float], Array]]] = {
    "bilinear": (1, lambda d, _: 1 - d),
    "bicubic": (2, _cubic),
    "mitchellcubic": (2, _mitchell),
    "lanczos3": (3, lambda d, _: np.sinc(d) * np.sinc(d / 3)),
    "lanczos5": (5, lambda d, _: np.sinc(d) * np.sinc(d / 5)),
    "gaussian": (1.5, lambda d, _: np.exp(-2 * d * d)),
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "half_up": lambda x: np.floor(x + 0.5),
    "half_down": lambda x: np.ceil(x - 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    length: int
    size: int
    scale: float | None
    region: list[float] | None

    @property
    def zoom(self) -> float:
        return self.scale or self.size / self.length

    def sources(self, coordinates: str, real: type[np.floating]) -> Array:
        """Where each result lies in the input. Ties fall as in other runtimes only if `real` is float32."""
        i, wanted = np.arange(self.size, dtype=real), self.length * self.zoom

        def shrunk(x: Array) -> Array:
            return np.asarray(x / real(self.scale) if self.scale else x * real(self.length / self.size))

        if self.region or coordinates == "align_corners":
            first, last = (bound * (self.length - 1) for bound in self.region or (0, 1))
            if self.size == 1:
                return i + ((first + last) / 2 if self.region else 0)
            return np.asarray(first + i * real(last - first) / real(self.size - 1))
        if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and self.size == 1):
            return shrunk(i)
        offset = self.length / 2 * (1 - self.size / wanted) if coordinates == "half_pixel_symmetric" else 0
        return shrunk(i + 0.5) + offset - (coordinates != "tf_half_pixel_for_nn") * 0.5

    def filtered(self, centres: Array, method: str, antialias: bool, cubic: float) -> tuple[Array, Array]:
        """The positions that each result reads, and their weights."""
        stretch = 1 / self.zoom if method == "area" or (antialias and self.zoom < 1) else 1
        radius, weigh = _FILTERS.get(method, (0, None))
        reach = radius * stretch if weigh else (stretch + 1) / 2
        positions = np.floor(centres - reach)[:, None] + 1 + np.arange(math.ceil(2 * reach))
        distances = np.abs(positions - centres[:, None])
        weights = weigh(distances / stretch, cubic) if weigh else np.minimum(reach - distances, min(stretch, 1))
        return positions, np.where(distances < reach, weights, 0)


def _spread(values: Array, x: Tensor, axis: int) -> Tensor:
    return constant(values.reshape(*values.shape, *[1] * (x.rank - axis - 1)))


@p.in_float32
def _blend(x: Tensor, axis: int, positions: Array, weights: Array) -> Tensor:
    weights = weights.astype(x.dtype)
    if weights.shape[1] > _MOST_UNROLLED:
        return p.total(take_along(x, constant(positions, INT32), axis) * _spread(weights, x, axis), [axis + 1])
    taps = zip(positions.T, weights.T, strict=True)
    return functools.reduce(
        operator.add, (take_along(x, constant(at, INT32), axis) * _spread(share, x, axis) for at, share in taps)
    )


def _per_axis(value: Raw, name: str, shape: tuple[int, ...]) -> list[Raw]:
    if value is None:
        return [None] * shape[0]
    array = np.array(to_static(value, name), object)
    fits = array.shape == shape and all(type(item) in (int, float) and math.isfinite(item) for item in array.flat)
    require(fits, f"needs {'a [start, end] pair' if shape[1:] else 'a number'} in {name} for each axis")
    return list(array.tolist())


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
    x = x if method == "nearest" or x.dtype.kind == "f" else cast(x, FLOAT32)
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
    require(0 not in lengths and max(size, default=0) <= _LONGEST_AXIS, "cannot reach this size", images)
    zooms, regions = _per_axis(scales, "scales", (len(axes),)), _per_axis(region, "region", (len(axes), 2))
    fits = all(zoom is None or 1 / _LONGEST_AXIS <= zoom <= _LONGEST_AXIS for zoom in zooms)
    require(fits, f"needs scales above 0, that shrink or grow within the limit of {_LONGEST_AXIS:,} times")
    outside = []
    for axis, along in zip(axes, map(_Axis, lengths, size, zooms, regions), strict=True):
        centres = along.sources(coordinates, np.float32 if method == "nearest" else np.float64)
        if method in ("gaussian", "mitchellcubic") or not np.array_equal(centres, np.arange(along.length)):
            if method == "nearest":
                x = take_along(x, constant(np.clip(_ROUNDINGS[rounding](centres), 0, along.length - 1), INT32), axis)
            else:
                positions, weights = along.filtered(centres, method, antialias, cubic)
                inside = np.clip(positions, 0, along.length - 1)
                kept = weights * (positions == inside) if exclude_outside else weights
                weights = np.where(kept.any(1, keepdims=True), kept, weights)
                x = _blend(x, axis, inside, weights / weights.sum(1, keepdims=True))
        outside += [_spread((centres < 0) | (centres > along.length - 1), x, axis)] if along.region else []
    for beyond in outside:
        x = select(beyond, extrapolation_value, x)
    return x
