"""What steps' set-up kernels make of the weights, such as packed matrices. Steps that need the same share it."""

from __future__ import annotations

import itertools
import weakref
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.ordering import depth_first
from tfl.devices.compiler.memory import spaced
from tfl.devices.compiler.target import Command, Kernel
from tfl.devices.cpu.host_memory import aligned_bytes
from tfl.engine.program.dtypes import Array
from tfl.engine.program.open_sizes import text_of
from tfl.engine.runtime.device import Resident, Stored

Recipe = Hashable  # Which kernels made a region, and from what.

_shared: weakref.WeakValueDictionary[Recipe, Array] = weakref.WeakValueDictionary()


def recipes_of(
    setup: Sequence[Command], given: Mapping[Region, Stored], wanted: Sequence[Region]
) -> dict[Region, Recipe]:
    """A Resident never changes, so it stands for its values. Any other array is taken to be unlike all."""
    recipes: dict[Region, Recipe] = {
        region: value if isinstance(value, Resident) else object() for region, value in given.items()
    }
    for kernel in setup:
        assert isinstance(kernel, Kernel)
        operands = tuple(recipes[region] if region in recipes else _at_first(region) for region in kernel.regions)
        for position, region in enumerate(kernel.writes):
            recipes[region] = (kernel.source, text_of(kernel.groups), operands, position)
    return {region: recipes[region] for region in wanted}


def _at_first(region: Region) -> Recipe:
    if region.data is not None:
        return region.data.tobytes()
    return text_of(region.nbytes), region.frame and repr(region.frame.fill)


def find_prepared(recipes: Mapping[Region, Recipe]) -> dict[Region, Array]:
    return {region: memory for region, recipe in recipes.items() if (memory := _shared.get(recipe)) is not None}


def kernels_needed(setup: Sequence[Command], found: Container[Region], passing: Container[Region]) -> list[int]:
    """The positions of the kernels that must run. One whose results are all `passing`, such as a widened weight that
    is then packed, comes just before the first that reads them, so that few of those are in memory at once."""
    makers: dict[Region, list[int]] = defaultdict(list)
    needs = []
    for position, kernel in enumerate(setup):
        needs.append({i for region in (*kernel.reads, *kernel.writes) if region not in found for i in makers[region]})
        for region in kernel.writes:
            makers[region].append(position)
    roots = [i for i, kernel in enumerate(setup) if any(r not in found and r not in passing for r in kernel.writes)]
    return list(depth_first(roots, needs))


def allocate_prepared(regions: Sequence[Region]) -> dict[Region, Array]:
    """In one piece, which is large enough to get huge pages."""
    *starts, end = itertools.accumulate((spaced(region.nbytes) for region in regions), initial=0)
    whole = aligned_bytes(end)
    memories = {region: whole[start : start + region.nbytes] for region, start in zip(regions, starts, strict=True)}
    for region, memory in memories.items():
        if region.frame:
            memory.view(region.dtype).fill(region.frame.fill)
    return memories


def share_prepared(memories: Mapping[Recipe, Array]) -> None:
    """Each is forgotten once no step holds it."""
    _shared.update(memories)
