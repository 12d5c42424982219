"""Finds how each node depends on the examples of a batch, and so how a figure of the whole set can be had."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from tfl.engine.graph.nodes import UNKNOWN, Dimension, Graph, Node, Ref, Value, in_order, needed_by, refs_in, unfed
from tfl.engine.graph.objective import POOLING_OPS
from tfl.engine.graph.tracer import Tracer, dependencies
from tfl.engine.program.dims import Shape, anonymous, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Known, Tensor
from tfl.engine.program.sizes import terms_of, value_of
from tfl.engine.program.static_values import constant_value
from tfl.engine.runtime.feeds import declared_shape
from tfl.graphio.diagnostics import TflError

REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_any", "reduce_all")
_LINEAR = (
    *("identity", "check_numerics", "cast", "cast_like", "widen", "negative", "add", "subtract", "add_n"),
    *("reshape", "squeeze", "expand_dims", "index", "list", "stack", "reduce_sum", "reduce_mean"),
)
_ALONG_AN_AXIS = ("cumsum", "cumprod", "sort", "argsort", "reverse", "softmax", "log_softmax", "l2_normalize")
_SIZE_KINDS = ("Size", "Sizes", "Ints", "Lengths", "Amounts")  # Of parameters.
_TRIAL_BATCH = 1009


class Role(Enum):
    FIXED = auto()  # It does not depend on the batch.
    WEIGHT = auto()  # Nor does this, which comes from a variable or a file.
    COUNT = auto()  # It depends on how many examples there are, and not on their values.
    ROWS = auto()  # It has a part for each example, which depends on that example alone.
    MEAN = auto()  # It is linear in means over the examples, so the batches' values can be averaged.
    TOTAL = auto()  # A sum, a maximum or the like of rows, or what the graph pools itself.
    WHOLE = auto()  # It can only be computed once all the examples are in.


_SAME_FOR_ALL = {Role.FIXED, Role.WEIGHT}


class BatchRoles:
    def __init__(self, graph: Graph, results: Sequence[Ref], sample: Mapping[Ref, Array]) -> None:
        """`sample` is a batch. Its values do not matter."""
        shapes = {ref: declared_shape(ref) for ref in sample}
        self.declared_size = next((s[0] for s in shapes.values() if s and not is_symbolic(s[0])), None)
        self.traced: Mapping[Node, Any] = {}  # With a symbolic batch, if the placeholders have none.
        if self.declared_size or None in shapes.values():
            rest = {ref: (shape or sample[ref].shape)[1:] for ref, shape in shapes.items()}
            if not self.declared_size or _traced(graph, results, sample, rest, _TRIAL_BATCH):
                self.traced = _traced(graph, results, sample, rest, anonymous("batch", 0))
        self.fixed_size = None if self.traced else self.declared_size  # If the nodes fit no other batch.
        leading = [shape[0] for ref in sample for shape in (shapes[ref], self.shape(ref)) if shape]
        self.dimensions = {name for size in leading for names in terms_of(size) for name in names}
        self._selected: set[str] = set()  # The dimensions that count what a mask leaves of the examples.
        losses = [phase.loss.name for phase in graph.document.train.phases] if graph.document.train else []
        self._model = set(needed_by(filter(None, map(graph.find, losses)))) if losses else set(graph.nodes)
        self._roles: dict[Node, Role] = {}
        for node in in_order(unfed(results, sample), lambda node: dependencies(node, sample)):
            self._roles[node] = self._role(node)

    def result(self, ref: Ref) -> Any:
        found = self.traced.get(ref.node, ref.node.result)
        return found[ref.item] if ref.item is not None and isinstance(found, list) else found

    def shape(self, ref: Ref) -> Shape | None:
        return found.shape if isinstance(found := self.result(ref), Tensor) else None

    def of(self, ref: Ref) -> Role:
        items = ref.node.args["items"] if ref.node.op.name == "list" and ref.item is not None else None
        return self._of_value(items[ref.item or 0]) if items else self._roles.get(ref.node, Role.ROWS)

    def _of_value(self, value: Value) -> Role:
        if isinstance(value, Dimension):
            return Role.COUNT if value.name in self.dimensions else Role.FIXED
        return self.of(value) if isinstance(value, Ref) else self._joined(self._all_of(value))

    def _all_of(self, value: Value) -> set[Role]:
        if isinstance(value, list):
            return {role for item in value if not isinstance(item, int | float) for role in self._all_of(item)}
        return {self._of_value(value)} if isinstance(value, Dimension) else set(map(self.of, refs_in(value)))

    @staticmethod
    def _joined(roles: set[Role]) -> Role:
        return max(roles, key=lambda role: role.value, default=Role.FIXED)

    def axis(self, ref: Ref) -> int | None:
        """The one along which its examples lie. That of a tensor of unknown shape is taken to be the first."""
        axes = [0] if self.result(ref) is UNKNOWN else self.axes(ref)
        return axes[0] if len(axes) == 1 or (axes and self.fixed_size) else None

    def axes(self, ref: Ref) -> list[int]:
        """Those whose size is a multiple of the batch's."""
        shape = self.shape(ref) or ()
        if self.fixed_size:
            return [i for i, size in enumerate(shape) if isinstance(size, int) and size % self.fixed_size == 0]
        return [i for i, size in enumerate(shape) if self._at(size, 2) == 2 * self._at(size, 1) != 0]

    def _at(self, size: int, batches: int) -> int:
        sizes = dict.fromkeys(self.dimensions | self._selected, batches * _TRIAL_BATCH)
        return value_of(size, defaultdict(lambda: 1, sizes))

    def has_rows(self, node: Node) -> bool:
        result = self.result(Ref(node))
        items = range(len(result)) if isinstance(result, list) else [None]
        is_unsure = node.body is not None or result is None
        return is_unsure or any(self.axis(Ref(node, item)) is not None for item in items)

    def _names_in(self, ref: Ref) -> set[str]:
        return {name for size in self.shape(ref) or () for names in terms_of(size) for name in names}

    def hides_shape(self, ref: Ref) -> bool:
        """Whether the named dimensions do not tell its shape for the whole set."""
        return bool(self.traced) or self._is_selected(ref) or self.of(ref) is Role.WHOLE

    def _is_selected(self, ref: Ref) -> bool:
        few, more = defaultdict[str, int](lambda: 1), defaultdict(lambda: 1, dict.fromkeys(self._selected, 2))
        return any(value_of(size, few) != value_of(size, more) for size in self.shape(ref) or ())

    def _role(self, node: Node) -> Role:
        name, args = node.op.name, {key: value for key, value in node.args.items() if key != node.op.type_of}
        if node.is_variable or name == "load":
            return Role.WEIGHT
        if name in POOLING_OPS:
            return Role.TOTAL
        if (picked := self._role_of_pick(node)) is not None:
            return picked
        operands = [value for key, value in args.items() if node.op.parameter(key).kind not in _SIZE_KINDS]
        roles = self._all_of(list(args.values()))
        if name == "boolean_mask" and roles == {Role.ROWS} and self._masks_examples(node):
            self._selected |= self._names_in(Ref(node)) - self._names_in(node.args["tensor"])
        counts, has_rows = [value for value in operands if self._of_value(value) is Role.COUNT], self.has_rows(node)
        if name == "gradients" and not roles <= _SAME_FOR_ALL:
            return Role.ROWS if has_rows else self._role_of_gradient(node)
        if roles <= {*_SAME_FOR_ALL, Role.COUNT}:
            is_made_for_each = has_rows and (Role.COUNT in roles or node.op.type_of) and not counts
            return Role.ROWS if is_made_for_each else self._joined(roles)
        if has_rows and Role.WEIGHT in roles and (node in self._model or name == "batch_normalization"):
            return Role.ROWS  # A layer's result is the model's own, even if it uses the batch's statistics.
        if self._is_linear(node, roles):
            return Role.MEAN
        uses_count = any(not isinstance(value, Ref) or self.axis(value) is None for value in counts)
        if self._joined(roles) is not Role.ROWS or uses_count or self.is_along_examples(node):
            return Role.WHOLE
        is_unknown = self.result(Ref(node)) is UNKNOWN
        if name in ("reduce_mean", *REDUCTIONS) and ((is_unknown and args.get("axis") is None) or not has_rows):
            can_average = not any(map(self._is_selected, node.inputs)) and not self._is_rounded(Ref(node))
            return Role.TOTAL if name != "reduce_mean" else Role.MEAN if can_average else Role.WHOLE
        return Role.ROWS if has_rows else Role.WHOLE

    def _role_of_gradient(self, node: Node) -> Role:
        """That of a mean is a mean, and that of a sum is a sum. Any other is defined by batch."""
        ys, is_one = node.args["ys"], self.shape(Ref(node)) is not None
        role = self._of_value(ys)
        if is_one and (role is Role.ROWS or (role is Role.TOTAL and getattr(ys, "node", node).op.name == "reduce_sum")):
            return Role.TOTAL
        return Role.MEAN if is_one and role is Role.MEAN else Role.WEIGHT

    def _is_rounded(self, ref: Ref) -> bool:
        return isinstance(result := self.result(ref), Tensor) and result.dtype.kind in "iub"

    def _masks_examples(self, node: Node) -> bool:
        return not node.args.get("axis") and all(self.axes(ref) == [0] for ref in node.inputs)

    def _role_of_pick(self, node: Node) -> Role | None:
        """Of one item of a list, or of a tensor's sizes."""
        source, key = _picked(node)
        if key is not None and source.op.name == "list":
            return self._of_value(source.args["items"][key])
        if source.op.name not in ("shape", "size"):
            return None
        sizes = self._measured(node)
        if self._of_value(source.args["input"]) is Role.WHOLE and (sizes is None or any(map(is_symbolic, sizes))):
            return Role.WHOLE
        return Role.COUNT if sizes is None or any(self._at(n, 2) != self._at(n, 1) for n in sizes) else Role.FIXED

    def _measured(self, node: Node) -> Shape | None:
        """The sizes that it reads, if it is `shape(x)`, `shape(x)[i]` or `size(x)`."""
        source, key = _picked(node)
        measured = source.args["input"] if source.op.name in ("shape", "size") else None
        shape = self.shape(measured) if isinstance(measured, Ref) else None
        return shape if shape is None or key is None else (shape[key],)

    def _is_linear(self, node: Node, roles: set[Role]) -> bool:
        name = node.op.name
        if name in ("multiply", "divide"):
            x, y = (self._of_value(node.args[key]) for key in "xy")
            if name == "divide" and x is Role.TOTAL and node.args["x"].node.op.name == "reduce_sum":
                return self._counts_examples(node.args["y"])
            return {x, y} - _SAME_FOR_ALL == {Role.MEAN} and x != y and (name == "multiply" or x is Role.MEAN)
        return name in _LINEAR and not self._is_rounded(Ref(node)) and roles - _SAME_FOR_ALL == {Role.MEAN}

    def _counts_examples(self, value: Value) -> bool:
        """Whether it is the size of the batch times a constant. A fixed size may be written out as a number."""
        if self.declared_size and self._of_value(value) is Role.FIXED:
            number = self.result(value) if isinstance(value, Ref) else value
            number = constant_value(number) if isinstance(number, Tensor) else number
            return isinstance(number, int | float | np.ndarray) and not np.any(number % self.declared_size)
        if not isinstance(value, Ref) or self.of(value) is not Role.COUNT:
            return self._of_value(value) is Role.COUNT
        node = value.node
        if sizes := self._measured(node):
            return node.op.name != "shape" and set(terms_of(math.prod(sizes))) <= {(name,) for name in self.dimensions}
        counts = [x for key, x in node.args.items() if key != node.op.type_of and self._of_value(x) is Role.COUNT]
        is_scaled = node.op.name in ("identity", "cast", "cast_like", "multiply") and len(counts) == 1
        return is_scaled and self._counts_examples(counts[0])

    def is_along_examples(self, node: Node) -> bool:
        """Whether it sums up, sorts, turns or compares along the batch's axis."""
        if node.op.name in ("unique", "unique_with_counts"):
            return any(self.axes(ref) for ref in node.inputs)
        if node.op.name == "scan":
            return any(self.axis(ref) == 0 for ref in refs_in(node.args["xs"]))
        if node.op.name == "index" and self.axis(Ref(node)) == 0:
            return any(isinstance(key, slice) and key.step == -1 for key in node.args["keys"][:1])
        if node.op.name not in _ALONG_AN_AXIS or not (shape := self.shape(Ref(node))):
            return False
        given = node.args.get("axis", node.op.named["axis"].default)
        axes = range(len(shape)) if given is None else given if isinstance(given, list | tuple) else [given]
        return any(isinstance(axis, int) and axis % len(shape) == self.axis(Ref(node)) for axis in axes)


def mixes_examples(graph: Graph, results: Sequence[Ref], fed: Collection[Ref]) -> bool:
    """Whether one example's result surely uses the others', as in `x - reduce_mean(x, 0)`.

    What a layer or another program's model takes from its batch does not count.
    """
    if not all((shape := declared_shape(ref)) and is_symbolic(shape[0]) for ref in fed):
        return False
    roles = BatchRoles(graph, results, dict.fromkeys(fed, np.empty(0)))

    def joint(refs: Sequence[Ref]) -> list[Node]:
        return [ref.node for ref in refs if roles.of(ref) in (Role.MEAN, Role.TOTAL, Role.WHOLE)]

    def mixes(node: Node) -> bool:
        reduces = node.op.name.startswith(("reduce_", "moments", "norm")) and roles.axis(node.inputs[0]) is not None
        is_float = isinstance(x := roles.result(node.inputs[0]), Tensor) and x.dtype.kind not in "iub"
        return roles.is_along_examples(node) or (reduces and is_float and not roles.has_rows(node))

    nodes = in_order(joint(results), lambda node: joint(node.inputs))
    return any(mixes(node) for node in nodes if node.inputs and node.location and not node.location.source.imported)


def _traced(
    graph: Graph, results: Sequence[Ref], sample: Mapping[Ref, Array], rest: Mapping[Ref, Shape], batch: int
) -> Mapping[Node, Any]:
    """Each node's result for a batch of that size. Empty if some node does not fit it."""
    tracer = Tracer(graph, training=False)
    tracer.step.types_only = True
    fed = {ref: Tensor(sample[ref].dtype, (batch, *shape), known=Known.WHEN_FED) for ref, shape in rest.items()}
    tracer.fed = fed
    try:
        with tracer.active():
            for node in in_order(unfed(results, fed), lambda node: dependencies(node, fed)):
                tracer.trace(node)
    except TflError:
        return {}
    return {**tracer.values, **{ref.node: tensor for ref, tensor in fed.items()}}


def _picked(node: Node) -> tuple[Node, int | None]:
    """For `x[3]`, x and 3. Otherwise the node itself."""
    keys: list[Value] = node.args["keys"] if node.op.name == "index" and isinstance(node.args["x"], Ref) else []
    return (node.args["x"].node, keys[0]) if len(keys) == 1 and type(keys[0]) is int else (node, None)
