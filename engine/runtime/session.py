"""The Session: it keeps a plan for each kind of step, and commits the steps that succeed to its State."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from tfl.engine.graph.device_names import parse_device
from tfl.engine.graph.nodes import Graph, Ref, asked_device, error_at
from tfl.engine.ops.kernels import has_kernels, use_kernels
from tfl.engine.program.blockwise import in_blocks
from tfl.engine.program.dims import Shape, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Known, Origin, Program
from tfl.engine.program.open_sizes import assuming, current_assumptions
from tfl.engine.program.simplify import simplify
from tfl.engine.program.world import ALONE, World
from tfl.engine.runtime.device import Choice, Device, Devices, Job, Remote, Stored, Timing, to_host, viewed
from tfl.engine.runtime.execution.partition import Placement, Plan, Variables
from tfl.engine.runtime.feeds import conform, feed_target
from tfl.engine.runtime.lowering.dynamic_shapes import Opening, Openings, has_single
from tfl.engine.runtime.lowering.signature import SETTINGS, WHOLE, Share, Signature
from tfl.engine.runtime.lowering.step_program import Lowered, Mode, lower
from tfl.engine.runtime.lowering.traces import Traced, Traces
from tfl.engine.runtime.simplified_step import Simplified, simplified
from tfl.engine.runtime.state.encoded_weights import EncodedWeights, Unstorable
from tfl.engine.runtime.state.narrow_weights import is_on_device, narrow_formats
from tfl.engine.runtime.state.sharded_optimizer import take_parts
from tfl.engine.runtime.state.sparse_updates import apply_patch
from tfl.engine.runtime.state.state import State
from tfl.engine.runtime.state.variable_bindings import Reads
from tfl.graphio.data.tensors.file_bytes import mapping_of
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import Diagnostic, TflError, byte_size
from tfl.graphio.input_watch import require_unchanged
from tfl.graphio.signals import holding_endings

_MOST_PLANS = 32
_MOST_SINGLES = 16  # Runs in a row with an open size of 1, as in generating text, before it gets its own kernels.
_LONG_JOB = 1000  # Steps.
_ENDLESS_JOB = 10**9  # So that only the speed of a step counts. The clock has shown that it is worth compiling.
_USUAL = Mode()


@dataclass
class Prepared:
    """A compiled step, good for all feeds that its signature holds for."""

    signature: Signature
    plan: Plan
    trial_seconds: float = math.inf  # How much longer it may run before its device is chosen again.
    reads: Reads | None = None  # Set when it first runs.


@dataclass
class _Kind:
    """The steps that differ only in their feeds' sizes and values."""

    openings: Openings = field(default_factory=Openings)
    steps: list[Prepared] = field(default_factory=list)  # Those with fewer open sizes first.
    last: tuple[list[Shape], Prepared] | None = None
    singles: int = 0  # How many runs in a row have made an open size 1.


class Placer(Protocol):
    """Chooses devices for the nodes of each step before it is compiled."""

    name: str

    def place(self, step: Simplified) -> None: ...


class Session:
    def __init__(
        self,
        graph: Graph,
        devices: Devices,
        state: State | None = None,
        *,
        seed: int | None = None,
        optimize: bool = True,
        expected_steps: int | None = 1,
        opening: Opening = Opening.DATA_DEPENDENT,
        quantize: str | None = None,
        traces: Traces | None = None,
        placer: Placer | None = None,
        device_of: Callable[[Origin | None], str | None] = asked_device,
        on_compile: Callable[[Plan], None] = lambda plan: None,
        timings: list[Timing] | None = None,
    ) -> None:
        self.graph, self.devices, self.state = graph, devices, state or State()
        self.seed = graph.document.seed if seed is None else seed
        self.optimize, self.opening = optimize, opening
        self.expected_steps = expected_steps  # None in a session or a stream.
        self.quantize = quantize  # The storage format of the large weights that a step does not write.
        self.traces = traces or Traces()  # A placer and a plugin's kernels need one that keeps nothing.
        self.placer, self.device_of, self.on_compile = placer, device_of, on_compile
        self.timings = timings  # If it is a list, every kernel's run is added to it.
        self.device: Device | None = None  # Chosen when the first step is compiled.
        self.lock = threading.RLock()  # A plan has one set of buffers, so steps take turns.
        self.is_serving = False  # Whether to compile for speed at once, and then never again for speed alone.
        self.changing: tuple[str, ...] = ()  # Variables that no step should pack or hold, since they are soon replaced.
        self._encoded = EncodedWeights()
        self._committed_from: set[object] = set()  # The mapped files of constants that commits may have read.
        self._kinds: dict[Hashable, _Kind] = {}
        # The step that was compiled last, until a step runs. Its variables' initial values need its trace.
        self._fresh: tuple[Prepared, Lowered] | None = None
        self._ahead: dict[str, tuple[Lowered, Program]] = {}  # Steps that are traced, and not yet compiled.

    def fork(self, with_locals: bool = True) -> Session:
        """A session with a state of its own, which shares this one's compiled steps and its copy of the weights."""
        with self.lock:
            other = copy.copy(self)
            other.state = self.state.fork(() if with_locals else self._local_names())
        return other

    def reset_locals(self) -> None:
        """The variables tagged `local_variables`, such as a conversation's cache, start afresh."""
        with self.lock:
            self.state = self.state.fork(self._local_names())

    def _local_names(self) -> set[str]:
        return {name for name, node in self.graph.variables.items() if "local_variables" in node.collections}

    @contextlib.contextmanager
    def expecting(self, steps: int | None, opening: Opening | None) -> Iterator[None]:
        """For the steps inside, which are part of a longer job, or have other sizes than this session's usual ones."""
        with self.lock:
            usual = self.expected_steps, self.opening
            self.expected_steps, self.opening = usual[0] and (steps or usual[0]), opening or usual[1]
            try:
                yield
            finally:
                self.expected_steps, self.opening = usual

    @property
    def device_name(self) -> str:
        return self.placer.name if self.placer else (self.device or self.devices.host).name

    def run(
        self, fetches: Sequence[str], feeds: Mapping[str, Any] | None = None, mode: Mode = _USUAL
    ) -> dict[str, Any]:
        """Runs one step. Each result is an array, a list of them for an op with several, or None for a group."""
        refs = [self.graph.require(name, "--fetch") for name in fetches]
        with self.lock:
            results = self.evaluate(refs, self.conformed(feeds or {}), mode, counts=True)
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
        counts: bool = False,
    ) -> list[Any]:
        """Computes the fetches and commits the writes. If it `counts`, the step's number goes up with them."""
        for ref, fed in feeds.items() if mode.check_numerics else ():
            if is_float(fed.dtype) and not np.isfinite(fed).all():
                raise error_at(ref.node, f"{ref.name}: it was fed NaN or an infinity", code="not-finite")
        with self.lock:
            while True:
                prepared, arguments, results = self._run_stage(fetches, feeds, mode, share)
                if (signature := prepared.signature).interlude is None:
                    break
                feeds, facts = signature.interlude.next_stage(signature.fetches(results), feeds, mode.facts)
                mode = mode._replace(facts=facts)
            if commit and (overwriter := prepared.plan.overwriter):
                with holding_endings():
                    overwriter.commit(arguments, results)
                    arguments.clear()
                    self._take_writes(signature, results, counts)
            elif commit:
                arguments.clear()  # They hold the variables, which could then not be patched in place.
                self._take_writes(signature, results, counts)
            return signature.fetches(results)

    def _take_writes(self, signature: Signature, results: Sequence[Stored], counts: bool) -> None:
        if signature.written or signature.patched:
            self.state.variables.update(writes := signature.writes(results))
            self.state.written.update(writes, signature.patched)
            for name, indices, rows in signature.patches(results):
                apply_patch(self.state.variables, name, indices, rows)
        self.state.step += counts

    def _run_stage(
        self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode, share: Share
    ) -> tuple[Prepared, list[Stored], list[Stored]]:
        """Gives the step, its arguments and its results. Most steps are one stage."""
        prepared = self.prepare(fetches, feeds, mode)
        if prepared.trial_seconds < 0:
            self._choose_again(prepared)
        signature, plan = prepared.signature, prepared.plan
        fresh, self._fresh = self._fresh, None
        if (reads := prepared.reads) is None:
            reads = prepared.reads = Reads(signature, plan)
            constants = (instr.output.value for instr in plan.program.instrs) if plan.overwriter else ()
            self._committed_from.update(mapping_of(value) for value in constants if value is not None)
        if mode.replicas and not self.state.variables.keys() >= reads.names:  # Restored state may only need cutting up.
            take_parts(self.state.variables, reads.names, mode.replicas)
        if not self.state.variables.keys() >= reads.names:
            missing = [slot.name for slot in signature.read if slot.name not in self.state.variables]
            lowered = fresh[1] if fresh and fresh[0] is prepared else None
            self._initialize_for(fetches, feeds, mode, missing, lowered)
        try:
            read = reads.from_variables(
                self.state.variables,
                lambda how: self._encoded.of(how, self.state.variables, self.quantize, self.traces),
            )
        except Unstorable:  # Values are first seen here, after the step was compiled.
            if self.devices.world.size > 1:  # The other ranks would not compile it again.
                raise
            self.forget_plans()
            return self._run_stage(fetches, feeds, mode, share)
        if reads.overwriter:  # A commit cannot be refused if a file changes under it, so it reads none that is fed.
            feeds = {ref: fed.copy() if mapping_of(fed) else fed for ref, fed in feeds.items()}
        arguments = signature.arguments(self.state.step, self.seed, share, by_name(feeds), read)
        start = time.perf_counter()
        results = plan.run(arguments, self.timings)
        prepared.trial_seconds -= time.perf_counter() - start
        require_unchanged()
        _raise_failure(signature.failure(results, plan.sizes), mode.replicas or ALONE)
        return prepared, arguments, results

    def prepare(self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode = _USUAL) -> Prepared:
        key = (mode, len(fetches), *fetches, *[(ref, value.ndim, value.dtype) for ref, value in feeds.items()])
        known = self._kinds.pop(key, None)
        kind = self._kinds[key] = known or _Kind()  # Most recently used last.
        shapes = [value.shape for value in feeds.values()]
        if kind.last and kind.last[0] == shapes and not kind.last[1].signature.fixed:
            return kind.last[1]
        kind.last, named = None, by_name(feeds)
        fitting = ((step, sizes) for step in kind.steps if (sizes := step.signature.sizes_for(named)) is not None)
        prepared, sizes = next(fitting, (None, {}))
        kind.singles = kind.singles + 1 if has_single(sizes, feeds) and not self.is_serving else 0
        if kind.singles > (0 if self.opening is Opening.CARRIED else _MOST_SINGLES):
            prepared, kind.singles = None, 0
        is_new = prepared is None
        if prepared is None:
            prepared = self._compile(fetches, feeds, mode, kind.openings)
            earlier = kind.steps[-_MOST_PLANS:]
            kind.steps = [prepared, *earlier] if sizes else [*earlier, prepared]
            if len(self._kinds) > _MOST_PLANS + 2 * len(mode.facts):  # All the stages of a step must fit.
                del self._kinds[next(iter(self._kinds))]
        start = time.perf_counter()
        prepared.plan.resize((prepared.signature.sizes_for(named) or {}) if is_new else sizes)
        prepared.trial_seconds -= time.perf_counter() - start
        if is_new:
            self.on_compile(prepared.plan)
        kind.last = None if kind.singles else (shapes, prepared)
        return prepared

    def forget_plans(self) -> None:
        self._kinds.clear()
        self._ahead.clear()
        self._fresh = None

    def lower_ahead(self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode) -> Lowered:
        """Traces a step for a caller that must look at it first. Running it then needs no second trace."""
        lowered, program = lower(self.graph, fetches, feeds, mode)
        if not lowered.fixed and not lowered.interlude:
            self._ahead[step_with_shapes(fetches, feeds, mode)] = lowered, program
        return lowered

    def _compile(self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode, openings: Openings) -> Prepared:
        openings.keep_fixed(dict(mode.fixed_sizes), {})
        fresh: tuple[Program, Simplified] | None = None  # Unless the step is found in the cache.
        ahead = self._ahead.pop(step_with_shapes(fetches, feeds, mode), None)
        if ahead is None:  # The steps that run are not those that were foreseen, whose traces would only take memory.
            self._ahead.clear()

        def trace(shapes: Mapping[Ref, Shape]) -> tuple[Program, Simplified]:
            assumptions = current_assumptions()
            lowered, program = (None if assumptions else ahead) or lower(
                self.graph, fetches, feeds, mode, shapes, asks_from
            )
            if assumptions and has_kernels(program):  # Plugins' kernels expect numbers.
                assumptions.fixed.update(assumptions.values)
            return program, simplified(lowered, program, *manner)

        def afresh() -> Traced:
            nonlocal fresh
            fresh, _ = openings.traced(trace, feeds, opening)
            self._check_variables(fresh[1])
            return _traced(fresh[1], openings)

        is_alone = self.devices.world.size == 1  # Ranks could not compile a step again once such a weight is written.
        narrow = narrow_formats(self.state.variables) if is_alone else {}
        manner = self.optimize, self.quantize, is_alone, self._encoded.kept, self.changing, narrow
        opening = Opening.DATA_DEPENDENT if mode.split_dimensions else self.opening
        opening = Opening.STATIC if self.placer or self.devices.world.size > 1 else opening
        # A size that is fed is compiled in only for a single step, where that saves a stage.
        asks_from = (
            Known.WHEN_RUN if self.expected_steps == 1 and self.opening is Opening.DATA_DEPENDENT else Known.WHEN_FED
        )
        key = (_key_of(fetches, feeds, mode), openings.outline(feeds, opening), manner, asks_from)
        step = self.traces.found_or((key, self.devices.host.memory_bytes), by_name(feeds), afresh)
        openings.fixed |= step.fixed
        if mode.keeps_old:
            step = step._replace(variables=step.variables._replace(replaces={}))
        self.device, trial_seconds = self._choice(step, mode)
        if fresh and self.placer:
            self.placer.place(fresh[1])
        placement = Placement(self.devices, self.device, self.device_of)
        if fresh and has_kernels(program := fresh[0]):
            kinds = placement.kinds({instr.origin: None for instr in program.instrs})
            step = _traced(simplified(fresh[1].lowered, use_kernels(program, kinds), *manner), openings)
        with assuming(assumptions := step.signature.assumptions):
            prepared = Prepared(step.signature, Plan(step.program, placement, step.variables), trial_seconds)
        self._fresh = (prepared, fresh[1].lowered) if fresh and not assumptions else None
        return prepared

    def _choice(self, step: Traced, mode: Mode) -> Choice:
        if self.device and any(map(is_on_device, self.state.variables.values())):
            return Choice(self.device)  # Stay on the device that holds the variables.
        trains = mode.training or step.trains
        is_repeatable = trains or self.devices.world.size > 1 or self.is_serving
        steps = _LONG_JOB if self.expected_steps is None and is_repeatable else self.expected_steps
        steps, assumptions = _ENDLESS_JOB if self.is_serving else steps, step.signature.assumptions
        job = Job(
            step.program, step.variables.lifetimes, assumptions.values if assumptions else {}, steps, is_repeatable
        )
        return self.devices.preferred(job)

    def _choose_again(self, prepared: Prepared) -> None:
        """For a step that has turned out to run long. It need not be traced again."""
        old, prepared.trial_seconds = prepared.plan, math.inf
        self.device = self.devices.preferred(
            Job(old.program, old.variables.lifetimes, old.sizes, _ENDLESS_JOB, True)
        ).device
        if self.device is old.device:
            return
        # What compiling concludes must hold for the feeds at hand, which need not be those that were traced.
        traced = prepared.signature.assumptions
        assumptions = traced and replace(traced, values=old.sizes, conditions=dict(traced.conditions))
        with assuming(assumptions):
            plan = Plan(old.program, Placement(self.devices, self.device, self.device_of), old.variables)
        plan.resize(old.sizes)
        prepared.signature, prepared.plan = prepared.signature._replace(assumptions=assumptions), plan
        prepared.reads = None
        self.on_compile(plan)

    def _check_variables(self, step: Simplified) -> None:
        for variable in step.read:
            need, have = variable.start.nbytes, self.devices.host.memory_bytes
            if is_symbolic(need):
                raise step.lowered.unsized_error(variable.start.origin)
            if need > have:
                message = f"the variable {variable.name} needs {byte_size(need)} of memory, of {byte_size(have)} in all"
                raise error_at(variable.start.origin, message, "use a smaller shape", "memory")

    def initialize(self, lowered: Lowered, needed: Sequence[str], feeds: Mapping[Ref, Array]) -> None:
        if missing := [name for name in needed if name not in self.state.variables]:
            self.state.variables.update(self._initial_values(self._initializer(lowered, missing), feeds))

    def _initialize_for(
        self, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode, missing: list[str], trace: Lowered | None
    ) -> None:
        """Like `initialize`, but it traces the step only if neither the caller nor the cache has done so."""

        def afresh() -> Traced:
            # An optimizer's state is declared by the step, and a later stage holds only for its own fetches.
            needs_step = mode.facts or not all(name in self.graph.variables for name in missing)
            wanted = fetches if needs_step else [Ref(self.graph.variables[name]) for name in missing]
            return self._initializer(trace or lower(self.graph, wanted, feeds, mode)[0], missing)

        key = step_with_shapes(fetches, feeds, mode), missing, list(self.state.variables)
        initializer = functools.cache(lambda: self.traces.found_or(key, by_name(feeds), afresh))

        def depend_on_seed_alone() -> bool:
            return not initializer().signature.fixed and not any(initializer().program.used_inputs()[len(SETTINGS) :])

        self.state.variables |= self.traces.values_or(
            (key, self.seed), lambda: self._initial_values(initializer(), feeds), depend_on_seed_alone
        )

    def _initializer(self, lowered: Lowered, missing: Sequence[str]) -> Traced:
        program, signature = lowered.initializer(missing, self.state.variables)
        return Traced(in_blocks(simplify(program)), signature)

    def _initial_values(self, initializer: Traced, feeds: Mapping[Ref, Array]) -> dict[str, Array]:
        """Computed on the host and as at step 0, so that they never depend on device or timing."""
        host, signature = self.devices.host, initializer.signature
        plan = Plan(initializer.program, Placement(HostOnly(host), host, anywhere), Variables())
        known = self._on_host([slot.name for slot in signature.read])
        results = plan.run(signature.arguments(0, self.seed, WHOLE, by_name(feeds), list(known.values())))
        _raise_failure(signature.failure(results, {}), ALONE)
        return {name: to_host(value) for name, value in signature.writes(results).items()}

    def _on_host(self, names: Sequence[str]) -> dict[str, Array]:
        """Where a step is split over ranks they must all ask together, since each holds only its own variables."""
        world, values = self.devices.world, {name: self.state.variables[name] for name in names}
        elsewhere = {name: value.rank for name, value in values.items() if isinstance(value, Remote)}
        holders = {name: rank for part in world.gather(elsewhere) for name, rank in part.items()}
        here = {name: viewed(value) for name, value in values.items() if name not in elsewhere}
        for name in sorted(holders):
            here[name] = world.broadcast(here.get(name, np.empty(0)), holders[name])
        return {name: here[name] for name in names}

    def values(self, without: Container[str] = ()) -> dict[str, Array]:
        """Every variable of the graph, and any optimizer state. Those that no step has needed are initialised, and
        those that are stored in fewer bits are widened.

        The arrays are not to be written. They are no copies, so a step that comes while they are held must make one.
        """
        with self.lock:
            missing = [Ref(node) for name, node in self.graph.variables.items() if name not in self.state.variables]
            if missing and not self._try_to_initialize(missing):
                for ref in missing:
                    self._try_to_initialize([ref])
            values = self._on_host([name for name in self.state.variables if name not in without])
        require_unchanged()
        require_unchanged(self._committed_from)
        return values

    def _try_to_initialize(self, variables: list[Ref]) -> bool:
        try:
            lowered, _ = lower(self.graph, variables, {}, _USUAL, asks_from=None)
            self.initialize(lowered, [variable.name for variable in lowered.read], {})
        except TflError as error:
            if error.first.code not in ("missing-feed", "uninitialized", "unsupported"):
                raise
            return False
        return True


class HostOnly(Devices):
    def __init__(self, host: Device) -> None:
        self.host = host

    def preferred(self, job: Job) -> Choice:
        return Choice(self.host)

    def named(self, name: str) -> Device:
        return self.host


def on_this_worker(origin: Origin | None) -> str | None:
    """For running a graph that is split over workers in one process."""
    return (asked := asked_device(origin)) and parse_device(asked).local


def anywhere(origin: Origin | None) -> None:
    return None


def by_name(feeds: Mapping[Ref, Array]) -> dict[str, Array]:
    return {ref.name: value for ref, value in feeds.items()}


def _key_of(fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode) -> object:
    """A kind of step, in words that mean the same to another process."""
    fed = [(ref.name, value.dtype) for ref, value in feeds.items()]
    return [ref.name for ref in fetches], fed, mode


def step_with_shapes(fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode) -> str:
    return repr((_key_of(fetches, feeds, mode), [fed.shape for fed in feeds.values()]))


def _traced(step: Simplified, openings: Openings) -> Traced:
    trains = any(variable.trainable for variable in step.lowered.written)
    return Traced(step.program, step.signature, step.variables, trains, frozenset(openings.fixed))


def _raise_failure(failure: Diagnostic | None, replicas: World) -> None:
    """A step that fails on one rank fails on all."""
    if replicas.largest(int(failure is not None))[0]:
        raise TflError.of([next(filter(None, replicas.gather(failure)))])
