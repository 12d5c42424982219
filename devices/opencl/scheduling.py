"""Picks a schedule for each nest, and writes its kernel."""

from __future__ import annotations

from tfl.devices.opencl import gpu_schedules
from tfl.devices.opencl.contraction import Contraction
from tfl.devices.opencl.cpu_contraction import ContractionSchedule
from tfl.devices.opencl.cpu_maps import MapSchedule
from tfl.devices.opencl.cpu_tiling import choose_tiling
from tfl.devices.opencl.nests import Nest
from tfl.devices.opencl.sweeps import schedule_sweep
from tfl.devices.opencl.target import Kernel, Target
from tfl.devices.opencl.writer import Writer


def write_kernel(nest: Nest, target: Target) -> Kernel:
    if nest.sweep:
        return schedule_sweep(nest, target)
    if target.is_gpu and nest.product:
        c = Contraction(nest)
        return gpu_schedules.schedule_contraction(c, target, gpu_schedules.tile_choices(c, target)[0])
    if target.is_gpu:
        return gpu_schedules.schedule_map(nest, target, gpu_schedules.map_choices(nest, target)[0])
    schedule: MapSchedule | ContractionSchedule
    if nest.product:
        c = Contraction(nest)
        schedule = ContractionSchedule(c, choose_tiling(c, target, target.units))
    else:
        schedule = MapSchedule(nest, target, target.units)
    w = Writer(target)
    schedule.write(w, w.let(schedule.items, "get_group_id(0)"))
    return w.finish(schedule.kind, schedule.items, 1, nest.nodes, nest.flops)
