"""Predicts a placed step's time and memory, cut into segments as the runtime would cut it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tfl.engine.placement.sites import Topology
from tfl.engine.placement.workload import Workload, held_bytes
from tfl.engine.program.ir import Tensor
from tfl.engine.runtime.execution.segments import cut


@dataclass
class Problem:
    workload: Workload
    topology: Topology
    seconds: Sequence[Sequence[float]]  # By site and task.
    allowed: Sequence[Sequence[int]]  # The sites of each group.


class Outcome(NamedTuple):
    excess_bytes: float
    seconds: float
    peak_bytes: list[int]
    segments: list[list[int]]
    crossings: int


def simulate(problem: Problem, chosen: Sequence[int]) -> Outcome:
    """`chosen` is each group's site."""
    lanes = [chosen[task.group] for task in problem.workload.tasks]
    segments = cut(problem.workload.items, lanes, side_by_side=True)
    peaks = _peak_bytes(problem, lanes)
    excess = sum(max(0, peak - site.memory_bytes) for peak, site in zip(peaks, problem.topology.sites, strict=True))
    crossings = sum(lanes[need] != lanes[i] for i, item in enumerate(problem.workload.items) for need in item.needs)
    return Outcome(excess, _seconds(problem, lanes, segments), peaks, segments, crossings)


def _seconds(problem: Problem, lanes: Sequence[int], segments: Sequence[Sequence[int]]) -> float:
    tasks, topology = problem.workload.tasks, problem.topology
    free: dict[int, float] = defaultdict(float)
    done, end = [0.0] * len(tasks), 0.0
    for segment in segments:
        site = lanes[segment[0]]
        arriving = {t: maker for i in segment for t, maker in tasks[i].needs.items() if lanes[maker] != site}
        fed = {tensor: None for i in segment for tensor in tasks[i].given if tensor.producer is None}
        clock = 0.0
        for tensor, maker in sorted(arriving.items(), key=lambda entry: done[entry[1]]):  # They share one link.
            clock = max(clock, done[maker]) + topology.transfer_seconds(lanes[maker], site, tensor.nbytes)
        if any(tasks[i].instrs for i in segment):
            queue = topology.queue(site)
            clock = max(clock, free[queue]) + topology.host_seconds(site, sum(tensor.nbytes for tensor in fed))
            clock += topology.sites[site].rates.segment_us / 1e6 + sum(problem.seconds[site][i] for i in segment)
            free[queue] = clock
        for i in segment:
            done[i] = clock
        end = max(end, clock + topology.fetch_seconds(site, sum(tasks[i].fetched_bytes for i in segment)))
    return end


def _peak_bytes(problem: Problem, lanes: Sequence[int]) -> list[int]:
    """As if every task stored its results, which fusion often spares."""
    workload, count = problem.workload, len(lanes)
    changes = {site: [0] * (count + 1) for site in set(lanes)}

    def hold(site: int, nbytes: int, first: int, last: int) -> None:
        changes[site][first] += nbytes
        changes[site][last + 1] -= nbytes

    given: dict[tuple[Tensor, int], None] = {}
    for i, (task, site) in enumerate(zip(workload.tasks, lanes, strict=True)):
        given.update({(tensor, site): None for tensor in task.given})
        hold(site, task.scratch_bytes, i, i)
        for tensor in task.gives:
            users = workload.users.get(tensor, ())
            last = {site: i} | {lanes[user]: user for user in users}
            hold(site, held_bytes(tensor), i, count - 1 if tensor in workload.lasting else max(last.values()))
            first = {lanes[user]: user for user in reversed(users)}
            for other in last.keys() - {site}:
                hold(other, tensor.nbytes, first[other], last[other])
    for tensor, site in given:
        hold(site, tensor.nbytes, 0, count - 1)
    return [max(itertools.accumulate(changes.get(site, [0]))) for site in range(len(problem.topology.sites))]
