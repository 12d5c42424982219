"""Algebraic simplification. The exact rules keep gradients, and where NaN and infinity appear."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tfl.engine.graph.nodes import Node, Ref, Value, is_automatic, needed_by, refs_in
from tfl.engine.graph.stability import stable_form
from tfl.engine.optimizer.rewriter import WRITES, Rewriter, tensor_of
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import can_skip_cast, dtype_name
from tfl.graphio.data.tensors.floats import is_float

Rule = Callable[[Rewriter, Node], object]  # True if it changed the node.
_RESHAPES = ("reshape", "flatten", "squeeze", "expand_dims")


def first(node: Node) -> Value:
    return node.args[node.op.positional[0].name]


def _is_all(r: Rewriter, value: Value, number: float) -> bool:
    if filled := r.producer(value, "zeros", "zeros_like", "ones", "ones_like"):
        return number == filled.op.name.startswith("ones")
    array = r.constant(value)
    return array is not None and array.dtype.kind != "T" and bool((array == number).all())


def _neutral(number: float, either_side: bool = False) -> Rule:
    def rule(r: Rewriter, node: Node) -> object:
        x, y = node.args["x"], node.args["y"]
        return (_is_all(r, y, number) and r.replace(node, x)) or (
            either_side and _is_all(r, x, number) and r.replace(node, y)
        )

    return rule


def _unchanged(r: Rewriter, node: Node) -> object:
    """An op that does nothing if its result has its operand's type and shape, which `replace` checks."""
    return r.replace(node, first(node))


def _undoes(*ops: str) -> Rule:
    return lambda r, node: (inner := r.producer(first(node), *ops)) and r.replace(node, first(inner))


def _absorbed_by(*ops: str) -> Rule:
    return lambda r, node: r.producer(first(node), *ops) and r.replace(node, first(node))


def _same_operands(r: Rewriter, node: Node) -> object:
    return isinstance(node.args["x"], Ref) and node.args["x"] == node.args["y"] and r.replace(node, node.args["x"])


def _only_item(r: Rewriter, node: Node) -> object:
    return isinstance(first(node), list) and len(first(node)) == 1 and r.replace(node, first(node)[0])


def _negated_operand(opposite: str) -> Rule:
    def rule(r: Rewriter, node: Node) -> object:
        inner = r.producer(node.args["y"], "negative")
        if inner and is_float(inner.result.dtype):
            r.become(node, opposite, x=node.args["x"], y=first(inner))
        return node.op.name == opposite

    return rule


def _can_drop(value: Value) -> bool:
    return not any(
        node.op.name in WRITES or node.op.family in ("Checks", "Control") for node in needed_by(refs_in(value))
    )


def _decided_where(r: Rewriter, node: Node) -> object:
    for truth, taken, dropped in ((True, "x", "y"), (False, "y", "x")):
        if _is_all(r, node.args["condition"], truth) and (not r.has_effects or _can_drop(node.args[dropped])):
            return r.replace(node, node.args[taken])
    return False


def _order(r: Rewriter, node: Node) -> list[int] | None:
    result, given = tensor_of(Ref(node)), node.args.get("perm")
    if result is None or given is None:
        return list(range(result.rank))[::-1] if result else None
    order = r.constant(given)
    return None if order is None else [int(axis) % result.rank for axis in order.ravel()]


def _transposes(r: Rewriter, node: Node) -> object:
    order, inner = _order(r, node), r.producer(first(node), "transpose")
    if order is not None and order == sorted(order):
        return r.replace(node, first(node))
    if order is None or inner is None or (earlier := _order(r, inner)) is None:
        return False
    r.become(node, "transpose", a=first(inner), perm=[earlier[axis] for axis in order])
    return True


def _transposed_operands(r: Rewriter, node: Node) -> object:
    for key in "ab":
        inner, flag = r.producer(node.args[key], "transpose"), node.args.get(f"transpose_{key}", False)
        order = inner and _order(r, inner)
        swaps_last = order and order == [*range(len(order) - 2), len(order) - 1, len(order) - 2]
        if inner and swaps_last and type(flag) is bool and f"adjoint_{key}" not in node.args:
            args = {**node.args, key: first(inner), f"transpose_{key}": not flag}
            r.become(node, "matmul", **{name: value for name, value in args.items() if value is not False})
            return True
    return False


def _reshapes(r: Rewriter, node: Node) -> object:
    inner, shape = r.producer(first(node), *_RESHAPES), node.result.shape
    if inner is None or r.replace(node, first(inner)):
        return inner
    stands_alone = node.op.name == "reshape" and not node.args.get("copy_zeros")
    # Beside a size that is 0, what -1 stands for depends on the operand's own shape.
    sizes = node.args["shape"] if stands_alone else None
    is_definite = isinstance(sizes, list) and (-1 not in sizes or all(type(size) is int for size in sizes))
    if not is_definite and any(map(is_symbolic, shape)):
        return False
    r.become(node, "reshape", tensor=first(inner), shape=node.args["shape"] if stands_alone else list(shape))
    return True


def _lossless_cast(r: Rewriter, node: Node) -> object:
    inner = r.producer(first(node), "cast")
    source = inner and tensor_of(first(inner))
    if not inner or not source or source.weak:
        return False
    exact = can_skip_cast(source.dtype, inner.result.dtype, node.result.dtype)
    if exact:
        r.become(node, "cast", x=first(inner), dtype=node.args["dtype"])
    return exact


def _known_type(r: Rewriter, node: Node) -> object:
    r.become(node, "cast", x=node.args["x"], dtype=dtype_name(node.result.dtype))
    return True


def _needless_identity(r: Rewriter, node: Node) -> object:
    """Unless it names one of several results."""
    source = first(node)
    return (not isinstance(source, Ref) or source.item is None or is_automatic(node.name)) and r.replace(node, source)


def _filled(op: str, applies: Callable[[Rewriter, Node], bool]) -> Rule:
    """A result that is all zeros or ones if its operands are finite. Integers always are."""

    def rule(r: Rewriter, node: Node) -> object:
        result = node.result
        like = next(
            (
                ref
                for ref in node.inputs
                if (t := tensor_of(ref)) and (t.dtype, t.shape, t.weak) == (result.dtype, result.shape, False)
            ),
            None,
        )
        if (
            like
            and (r.fast_math or result.dtype.kind in "iu")
            and applies(r, node)
            and (not r.has_effects or _can_drop(node.inputs))
        ):
            r.become(node, op, input=like)
        return node.op.name == op

    return rule


def _twins(r: Rewriter, node: Node) -> bool:
    return isinstance(node.args["x"], Ref) and node.args["x"] == node.args["y"]


def _regrouped_constants(r: Rewriter, node: Node) -> object:
    """(x + 1) + 2 is x + 3, and likewise for products."""

    def split(sum_: Node | None) -> tuple[Value, Any] | None:
        x, y = (sum_.args["x"], sum_.args["y"]) if sum_ else (None, None)
        return (x, y) if type(y) in (int, float) else (y, x) if type(x) in (int, float) else None

    outer = split(node)
    inner = outer and split(r.producer(outer[0], node.op.name, alone=True))
    if not outer or not inner or not is_float(node.result.dtype):
        return False
    r.become(
        node, node.op.name, x=inner[0], y=float(inner[1] + outer[1] if node.op.name == "add" else inner[1] * outer[1])
    )
    return True


def _stabilized(r: Rewriter, node: Node) -> object:
    form = stable_form(
        node, r.producer, lambda value: (one := r.constant(value)) is not None and one.ndim == 0 and one == 1
    )
    if form and form.op == "log_sigmoid":
        r.become(node, "negative", x=r.make(node, "softplus", features=r.make(node, "negative", x=form.args["x"])))
    elif form:
        r.become(node, form.op, **form.args)
    return form


EXACT: dict[str, list[Rule]] = {
    "identity": [_needless_identity],
    "add": [_neutral(0, either_side=True), _negated_operand("subtract")],
    "subtract": [_neutral(0), _negated_operand("add"), _filled("zeros_like", _twins)],
    "multiply": [
        _neutral(1, either_side=True),
        _filled("zeros_like", lambda r, n: any(_is_all(r, v, 0) for v in n.args.values())),
    ],
    "divide": [_neutral(1)],
    "pow": [_neutral(1)],
    "logical_and": [_neutral(True, either_side=True), _same_operands],
    "logical_or": [_neutral(False, either_side=True), _same_operands],
    "maximum": [_same_operands],
    "minimum": [_same_operands],
    "negative": [_undoes("negative")],
    "logical_not": [_undoes("logical_not")],
    "abs": [_absorbed_by("abs")],
    "relu": [_absorbed_by("relu", "relu6")],
    "stop_gradient": [_absorbed_by("stop_gradient")],
    "where": [_decided_where],
    "transpose": [_transposes],
    "matmul": [_transposed_operands],
    "cast": [_unchanged, _lossless_cast],
    "cast_like": [_known_type],
    **{name: [_absorbed_by("floor", "ceil", "round")] for name in ("floor", "ceil", "round")},
    **{name: [_unchanged, _reshapes] for name in _RESHAPES},
    **{name: [_unchanged] for name in ("broadcast_to", "tile", "pad")},
    **{name: [_only_item] for name in ("add_n", "concat")},
}
FAST_MATH: dict[str, list[Rule]] = {
    "log": [_undoes("exp"), _stabilized],
    "log1p": [_stabilized],
    "exp": [_undoes("log")],
    "square": [_undoes("sqrt")],
    "reciprocal": [_undoes("reciprocal")],
    "subtract": [_stabilized],
    "divide": [_filled("ones_like", _twins)],
    "add": [_regrouped_constants],
    "multiply": [_regrouped_constants],
}


def apply_rules(r: Rewriter, rules: dict[str, list[Rule]]) -> None:
    for node in r.sweep():
        # A node that has become another op is tried again, so that a chain falls in one sweep.
        while r.may_change(node) and tensor_of(Ref(node)) and Ref(node) not in r.forwarded:
            if not any(rule(r, node) for rule in rules.get(node.op.name, ())):
                break
