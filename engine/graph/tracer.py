"""Runs nodes' ops on tensors, which builds the Program: with symbolic sizes to check, and real ones to lower."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from tfl.engine.graph.nodes import UNKNOWN, Body, Dimension, Graph, Node, Ref, Value, error_at, in_order, refs_in
from tfl.engine.ops.arguments import CONVERTERS, Tensors, to_tensor
from tfl.engine.ops.checks import fail_if_narrowed, is_open_literal
from tfl.engine.ops.kernels import mark_kernels
from tfl.engine.ops.step import Step, Variable, Writes, active_step, merge_writes
from tfl.engine.program.checks import current_checks, fail_unless_finite
from tfl.engine.program.dims import NotKnownYet, Shape, format_shape, is_symbolic, multiple_of
from tfl.engine.program.elementwise import identity, settle
from tfl.engine.program.errors import OpError, require
from tfl.engine.program.ir import Tensor, current_origin, next_serial, on_behalf_of
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import kind_of
from tfl.graphio.diagnostics import TflError
from tfl.graphio.limits import MAX_RANK

_SUBJECTS = {"index": "indexing", "literal": "this constant", "body_input": "scan"}
_WRITTEN_OUT = ("literal", "constant", "list")  # What they hold is meant, even if it is not finite.
_CASTS = ("cast", "cast_like")  # They wrap around because they were asked to.
_MOST_ELEMENTS = 2**56
# How many instructions one node may make: so many, and so many more for each node of the graph.
_MOST_WORK, _WORK_A_NODE = 100_000, 1000
_WORK_A_TRACE = 80  # What tracing a node of a loop's body again counts for.


class Tracer:
    def __init__(self, graph: Graph, **step: Any) -> None:
        self.step = Step(
            lambda file, key: graph.load(self._node(), file, key),
            lambda file, keys, optional: graph.load.setting(self._node(), file, keys, optional),
            **step,
        )
        self.step.widths = graph.document.widths
        self.step.classes, self.step.makes_up_classes = graph.document.classes, graph.makes_up_classes
        self.step.has_strings = graph.has_strings
        self.nodes, self.structural = graph.nodes, graph.structural
        self.traces = 0
        self.values: MutableMapping[Node, Any] = {}
        self.seen: MutableMapping[Node, Writes] = {}
        self.fed: Mapping[Ref, Tensor | Variable] = {}
        self.running: Container[Node] = ()
        self.split_dimensions: tuple[str, ...] = ()  # The names of the batch, if this step computes only a share of it.
        self.check_numerics = False
        self.marks_kernels = False  # Whether results that a plugin has a kernel for say so.

    def _node(self) -> Node:
        node = self.step.node
        assert isinstance(node, Node)
        return node

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = active_step.set(self.step)
        try:
            with on_behalf_of(None):
                yield
        finally:
            active_step.reset(token)

    def trace(self, node: Node, seen: Writes | None = None) -> Any:
        """Traces a node whose inputs have been traced."""
        step = self.step
        step.seen = seen or {}
        if self.seen:
            for other in self._predecessors(node):
                step.seen = merge_writes(step.seen, self.seen.get(other, {}))
        step.batch_axes = self._batch_axes(node) if self.split_dimensions else {}
        step.inquiry.counts.pop(node.name, None)
        current_origin.set(node)
        try:
            self.wait_for([*(ref.node for ref in node.after), *node.follows])
            result = self._apply(node)
        except NotKnownYet:
            result = UNKNOWN
        except OpError as error:
            # A branch may not fit these sizes. Its `cond` traces it again, and objects if it has to run.
            may_not_run = node.body and (node.body.is_dead if step.training is None else node.body.is_in_branch)
            if not (step.types_only and may_not_run):
                raise self._explain(node, error) from None
            result = UNKNOWN
        except MemoryError:  # Some ops compute tables as they are traced.
            raise error_at(
                node, f"there is not enough memory for {node.name}", "use a smaller shape", "memory"
            ) from None
        except TflError as error:
            if error.first.location is None:
                raise error_at(node, error.first.message, error.first.help, error.first.code) from None
            raise
        self.values[node] = result
        if step.seen:
            self.seen[node] = step.seen
        return result

    def wait_for(self, nodes: Iterable[Node]) -> None:
        """What must follow a node that is put off until a later stage is put off too."""
        if self.step.inquiry.pending and any(self.values.get(node) is UNKNOWN for node in nodes):
            raise NotKnownYet

    def _predecessors(self, node: Node) -> Iterable[Node]:
        """The nodes whose writes `node` sees. For a loop or cond, those that its bodies use from outside."""

        def edges(current: Node) -> list[Node]:
            return [*(ref.node for ref in current.needs() if ref not in self.fed), *current.follows]

        if not any(isinstance(value, Body) for value in node.args.values()):
            return edges(node)
        reached = in_order(edges(node), lambda other: edges(other) if _is_inside(other, node) else ())
        return [other for other in reached if not _is_inside(other, node)]

    def _batch_axes(self, node: Node) -> dict[int, int]:
        if node.result is UNKNOWN and node.op.name == "dropout":  # No shape says where the batch is. It usually leads.
            return {0: 1}
        shape = node.result.shape if isinstance(node.result, Tensor) else ()
        names = self.split_dimensions
        return {axis: k for axis, size in enumerate(shape) for name in names if (k := multiple_of(size, name))}

    def _apply(self, node: Node) -> Any:
        op, since, traces = node.op, next_serial(), self.traces
        self.traces += 1
        arguments: dict[str, Any] = {}
        for name, value in node.args.items():
            parameter, value = op.parameter(name), self.resolve(value)
            convert = CONVERTERS[parameter.kind]
            if parameter is op.rest:
                arguments[name] = [convert(item, name) for item in value]
            else:
                arguments[name] = None if value is None and parameter.nullable else convert(value, name)
        operands = _tensors(list(arguments.values()))
        named = dict(arguments) if self.marks_kernels and op.kernels else None
        if op.rest:
            leading = [arguments.pop(p.name, p.default) for p in op.positional]
            result = op.function(*leading, *arguments.pop(op.rest.name, ()), **arguments)
        else:
            result = op.function(**arguments)
        self._check_work(next_serial() - since + _WORK_A_TRACE * (self.traces - traces))
        if isinstance(result, Tensor):
            result = self._finish(node, mark_kernels(op, named, result) if named else result, since)
        elif isinstance(result, list) and op.name != "list":
            result = [self._finish(node, to_tensor(item), since) for item in result]
        if current_checks.get() and op.name not in _CASTS and any(map(is_open_literal, operands)):
            fail_if_narrowed(_tensors(result.initial if isinstance(result, Variable) else result), since)
        if self.check_numerics and op.name not in _WRITTEN_OUT:
            sources = (
                []
                if node.is_variable
                else _floats(self.resolve([v for v in node.args.values() if not isinstance(v, Body)]))
            )
            for tensor in _floats(result):
                fail_unless_finite(settle(tensor), "it holds" if node.is_variable else f"{op.name} makes", sources)
        return result

    def _check_work(self, work: int) -> None:
        if work > (most := _MOST_WORK + _WORK_A_NODE * len(self.nodes)):
            help = "each further order of a gradient, and each loop around a loop, multiplies them"
            raise OpError(f"expands to more than the limit of {most:,} operations", help=help, code="limit")

    def _finish(self, node: Node, result: Tensor, since: int) -> Tensor:
        require(result.rank <= MAX_RANK, f"makes a tensor past the limit of rank {MAX_RANK}")
        size = result.size
        require(
            is_symbolic(size) or is_open(size) or size < _MOST_ELEMENTS,
            f"makes a tensor too large to allocate, {format_shape(result.shape)}",
        )
        if result.weak and not node.op.adapts:
            result = settle(result)
        # Each node needs a tensor of its own, so that a gradient with respect to it counts only its own uses.
        if result.origin is not None or (
            result.producer.serial < since if result.producer else result not in self.step.unfed
        ):
            result = identity(result)
        result.origin = node
        return result

    def resolve(self, value: Value) -> Any:
        """An argument with tensors in place of references."""
        if isinstance(value, Ref):
            result: Any = self.fed.get(value) or self.values[value.node]
            if result is UNKNOWN:
                raise NotKnownYet
            if value.item is None or value in self.fed:
                return result
            require(value.item < len(result), f"needs {value.name}, and there are only {len(result)} results")
            return result[value.item]
        if isinstance(value, list):
            return [item if type(item) is float else self.resolve(item) for item in value]
        if isinstance(value, Dimension):
            return self.step.size_of(value.name)
        if isinstance(value, slice):
            return slice(*self.resolve([value.start, value.stop, value.step]))
        return _BodyCall(self, value) if isinstance(value, Body) else value

    def _explain(self, node: Node, error: OpError) -> TflError:
        elsewhere = [
            origin
            for tensor in error.tensors
            if (origin := tensor.origin) and origin.location and not origin.location.source.shipped
            if not origin.location.source.imported
            if node.location and origin.location[:2] != node.location[:2]
        ]
        help = error.help or (f"{elsewhere[-1].label} is defined at {elsewhere[-1].location}" if elsewhere else None)
        if help is None and not node.op.internal:
            help = f"it is called as {node.op.usage}"
        return error_at(node, error.sentence(_SUBJECTS.get(node.op.name, node.op.name)), help, error.code)


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list):
        return [tensor for item in value if isinstance(item, list | Tensor) for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _floats(value: Any) -> list[Tensor]:
    if isinstance(value, list):
        return [tensor for item in value for tensor in _floats(item)]
    is_float = isinstance(value, Tensor | Variable) or (isinstance(value, float) and math.isinf(value))
    return [tensor] if is_float and kind_of((tensor := to_tensor(value)).dtype) == "f" else []


def _is_fixed_number(result: object) -> bool:
    return isinstance(result, Tensor) and result.rank == 0 and constant_value(result) is not None


def _is_inside(node: Node, control: Node) -> bool:
    return node.body is not None and node.body is not control.body and node.body.is_within(control.body)


class _BodyCall:
    """Traces a body's nodes again, on the tensors that a control op gives it."""

    def __init__(self, tracer: Tracer, body: Body) -> None:
        self.tracer = tracer
        self.body = body

    def returns_list(self) -> bool:
        return isinstance(self.body.result, list)

    def check_again(self, shapes: Sequence[Shape]) -> None:
        """The optimizer would otherwise take the first iteration's sizes for those of all."""
        tracer, control = self.tracer, current_origin.get()
        if tracer.step.training is not None or isinstance(tracer.values, ChainMap) or tracer.running:
            return
        stand_ins = [ref.node for ref in refs_in(self.body.parameters)]
        if len(stand_ins) != len(shapes):  # A list of literals stands for one tensor.
            shapes = [shapes[0][1:]] * len(stand_ins)
        for node, shape in zip(stand_ins, shapes, strict=True):
            node.result = tracer.values[node] = Tensor(node.result.dtype, shape, node.result.weak)
        seen = tracer.step.seen
        for node in tracer.nodes:
            if node.body and node.body.is_within(self.body) and node not in stand_ins:
                was_fixed = _is_fixed_number(node.result)
                node.result = tracer.trace(node)
                if was_fixed and node in tracer.structural and not _is_fixed_number(node.result):
                    message = f"{node.label} decides what is built, and changes as the loop's state grows"
                    raise error_at(node, message, "to choose while running, use where or cond", "not-static")
        tracer.step.seen = seen
        current_origin.set(control)

    def __call__(self, *arguments: Tensors) -> Tensors:
        tracer, step, body = self.tracer, self.tracer.step, self.body
        outer = (tracer.values, tracer.seen, step.node)
        before = step.seen
        tracer.values, tracer.seen = ChainMap({}, tracer.values), ChainMap({}, tracer.seen)
        try:
            given: dict[Node, Tensor] = {}
            for parameter, argument in zip(body.parameters, arguments, strict=True):
                tensors = argument if isinstance(argument, list) else [argument]
                given |= {ref.node: tensor for ref, tensor in zip(refs_in(parameter), tensors, strict=True)}
            roots = [ref.node for ref in refs_in(body.result)] + [
                node for node in body.updates if node in tracer.running
            ]
            self._trace(roots, given, before)
            tracer.wait_for(roots)
            step.seen = before
            for root in roots:
                step.seen = merge_writes(step.seen, tracer.seen.get(root, {}))
            current_origin.set(outer[2])
            result = tracer.resolve(body.result)
            what = "what its block returns"
            return [to_tensor(item, what) for item in result] if isinstance(result, list) else to_tensor(result, what)
        finally:
            tracer.values, tracer.seen = outer[:2]
            current_origin.set(outer[2])

    def _trace(self, roots: list[Node], given: dict[Node, Tensor], seen: Writes) -> None:
        def inside(nodes: Iterable[Node]) -> list[Node]:
            return [node for node in nodes if node.body and node.body.is_within(self.body) and node not in given]

        tracer, step = self.tracer, self.tracer.step
        tracer.values.update(given)
        acting, types_only = step.acting, step.types_only
        runs = set(in_order(inside(roots), lambda node: inside(ref.node for ref in node.needs())))
        for node in in_order(inside(roots), lambda n: inside([*dependencies(n), *(f for f in n.follows if f in runs)])):
            if node.body is self.body:  # Those of inner bodies are traced by their own control nodes.
                step.acting, step.types_only = acting and node in runs, types_only or node not in runs
                tracer.trace(node, seen)
        step.acting, step.types_only = acting, types_only


def dependencies(node: Node, fed: Container[Ref] = ()) -> list[Node]:
    """What must be traced before `node`, whether or not it runs."""
    updates = [update for value in node.args.values() if isinstance(value, Body) for update in value.updates]
    return [ref.node for ref in (*node.inputs, *node.after) if ref not in fed] + updates
