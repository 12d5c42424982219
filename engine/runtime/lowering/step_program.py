"""From a Graph, some fetches and the shapes of the feeds, to the Program of one step."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

from tfl.engine.graph.nodes import UNKNOWN, Graph, Node, Ref, error_at, in_order, needed_by, unfed
from tfl.engine.graph.objective import Freeze
from tfl.engine.graph.tracer import Tracer, dependencies
from tfl.engine.graph.unsupported_nodes import require_supported
from tfl.engine.ops.arguments import to_tensor
from tfl.engine.ops.checks import fail_if_narrowed
from tfl.engine.ops.host_queries import Inquiry
from tfl.engine.ops.replicas import Replicas, differing
from tfl.engine.ops.step import Variable
from tfl.engine.program.checks import Check, Checks, collecting_checks, first_failure
from tfl.engine.program.dims import NotKnownYet, Shape, dimension_name, is_symbolic
from tfl.engine.program.dtypes import INT64, Array, DType
from tfl.engine.program.elementwise import settle
from tfl.engine.program.errors import OpError
from tfl.engine.program.ir import (
    Known,
    Origin,
    Program,
    Tensor,
    all_instrs,
    ancestors,
    constant,
    has_symbolic_size,
    next_serial,
    on_behalf_of,
    replay,
)
from tfl.engine.program.open_programs import with_size_sources
from tfl.engine.program.open_sizes import current_assumptions, names_in
from tfl.engine.program.static_values import FedValues, fed_values
from tfl.engine.program.world import World
from tfl.engine.runtime.feeds import bind_dimensions
from tfl.engine.runtime.lowering.signature import Failure, Signature, Slot
from tfl.engine.runtime.lowering.stages import Facts, Interlude, held_results, replies_in, role_of, worth_holding
from tfl.graphio.diagnostics import TflError


class Mode(NamedTuple):
    """How a step is run, apart from what it fetches and is fed."""

    training: bool = False
    frozen: Freeze = Freeze(())
    check_numerics: bool = False
    split_dimensions: tuple[str, ...] = ()  # The names of the batch, when a step computes only a share of it.
    sizes: tuple[tuple[str, int], ...] = ()  # For dimensions that no feed sizes.
    fixed_sizes: tuple[tuple[str, int], ...] = ()  # Fed dimensions that are compiled in, whichever others stay open.
    replicas: World | None = None  # The ranks that compute the other shares, over which results are averaged.
    facts: Facts = ()  # What earlier stages of the step found.
    checks_shapes: bool = True  # Whether feeds must have the shapes that the graph declares.
    keeps_old: bool = False  # The caller holds the variables' old values, so writing in place would only add a copy.


@dataclass
class Lowered:
    """A traced step. It is needed only until the step is compiled, and for its variables' initial values."""

    graph: Graph
    tracer: Tracer
    feeds: dict[Ref, Tensor]
    checks: Checks = field(default_factory=Checks)
    statuses: dict[Node, list[Tensor]] = field(default_factory=dict)
    fetched: list[Tensor] = field(default_factory=list)
    layout: list[Any] = field(default_factory=list)  # For each fetch: a position in `fetched`, None, or a list of such.
    read: list[Variable] = field(default_factory=list)
    written: list[Variable] = field(default_factory=list)
    fixed: dict[str, Array] = field(default_factory=dict)  # The feeds whose values decided a shape.
    interlude: Interlude | None = None

    def signature(self, read: Sequence[Variable], written: Sequence[Variable], layout: list[Any]) -> Signature:
        feeds = tuple(Slot(ref.name, tensor.dtype, tensor.shape) for ref, tensor in self.feeds.items())
        failures = tuple(map(_failure, self.checks.described))
        slots = (feeds, _slots(read), _slots(written))
        return Signature(*slots, layout, self.fixed, failures, current_assumptions(), self.interlude)

    def program(self, outputs: Sequence[Tensor], running: Sequence[Node]) -> tuple[Program, list[Variable]]:
        """The program that gives `outputs` and a status, and the variables that it reads."""
        step = self.tracer.step
        statuses = [status for node in running for status in self.statuses.get(node, ())]
        statuses += self.checks.statuses if running else []  # Those of settling the fetches' types.
        outputs = [*outputs, first_failure(statuses) if statuses else constant(0, INT64)]
        whole = Program(list(self.feeds.values()), outputs)
        leaves = {tensor for instr in whole.instrs for tensor in instr.inputs if tensor.producer is None}.union(outputs)
        if missing := [origin for tensor, origin in step.unfed.items() if tensor in leaves]:
            raise missing_feeds(missing)
        if step.unfed or step.unsized or step.unshaped or step.inquiry.undecided:
            self._check_sized(whole)
        read = [variable for variable in step.variables.values() if variable.start in leaves]
        read = [variable for variable in read if variable.start not in self.feeds.values()]
        whole.inputs = [step.number, step.seed, step.share, step.weight, *self.feeds.values(), *(v.start for v in read)]
        return whole, read

    def _check_sized(self, program: Program) -> None:
        for instr in all_instrs(program):
            if instr.prim == "unknown" or any(map(has_symbolic_size, (*instr.inputs, instr.output))):
                raise self.unsized_error(instr.origin)
        for tensor in program.outputs:  # A variable can be one with no instruction between.
            if any(map(is_symbolic, tensor.shape)):
                raise self.unsized_error(tensor.origin)

    def unsized_error(self, origin: Origin | None) -> TflError:
        step = self.tracer.step
        undecided = step.inquiry.undecided
        if undecided and step.inquiry.asks_from is None:
            node = origin if origin in undecided else undecided[-1]
            assert isinstance(node, Node)
            message = f"{node.owner} ({node.op.name}) has a size that the data decides, which only tfl itself can run"
            return error_at(node, message, "fetch the results before it instead, with --fetch", "unsupported")
        names = {*step.unsized, *(dimension_name(size) for tensor in step.unfed for size in tensor.shape)}
        sources = [node.name for name, node in self.graph.dimensions.items() if name in names]
        sources += [
            node.name
            for node, value in self.tracer.values.items()
            if node.op.name == "placeholder" and value is UNKNOWN
        ]
        sources += [other.name for other in (*step.unfed.values(), *step.unshaped)]
        name = sources[0] if sources else "NAME"
        message = f"{origin.name if origin else 'the step'} depends on the shape of {name}, which was not fed"
        if origin in step.unshaped:
            name, message = origin.name, f"{origin.name} was not fed, and nothing gives the size of its default"
        return error_at(origin, message, f"feed it with --feed {name}=VALUE", "missing-feed")

    def initializer(self, missing: Collection[str], stored: Container[str]) -> tuple[Program, Signature]:
        """The program that writes the initial values of the variables called `missing`.

        An initial value may use other variables, which are then initialised too unless they are `stored`.
        """
        nodes = [self.graph.variables[name] for name in missing if name in self.graph.variables]
        running = in_order(nodes, lambda node: unfed(node.inputs if node.is_variable else node.needs(), self.feeds))
        wanted = {*missing, *(v.name for node in running if isinstance(v := self.tracer.values[node], Variable))}
        initial: dict[Variable, Tensor] = {}
        starts: set[Tensor] = set()
        for variable in self.tracer.step.variables.values():  # Each comes after those that it uses.
            if variable.name in wanted and variable.name not in stored:
                if variable.initial is None:
                    message = f"{variable.name} is read before it has a value"
                    raise error_at(
                        variable.start.origin, message, "assign it first, or restore it with --restore", "uninitialized"
                    )
                uses_others = not starts.isdisjoint(_leaves(variable.initial))
                initial[variable] = (
                    self._starting_from(initial, [variable.initial], [])[0] if uses_others else variable.initial
                )
                starts.add(variable.start)
        # The checks on the way may read these variables too.
        program, read = self.program(self._starting_from(initial, list(initial.values()), running), [])
        return Program(program.inputs, program.outputs[:-1]), self.signature(read, list(initial), [])

    def _starting_from(
        self, initial: Mapping[Variable, Tensor], outputs: Sequence[Tensor], running: Sequence[Node]
    ) -> list[Tensor]:
        """`outputs` and a status, with initial values in place of their variables."""
        program, read = self.program(outputs, running)
        if not any(variable in initial for variable in read):
            return list(program.outputs)
        return replay(program, program.inputs[: -len(read)] + [initial.get(other, other.start) for other in read])


def _leaves(tensor: Tensor) -> list[Tensor]:
    used = [tensor, *(operand for instr in ancestors([tensor]) for operand in instr.inputs)]
    return [x for x in used if x.producer is None]


def _slots(variables: Sequence[Variable]) -> tuple[Slot, ...]:
    return tuple(Slot(variable.name, variable.start.dtype, variable.start.shape) for variable in variables)


def _failure(check: Check) -> Failure:
    message = f"{check.origin.name}: {check.message}" if check.origin else check.message
    return Failure(error_at(check.origin, message, code=check.code).first, check.has_detail)


def missing_feeds(placeholders: Sequence[Origin]) -> TflError:
    errors = [
        error_at(
            node,
            f"the placeholder {node.name} was not fed",
            f"pass --feed {node.name}=VALUE or --feed {node.name}=@FILE, or give it a default",
            "missing-feed",
        )
        for node in placeholders
    ]
    return TflError.of([error.first for error in errors])


def lower(
    graph: Graph,
    fetches: Sequence[Ref],
    feeds: Mapping[Ref, Array],
    mode: Mode,
    shapes: Mapping[Ref, Shape] | None = None,
    asks_from: Known | None = Known.WHEN_RUN,
) -> tuple[Lowered, Program]:
    """The step, or its next stage if the data decides a size in it. `shapes` are those of the feeds, with any sizes
    that are to stay open. Sizes known before `asks_from` are compiled in. With None, stages are an error."""
    lowered, tensors = _set_up(graph, fetches, feeds, mode, shapes, asks_from)
    tracer = lowered.tracer
    fed = FedValues({tensor: feeds[ref] for ref, tensor in lowered.feeds.items()}, set())
    token = fed_values.set(fed)
    try:
        with tracer.active():
            running, is_whole = _trace(lowered, fetches, with_values=True)
            running = _take_over(lowered, tensors, running)
            outputs = _last_outputs(lowered, fetches) if is_whole else _stage_outputs(lowered, fetches)
    finally:
        fed_values.reset(token)
    lowered.fixed = {ref.name: feeds[ref].copy() for ref, tensor in lowered.feeds.items() if tensor in fed.consulted}
    program, lowered.read = lowered.program(outputs, running)
    _drop_unused_results(lowered, program)
    if assumptions := current_assumptions():
        assumptions.fixed.update(*(names_in(variable.start.shape) for variable in tracer.step.variables.values()))
        program = with_size_sources(program)
    return lowered, program


def sketch(graph: Graph, fetches: Sequence[Ref], feeds: Mapping[Ref, Array], mode: Mode) -> Lowered:
    """A trace of the whole step, for tools that only read its checks. Sizes that the data decides stay symbolic, and
    what cannot be traced in those is left out."""
    lowered, _ = _set_up(graph, fetches, feeds, mode, None, None)
    with lowered.tracer.active(), contextlib.suppress(TflError):
        _trace(lowered, fetches, with_values=True, may_skip=True)
    return lowered


def _set_up(
    graph: Graph,
    fetches: Sequence[Ref],
    feeds: Mapping[Ref, Array],
    mode: Mode,
    shapes: Mapping[Ref, Shape] | None,
    asks_from: Known | None,
) -> tuple[Lowered, dict[Ref, Tensor]]:
    """Also gives a tensor for every feed, with those from earlier stages."""
    shapes = shapes or {ref: value.shape for ref, value in feeds.items()}
    require_supported(graph, fetches, feeds)
    if missing := graph.placeholders(fetches, feeds):
        raise missing_feeds(missing)
    sizes = bind_dimensions(shapes if mode.checks_shapes else {}, dict(mode.sizes))
    tensors = {ref: _fed_tensor(ref, value.dtype, shapes[ref]) for ref, value in feeds.items()}
    inquiry = Inquiry(asks_from, replies_in(tensors, mode.facts), set(tensors.values()))
    tracer = Tracer(graph, training=mode.training, frozen=mode.frozen, sizes=sizes, inquiry=inquiry)
    tracer.check_numerics, tracer.split_dimensions = mode.check_numerics, mode.split_dimensions
    tracer.marks_kernels = True
    tracer.step.replicas = Replicas(mode.replicas, tracer.step.weight) if mode.replicas else None
    lowered = Lowered(graph, tracer, {ref: tensor for ref, tensor in tensors.items() if not role_of(ref)})
    lowered.checks.of_gradients = mode.check_numerics
    tracer.fed = {
        ref: _fed_variable(tracer, ref, tensor) if ref.node.is_variable else tensor
        for ref, tensor in lowered.feeds.items()
    }
    return lowered, tensors


def _take_over(lowered: Lowered, tensors: Mapping[Ref, Tensor], running: list[Node]) -> list[Node]:
    """Makes inputs of what earlier stages found. Gives the running nodes that those stages have not checked."""
    taken = {tensor for reply in lowered.tracer.step.inquiry.replies.values() for tensor in reply.taken}
    held = list(held_results(lowered.tracer.values, tensors))
    checked = set(needed_by([Ref(node) for node, _, _ in held], lowered.feeds))
    lowered.feeds |= {ref: tensor for ref, tensor in tensors.items() if role_of(ref) == "size" or tensor in taken}
    lowered.feeds |= {ref: tensor for tensor, ref in {tensor: ref for _, ref, tensor in held}.items()}
    return [node for node in running if node not in checked]


def _drop_unused_results(lowered: Lowered, program: Program) -> None:
    """Those of earlier stages, which a device would copy for nothing."""
    held = {tensor for ref, tensor in lowered.feeds.items() if role_of(ref) == "held"}
    unused = held and held.difference(compress(program.inputs, program.used_inputs()))
    lowered.feeds = {ref: tensor for ref, tensor in lowered.feeds.items() if tensor not in unused}
    program.inputs = [tensor for tensor in program.inputs if tensor not in unused]


def _last_outputs(lowered: Lowered, fetches: Sequence[Ref]) -> list[Tensor]:
    step = lowered.tracer.step
    try:
        lowered.layout = [_lay_out(lowered, lowered.tracer.resolve(ref), ref.node) for ref in fetches]
    except NotKnownYet:
        raise lowered.unsized_error(fetches[0].node) from None
    lowered.written = list(step.latest)
    outputs = [*lowered.fetched, *map(step.final, lowered.written)]
    if not step.replicas:
        return outputs
    # So that every rank reports the whole batch's loss, and keeps the same variables.
    own = differing(outputs, {step.share, *lowered.feeds.values()})
    means = dict(zip(own, step.replicas.means(own, are_results=True), strict=True))
    return [means.get(tensor, tensor) for tensor in outputs]


def _stage_outputs(lowered: Lowered, fetches: Sequence[Ref]) -> list[Tensor]:
    """What the questions need, and the results to hold. A stage writes nothing: the last one makes all the writes."""
    step, inputs = lowered.tracer.step, set(lowered.feeds.values())
    found = worth_holding(lowered.tracer.values, fetches, lowered.feeds, {step.number, *inputs})
    held = {name: tensor for name, tensor in found.items() if tensor not in inputs}
    questions = step.inquiry.pending
    lowered.interlude = Interlude(tuple((key, question.solve) for key, question in questions.items()), tuple(held))
    wanted = [*(list(question.tensors) for question in questions.values()), *held.values()]
    lowered.layout = [_lay_out(lowered, value, fetches[0].node) for value in wanted]
    return lowered.fetched


def check_writes(graph: Graph, fetches: Sequence[Ref]) -> None:
    """Raises the error that a step with these fetches would give for writes in no fixed order."""
    tracer = Tracer(graph)
    with tracer.active():
        _trace(Lowered(graph, tracer, {}), fetches, with_values=False)


def _fed_tensor(ref: Ref, dtype: DType, shape: Shape) -> Tensor:
    if role_of(ref):
        return Tensor(dtype, shape)
    tensor = Tensor(dtype, shape, isinstance(ref.checked, Tensor) and ref.checked.weak, Known.WHEN_FED)
    tensor.origin = ref.node
    return tensor


def _fed_variable(tracer: Tracer, ref: Ref, tensor: Tensor) -> Variable:
    trainable = not isinstance(ref.node.result, Variable) or ref.node.result.trainable
    tracer.step.variables[ref.node.name] = variable = Variable(ref.node.name, tensor, None, trainable)
    return variable


def _trace(
    lowered: Lowered, fetches: Sequence[Ref], with_values: bool, may_skip: bool = False
) -> tuple[list[Node], bool]:
    """Traces what the fetches need, and for their shapes alone whatever else those refer to. Gives those that run, and
    whether none was put off until a later stage."""
    tracer, fed, inquiry, is_whole = lowered.tracer, lowered.feeds, lowered.tracer.step.inquiry, True
    roots = unfed(fetches, fed)
    running = tracer.running = set(needed_by(fetches, fed))
    valued = set(in_order(roots, lambda node: unfed(node.inputs if node.is_variable else node.needs(), fed)))
    order = in_order(
        roots, lambda node: [*dependencies(node, fed), *(other for other in node.follows if other in running)]
    )
    calculus = [node for node in order if node.op.name in ("gradients", "minimize")]
    inquiry.differentiated = set(in_order(calculus, lambda node: unfed(node.needs(), fed)))
    for node in order:
        has_value = with_values and node in valued and (node.body is None or node not in running)
        has_value = has_value and not _is_misfit(node)
        tracer.step.acting, tracer.step.types_only = node in running and node.body is None, not has_value
        inquiry.is_muted, marks = node.body is not None and not has_value, len(inquiry.undecided)
        with collecting_checks(lowered.checks if has_value else None):
            is_unknown = tracer.trace(node) is UNKNOWN
        if has_value and is_unknown and inquiry.pending:
            is_whole = False
        elif has_value and not may_skip and (is_unknown or len(inquiry.undecided) > marks):
            raise lowered.unsized_error(node)
        if lowered.checks.statuses:
            lowered.statuses[node], lowered.checks.statuses = lowered.checks.statuses, []
    return [node for node in order if node in running], is_whole


def _is_misfit(node: Node) -> bool:
    """Whether it does not fit its operands, in a branch that is ruled out. A variable counts as where it is made."""
    places = [ref.node for ref in node.inputs] if node.is_variable else [node]
    return node.result is UNKNOWN and any(other.body and other.body.is_dead for other in places)


def _lay_out(lowered: Lowered, value: Any, node: Node) -> Any:
    if value is None:
        return None
    if isinstance(value, list):
        return [_lay_out(lowered, item, node) for item in value]
    try:
        with on_behalf_of(node), collecting_checks(lowered.checks):
            since = next_serial()
            tensor = lowered.tracer.step.final(value) if isinstance(value, Variable) else settle(to_tensor(value))
            fail_if_narrowed([tensor], since)
    except OpError as error:  # A list may hold anything until it is fetched.
        raise error_at(node, error.sentence("this list"), error.help, error.code) from None
    lowered.fetched.append(tensor)
    return len(lowered.fetched) - 1
