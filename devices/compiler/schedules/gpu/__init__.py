"""The GPU schedules. Neighbouring work-items touch neighbouring memory, and no kernel uses atomics."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tfl.devices.compiler.loops.nests import Nest
from tfl.devices.compiler.schedules.contraction import Contraction
from tfl.devices.compiler.schedules.gpu import attention, contractions, maps, scan_scatter, tiles
from tfl.devices.compiler.target import Kernel, Target


def gpu_options(nest: Nest, target: Target) -> list[Callable[[], list[Kernel]]]:
    """The ways to write a nest, likeliest best first."""
    if nest.sweep:
        return [partial(_one, scan_scatter.schedule_sweep, nest, target)]
    if nest.attention:
        return [partial(attention.schedule_attention, nest, target)]
    if nest.product is None:
        return [partial(_one, maps.schedule_map, nest, target, team) for team in maps.teams_for(nest, target)]
    c = Contraction(nest)
    if contractions.has_few_rows(c):
        sums = contractions.as_sums(c)
        teams = maps.teams_for(sums, target)
        return [partial(_one, contractions.schedule_few_rows, c, sums, target, team) for team in teams]
    return [partial(_one, contractions.schedule_tiles, c, target, tile) for tile in tiles.tiles_for(c, target)]


def _one(schedule: Callable[..., Kernel], *arguments: object) -> list[Kernel]:
    return [schedule(*arguments)]
