"""The Session: it owns the variables, caches a plan for each kind of step, and commits the steps that succeed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import Graph, Ref, error_at
from tfl.engine.ops.step import Variable
from tfl.engine.program.chains import order_products
from tfl.engine.program.dims import format_shape
from tfl.engine.program.dtypes import INT64, UINT32, Array, dtype_name
from tfl.engine.program.ir import Program
from tfl.engine.program.simplify import simplify
from tfl.engine.runtime.device import Device, Devices, Lifetimes, Stored, Timing, to_host
from tfl.engine.runtime.feeds import conform, feed_target
from tfl.engine.runtime.lowering import Lowered, Mode, lower
from tfl.engine.runtime.partition import Plan
from tfl.graphio.diagnostics import TflError

_MOST_PLANS = 32
_USUAL = Mode()


@dataclass
class Prepared:
    """A compiled step, good for all feeds of its shapes, as long as those in `fixed` keep their values."""

    lowered: Lowered
    plan: Plan
    fixed: dict[Ref, Array]
    read: list[Variable]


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
        self.timings: list[Timing] | None = None  # Set it to a list to record every kernel's run.
        self.on_compile: Callable[[Plan], None] = lambda plan: None
        self._prepared: dict[Hashable, list[Prepared]] = {}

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
        share: tuple[int, int] = (0, 0),
        commit: bool = True,
    ) -> list[Any]:
        """Computes the fetches and commits the writes, without counting a step.

        With `mode.split_dimension`, `share` is the position of the first example and the whole batch's size.
        """
        for ref, fed in feeds.items() if mode.check_numerics else ():
            if fed.dtype.kind == "f" and not np.isfinite(fed).all():
                raise error_at(ref.node, f"{ref.name}: it was fed NaN or an infinity", code="not-finite")
        prepared = self.prepare(fetches, feeds, mode)
        lowered = prepared.lowered
        if missing := [variable for variable in prepared.read if variable.name not in self.variables]:
            self._initialize(lowered, missing, feeds)
        for variable in prepared.read:
            if isinstance(value := self.variables[variable.name], np.ndarray):
                self.variables[variable.name] = prepared.plan.device.keep(value)
        inputs = self._inputs(self.step, share, feeds, prepared.read)
        *results, status = prepared.plan.run(inputs, self.timings)
        _raise_failure(lowered, status)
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
        program = order_products(simplify(program)) if self.optimize else simplify(program, optimize=False)
        # Simplifying drops the marks of differentiation, and with them some reads.
        first_read = len(program.inputs) - len(lowered.read)
        used = program.used_inputs()[first_read:]
        read = [variable for variable, is_used in zip(lowered.read, used, strict=True) if is_used]
        program.inputs[first_read:] = [
            t for t, is_used in zip(program.inputs[first_read:], used, strict=True) if is_used
        ]
        if self.device is None or self.device is self.devices.host:
            self.device = self.devices.preferred(program, self.expected_steps)
        steady = [first_read + i for i, variable in enumerate(read) if variable not in lowered.tracer.step.latest]
        lifetimes = Lifetimes(range(len(lowered.fetched), len(program.outputs) - 1), steady)
        plan = Plan(program, self.devices, self.device, lifetimes)
        self.on_compile(plan)
        fixed = {ref: feeds[ref].copy() for ref, tensor in lowered.feeds.items() if tensor.value is not None}
        return Prepared(lowered, plan, fixed, read)

    def _inputs(
        self, step: int, share: tuple[int, int], feeds: Mapping[Ref, Array], read: list[Variable]
    ) -> list[Stored]:
        values = [self.variables[variable.name] for variable in read]
        for variable, value in zip(read, values, strict=True):
            if value.shape != variable.start.shape or value.dtype != variable.start.dtype:
                kinds = [f"{dtype_name(x.dtype)} {format_shape(x.shape)}" for x in (value, variable.start)]
                message = f"the variable {variable.name} holds {kinds[0]}, and this step needs {kinds[1]}"
                raise error_at(variable.start.origin, message, "a variable keeps its type and shape", "shape")
        return [
            np.array(step, INT64),
            _pair(self.seed % 2**32, self.seed // 2**32),
            _pair(*share),
            *feeds.values(),
            *values,
        ]

    def _initialize(self, lowered: Lowered, missing: list[Variable], feeds: Mapping[Ref, Array]) -> None:
        """Computes initial values on the host and as at step 0, so that they never depend on device or timing."""
        program, read, given = lowered.initializer(missing, lambda variable: variable.name in self.variables)
        *values, status = self._on_host(program).run(self._inputs(0, (0, 0), feeds, read))
        _raise_failure(lowered, status)
        self.variables.update({variable.name: value for variable, value in zip(given, values, strict=True)})

    def _on_host(self, program: Program) -> Plan:
        return Plan(simplify(program), HostOnly(self.devices.host), self.devices.host, Lifetimes())

    def values(self) -> dict[str, Array]:
        """Every variable of the graph, and any optimizer state. Those that no step has needed are initialised."""
        missing = [Ref(node) for name, node in self.graph.variables.items() if name not in self.variables]
        if missing and not self._try_to_initialize(missing):
            for ref in missing:
                self._try_to_initialize([ref])
        return {name: to_host(value) for name, value in self.variables.items()}

    def _try_to_initialize(self, variables: list[Ref]) -> bool:
        try:
            lowered, _ = lower(self.graph, variables, {}, _USUAL)
            self._initialize(lowered, lowered.read, {})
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


@functools.lru_cache(maxsize=4)
def _pair(first: int, second: int) -> Array:
    return np.array([first, second], UINT32)


def _raise_failure(lowered: Lowered, status: Stored) -> None:
    if failure := int(to_host(status)):
        check, message = lowered.checks.explain(failure)
        raise error_at(check.origin, f"{check.origin.name}: {message}" if check.origin else message, code=check.code)


def _filled(layout: Any, results: list[Stored]) -> Any:
    if isinstance(layout, list):
        return [_filled(item, results) for item in layout]
    return None if layout is None else to_host(results[layout])
