"""Resizing images, and sampling them at given points."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import (
    Unsupported,
    Value,
    as_type,
    call,
    moved_axis,
    per_channel,
    spelled,
)

_METHODS = {
    "nearest": "nearest",
    "linear": "bilinear",
    "bilinear": "bilinear",
    "cubic": "bicubic",
    "bicubic": "bicubic",
}
_ROUNDINGS = {"round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil"}
_COORDINATES = {
    **{word: word for word in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn")},
    **{word: word for word in ("align_corners", "asymmetric")},
    "tf_crop_and_resize": None,
}


def _scaled(length: int | str, scale: float | str) -> int | str:
    if isinstance(scale, float) and scale.is_integer():  # This keeps a named dimension's size known.
        return length * int(scale) if isinstance(length, int) else f"{length} * {int(scale)}"
    return f"cast(cast({length}, float32) * {scale}, int64)"


@rule("Resize", sizing=[1, 2, 3])
def _resize(
    n: Node, x: Value, roi: Value | None = None, scales: Value | None = None, sizes: Value | None = None, *,
    mode: str, axes: Any = None, coordinate_transformation_mode: str = "asymmetric", nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0, antialias: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> str:  # fmt: skip
    method = chosen("the mode", mode, _METHODS)
    if method != "nearest" and not x.is_float:
        raise Unsupported(f"of integers in the mode {mode}")
    if n.version < 11 and roi:  # Its second input is the scales, and it rounds up where it shrinks.
        scales, nearest_mode = roi, "ceil" if roi.constant and max(roi.constant) <= 1 else "floor"
    coordinates = chosen("the transformation", coordinate_transformation_mode, _COORDINATES)
    if sizes and sizes.length:
        axes = axes or range(sizes.length)
        counts, zooms = _fitted(n, [x.size(axis) for axis in axes], sizes.numbers, keep_aspect_ratio_policy)
    else:
        if not scales:
            raise ValueError("it needs scales or sizes")
        axes, zooms = axes or range(scales.length), scales.numbers
        if coordinates:
            axes, zooms = [a for a, zoom in zip(axes, zooms, strict=True) if zoom != 1], [z for z in zooms if z != 1]
        counts = [_scaled(x.size(axis), zoom) for axis, zoom in zip(axes, zooms, strict=True)]
    crops = coordinates is None and roi is not None and roi.length > 0
    options = {"coordinates": coordinates or "align_corners", "axes": axes, "scales": zooms}
    options |= (
        {"region": f"transpose(reshape({roi}, [2, -1]))", "extrapolation_value": extrapolation_value} if crops else {}
    )
    if sizes and sizes.length and keep_aspect_ratio_policy == "stretch" and method != "nearest":
        del options["scales"]  # They only decide how ties fall.
    if method == "nearest":
        return call("resize", x, counts, method, rounding=chosen("nearest_mode", nearest_mode, _ROUNDINGS), **options)
    options |= {"cubic": cubic_coeff_a} if method == "bicubic" else {}
    return call(
        "resize",
        x,
        counts,
        method,
        antialias=bool(antialias),
        exclude_outside=spelled(bool(exclude_outside)),
        **options,
    )


def _fitted(n: Node, lengths: list[int | str], sizes: list[Any], policy: str) -> tuple[list[Any], list[Any]]:
    """The sizes and the scales."""
    zooms = [f"cast({size}, float64) / {length}" for size, length in zip(sizes, lengths, strict=True)]
    pick = chosen("the policy", policy, {"stretch": None, "not_larger": "reduce_min", "not_smaller": "reduce_max"})
    if pick is None:
        return sizes, zooms
    zoom = n.let("scale", call(pick, zooms))
    return [f"cast({zoom} * {length} + 0.5, int64)" for length in lengths], [zoom] * len(lengths)


@rule("Upsample", sizing=[1])
def _upsample(n: Node, x: Value, given: Value | None = None, *, mode: str, scales: Any = None) -> str:
    return _resize(n, x, given or n.writer.literal(n.name, np.array(scales, np.float32)), mode=mode)


@rule("AffineGrid", sizing=[1])
def _affine_grid(n: Node, theta: Value, size: Value, *, align_corners: int) -> str:
    lengths, wide = size.numbers[2:], "float64" if theta.dtype == "float64" else "float32"
    points = []
    for axis, length in enumerate(lengths):
        doubled, count = f"2 * cast(range({length}), {wide})", f"cast({length}, {wide})"
        line = f"{doubled} / maximum({count} - 1, 1) - 1" if align_corners else f"({doubled} + 1) / {count} - 1"
        points.append(call("broadcast_to", per_channel(line, len(lengths) - 1 - axis), lengths))
    homogeneous = call("stack", [*reversed(points), call("ones", lengths, wide)], -1)
    return call("cast", call("einsum", "'nij,...j->n...i'", as_type(theta, wide), homogeneous), theta.dtype)


def _reflected(text: str, low: float, high: str) -> str:
    span = f"({high} - {low})"
    return f"where({span} == 0, {low}, {high} - abs(({text} - {low}) % (2 * {span}) - {span}))"


def _cubic_weights(t: str) -> list[str]:
    near, far = "((1.25 * {0} - 2.25) * {0} * {0} + 1)", "(((3.75 - 0.75 * {0}) * {0} - 6) * {0} + 3)"
    return [far.format(f"({t} + 1)"), near.format(t), near.format(f"(1 - {t})"), far.format(f"(2 - {t})")]


def _taps(n: Node, point: str, length: str, method: str, padding: str, align_corners: int) -> list[tuple[str, str]]:
    """The positions along one axis that a point reads, each with its weight."""
    low, high = (0, f"({length} - 1)") if align_corners else (-0.5, f"({length} - 0.5)")
    at = f"({low} + ({point} + 1) / 2 * ({high} - {low}))"
    if method != "bicubic" and padding != "zeros":
        at = f"clip_by_value({_reflected(at, low, high) if padding == 'reflection' else at}, 0, {length} - 1)"
    at = n.let("at", at)
    first = n.let("first", f"{'round' if method == 'nearest' else 'floor'}({at})")
    t = n.let("fraction", f"{at} - {first}")
    weights = {"nearest": [f"ones_like({t})"], "bilinear": [f"(1 - {t})", t], "bicubic": _cubic_weights(t)}[method]
    taps = []
    for offset, weight in enumerate(weights, -(method == "bicubic")):
        place = f"({first} + {offset})"
        place = _reflected(place, low, high) if padding == "reflection" else place
        inside = n.let("inside", f"clip_by_value({place}, 0, {length} - 1)")
        weight = f"where({inside} == {place}, {weight}, 0)" if padding == "zeros" else weight
        taps.append((n.let("index", f"cast({inside}, int32)"), n.let("weight", weight)))
    return taps


@rule("GridSample")
def _grid_sample(n: Node, x: Value, grid: Value, *, mode: str, padding_mode: str, align_corners: int) -> str:
    method = chosen("the mode", mode, _METHODS)
    padding = chosen("padding_mode", padding_mode, {word: word for word in ("zeros", "border", "reflection")})
    if not x.is_float or x.rank > 5:
        raise Unsupported("in more than 3 dimensions" if x.is_float else "of integers")
    wide = "float64" if x.dtype == "float64" else "float32"
    images, points = n.let("images", moved_axis(as_type(x, wide), x.rank, 1, -1)), as_type(grid, wide)
    taps = [
        _taps(n, f"{points}[..., {1 - axis}]", str(x.size(axis)), method, padding, align_corners)
        for axis in range(2, x.rank)
    ]
    terms = []
    for corner in itertools.product(*taps):
        indices, weights = zip(*corner, strict=True)
        terms.append(f"gather_nd({images}, {call('stack', indices, -1)}, 1) * ({' * '.join(weights)})[..., None]")
    return call("cast", moved_axis(call("add_n", terms), x.rank, -1, 1), x.dtype)
