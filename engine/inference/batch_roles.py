"""Finds how each node depends on the examples of a batch, and so how a figure of the whole set can be had."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from enum import Enum, auto

from tfl.engine.graph.nodes import UNKNOWN, Dimension, Node, Ref, Value, needed_by, refs_in
from tfl.engine.graph.objective import POOLING_OPS
from tfl.engine.program.dims import Shape
from tfl.engine.program.ir import Tensor
from tfl.engine.program.sizes import terms_of, value_of
from tfl.engine.runtime.feeds import declared_shape

REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_any", "reduce_all")
_LINEAR = (
    *("identity", "check_numerics", "cast_like", "widen", "negative", "add", "subtract", "add_n"),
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
    def __init__(self, results: Sequence[Ref], fed: Collection[Ref]) -> None:
        leading = [shape[0] for ref in fed if (shape := declared_shape(ref))]
        self.dimensions = {name for size in leading for names in terms_of(size) for name in names}
        self.fixed_size = next((size for size in leading if isinstance(size, int)), None)
        self._roles: dict[Node, Role] = {}
        for node in needed_by(results, fed):
            self._roles[node] = self._role(node)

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
        axes = [0] if ref.checked is UNKNOWN else self._axes(ref.checked)
        return axes[0] if len(axes) == 1 or (axes and self.fixed_size) else None

    def _axes(self, result: object) -> list[int]:
        shape = result.shape if isinstance(result, Tensor) else ()
        if self.fixed_size:
            return [i for i, size in enumerate(shape) if isinstance(size, int) and size % self.fixed_size == 0]
        return [i for i, size in enumerate(shape) if self._at(size, 2) == 2 * self._at(size, 1) != 0]

    def _at(self, size: int, batches: int) -> int:
        return value_of(size, defaultdict(lambda: 1, dict.fromkeys(self.dimensions, batches * _TRIAL_BATCH)))

    def _has_rows(self, node: Node) -> bool:
        items = range(len(node.result)) if isinstance(node.result, list) else [None]
        is_unsure = node.body is not None or node.result is None
        return is_unsure or any(self.axis(Ref(node, item)) is not None for item in items)

    def _role(self, node: Node) -> Role:
        name, args = node.op.name, {key: value for key, value in node.args.items() if key != node.op.type_of}
        if node.is_variable or name == "load":
            return Role.WEIGHT
        if name in POOLING_OPS:
            return Role.TOTAL
        if (picked := self._role_of_pick(node)) is not None:
            return picked
        operands = [value for key, value in args.items() if node.op.parameter(key).kind not in _SIZE_KINDS]
        roles, has_rows = self._all_of(list(args.values())), self._has_rows(node)
        counts = [value for value in operands if self._of_value(value) is Role.COUNT]
        if roles <= {*_SAME_FOR_ALL, Role.COUNT}:
            is_made_for_each = has_rows and (Role.COUNT in roles or node.op.type_of) and not counts
            return Role.ROWS if is_made_for_each else self._joined(roles)
        if has_rows and Role.WEIGHT in roles:  # A layer's result is the model's own, as batch normalization's is.
            return Role.ROWS
        if self._is_linear(node, roles):
            return Role.MEAN
        uses_count = any(not isinstance(value, Ref) or self.axis(value) is None for value in counts)
        if self._joined(roles) is not Role.ROWS or uses_count or self._is_along_examples(node):
            return Role.WHOLE
        if name in ("reduce_mean", *REDUCTIONS) and (
            (node.result is UNKNOWN and args.get("axis") is None) or not has_rows
        ):
            return Role.MEAN if name == "reduce_mean" else Role.TOTAL
        return Role.ROWS if has_rows else Role.WHOLE

    def _role_of_pick(self, node: Node) -> Role | None:
        """Of one item of a list, or of a tensor's sizes."""
        source, key = _picked(node)
        if key is not None and source.op.name == "list":
            return self._of_value(source.args["items"][key])
        if source.op.name not in ("shape", "size"):
            return None
        sizes = self._measured(node)
        return Role.COUNT if sizes is None or any(self._at(n, 2) != self._at(n, 1) for n in sizes) else Role.FIXED

    @staticmethod
    def _measured(node: Node) -> Shape | None:
        """The sizes that it reads, if it is `shape(x)`, `shape(x)[i]` or `size(x)`."""
        source, key = _picked(node)
        measured = source.args["input"] if source.op.name in ("shape", "size") else None
        shape = declared_shape(measured) if isinstance(measured, Ref) else None
        return shape if shape is None or key is None else (shape[key],)

    def _is_linear(self, node: Node, roles: set[Role]) -> bool:
        name = node.op.name
        if name in ("multiply", "divide"):
            x, y = (self._of_value(node.args[key]) for key in "xy")
            if name == "divide" and x is Role.TOTAL and node.args["x"].node.op.name == "reduce_sum":
                return y in _SAME_FOR_ALL if self.fixed_size else self._counts_examples(node.args["y"])
            return {x, y} - _SAME_FOR_ALL == {Role.MEAN} and x != y and (name == "multiply" or x is Role.MEAN)
        keeps_fractions = name == "cast" and isinstance(node.result, Tensor) and node.result.dtype.kind not in "iub"
        return (name in _LINEAR or keeps_fractions) and roles - _SAME_FOR_ALL == {Role.MEAN}

    def _counts_examples(self, value: Value) -> bool:
        """Whether it is the size of the batch times a constant."""
        if not isinstance(value, Ref) or self.of(value) is not Role.COUNT:
            return self._of_value(value) is Role.COUNT
        node = value.node
        if sizes := self._measured(node):
            return node.op.name != "shape" and set(terms_of(math.prod(sizes))) <= {(name,) for name in self.dimensions}
        counts = [x for key, x in node.args.items() if key != node.op.type_of and self._of_value(x) is Role.COUNT]
        is_scaled = node.op.name in ("identity", "cast", "cast_like", "multiply") and len(counts) == 1
        return is_scaled and self._counts_examples(counts[0])

    def _is_along_examples(self, node: Node) -> bool:
        if node.op.name not in _ALONG_AN_AXIS or not (shape := declared_shape(Ref(node))):
            return False
        given = node.args.get("axis", node.op.named["axis"].default)
        axes = range(len(shape)) if given is None else given if isinstance(given, list | tuple) else [given]
        return any(isinstance(axis, int) and axis % len(shape) == self.axis(Ref(node)) for axis in axes)


def _picked(node: Node) -> tuple[Node, int | None]:
    """For `x[3]`, x and 3. Otherwise the node itself."""
    keys: list[Value] = node.args["keys"] if node.op.name == "index" and isinstance(node.args["x"], Ref) else []
    return (node.args["x"].node, keys[0]) if len(keys) == 1 and type(keys[0]) is int else (node, None)
