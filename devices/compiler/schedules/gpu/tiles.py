"""The shape of a work-group's share of a product, and the model that chooses it."""

from __future__ import annotations

from typing import NamedTuple

from tfl.devices.compiler.schedules.contraction import Contraction
from tfl.devices.compiler.schedules.gpu.groups import WARP
from tfl.devices.compiler.target import Target
from tfl.engine.program.dims import ceil_div

RUN = 4  # Neighbouring elements that one instruction loads.
_CHOICES = 8

# One compute unit, as recent GPUs of all makers roughly have it.
_LANES = 128  # Multiply-adds in a cycle.
_LOCAL_WORDS = 64  # From local memory in a cycle, counting those that several items share.
_GLOBAL_WORDS = 12  # From the second cache in a cycle, when all units ask.
_LATENCY = 600  # Cycles until a load from global memory arrives.
_REGISTERS = 2**16
_RESIDENT_ITEMS = 1536
_SPARE_REGISTERS = 32  # For addresses and counters.
_MOST_REGISTERS = 144  # Of an item, by this count. Compilers take some more, and spill at 255.
_MOST_FETCHED = 16  # Elements that an item holds for the next block.


class Tile(NamedTuple):
    down: int  # Items in a work-group.
    across: int
    height: int  # Results for each item.
    width: int
    depth: int  # Terms between two barriers.

    @property
    def rows(self) -> int:
        return self.down * self.height

    @property
    def columns(self) -> int:
        return self.across * self.width

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def staged(self) -> int:
        """The elements of local memory that a block of both operands takes."""
        return self.depth * (pitch_of(self.rows) + pitch_of(self.columns))

    @property
    def fetched(self) -> int:
        return ceil_div(self.depth * (self.rows + self.columns), self.items)

    def __str__(self) -> str:
        return f"{self.down}x{self.across} items of {self.height}x{self.width}, depth {self.depth}"


def pitch_of(length: int) -> int:
    """A spare run after each line keeps items that walk down a block off the same bank of local memory."""
    return length + min(RUN, length)


def tiles_for(c: Contraction, target: Target) -> list[Tile]:
    """Best first. Those that leave no unit idle come before all that do."""
    most, words = target.group_size, c.dtype.itemsize // 4
    tiles = [
        Tile(items // across, across, height, width, depth)
        for items in {most, max(1, most // 2), max(1, most // 4)}
        for across in (1, 2, 4, 8, 16, 32, 64)
        for height in (1, 2, 4, 8)
        for width in (1, 2, 4, 8)
        for depth in (8, 16, 32)
        if across <= items
    ]
    fitting = [
        tile
        for tile in tiles
        if 2 * tile.staged * c.dtype.itemsize <= target.local_bytes
        and _registers(tile, words) <= _MOST_REGISTERS
        and tile.fetched <= _MOST_FETCHED
    ]
    return sorted(fitting, key=lambda tile: (not _fills(c, tile, target), _cycles(c, tile, target), tile))[:_CHOICES]


def _groups(c: Contraction, tile: Tile) -> int:
    return c.matrices * ceil_div(c.m, tile.rows) * ceil_div(c.n, tile.columns)


def _fills(c: Contraction, tile: Tile, target: Target) -> bool:
    """Sizes are mostly powers of two, and 128 work-groups serve 132 units well."""
    is_idle = tile.rows >= 2 * c.m or tile.columns >= 2 * c.n
    return _groups(c, tile) >= 0.9 * target.units and not is_idle


def _registers(tile: Tile, words: int) -> int:
    return words * (tile.height * tile.width + 2 * (tile.height + tile.width) + tile.fetched) + _SPARE_REGISTERS


def _cycles(c: Contraction, tile: Tile, target: Target) -> float:
    """A unit holds several work-groups at once. It is busy with one while the others wait for memory."""
    block, shares = tile.height * tile.width, ceil_div(_groups(c, tile), target.units)
    reads = ceil_div(tile.height, RUN) + ceil_div(tile.width, RUN)
    busy = max(
        (block + reads) * tile.depth * max(tile.items, WARP) / _LANES + 4 * tile.fetched * tile.items / _LANES,
        (tile.height + tile.width + reads) * tile.depth * tile.items / _LOCAL_WORDS / 2,
        tile.fetched * tile.items / _GLOBAL_WORDS,
    )
    alone = max(_LATENCY, 2 * (block + reads) * tile.depth) + 100  # The barrier and the stores before it.
    by_registers = _REGISTERS // (_registers(tile, c.dtype.itemsize // 4) * tile.items)
    by_memory = 2 * target.local_bytes // (2 * tile.staged * c.dtype.itemsize)  # A unit has more than a group may use.
    resident = max(1, min(shares, by_registers, by_memory, _RESIDENT_ITEMS // tile.items))
    each_block = max(resident * busy, alone + (resident - 1) * busy / 2)
    return shares / resident * (ceil_div(c.k, tile.depth) * each_block + 2 * _LATENCY + 4 * block)
