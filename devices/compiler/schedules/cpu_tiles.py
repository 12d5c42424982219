"""Chooses how a CPU runs a contraction: the tile held in registers, and the blocks held in caches."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tfl.devices.compiler.loops.expr import loads_in
from tfl.devices.compiler.loops.index import extent
from tfl.devices.compiler.schedules.contraction import Contraction, stride_of
from tfl.devices.compiler.schedules.reduction_loops import widest
from tfl.devices.compiler.target import Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import (
    is_open,
    surely_at_most,
    typical,
)

_L1_SHARE = 16 * 1024  # Bytes that a block may take of the first cache, which is 32 KiB or more everywhere.
_USUAL_BLOCK = 256 * 1024
_USUAL_OPEN_ROWS = 1024  # Several open sizes multiply to far more than a step usually has.
_NEAR = 128  # Rows at most this many bytes apart stream as well as packed ones.
_MOST_SHARED_BYTES = 4 * 2**20  # Of a packed copy that has to be made in every step.
# Below these, packing bfloat16 takes about as long as its products save.
_LEAST_PAIRED_LANES, _LEAST_PAIRED_TERMS, _LEAST_PAIRED_HEIGHT, _LEAST_PAIRED_ROWS = 4, 8, 4, 16


class Tiling(NamedTuple):
    lanes: int
    height: int  # The register tile: rows by vectors.
    width: int
    tiles: int  # A work-item's block: tiles down by panels across.
    panels: int
    depth: int  # About how much of the inner axes one pass covers.
    pack_a: bool  # As many tiles at a time as a vector has lanes.
    pack_b: bool
    share_b: bool  # It is packed by a kernel of its own, and not by each work-item.
    b_is_far: bool  # It is a weight that lies block after block, and that no cache holds by the time it is used again.
    row_parts: int  # An open number of rows is cut into a multiple of so many blocks, so that all cores have work.
    results_are_far: bool  # They are too many for the second cache.


def count_vectors(c: Contraction, lanes: int) -> int:
    return extent(c.columns[:-1]) * ceil_div(c.columns[-1].size, lanes)


def tilings(c: Contraction, target: Target, b_is_fixed: bool) -> list[Callable[[], Tiling]]:
    """Likeliest best first. Packing a `b` that is fixed costs nothing, since it is done once."""
    lanes = widest(c.columns[-1].size, target.lanes(c.dtype))
    tiles = [tile for tile in _register_tiles(c, lanes, target) if _can_read_a(c, lanes, tile[0])][:4]
    choices = [(tile, 1.0) for tile in tiles] + [(tiles[0], 0.5), (tiles[0], 2.0)]
    return [partial(_blocked, c, target, b_is_fixed, lanes, *tile, cache) for tile, cache in choices]


def gains_by_pairs(c: Contraction, target: Target, b_is_fixed: bool) -> bool:
    """Of a product in pairs. Both its operands must be packed, which takes vectors, and enough uses of each element."""
    lanes = widest(c.columns[-1].size, target.lanes(c.dtype))
    repays_b = b_is_fixed or c.m >= _LEAST_PAIRED_ROWS
    return lanes >= _LEAST_PAIRED_LANES and repays_b and _can_read_a(c, lanes, min(c.m, _LEAST_PAIRED_HEIGHT))


def has_terms_in_vectors(c: Contraction) -> bool:
    """Whether each row of `a` can be copied as whole vectors."""
    last = c.inner[-1]
    return stride_of(c.a, last) == 1 and not is_open(last.size) and last.size >= _LEAST_PAIRED_TERMS


def _can_read_a(c: Contraction, lanes: int, height: int) -> bool:
    return not c.is_paired or has_terms_in_vectors(c) or _has_rows_in_vectors(c, lanes, height)


def _register_tiles(c: Contraction, lanes: int, target: Target) -> list[tuple[int, int]]:
    """The tiles that fit in registers, fastest first by a count of cycles."""
    vectors, last_rows = typical(count_vectors(c, lanes)), typical(c.rows[-1].size) if c.rows else 1
    # The last panel of an open width is computed whole, so panels had better be narrow.
    widest_panel = 2 if is_open(extent(c.columns)) else 8
    b_in_l1 = c.k * c.n * c.dtype.itemsize <= _L1_SHARE

    def panel(height: int, width: int) -> float:
        # Two multiply-adds and about two loads start each cycle, and a multiply-add takes four.
        step = max(height * width / 2, (height + width) / 1.6, 4.4) + width * (0.02 if b_in_l1 else 0.25)
        # With 32 registers a tile can be so tall that its rows, each a stream from far caches, become the limit.
        step += 0.15 * height if target.registers > 16 and not b_in_l1 else 0
        return step * c.k + 2 * height * width if width else 0

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile
        dividing = 0 if last_rows % height == 0 or last_rows == c.m else 12 * height
        return ceil_div(c.m, height) * (
            vectors // width * panel(height, width) + panel(height, vectors % width) + dividing
        )

    fitting = [
        (height, width)
        for height in range(1, min(c.m, 12 if target.registers > 16 else 8) + 1)
        for width in range(1, min(vectors, widest_panel) + 1)
        if height * width + min(height, width) + 1 <= target.registers
    ]
    return sorted(fitting, key=cycles)


def _blocked(
    c: Contraction, target: Target, b_is_fixed: bool, lanes: int, height: int, width: int, cache: float
) -> Tiling:
    size = c.dtype.itemsize
    all_tiles, all_panels, panel_bytes = (
        ceil_div(min(c.m, _USUAL_OPEN_ROWS) if is_open(extent(c.rows)) else c.m, height),
        ceil_div(typical(count_vectors(c, lanes)), width),
        width * lanes * size,
    )
    b_rows_apart = stride_of(c.b, c.inner[-1]) * size
    streams = b_rows_apart <= _NEAR and b_rows_apart % (lanes * size) == 0
    must_pack = c.is_paired or stride_of(c.b, c.columns[-1]) != 1 or not surely_at_most(lanes, c.columns[-1].size)
    pack_b = must_pack or (not streams and (all_tiles > 2 or b_is_fixed))
    pack_a = stride_of(c.a, c.inner[-1]) * size > _NEAR and _has_rows_in_vectors(c, lanes, height) and all_panels > 1
    pack_a = not has_terms_in_vectors(c) if c.is_paired else pack_a
    # A block of `b` shares the second cache with the next one, `a` and the sums. A small cache must give half.
    share = min(target.cache_bytes // 2, max(target.cache_bytes // 4, _USUAL_BLOCK))
    budget = int(share * cache if target.runs_in_process else min(share * cache, target.local_bytes // 3))

    if c.k <= (256 if pack_a else 1024) and c.k * panel_bytes * min(all_panels, 4) <= budget:
        depth = c.k
    elif all_panels * panel_bytes <= _NEAR and not pack_b:
        depth = max(128, int(_L1_SHARE * cache) // (all_panels * panel_bytes))  # Narrow enough for the first cache.
    else:
        depth = ceil_div(c.k, ceil_div(c.k, max(1, min(128 if pack_a else 384, budget // (2 * panel_bytes)))))
    depth = max(1, min(depth, budget // (height * lanes * size))) if pack_a else depth
    panels = max(
        1, min(all_panels, budget // (depth * panel_bytes), budget // (height * panel_bytes * (lanes if pack_a else 1)))
    )
    unit = lanes if pack_a else 1
    all_units = ceil_div(all_tiles, unit)
    is_one_pass = depth >= c.k and not is_open(extent(c.inner))
    units = all_units if is_one_pass else max(1, budget // (unit * height * panels * panel_bytes))
    b_bytes = c.matrices * c.k * c.n * size
    may_share = pack_b and (b_is_fixed or (target.runs_in_process and b_bytes <= _MOST_SHARED_BYTES))

    # Cut further until the cores get equal shares, along whichever side repeats less work.
    least_flops = 100_000 if target.runs_in_process else 1_000_000  # Worth handing to another core.
    cores, batch = min(target.units, ceil_div(2 * c.matrices * c.m * c.n * c.k, least_flops)), c.matrices

    per_tile = 0.6 if pack_a or c.is_paired else 0.3
    # Each tensor that the stores touch misses the cache where a row of a block begins, unless rows are whole.
    broken_rows = (
        10 * (len(c.nest.stores) + sum(load.vars >= set(c.nest.axes) for load in loads_in(c.nest.exprs))) / c.k
    )

    def cost(choice: tuple[int, int, bool]) -> float:
        """In products of one tile and one panel."""
        down, across, shared = choice
        block_tiles, block_panels = ceil_div(all_units, down) * unit, ceil_div(all_panels, across)
        items = batch * ceil_div(all_tiles, block_tiles) * ceil_div(all_panels, block_panels)
        reading_b = 1.5 if pack_b and not shared else 0.3
        each = min(block_tiles, all_tiles) * (block_panels + per_tile + (broken_rows if across > 1 else 0))
        each += reading_b * block_panels
        packing = 2 * batch * all_panels / cores if shared and not b_is_fixed else 0
        # Cores never run quite evenly, so at the end one of them waits for part of an item.
        return (ceil_div(items, cores) + (0.1 if cores > 1 else 0)) * each + packing

    more = sorted({*range(8), *(cores * i - 1 for i in (1, 2, 4, 8))})
    cuts = [(ceil_div(all_units, units) + i, ceil_div(all_panels, panels) + j) for i in more for j in more]
    if is_open(extent(c.rows)):  # They may be few, so the cores should be able to share the columns instead.
        cuts = [cut for cut in cuts if batch * cut[1] >= min(cores, all_panels)] or cuts
    sharing = [True] if may_share and b_is_fixed else [False, True] if may_share else [False]
    down, across, shared = min(((*cut, shared) for shared in sharing for cut in cuts), key=cost)
    return Tiling(
        lanes,
        height,
        width,
        ceil_div(all_units, down) * unit,
        ceil_div(all_panels, across),
        depth,
        pack_a,
        pack_b,
        shared,
        b_is_far=b_is_fixed and (shared or not pack_b) and all_tiles > 1 and b_bytes >= 4 * _L1_SHARE,
        row_parts=cores // math.gcd(cores, batch * ceil_div(all_panels, ceil_div(all_panels, across)))
        if down > 1
        else 1,
        results_are_far=c.matrices * c.m * c.n * size >= _USUAL_BLOCK,
    )


def _has_rows_in_vectors(c: Contraction, lanes: int, height: int) -> bool:
    """Whether `lanes` tiles of `a` can be copied as whole vectors."""
    if not c.rows or is_open(extent(c.rows)) or c.m < lanes * height or stride_of(c.a, c.rows[-1]) != 1:
        return False
    return len(c.rows) == 1 or c.rows[-1].size % lanes == 0
