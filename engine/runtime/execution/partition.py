"""Cuts a Program into segments, each of which one device compiles whole, and finds what must pass between ranks."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from tfl.engine.graph.device_names import DeviceName, parse_device
from tfl.engine.graph.nodes import asked_device, error_at
from tfl.engine.program.calls import callee_of
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Instr, Origin, Program, Tensor, all_instrs, bodies, copy_instr, rewritten
from tfl.engine.program.open_programs import at_sizes
from tfl.engine.program.open_sizes import assuming, current_assumptions
from tfl.engine.program.registry import Kind
from tfl.engine.program.sizes import value_of
from tfl.engine.program.verifier import verified
from tfl.engine.runtime.device import Device, Devices, Executable, Lifetimes, Remote, Stored, Timing
from tfl.engine.runtime.execution.dataflow import Dataflow, Segment, Transfer
from tfl.engine.runtime.execution.memory_limits import (
    allocating_on,
    require_finite_work,
    require_room,
    require_room_for_variable,
    unfused_footprint,
)
from tfl.engine.runtime.execution.resized import Resized
from tfl.engine.runtime.execution.segments import Item, cut, rough_seconds
from tfl.graphio.diagnostics import TflError, counted

_ANY = "any device"
_dtype_of = operator.attrgetter("dtype")
_LONG_EXCHANGE = 2**19  # Elements, which take a network much longer than handing over to a thread takes.


class Variables(NamedTuple):
    """The node of each input and output that is a variable, by position."""

    read: Mapping[int, Origin | None] = {}
    written: Mapping[int, Origin | None] = {}
    steady: Sequence[int] = ()  # The inputs that are read and not written.
    as_written: bool = False
    replaces: Mapping[int, int] = {}  # The input of which an output is the new value.

    @property
    def lifetimes(self) -> Lifetimes:
        resident = range(min(self.written), max(self.written) + 1) if self.written else ()
        return Lifetimes(resident, self.steady, self.as_written, self.replaces)


class Placement:
    """Which rank and device a node runs on."""

    def __init__(
        self, devices: Devices, preferred: Device, ask: Callable[[Origin | None], str | None] = asked_device
    ) -> None:
        self.devices, self.preferred, self.ask = devices, preferred, ask
        self._found: dict[str | None, tuple[int, Device | None]] = {None: self._find(DeviceName())}

    def __getitem__(self, origin: Origin | None) -> tuple[int, Device | None]:
        """The device is None on any other rank."""
        asked = self.ask(origin)
        if asked and asked not in self._found:
            try:
                self._found[asked] = self._find(parse_device(asked))
            except TflError as error:
                raise error_at(origin, error.first.message, error.first.help, "device") from None
        return self._found[asked or None]

    def kinds(self, origins: Collection[Origin | None]) -> dict[Origin | None, str]:
        """The kind of device that each node runs on. All ranks must ask together."""
        own = {i: device.kind for i, origin in enumerate(origins) if (device := self[origin][1])}
        kinds = {i: kind for part in self.devices.world.gather(own) for i, kind in part.items()}
        return {origin: kinds[i] for i, origin in enumerate(origins)}

    def _find(self, name: DeviceName) -> tuple[int, Device | None]:
        rank, world = name.worker or 0, self.devices.world
        if rank >= world.size:
            message = f"there is no {name}, since this run has {counted(world.size, 'worker')}"
            raise TflError(message, help=f"pass --workers {rank + 1}, or start it with mpiexec")
        if rank != world.rank:
            return rank, None
        takes_any = name.number is None and name.kind in (None, self.preferred.kind)
        return rank, self.preferred if takes_any else self.devices.named(name.local)


class _Lane(NamedTuple):
    rank: int
    device: str
    alone: int | None = None  # The position of an instruction that must be a segment by itself.


class Plan:
    """This rank's compiled segments."""

    def __init__(self, program: Program, placement: Placement, variables: Variables) -> None:
        self.program, self.placement, self.variables = program, placement, variables
        self.device, self.world = placement.preferred, placement.devices.world
        self.fallbacks: list[Instr] = []  # What the chosen device lacks.
        self.flow: Dataflow | None = None
        self.sizes: Mapping[str, int] = {}  # Of the open dimensions.
        self._devices: dict[str, Device] = {}
        tensors = itertools.chain(program.inputs, (t for instr in all_instrs(program) for t in instr.outputs))
        self._tensor_bytes = Counter(tensor.nbytes for tensor in tensors) if current_assumptions() else {}
        for position, node in variables.read.items():
            if device := placement[node][1]:
                require_room_for_variable(node, program.inputs[position].nbytes, device)
        instrs = [instr for instr in program.instrs if not instr.prim.is_source]
        lanes = self._lanes(instrs)
        sources = list(dict.fromkeys(tensor for tensor in program.outputs if _is_source(tensor)))
        if self.world.size == 1 and set(lanes) <= {_Lane(0, self.device.name)} and self._can_give(program.outputs):
            self.segments = [_compiled(self.device, program, variables.lifetimes)]
        else:
            self._partition(instrs, lanes, sources)

    @property
    def overwriter(self) -> Executable | None:
        """The step, if it writes variables in place, and so needs a `commit`."""
        return self.segments[0].executable if self.flow is None and self.segments[0].executable.overwrites else None

    def _can_give(self, outputs: Sequence[Tensor]) -> bool:
        """An input that is also an output has no instruction, and yet the device would have to copy it."""
        copies = [Instr("reshape", [t], [t.like()], {}) for t in outputs if t.producer is None]
        sources = [t.producer for t in outputs if t.producer and _is_source(t)]
        return all(map(self.device.supports, [*copies, *sources]))

    def _lanes(self, instrs: Sequence[Instr]) -> list[_Lane]:
        """Each rank decides for its own devices, since only it knows what they lack."""
        own: dict[int, _Lane] = {}
        place_of = functools.cache(self.placement.__getitem__)
        usual: dict[Hashable, _Lane] = {}  # Of the primitives, in their types, that a device was seen to have.
        for i, instr in enumerate(instrs):
            rank, asked = place_of(instr.origin)
            kind = (asked, instr.prim, *map(_dtype_of, instr.inputs), instr.outputs[0].dtype)
            if lane := usual.get(kind):
                own[i] = lane
            elif asked:
                device = self._able(instr, asked)
                self._devices[device.name] = device
                is_apart = instr.prim == "call" and (device.calls_apart or _is_long_exchange(instr))
                own[i] = _Lane(rank, device.name, i if is_apart else None)
                if device is asked and instr.prim.kind not in (Kind.CONTROL, Kind.OTHER):
                    usual[kind] = own[i]
        outline = [(instr.prim, instr.output.shape) for instr in instrs] if self.world.size > 1 else []
        outlines, decided = zip(*self.world.gather((outline, own)), strict=True)
        if any(other != outline for other in outlines):
            help = "give them all the same graph, feeds and version of tfl"
            raise TflError("the workers do not agree on the step to run", help=help, code="workers")
        lanes = {i: lane for part in decided for i, lane in part.items()}
        return [lanes[i] for i in range(len(instrs))]

    def _able(self, instr: Instr, device: Device) -> Device:
        lacking = lacked(instr, device.supports) if device is not self.placement.devices.host else []
        if not ((callee := callee_of(instr)) and callee.is_collective):
            self.fallbacks += lacking
        return self.placement.devices.host if lacking else device

    def _partition(self, instrs: Sequence[Instr], lanes: Sequence[_Lane], sources: list[Tensor]) -> None:
        program, world = self.program, self.world
        maker = {tensor: i for i, instr in enumerate(instrs) for tensor in instr.outputs}
        items = [
            Item({maker[t] for t in instr.inputs if t in maker}, rough_seconds(instr), instr.prim.needs_no_kernel)
            for instr in instrs
        ]
        is_spread = len({self.placement[instr.origin] for instr in instrs}) > 1 or world.size > 1
        parts = cut(items, lanes, is_spread or any(map(_is_long_exchange, instrs)))
        part_of = {t: index for index, part in enumerate(parts) for i in part for t in instrs[i].outputs}
        used = [dict.fromkeys(t for i in part for t in instrs[i].inputs if not _is_source(t)) for part in parts]
        needs = [[tensor for tensor in tensors if part_of.get(tensor) != index] for index, tensors in enumerate(used)]
        # Where each tensor is wanted: on a device, or with None on the host of a rank.
        wanted: dict[Tensor, dict[tuple[int, str | None], None]] = {}
        for part, tensors in zip(parts, needs, strict=True):
            for tensor in tensors:
                wanted.setdefault(tensor, {})[lanes[part[0]][:2]] = None
        for position, tensor in enumerate(program.outputs):
            if position in self.variables.written:
                wanted.setdefault(tensor, {})[self.placement[self.variables.written[position]][0], _ANY] = None
            else:  # Every rank gets what is fetched, and the status, so that all take the same course.
                wanted.setdefault(tensor, {}).update({(rank, None): None for rank in range(world.size)})

        steady = {program.inputs[i] for i in self.variables.steady}
        gives: list[list[Tensor]] = [[] for _ in parts]
        for tensor in filter(part_of.__contains__, wanted):
            gives[part_of[tensor]].append(tensor)
        self.segments = []
        for part, inputs, outputs in zip(parts, needs, gives, strict=True):
            if (lane := lanes[part[0]]).rank == world.rank:
                stays = [i for i, t in enumerate(outputs) if wanted[t].keys() <= {lane[:2], (lane.rank, _ANY)}]
                unchanging = [i for i, tensor in enumerate(inputs) if tensor in steady]
                lifetimes = Lifetimes(stays, unchanging, self.variables.as_written)
                self.segments.append(_compiled(self._devices[lane.device], Program(inputs, outputs), lifetimes))
        if sources:
            self.segments.insert(0, _compiled(self.placement.devices.host, Program([], sources), Lifetimes()))

        made_on = {tensor: lanes[i].rank for tensor, i in maker.items()}
        made_on |= {program.inputs[i]: self.placement[node][0] for i, node in self.variables.read.items()}
        transfers = [
            Transfer(tensor, made_on[tensor], rank)
            for tensor, places in wanted.items()
            for rank in dict.fromkeys(rank for rank, _ in places)
            if made_on.get(tensor, rank) != rank
        ]
        self.flow = Dataflow(self.segments, transfers, program.outputs, world)

    def resize(self, sizes: Mapping[str, int]) -> None:
        if sizes == self.sizes:
            return
        self.sizes = {}  # In case this fails half way.
        all_bytes = sum(value_of(nbytes, sizes) * count for nbytes, count in self._tensor_bytes.items())
        for segment in self.segments:
            if all_bytes > segment.device.largest_tensor_bytes:  # Only then is it worth the time.
                _require_room_at(sizes, segment)
            with allocating_on(segment.device.name):
                segment.executable.resize(sizes)
        self.sizes = sizes

    def keep(self, node: Origin | None, value: Array) -> Stored:
        """A variable's value, put where the variable belongs."""
        rank, device = self.placement[node]
        if device is None:
            return Remote(value.dtype, value.shape, rank)
        if device is self.placement.devices.host:  # It is there already.
            return value
        with allocating_on(device.name):
            return device.keep(value)

    def run(self, inputs: Sequence[Stored], timings: list[Timing] | None = None) -> list[Stored]:
        if self.flow is None:
            return self.segments[0].executable.run(inputs, timings)
        given = dict(zip(self.program.inputs, inputs, strict=True))
        if self.world.size == 1:
            values = self.flow.run(given, timings)
            return [values[tensor] for tensor in self.program.outputs]
        values = self.flow.run({tensor: x for tensor, x in given.items() if type(x) is not Remote}, timings)
        homes = {position: self.placement[node][0] for position, node in self.variables.written.items()}
        return [
            values[t] if homes.get(i, self.world.rank) == self.world.rank else Remote(t.dtype, t.shape, homes[i])
            for i, t in enumerate(self.program.outputs)
        ]


def _is_long_exchange(instr: Instr) -> bool:
    """It gets a segment of its own, so that the device can go on with the backward pass meanwhile."""
    callee = callee_of(instr)
    return bool(callee and callee.is_collective) and sum(x.size for x in instr.outputs) >= _LONG_EXCHANGE


def _is_source(tensor: Tensor) -> bool:
    """Such a tensor is made again in each segment that uses it."""
    return tensor.prim is not None and tensor.prim.is_source


def lacked(instr: Instr, supports: Callable[[Instr], bool]) -> list[Instr]:
    """What a device lacks of an instruction and its bodies. Only the host makes calls inside a loop or branch."""
    inner = [other for body in bodies(instr) for other in all_instrs(body)]
    return [instr] * (not supports(instr)) + [other for other in inner if other.prim == "call" or not supports(other)]


def _compiled(device: Device, program: Program, lifetimes: Lifetimes) -> Segment:
    if current_assumptions() and not device.takes_open_sizes:
        return Segment(device, program, Resized(device, program, lifetimes))
    if device.fuses:
        require_finite_work(program)
    elif not current_assumptions():
        require_room(program, unfused_footprint(program), device)
    # A compiler's rewrites follow a tensor to its producer, and must not find one that lies in another segment.
    own = rewritten(program, copy_instr) if device.fuses and any(x.producer for x in program.inputs) else program
    with allocating_on(device.name):
        return Segment(device, program, device.compile(verified(own), lifetimes))


def _require_room_at(sizes: Mapping[str, int], segment: Segment) -> None:
    with assuming(None):
        program = at_sizes(segment.program, sizes)
    if footprint := segment.executable.footprint(sizes):
        require_finite_work(program)
    require_room(program, footprint or unfused_footprint(program), segment.device)
