"""The Session: it owns the variables, caches a plan for each kind of step, and commits the steps that succeed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfl.engine.graph.device_names import parse_device
from tfl.engine.graph.nodes import Graph, Ref, asked_device, error_at
from tfl.engine.ops.kernels import has_kernels, use_kernels
from tfl.engine.ops.step import Variable
from tfl.engine.program.dims import format_shape, is_symbolic
from tfl.engine.program.dtypes import INT64, UINT32, Array, dtype_name
from tfl.engine.program.ir import Origin, Program
from tfl.engine.program.simplify import simplify
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.device import Device, Devices, Remote, Stored, Timing, to_host
from tfl.engine.runtime.feeds import conform, feed_target
from tfl.engine.runtime.partition import Placement, Plan, Variables
from tfl.engine.runtime.simplified_step import Simplified, simplified
from tfl.engine.runtime.step_program import Lowered, Mode, lower
from tfl.graphio.diagnostics import TflError, byte_size

_MOST_PLANS = 32
_USUAL = Mode()


class Share(NamedTuple):
    """The part of a batch that a step computes."""

    first: int = 0
    total: int = 0
    weight: float = 1.0  # In a mean over ranks.


WHOLE = Share()


@dataclass
class Prepared:
    """A compiled step, good for all feeds of its shapes, as long as those in `fixed` keep their values."""

    lowered: Lowered
    plan: Plan
    fixed: dict[Ref, Array]
    read: list[Variable]


class Placer(Protocol):
    """Chooses devices for the nodes of each step before it is compiled."""

    name: str

    def place(self, step: Simplified) -> None: ...


class Session:
    def __init__(
        self, graph: Graph, devices: Devices, seed: int | None = None, optimize: bool = True, expected_steps: int = 1
    ) -> None:
        self.graph = graph
        self.devices = devices
        self.optimize = optimize
        self.expected_steps = expected_steps
        self.seed = graph.document.seed if seed is None else seed
        self.step = 0
        self.variables: dict[str, Stored] = {}
        self.device: Device | None = None  # Chosen when the first step is compiled.
        self.placer: Placer | None = None
        self.device_of: Callable[[Origin | None], str | None] = asked_device
        self.timings: list[Timing] | None = None  # Set it to a list to record every kernel's run.
        self.on_compile: Callable[[Plan], None] = lambda plan: None
        self._prepared: dict[Hashable, list[Prepared]] = {}

    @property
    def device_name(self) -> str:
        return self.placer.name if self.placer else (self.device or self.devices.host).name

    def run(
        self, fetches: Sequence[str], feeds: Mapping[str, Any] | None = None, mode: Mode = _USUAL
    ) -> dict[str, Any]:
        """Runs one step. Each result is an array, a list of them for an op with several, or None for a group."""
        refs = [self.graph.require(name, "--fetch") for name in fetches]
        results = self.evaluate(refs, self.conformed(feeds or {}), mode)
        self.step += 1
        return dict(zip(fetches, results, strict=True))

    def conformed(self, feeds: Mapping[str, Any]) -> dict[Ref, Array]:
        return {(ref := feed_target(self.graph, name)): conform(ref, value) for name, value in feeds.items()}

    def evaluate(
        self,
        fetches: Sequence[Ref],
        feeds: Mapping[Ref, Array],
        mode: Mode = _USUAL,
        share: Share = WHOLE,
        commit: bool = True,
    ) -> list[Any]:
        """Computes the fetches and commits the writes, without counting a step."""
        for ref, fed in feeds.items() if mode.check_numerics else ():
            if fed.dtype.kind == "f" and not np.isfinite(fed).all():
                raise error_at(ref.node, f"{ref.name}: it was fed NaN or an infinity", code="not-finite")
        prepared = self.prepare(fetches, feeds, mode)
        lowered = prepared.lowered
        self.initialize(lowered, prepared.read, feeds)
        for variable in prepared.read:
            _require_fit(variable, value := self.variables[variable.name])
            if isinstance(value, np.ndarray):
                self.variables[variable.name] = prepared.plan.keep(variable.start.origin, value)
        inputs = step_inputs(self.step, self.seed, share, feeds, [self.variables[v.name] for v in prepared.read])
        *results, status = prepared.plan.run(inputs, self.timings)
        _raise_failure(lowered, status, mode.replicas or ALONE)
        if commit:
            names = [variable.name for variable in lowered.written]
            self.variables.update(zip(names, results[len(lowered.fetched) :], strict=True))
        return [_filled(layout, results) for layout in lowered.layout]

    def prepare(self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode = _USUAL) -> Prepared:
        key = (mode, len(fetches), *fetches, *[(ref, value.shape, value.dtype) for ref, value in feeds.items()])
        candidates = self._prepared.pop(key, [])
        self._prepared[key] = candidates  # Most recently used last.
        for prepared in candidates:
            if not prepared.fixed or all(np.array_equal(feeds[ref], value) for ref, value in prepared.fixed.items()):
                return prepared
        candidates[:] = [self._compile(fetches, feeds, mode), *candidates[:_MOST_PLANS]]
        if len(self._prepared) > _MOST_PLANS:
            del self._prepared[next(iter(self._prepared))]
        return candidates[0]

    def forget_plans(self) -> None:
        self._prepared.clear()

    def _compile(self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode) -> Prepared:
        lowered, program = lower(self.graph, fetches, feeds, mode)
        step = simplified(lowered, program, self.optimize)
        for variable in step.read:
            need, have = variable.start.nbytes, self.devices.host.memory_bytes
            if is_symbolic(need):
                raise lowered.unsized_error(variable.start.origin)
            if need > have:
                message = f"the variable {variable.name} needs {byte_size(need)} of memory, of {byte_size(have)} in all"
                raise error_at(variable.start.origin, message, "use a smaller shape", "memory")
        if self.device is None or self.device is self.devices.host:
            self.device = self.devices.preferred(step.program, self.expected_steps)
        if self.placer:
            self.placer.place(step)
        placement = Placement(self.devices, self.device, self.device_of)
        if has_kernels(program):
            kinds = placement.kinds({instr.origin: None for instr in program.instrs})
            step = simplified(lowered, use_kernels(program, kinds), self.optimize)
        plan = Plan(step.program, placement, step.variables)
        self.on_compile(plan)
        fixed = {ref: feeds[ref].copy() for ref, tensor in lowered.feeds.items() if tensor.value is not None}
        return Prepared(lowered, plan, fixed, step.read)

    def initialize(self, lowered: Lowered, needed: list[Variable], feeds: Mapping[Ref, Array]) -> None:
        """Computes initial values on the host and as at step 0, so that they never depend on device or timing."""
        if not (missing := [variable for variable in needed if variable.name not in self.variables]):
            return
        program, read, given = lowered.initializer(missing, lambda variable: variable.name in self.variables)
        plan = Plan(simplify(program), Placement(HostOnly(self.devices.host), self.devices.host, anywhere), Variables())
        known = self._on_host([variable.name for variable in read])
        *values, status = plan.run(step_inputs(0, self.seed, WHOLE, feeds, list(known.values())))
        _raise_failure(lowered, status, ALONE)
        self.variables.update({variable.name: value for variable, value in zip(given, values, strict=True)})

    def _on_host(self, names: Sequence[str]) -> dict[str, Array]:
        """Where a step is split over ranks they must all ask together, since each holds only its own variables."""
        world, values = self.devices.world, {name: self.variables[name] for name in names}
        elsewhere = {name: value.rank for name, value in values.items() if isinstance(value, Remote)}
        holders = {name: rank for part in world.gather(elsewhere) for name, rank in part.items()}
        here = {name: to_host(value) for name, value in values.items() if name not in elsewhere}
        for name in sorted(holders):
            here[name] = world.broadcast(here.get(name, np.empty(0)), holders[name])
        return {name: here[name] for name in names}

    def values(self) -> dict[str, Array]:
        """Every variable of the graph, and any optimizer state. Those that no step has needed are initialised."""
        missing = [Ref(node) for name, node in self.graph.variables.items() if name not in self.variables]
        if missing and not self._try_to_initialize(missing):
            for ref in missing:
                self._try_to_initialize([ref])
        return self._on_host(list(self.variables))

    def _try_to_initialize(self, variables: list[Ref]) -> bool:
        try:
            lowered, _ = lower(self.graph, variables, {}, _USUAL)
            self.initialize(lowered, lowered.read, {})
        except TflError as error:
            if error.first.code not in ("missing-feed", "uninitialized"):
                raise
            return False
        return True


class HostOnly(Devices):
    def __init__(self, host: Device) -> None:
        self.host = host

    def preferred(self, program: Program, steps: int) -> Device:
        return self.host

    def named(self, name: str) -> Device:
        return self.host


def on_this_worker(origin: Origin | None) -> str | None:
    """For running a graph that is split over workers in one process."""
    return (asked := asked_device(origin)) and parse_device(asked).local


def anywhere(origin: Origin | None) -> None:
    return None


def _require_fit(variable: Variable, value: Stored) -> None:
    if value.shape != variable.start.shape or value.dtype != variable.start.dtype:
        kinds = [f"{dtype_name(x.dtype)} {format_shape(x.shape)}" for x in (value, variable.start)]
        message = f"the variable {variable.name} holds {kinds[0]}, and this step needs {kinds[1]}"
        raise error_at(variable.start.origin, message, "a variable keeps its type and shape", "shape")


def step_inputs(step: int, seed: int, share: Share, feeds: Mapping[Ref, Array], read: Sequence[Stored]) -> list[Stored]:
    return [np.array(step, INT64), *_settings(seed, share), *feeds.values(), *read]


@functools.lru_cache(maxsize=4)
def _settings(seed: int, share: Share) -> list[Array]:
    return [np.array([seed % 2**32, seed // 2**32], UINT32), np.array(share[:2], UINT32), np.array(share.weight)]


def _raise_failure(lowered: Lowered, status: Stored, replicas: World) -> None:
    """A step that fails on one rank fails on all."""
    failure = int(to_host(status))
    if replicas.largest(failure)[0]:
        diagnostics = None
        if failure:
            check, message = lowered.checks.explain(failure)
            message = f"{check.origin.name}: {message}" if check.origin else message
            diagnostics = error_at(check.origin, message, code=check.code).diagnostics
        raise TflError.of(next(filter(None, replicas.gather(diagnostics))))


def _filled(layout: Any, results: list[Stored]) -> Any:
    if isinstance(layout, list):
        return [_filled(item, results) for item in layout]
    return None if layout is None else to_host(results[layout])
