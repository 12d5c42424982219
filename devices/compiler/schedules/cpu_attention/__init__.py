"""The CPU schedules of attention. They hold the scores of one block at a time, and skip a block that a mask hides."""

from __future__ import annotations

from tfl.devices.compiler.loops.attention_nests import FEW_QUERIES
from tfl.devices.compiler.loops.nests import Nest
from tfl.devices.compiler.schedules.attention_grid import Grid
from tfl.devices.compiler.schedules.cpu_attention.blocks import Backward, Forward
from tfl.devices.compiler.schedules.cpu_attention.few_queries import FewQueries
from tfl.devices.compiler.target import Target
from tfl.engine.program.open_sizes import typical


def attention_schedule(nest: Nest, target: Target) -> Forward | Backward | FewQueries:
    grid = Grid(nest, target)
    if grid.largest:
        return Backward(grid)
    return FewQueries(grid) if typical(grid.query.size) < FEW_QUERIES else Forward(grid)
