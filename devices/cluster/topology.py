"""Describes devices to the placer: those that are here or on other ranks, or those of a cluster file."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tfl.devices.discovery import Machine, compiling_devices, device_kinds
from tfl.devices.plugins.devices import KINDS
from tfl.engine.graph.device_names import DeviceName, parse_device
from tfl.engine.graph.nodes import Graph
from tfl.engine.placement.sites import Site, Topology
from tfl.engine.program.calls import HOST
from tfl.engine.program.ir import Instr
from tfl.engine.runtime.device import Device, Rates
from tfl.graphio.diagnostics import TflError, counted, suggest
from tfl.graphio.syntax.cluster_file import Cluster, Described, Links

_LOCAL_LINKS = Links(latency_us=30)  # Mostly the time to wake a thread.


def every_device(graph: Graph, workers: int) -> list[str]:
    """Those here, on each worker, and any further logical ones that the graph names."""
    here = [HOST, *compiling_devices(), *KINDS]
    asked = [
        name for name in {node.device: None for node in graph.nodes} if name and parse_device(name).kind in (HOST, None)
    ]
    return [*(f"worker:{rank}/{name}" for rank in range(workers) for name in here), *asked]


def open_topology(names: Sequence[str], machine: Machine, workers_are_like_this_one: bool = False) -> Topology:
    """Each rank describes its own devices. Without ranks to ask, all may be taken to be like this one."""
    world, parsed = machine.world, [parse_device(name) for name in names]
    for name in parsed:
        if (name.worker or 0) >= world.size and not workers_are_like_this_one:
            message = f"there is no {name}, since this run has {counted(world.size, 'worker')}"
            raise TflError(
                message, help=f"pass --workers {(name.worker or 0) + 1}, or start it with mpiexec", code="device"
            )
    own: dict[DeviceName, Device] = {}
    found: dict[int, Site] = {}
    for position, name in enumerate([*parsed, DeviceName(0, HOST)]):
        if workers_are_like_this_one or (name.worker or 0) == world.rank:
            device = machine.named(name.local or HOST)
            full = parse_device(device.name)._replace(worker=name.worker).completed()
            if full not in own:
                own[full], found[position] = (
                    device,
                    Site(full, device.rates, device.memory_bytes, position == len(parsed)),
                )
    everyone = {position: site for part in world.gather(found) for position, site in part.items()}
    sites = [everyone[position] for position in sorted(everyone)]
    return Topology(
        sites, {i: own[site.name].supports for i, site in enumerate(sites) if site.name in own}, _LOCAL_LINKS
    )


def cluster_topology(cluster: Cluster) -> Topology:
    sites: dict[DeviceName, Site] = {}
    supports = {}
    for index, device in enumerate(cluster.devices):
        try:
            name = parse_device(device.name).completed()
            supports[index] = _supports(name, device)
            if name in sites:
                raise TflError(f"{name} is described twice", code="repeated-key")
        except TflError as error:
            raise error.at(device.location) from None
        is_host = name.kind == HOST
        rates = Rates(device.gflops, device.gb_per_s or device.gflops / 10, 2 if is_host else 1, 20, is_host)
        sites[name] = Site(name, rates, device.memory_gb * 1e9)
    return Topology(list(sites.values()), supports, cluster.links)


def _supports(name: DeviceName, device: Described) -> Callable[[Instr], bool]:
    if name.kind in ("opencl", "cpu") and name.kind not in KINDS:
        from tfl.devices.compiler.support import supports

        return functools.partial(supports, has_double=device.float64, runs_plugins=name.kind == "opencl")
    if name.kind not in device_kinds():
        raise TflError(
            f"{device.name} is no kind of device", help=suggest(name.kind or "", device_kinds()), code="device"
        )
    return Machine(HOST).named(name.local).supports
