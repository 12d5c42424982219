"""Chooses how a CPU runs a contraction: the tile held in registers, and the blocks held in caches."""

from __future__ import annotations

from typing import NamedTuple

from tfl.devices.opencl.contraction import Contraction, stride_of
from tfl.devices.opencl.index import extent
from tfl.devices.opencl.reductions import widest
from tfl.devices.opencl.target import Target
from tfl.engine.program.dims import ceil_div

_L1_SHARE = 16 * 1024  # Bytes that a block may take of each cache. OpenCL does not report their sizes.
_L2_SHARE = 192 * 1024
_NEAR = 256  # Rows at most this many bytes apart stream as well as packed ones.
_LEAST_FLOPS = 1_000_000  # Worth waking another core for.


class Tiling(NamedTuple):
    lanes: int
    height: int  # The register tile: rows by vectors.
    width: int
    tiles: int  # A work-item's block: tiles down by panels across.
    panels: int
    depth: int  # About how much of the inner axes one pass covers.
    pack_a: bool
    pack_b: bool


def count_vectors(c: Contraction, lanes: int) -> int:
    return extent(c.columns[:-1]) * ceil_div(c.columns[-1].size, lanes)


def register_tiles(m: int, vectors: int, last_rows: int, k: int, target: Target) -> list[tuple[int, int]]:
    """The tiles that fit in registers, fastest first by a count of cycles."""

    def cycles(tile: tuple[int, int]) -> float:
        height, width = tile
        # Two multiply-adds and two loads start each cycle, and a multiply-add takes four.
        step = max(height * width / 2, (height + width) / 1.6, 4.4) + 0.02 * width
        setup = 2 * height * width + (0 if last_rows % height == 0 or last_rows == m else 6 * height)
        return ceil_div(m, height) * ceil_div(vectors, width) * (step * k + setup)

    fitting = [
        (height, width)
        for height in range(1, min(m, 12 if target.registers > 16 else 8) + 1)
        for width in range(1, min(vectors, 8) + 1)
        if height * width + min(height, width) + 1 <= target.registers
    ]
    return sorted(fitting, key=cycles)


def choose_tiling(c: Contraction, target: Target, cores: int, tile: tuple[int, int] | None = None) -> Tiling:
    lanes, size = widest(c.columns[-1].size, target.lanes(c.dtype)), c.dtype.itemsize
    vectors, last_rows = count_vectors(c, lanes), c.rows[-1].size if c.rows else 1
    height, width = tile or candidate_tiles(c, target)[0]
    all_tiles, all_panels, panel_bytes = ceil_div(c.m, height), ceil_div(vectors, width), width * lanes * size
    contiguous = stride_of(c.b, c.columns[-1]) == 1
    pack_b = not contiguous or (stride_of(c.b, c.inner[-1]) * size > _NEAR and all_tiles > 2)
    budget = min(_L2_SHARE, target.local_bytes * 3 // 8)

    if c.k * all_panels * panel_bytes <= budget or (c.k <= 1024 and c.k * panel_bytes * min(all_panels, 3) <= budget):
        depth = c.k
    elif all_panels * panel_bytes <= _NEAR and not pack_b:
        depth = max(128, _L1_SHARE // (all_panels * panel_bytes))  # Narrow enough for the first-level cache.
    else:
        depth = ceil_div(c.k, ceil_div(c.k, min(384, budget // panel_bytes)))
    panels = max(1, min(all_panels, budget // (depth * panel_bytes), budget // (height * panel_bytes)))
    tiles = all_tiles if depth >= c.k else max(1, budget // (height * panels * panel_bytes))
    across, down = ceil_div(all_panels, panels), ceil_div(all_tiles, tiles)

    # Cut further until the cores get equal shares, along whichever side repeats less work.
    wanted = 1 if cores == 1 or c.nest.flops < _LEAST_FLOPS else cores * (1 if c.nest.flops < 20 * _LEAST_FLOPS else 2)
    batch = extent(c.batch)

    def cost(cut: tuple[int, int]) -> float:
        block_tiles, block_panels = ceil_div(all_tiles, cut[0]), ceil_div(all_panels, cut[1])
        items = batch * ceil_div(all_tiles, block_tiles) * ceil_div(all_panels, block_panels)
        each = block_tiles * block_panels + (1.5 if pack_b else 0.3) * block_panels + 0.4 * block_tiles
        return ceil_div(items, cores if wanted > 1 else 1) * each * (1.03 if items < wanted else 1)

    more = range(2 * wanted)
    down, across = min(((down + i, across + j) for i in more for j in more), key=cost)
    panels = ceil_div(all_panels, across)
    pack_a = stride_of(c.a, c.inner[-1]) * size > _NEAR and panels > 1 and last_rows > 1
    return Tiling(lanes, height, width, ceil_div(all_tiles, down), panels, depth, pack_a, pack_b)


def candidate_tiles(c: Contraction, target: Target) -> list[tuple[int, int]]:
    vectors = count_vectors(c, widest(c.columns[-1].size, target.lanes(c.dtype)))
    return register_tiles(c.m, vectors, c.rows[-1].size if c.rows else 1, c.k, target)
