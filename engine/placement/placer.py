"""Places each step of a session: works out what is allowed, searches, and remembers the choices and their reasons."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tfl.engine.graph.device_names import parse_device
from tfl.engine.graph.nodes import Graph, error_at
from tfl.engine.placement.search import Answer, search
from tfl.engine.placement.simulation import Problem
from tfl.engine.placement.sites import Topology, estimated_seconds
from tfl.engine.placement.workload import Workload, held_bytes, leader_in
from tfl.engine.program.calls import callee_of
from tfl.engine.program.ir import Origin
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.execution.partition import lacked
from tfl.engine.runtime.simplified_step import Simplified
from tfl.graphio.diagnostics import TflError, byte_size, listed


class Choice(NamedTuple):
    site: int
    reason: str


class _Limit(NamedTuple):
    sites: list[int]
    reason: str
    by: Origin | None = None


class Placer:
    """A node keeps its device in later steps."""

    def __init__(self, graph: Graph, topology: Topology, world: World = ALONE) -> None:
        self.topology, self.world, self.leader = topology, world, leader_in(graph)
        self.listed = [i for i, site in enumerate(topology.sites) if not site.is_last_resort]
        self.name = ",".join(self._names(self.listed))
        self.choices: dict[Origin | None, Choice] = {}  # By leader.
        self.placed: list[tuple[Workload, Answer]] = []
        self.scales: dict[int, Mapping[str, float]] = {}  # By site and node: measured time over estimated time.
        self.demands = self._demands(graph)

    def _names(self, sites: Sequence[int]) -> list[str]:
        return [str(self.topology.sites[site].name) for site in sites]

    def _demands(self, graph: Graph) -> dict[Origin | None, _Limit]:
        demands: dict[Origin | None, _Limit] = {}
        for node in (node for node in graph.nodes if node.device):
            sites, other = self._matching(node), demands.get(leader := self.leader(node))
            both = [site for site in sites if other is None or site in other.sites]
            if other and other.by and not both:
                why = (
                    "a variable stays with its writes"
                    if getattr(leader, "is_variable", False)
                    else "a loop or cond runs on one device"
                )
                message = f"{node.name} asks for {node.device} and {other.by.name} for {other.by.device}, but {why}"
                raise error_at(node, message, "give them the same device, or only one of them", "device")
            demands[leader] = _Limit(both, f"{'it' if node is leader else node.name} asks for {node.device}", node)
        return demands

    def _matching(self, node: Origin) -> list[int]:
        """A name that is exactly a device's means that one, and any other means all that it fits."""
        name = parse_device(node.device or "")
        fitting = [i for i, site in enumerate(self.topology.sites) if name.covers(site.name)]
        fitting = [site for site in fitting if site in self.listed] or fitting
        if not fitting:
            message = f"{node.name} asks for {node.device}, and the devices are {listed(self._names(self.listed))}"
            raise error_at(node, message, "add it to the devices, or change device=", "device")
        return [site for site in fitting if self._names([site]) == [str(name)]] or fitting

    def device_of(self, origin: Origin | None) -> str | None:
        choice = self.choices.get(self.leader(origin))
        name = choice and self.topology.sites[choice.site].name
        return f"worker:{name.worker}/{name.kind}:{name.number}" if name else None

    def place(self, step: Simplified) -> None:
        workload = Workload(step, self.leader)
        own = {
            site: (self._lacking(workload, site), self.task_seconds(workload, site)) for site in self.topology.supports
        }
        known = {site: entry for part in self.world.gather(own) for site, entry in part.items()}
        lacking, seconds = zip(*(known[site] for site in range(len(known))), strict=True)
        limits = [
            self._limit(leader, [part.get(group) for part in lacking]) for leader, group in workload.groups.items()
        ]
        problem = Problem(workload, self.topology, seconds, [limit.sites for limit in limits])
        answer = self.world.broadcast(None if self.world.rank else search(problem))
        assert answer is not None
        if answer.outcome.excess_bytes:
            raise self._too_large(workload, answer)
        for (leader, group), limit in zip(workload.groups.items(), limits, strict=True):
            reason = limit.reason if len(limit.sites) == 1 else answer.reasons[group]
            self.choices.setdefault(leader, Choice(answer.chosen[group], reason))
        self.placed = [*self.placed[-15:], (workload, answer)]

    def _lacking(self, workload: Workload, site: int) -> dict[int, str]:
        """What the site lacks, by group. A sum over ranks needs no device."""
        return {
            task.group: getattr(getattr(task.origin, "op", None), "name", instr.prim)
            for task in workload.tasks
            for instr in task.instrs
            if lacked(instr, self.topology.supports[site])
            and not ((callee := callee_of(instr)) and callee.is_collective)
        }

    def estimates(self, workload: Workload, site: int) -> list[float]:
        rates = self.topology.sites[site].rates
        return [sum(estimated_seconds(instr, rates) for instr in task.instrs) for task in workload.tasks]

    def task_seconds(self, workload: Workload, site: int) -> list[float]:
        estimates, scales = self.estimates(workload, site), self.scales.get(site)
        if scales is None:
            return estimates
        return [
            e * scales.get(t.origin.name if t.origin else "", 0) for e, t in zip(estimates, workload.tasks, strict=True)
        ]

    def _limit(self, leader: Origin | None, lacking: Sequence[str | None]) -> _Limit:
        if earlier := self.choices.get(leader):
            return _Limit([earlier.site], earlier.reason)
        asked = self.demands.get(leader)
        wanted = asked.sites if asked else self.listed
        able = [site for site in wanted if not lacking[site]]
        if len(able) == len(wanted):
            return asked or _Limit(able, "it is the only device")
        unable = [site for site in wanted if lacking[site]]
        lack = f"{listed(self._names(unable))} cannot run {lacking[unable[0]]} in these types"
        able = able or [site for site, what in enumerate(lacking) if not what and not asked]
        if not able:
            node = asked.by if asked else leader
            name = node.name if node else "the step"
            message = (
                f"{name} asks for {node.device}, but {lack}" if asked and node else f"{name} has no device: {lack}"
            )
            raise error_at(node, message, "numpy runs every op", "device")
        return _Limit(able, lack)

    def _too_large(self, workload: Workload, answer: Answer) -> TflError:
        sites, peaks = self.topology.sites, answer.outcome.peak_bytes
        full = max(range(len(sites)), key=lambda site: peaks[site] - sites[site].memory_bytes)
        size, origin = max(
            (
                (max([task.scratch_bytes, *map(held_bytes, task.gives), *(t.nbytes for t in task.given)]), task.origin)
                for task in workload.tasks
                if answer.chosen[task.group] == full
            ),
            key=lambda entry: entry[0],
        )
        message = (
            f"no placement was found that fits in memory: {sites[full].name} has {byte_size(sites[full].memory_bytes)} "
            f"and would need {byte_size(peaks[full])}, "
            f"of which {origin.name if origin else 'one result'} takes {byte_size(size)}"
        )
        return error_at(origin, message, "add a device, use a smaller batch, or cut that node in parts", "memory")
