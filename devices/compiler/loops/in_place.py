"""Lets a step write large variables over their old values, once nothing can make it fail.

The statements fall into two parts. The first changes no input, and gives the status and all that is fetched. The
second, the *commit*, runs only if the step has succeeded. In training it is most of the backward pass, with each update
still fused into the product that gives its gradient.
"""

from __future__ import annotations

import functools
import graphlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tfl.devices.compiler.loops.calls import Call, Function, Statement
from tfl.devices.compiler.loops.expr import Region, loads_in
from tfl.devices.compiler.loops.nests import Control, Nest, all_statements
from tfl.devices.compiler.loops.ordering import Needs, depth_first


class InPlace(NamedTuple):
    statements: list[Statement]
    commit: list[Statement]
    overwrites: dict[Region, Region]  # The outputs that now lie in an input's memory.


def overwrites_its_input(nest: Nest) -> bool:
    """A schedule must then store each element exactly once."""
    return not set(nest.writes).isdisjoint(nest.reads)


def update_in_place(
    statements: Sequence[Statement], wanted: Mapping[Region, Region], awaited: Collection[Region]
) -> InPlace:
    """`wanted` gives the input that each of some outputs replaces. The `awaited` outputs are made before the commit."""
    writers, readers, needs = _dependencies(statements)
    # Ctrl-C does not interrupt a commit, so no loop that may go on for ever belongs there.
    decisive = [i for region in awaited for i in writers[region]]
    decisive += [i for i, statement in enumerate(statements) if _may_not_end(statement)]
    early = set(depth_first(decisive, needs))
    can_overwrite = functools.cache(_can_overwrite)
    writer_of = {
        new: writers[new][0]
        for new, old in wanted.items()
        if len(writers[new]) == 1
        and writers[new][0] not in early
        and isinstance(call := statements[writers[new][0]], Call)
        and can_overwrite(call.function, call.parameter(new), call.parameter(old))
    }
    needs = _after_last_readers(needs, writer_of, {new: readers[wanted[new]] for new in writer_of})
    updates, overwrites = set(writer_of.values()), {new: wanted[new] for new in writer_of}

    def turn(i: int) -> float:
        """An update that is a nest by itself runs as soon as it can, so that its gradient's memory is soon free."""
        is_apart = i in updates and isinstance(call := statements[i], Call) and not call.function.nest.product
        return min(i, max(needs[i], default=i) + 0.5) if is_apart else i

    gated = [{*others, *decisive} if i in updates else others for i, others in enumerate(needs)]
    order = list(depth_first(sorted(range(len(statements)), key=turn), gated))
    cut = next((place for place, i in enumerate(order) if i in updates), len(order))
    ordered = [_storing_into(statements[i], overwrites) if i in updates else statements[i] for i in order]
    for new, old in overwrites.items():
        new.within = old
    return InPlace(ordered[:cut], ordered[cut:], overwrites)


def _dependencies(
    statements: Sequence[Statement],
) -> tuple[Mapping[Region, list[int]], Mapping[Region, list[int]], Needs]:
    """Which statements write each region, which read it, and what each statement needs."""
    writers: dict[Region, list[int]] = defaultdict(list)
    readers: dict[Region, list[int]] = defaultdict(list)
    needs = []
    for i, statement in enumerate(statements):
        reads, writes = ({region.buffer for region in some} for some in (statement.reads, statement.writes))
        needs.append({other for region in reads | writes for other in writers[region]})
        for region in reads:
            readers[region].append(i)
        for region in writes:
            writers[region].append(i)
    return writers, readers, needs


def _may_not_end(statement: Statement) -> bool:
    inner: Iterable[Statement] = all_statements([[statement]])
    return any(isinstance(part, Control) and part.kind == "while" for part in inner)


def _can_overwrite(function: Function, new: Region, old: Region | None) -> bool:
    """Whether each point of a nest reads, of the old value, only the element that it replaces."""
    nest = function.nest
    if nest.has_own_order or nest.writes.count(new) > 1:
        return False
    store = nest.stores[nest.writes.index(new)]
    operands = loads_in(nest.product[:2]) if nest.product else []
    return all(load.index == store.index and load not in operands for load in loads_in(nest.exprs) if load.data is old)


def _after_last_readers(needs: Needs, writer_of: dict[Region, int], readers: Mapping[Region, list[int]]) -> Needs:
    """Makes each update wait for all that read the old value. One that they wait for in turn, as when two variables
    are swapped, is taken out of `writer_of`."""
    while True:
        extended = [set(others) for others in needs]
        for new, writer in writer_of.items():
            extended[writer].update(reader for reader in readers[new] if reader != writer)
        try:
            graphlib.TopologicalSorter(dict(enumerate(extended))).prepare()
            return extended
        except graphlib.CycleError as error:
            reader, writer = next(pair for pair in itertools.pairwise(error.args[1]) if pair[0] not in needs[pair[1]])
            for new in [new for new, i in writer_of.items() if i == writer and reader in readers[new]]:
                del writer_of[new]


def _storing_into(call: Statement, overwrites: Mapping[Region, Region]) -> Statement:
    assert isinstance(call, Call)
    targets = [overwrites.get(region, region) for region in call.writes]
    regions = [*call.regions, *targets]

    def build() -> Nest:
        nest = call.inlined()
        return replace(nest, stores=[replace(s, region=target) for s, target in zip(nest.stores, targets, strict=True)])

    result = call.function.derived.call(("into", *map(regions.index, targets)), regions, call.nodes, build)
    assert result
    return result
