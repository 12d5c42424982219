"""Devices as the placer sees them, and what work and transfers are estimated to cost on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tfl.engine.graph.device_names import DeviceName
from tfl.engine.program import cost
from tfl.engine.program.calls import HOST
from tfl.engine.program.ir import Instr, bodies
from tfl.engine.runtime.device import Rates
from tfl.graphio.syntax.cluster_file import Links


class Site(NamedTuple):
    name: DeviceName
    rates: Rates
    memory_bytes: float
    is_last_resort: bool = False  # It was not listed, and takes only what the listed ones lack.


@dataclass
class Topology:
    sites: Sequence[Site]
    supports: dict[int, Callable[[Instr], bool]]  # For the sites that this process knows about.
    links: Links

    def queue(self, site: int) -> int:
        """Whose turn a site's work waits for. numpy cannot run beside an OpenCL device that takes the same cores."""
        name = self.sites[site].name
        rivals = (i for i, s in enumerate(self.sites) if s.rates.takes_all_cores and s.name.worker == name.worker)
        return next(rivals, site) if name.kind == HOST or self.sites[site].rates.takes_all_cores else site

    def transfer_seconds(self, source: int, destination: int, nbytes: int) -> float:
        links = self.links
        if self.sites[source].name.worker == self.sites[destination].name.worker:
            return links.latency_us / 1e6 + nbytes / links.gb_per_s / 1e9
        network = links.network_latency_us / 1e6 + nbytes / links.network_gb_per_s / 1e9
        return self.host_seconds(source, nbytes) + network + self.host_seconds(destination, nbytes)

    def host_seconds(self, site: int, nbytes: int) -> float:
        """To or from the host memory of the site's own worker, where feeds are."""
        if self.sites[site].rates.in_host_memory or not nbytes:
            return 0.0
        return self.links.latency_us / 1e6 + nbytes / self.links.gb_per_s / 1e9

    def fetch_seconds(self, site: int, nbytes: int) -> float:
        is_away = nbytes and self.sites[site].name.worker
        network = self.links.network_latency_us / 1e6 + nbytes / self.links.network_gb_per_s / 1e9 if is_away else 0.0
        return self.host_seconds(site, nbytes) + network


def estimated_seconds(instr: Instr, rates: Rates) -> float:
    """Contractions are bound by arithmetic or by memory, and all else by memory."""
    if bodies(instr):
        once = max(sum(estimated_seconds(inner, rates) for inner in body.instrs) for body in bodies(instr))
        return cost.iterations(instr) * once
    if instr.prim.needs_no_kernel:
        return rates.instruction_us / 1e6 * bool(instr.inputs)
    read = instr.inputs[1:] if instr.prim == "take" else instr.inputs  # Only some rows of a table are read.
    moved = sum(tensor.nbytes for tensor in (*read, *instr.outputs))
    return rates.instruction_us / 1e6 + max(moved / rates.gb_per_s, cost.contraction_flops(instr) / rates.gflops) / 1e9
