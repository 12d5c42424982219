"""Ops that read an image between its pixels, or put patches back into one: RoiAlign, DeformConv and Col2Im."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from tfl.graphio.importers.onnx.rules import Node, chosen, rule
from tfl.graphio.importers.onnx.values import Unsupported, Value, as_type, call, per_channel

Tap = tuple[str, str]  # The pixels that some points read along one axis, and their weights.


def _bin_taps(
    n: Node, start: str, extent: str, bins: int, ratio: int, length: int | str, dtype: str
) -> tuple[list[Tap], str]:
    """The two taps of each [region, bin, sample], and each region's number of samples.

    Without a fixed `ratio`, a larger region has more samples. All get the most, and the spare ones weigh nothing.
    """
    size = n.let("bin", f"({extent} / {bins})[:, None, None]")
    count = n.let("samples", f"zeros_like({size}) + {ratio}" if ratio > 0 else f"ceil({size})")
    most = ratio if ratio > 0 else f"maximum(reduce_max(cast({count}, int64)), 1)"
    sample = n.let("sample", f"cast(range({most}), {dtype})")
    first = f"{start}[:, None, None] + cast(range({bins}), {dtype})[:, None] * {size}"
    at = n.let("at", f"{first} + (minimum({sample}, {count} - 1) + 0.5) * {size} / maximum({count}, 1)")
    counts = f"cast(({at} >= -1) & ({at} <= cast({length}, {dtype})) & ({count} > 0), {dtype})"
    inside = n.let("inside", f"clip_by_value({at}, 0, cast({length} - 1, {dtype}))")
    low, share = n.let("low", f"cast({inside}, int64)"), n.let("share", f"{inside} - floor({inside})")
    counts = n.let("counts", counts)
    taps = [(low, f"(1 - {share}) * {counts}"), (f"minimum({low} + 1, {length} - 1)", f"{share} * {counts}")]
    mean = f"cast({sample} < {count}, {dtype}) / maximum({count}, 1)"
    return [(n.let("index", index), n.let("weight", weight)) for index, weight in taps], n.let("mean", mean)


@rule("RoiAlign")
def _roi_align(
    n: Node, x: Value, regions: Value, images: Value, *, mode: str, output_height: int, output_width: int,
    sampling_ratio: int, spatial_scale: float, coordinate_transformation_mode: str = "output_half_pixel",
) -> str:  # fmt: skip
    shift = chosen("the transformation", coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0})
    takes_largest = chosen("the mode", mode, {"avg": False, "max": True})
    wide = "float64" if x.dtype == "float64" else "float32"
    corners, axes = n.let("corners", f"{as_type(regions, wide)} * {spatial_scale} - {shift}"), []
    for axis, side, bins in ((2, 1, output_height), (3, 0, output_width)):
        extent = f"({corners}[:, {side + 2}] - {corners}[:, {side}])"
        extent = extent if shift else f"maximum({extent}, 1)"
        axes.append(_bin_taps(n, f"{corners}[:, {side}]", extent, bins, sampling_ratio, x.size(axis), wide))
    (rows, row_mean), (columns, column_mean) = axes
    pixels = n.let("pixels", f"reshape(transpose({as_type(x, wide)}, [0, 2, 3, 1]), [-1, {x.size(1)}])")
    # Each term is [region, row, its sample, column, its sample, channel].
    down, across, terms = "[..., None, None]", "[:, None, None]", []
    for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
        place = f"({per_channel(images, 2)} * {x.size(2)} + {row}){down} * {x.size(3)} + {column}{across}"
        terms.append(f"gather({pixels}, {place}) * ({row_weight}{down} * {column_weight}{across})[..., None]")
    if takes_largest:  # ONNX takes the largest of the weighted corners, and does not interpolate.
        pooled = "reduce_max(maximum(maximum({}, {}), maximum({}, {})), [2, 4])".format(*terms)
    else:
        pooled = f"reduce_sum({call('add_n', terms)} * ({row_mean}{down} * {column_mean}{across})[..., None], [2, 4])"
    return call("cast", call("transpose", pooled, [0, 3, 1, 2]), x.dtype)


def _window_places(size: Any, count: Any, stride: int, dilation: int, before: int) -> str:
    """Along one axis, the pixel under each [tap of a filter, position of it]."""
    return f"(range({size}, dtype=int64)[:, None] * {dilation} + range({count}, dtype=int64) * {stride} - {before})"


def _spread(places: str, axis: int, rank: int) -> str:
    """One axis's [tap, position] among those of all: [*taps, *positions]."""
    keys = [":" if i == axis else "None" for i in range(rank)]
    return f"{places}[{', '.join(keys * 2)}]"


def _flat_place(coordinates: Sequence[str], lengths: Sequence[Any]) -> tuple[str, str]:
    """The place in the flattened image, and whether that is inside it."""
    place, tests = "0", []
    for at, length in zip(coordinates, lengths, strict=True):
        place = f"({place} * {length} + {at})"
        tests.append(f"({at} >= 0) & ({at} < {length})")
    return place, " & ".join(tests)


@rule("DeformConv")
def _deform_conv(
    n: Node, x: Value, filters: Value, offsets: Value, bias: Value | None = None, mask: Value | None = None, *,
    group: int, offset_group: int, dilations: Any = None, kernel_shape: Any = None, pads: Any = None,
    strides: Any = None,
) -> str:  # fmt: skip
    rank, batch = x.rank - 2, x.size(0)
    sizes, counts, lengths = ([y.size(axis) for axis in range(2, x.rank)] for y in (filters, offsets, x))
    if not all(isinstance(size, int) for size in sizes):
        raise Unsupported("with filters of unknown size")
    moves = zip(strides or [1] * rank, dilations or [1] * rank, pads or [0] * rank, strict=False)
    shifts = n.let("shifts", call("reshape", offsets, [batch, offset_group, math.prod(map(int, sizes)), rank, -1]))
    grid, taps = [batch, offset_group, *sizes, *counts], []
    for axis, move in enumerate(moves):
        usual = _spread(_window_places(sizes[axis], counts[axis], *move), axis, rank)
        at = n.let("at", f"cast({usual}, {x.dtype}) + {call('reshape', f'{shifts}[:, :, :, {axis}]', grid)}")
        low, share = n.let("low", f"cast(floor({at}), int64)"), n.let("share", f"{at} - floor({at})")
        taps.append([(low, f"(1 - {share})"), (f"({low} + 1)", share)])
    planes = call("reshape", x, [batch, offset_group, f"{x.size(1)} // {offset_group}", -1])
    pixels, terms = n.let("pixels", call("transpose", planes, [0, 1, 3, 2])), []
    for corner in itertools.product(*taps):
        coordinates, weights = zip(*corner, strict=True)
        place, inside = _flat_place(coordinates, lengths)
        inside = n.let("inside", inside)
        weight = " * ".join([*weights, *([call("reshape", mask, grid)] if mask else [])])
        read = f"gather({pixels}, where({inside}, {place}, 0), axis=2, batch_dims=2)"
        terms.append(f"{read} * where({inside}, {weight}, 0)[..., None]")
    patches = call("transpose", call("add_n", terms), [0, 1, 2 * rank + 2, *range(2, 2 * rank + 2)])
    patches = call("reshape", patches, [batch, group, -1, " * ".join(map(str, counts))])
    product = f"{call('reshape', filters, [group, f'{filters.size(0)} // {group}', -1])} @ {patches}"
    return call("reshape", product, [batch, -1, *counts]) + (f" + {per_channel(bias, rank)}" if bias else "")


@rule("Col2Im", sizing=[1, 2])
def _col2im(
    n: Node, x: Value, image: Value, block: Value, *, dilations: Any = None, pads: Any = None, strides: Any = None
) -> str:
    lengths, sizes, rank = image.numbers, block.numbers, image.length
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    coordinates = []
    for axis, (length, size, stride, gap) in enumerate(zip(lengths, sizes, strides, dilations, strict=True)):
        count = f"({length} + {pads[axis] + pads[axis + rank]} - {gap} * ({size} - 1) - 1) // {stride} + 1"
        coordinates.append(n.let("at", _spread(_window_places(size, count, stride, gap, pads[axis]), axis, rank)))
    place, inside = _flat_place(coordinates, lengths)
    places = n.let("places", f"reshape(where({inside}, {place}, -1), [-1])")
    columns = f"transpose(reshape({x}, [-1, size({places})]))"
    sums = call("unsorted_segment_sum", columns, places, " * ".join(map(str, lengths)))
    return call("reshape", f"transpose({sums})", [x.size(0), -1, *lengths])
