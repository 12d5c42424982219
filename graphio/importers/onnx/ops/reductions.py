"""Ops along axes."""

from __future__ import annotations

from typing import Any

from tfl.graphio.importers.onnx.ops.shapes import as_matrix
from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import (
    Value,
    along,
    as_type,
    call,
    spelled,
)

# The second field is the axes, and whether to keep them.
_REDUCTIONS = {
    "ReduceSum": "reduce_sum({}, {})",
    "ReduceMean": "reduce_mean({}, {})",
    "ReduceProd": "reduce_prod({}, {})",
    "ReduceMax": "reduce_max({}, {})",
    "ReduceMin": "reduce_min({}, {})",
    "ReduceL1": "reduce_sum(abs({}), {})",
    "ReduceSumSquare": "reduce_sum(square({}), {})",
    "ReduceL2": "sqrt(reduce_sum(square({}), {}))",
    "ReduceLogSum": "log(reduce_sum({}, {}))",
    "ReduceLogSumExp": "reduce_logsumexp({}, {})",
}
_ON_BOOLEANS = {"ReduceMax": "reduce_any({}, {})", "ReduceMin": "reduce_all({}, {})"}
_NEED_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _reduction(name: str) -> None:
    @rule(name, sizing=[1])
    def reduce(
        n: Node, x: Value, given: Value | None = None, *, keepdims: int, axes: Any = None, noop_with_empty_axes: int = 0
    ) -> str:
        axes = given.static if given and given.length else axes or ([] if noop_with_empty_axes else None)
        template = _ON_BOOLEANS[name] if x.dtype == "bool" else _REDUCTIONS[name]
        how = spelled(axes) + ", keepdims=true" * bool(keepdims)
        if name in _NEED_FLOATS and x.dtype not in ("float32", "float64"):
            return call("cast", template.format(as_type(x, "float32" if x.is_float else "float64"), how), x.dtype)
        return template.format(x, how)


def _first_extreme(name: str) -> None:
    @rule(name)
    def first_extreme(n: Node, x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> str:
        if select_last_index:
            found = f"{x.size(axis)} - 1 - {name.lower()}(reverse({x}, {axis}), {axis}, int64)"
        else:
            found = call(name.lower(), x, axis, "int64")
        return call("expand_dims", found, axis) if keepdims else found


def _running(name: str) -> None:
    @rule(name, sizing=[1])
    def running(n: Node, x: Value, axis: Value, *, exclusive: int, reverse: int) -> str:
        return call(name.lower(), x, axis.numbers[0], exclusive=bool(exclusive), reverse=bool(reverse))


def _normalizing(name: str, usual: str, in_float16: str | None = None) -> None:
    @rule(name)
    def normalizing(n: Node, x: Value, *, axis: int) -> str:
        template = in_float16 if in_float16 and x.dtype == "float16" else usual
        if n.version >= 13 or axis == -1 or (x.shape and axis == x.rank - 1):
            return template.format(x, axis, x.dtype)
        # Older opsets take all the axes from `axis` on as one.
        return f"reshape({template.format(n.let('rows', as_matrix(x, axis)), 1, x.dtype)}, shape({x}))"


for _name in _REDUCTIONS:
    _reduction(_name)
_first_extreme("ArgMax")
_first_extreme("ArgMin")
_running("CumSum")
_running("CumProd")
# ONNX defines it by steps that each round to float16, where tfl's `softmax` rounds once.
_POWERS = "exp({0} - stop_gradient(reduce_max({0}, {1}, true)))"
_normalizing("Softmax", "softmax({0}, {1})", f"{_POWERS} / reduce_sum({_POWERS}, {{1}}, true)")
_normalizing("LogSoftmax", "log_softmax({0}, {1})")
_normalizing("Hardmax", "one_hot(argmax({0}, {1}), shape({0})[{1}], axis={1}, dtype={2})")


@rule("TopK", sizing=[1])
def _top_k(
    n: Node, x: Value, count: Value | None = None, *, axis: int, k: Any = None, largest: int = 1, sorted: int = 1
) -> list[str]:
    order = call("argsort", x, axis, "DESCENDING" if largest else "ASCENDING")
    first = n.let("order", along(order, axis, f":{count.numbers[0] if count else k}"))
    return [call("gather_elements", x, first, axis), call("cast", first, "int64")]
