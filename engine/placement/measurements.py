"""`place --measure`: times a step on each device alone, and corrects the estimates node by node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from tfl.engine.graph.nodes import Graph
from tfl.engine.placement.placer import Placer
from tfl.engine.placement.workload import Workload
from tfl.engine.runtime.session import Session, anywhere
from tfl.engine.runtime.simplified_step import Simplified
from tfl.engine.tools.benchmark import Benchmark

_SECONDS = 1.0


class _Witness:
    """Places nothing, and keeps the steps that it is shown."""

    name = ""

    def __init__(self) -> None:
        self.steps: list[Simplified] = []

    def place(self, step: Simplified) -> None:
        self.steps.append(step)


def measure_site(placer: Placer, site: int, session: Session, step: Callable[[], object]) -> None:
    """Kernels timed one by one give each node's part, and the parts are scaled to add up to the whole step's time."""
    session.placer = shown = _Witness()
    session.device_of = anywhere
    benchmark = Benchmark(session, step)
    whole = benchmark.measure(_SECONDS)["median_ms"] / 1e3
    described = placer.topology.sites[site]
    # The whole includes the fixed costs and the copies. Timed alone, each device had all of its machine's cores.
    rates = described.rates._replace(
        segment_us=min(described.rates.segment_us, whole * 1e6 / 2),
        in_host_memory=True,
        takes_all_cores=described.rates.in_host_memory,
    )
    placer.topology.sites = [s._replace(rates=rates) if s is described else s for s in placer.topology.sites]
    estimates = _estimates(placer, site, [Workload(one, placer.leader) for one in shown.steps])
    parts: dict[str, float] = defaultdict(float)
    loops = _enclosing_loops(session.graph, placer)
    for timing in (timing for timings in benchmark.timed_steps(_SECONDS / 4) for timing in timings):
        names = [name for name in dict.fromkeys(loops.get(n, n) for n in timing.nodes) if estimates.get(name)]
        for name in names:
            parts[name] += (timing.end - timing.start) * estimates[name] / sum(estimates[other] for other in names)
    scale = max(0.0, whole - len(shown.steps) * rates.segment_us / 1e6) / (sum(parts.values()) or 1)
    placer.scales[site] = {name: seconds * scale / estimates[name] for name, seconds in parts.items()}


def _enclosing_loops(graph: Graph, placer: Placer) -> dict[str, str]:
    """The kernels of a loop or cond name the nodes of its body, while the estimate is for the whole."""
    inner = (node for node in graph.nodes if node.body and not node.beside)
    return {node.name: leader.name for node in inner if (leader := placer.leader(node))}


def _estimates(placer: Placer, site: int, workloads: Sequence[Workload]) -> dict[str, float]:
    """By node."""
    estimates: dict[str, float] = defaultdict(float)
    for workload in workloads:
        for task, seconds in zip(workload.tasks, placer.estimates(workload, site), strict=True):
            estimates[task.origin.name if task.origin else ""] += seconds
    return estimates
