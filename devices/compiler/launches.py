"""Gathers OpenCL kernels into launches, and writes each launch's entry point.

Most kernels of a small model take less time than launching them does, and leave most of a GPU idle. So kernels that
need nothing from each other share a launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tfl.devices.compiler.emit.dialects import OpenCL
from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.nests import Control
from tfl.devices.compiler.schedules.gpu.groups import BARRIER
from tfl.devices.compiler.target import CACHE_LINE, Command, Kernel, Target
from tfl.engine.program.dims import ceil_div
from tfl.engine.program.open_sizes import is_open

_REACH = 6  # How many launches early a kernel may run. Its results take memory from then on.
_MOST_KERNELS = 24
_MOST_ARGUMENTS = 120  # Drivers need allow only 1,024 bytes of them.
_ITEMS_IN_UNIT = 2048  # A GPU runs about so many at once. A kernel with more fills the device by itself.


@dataclass
class _Launch:
    kernels: list[Kernel] = field(default_factory=list)
    touched: set[Region] = field(default_factory=set)
    written: set[Region] = field(default_factory=set)

    def add(self, kernel: Kernel) -> None:
        self.kernels.append(kernel)
        self.touched.update(kernel.regions)
        self.written.update(kernel.writes)

    def must_precede(self, kernel: Kernel) -> bool:
        return not self.written.isdisjoint(kernel.regions) or not self.touched.isdisjoint(kernel.writes)

    def has_room_for(self, kernel: Kernel, target: Target) -> bool:
        together = [*self.kernels, kernel]
        arguments = {argument for one in together for argument in (*one.regions, *one.counters)}
        return (
            len(together) <= _MOST_KERNELS
            and len(arguments) <= _MOST_ARGUMENTS
            and len({one.group_size for one in together if _has_barriers(one)}) <= target.has_barriers_in_branches
            and all(_is_small(one, target) for one in together)
        )


def _has_barriers(kernel: Kernel) -> bool:
    """The work-items of any other kernel never meet, so they can be regrouped at will."""
    return BARRIER in kernel.source


def _is_small(kernel: Kernel, target: Target) -> bool:
    return not is_open(kernel.groups) and kernel.groups * kernel.group_size <= target.units * _ITEMS_IN_UNIT


def as_launches(commands: Sequence[Command], target: Target, may_share: bool) -> list[Command]:
    result: list[Command] = []
    for is_control, run in itertools.groupby(commands, lambda command: isinstance(command, Control)):
        launches: list[_Launch] = []
        for command in run:
            if isinstance(command, Control):
                result.append(replace(command, bodies=[as_launches(b, target, may_share) for b in command.bodies]))
            else:
                _add_to_earliest(launches, command, target, _REACH if may_share else 0)
        result += [_entry_point(launch.kernels, target) for launch in launches if not is_control]
    return result


def _add_to_earliest(launches: list[_Launch], kernel: Kernel, target: Target, reach: int) -> None:
    recent = itertools.islice(reversed(launches), reach)
    independent = list(itertools.takewhile(lambda launch: not launch.must_precede(kernel), recent))
    chosen = next((launch for launch in reversed(independent) if launch.has_room_for(kernel, target)), None)
    if chosen is None:
        launches.append(chosen := _Launch())
    chosen.add(kernel)


def _entry_point(kernels: Sequence[Kernel], target: Target) -> Kernel:
    """One kernel that calls these. The longest comes first, so that the short ones fill the gaps at its end."""
    kernels = sorted(kernels, key=lambda kernel: -kernel.flops) if len(kernels) > 1 else kernels
    size = next((k.group_size for k in kernels if _has_barriers(k)), max(kernel.group_size for kernel in kernels))
    regions = list(dict.fromkeys(region for kernel in kernels for region in kernel.regions))
    counters = list(dict.fromkeys(counter for kernel in kernels for counter in kernel.counters))
    writes = [region for kernel in kernels for region in kernel.writes]
    names = {region: f"p{i}" for i, region in enumerate(regions)} | {c: f"counter{i}" for i, c in enumerate(counters)}
    functions = {source: f"KERNEL_{i}" for i, source in enumerate(dict.fromkeys(k.source for k in kernels))}

    parameters = [OpenCL().pointer(region, f"restrict {names[region]}", region in writes) for region in regions]
    parameters += [f"const i64 {names[counter]}" for counter in counters]
    parameters += ["local int16 *memory"]  # Its type makes the driver align it.
    lines = [
        *(source.replace("KERNEL", name, 1) for source, name in functions.items()),
        f"kernel __attribute__((reqd_work_group_size({size}, 1, 1))) void KERNEL({', '.join(parameters)}) {{",
        "  local char *scratch = (local char *)memory;",
        "  const i64 group = get_group_id(0), member = get_local_id(0);",
    ]
    calls = {k: f"{functions[k.source]}({', '.join(names[x] for x in (*k.regions, *k.counters))}" for k in kernels}
    body, groups = _in_ranges(calls, size, target) if target.is_gpu or len(kernels) == 1 else _in_shares(calls, target)
    return replace(
        kernels[0],
        source="\n".join([*lines, *body, "}"]),
        regions=regions,
        writes=writes,
        counters=counters,
        groups=groups,
        group_size=size,
        scratch_bytes=max(CACHE_LINE, *(kernel.scratch_bytes for kernel in kernels)),
        nodes=tuple(dict.fromkeys(node for kernel in kernels for node in kernel.nodes)),
        flops=sum(kernel.flops for kernel in kernels),
        schedule="; ".join(kernel.schedule for kernel in kernels if kernel.schedule),
    )


def _in_ranges(calls: Mapping[Kernel, str], size: int, target: Target) -> tuple[list[str], int]:
    """The lines by which each kernel gets a range of the work-groups, and how many groups that takes."""
    lines, groups = list[str](), 0
    for kernel, start in calls.items():
        call = _regrouped_call(start, kernel, f"(group - {groups})", size, target)
        groups += kernel.groups if kernel.group_size == size else ceil_div(kernel.groups * kernel.group_size, size)
        condition = f"if (group < {groups}) " if len(lines) < len(calls) - 1 else ""
        lines.append(f"  {'else ' * bool(lines)}{condition}{{ {call} }}")
    return lines, groups


def _in_shares(calls: Mapping[Kernel, str], target: Target) -> tuple[list[str], int]:
    """A CPU's driver gives each thread a run of groups, which could be all of the longest kernel's. So there is one
    group for each core, and it takes a share of every kernel. The cores take turns at being left with less."""
    lines, cores = [], target.units
    for turn, (kernel, start) in enumerate(calls.items()):
        first, end = (f"((group + {turn}) % {cores} + {i}) * {kernel.groups} / {cores}" for i in (0, 1))
        lines.append(f"  for (i64 item = {first}; item < {end}; item++) {start}, item, scratch);")
    return lines, cores


def _regrouped_call(start: str, kernel: Kernel, group: str, size: int, target: Target) -> str:
    """Completes the call of a kernel's function, in a launch whose work-groups have `size` items."""
    if kernel.group_size == size:
        return f"{start}, {group}, {'member, ' * target.is_gpu}scratch);"
    return (
        f"const u32 item = {group} * {size} + member; if (item < {kernel.groups * kernel.group_size}) "
        f"{start}, item / {kernel.group_size}, item % {kernel.group_size}, scratch);"
    )
