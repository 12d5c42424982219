"""Expressions that overflow or lose digits, and the stabler ops that mean the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from tfl.engine.graph.nodes import Node, Value


class Producer(Protocol):
    def __call__(self, value: Value, *ops: str) -> Node | None: ...


class StableForm(NamedTuple):
    unstable: str
    stable: str
    op: str
    args: dict[str, Value]


def stable_form(node: Node, producer: Producer, is_one: Callable[[Value], bool]) -> StableForm | None:
    x = node.args.get("x")
    if node.op.name == "subtract" and (inner := producer(x, "exp")) and is_one(node.args["y"]):
        return StableForm("exp(x) - 1", "expm1(x)", "expm1", inner.args)
    if node.op.name == "log1p" and (inner := producer(x, "exp")):
        return StableForm("log1p(exp(x))", "softplus(x)", "softplus", {"features": inner.args["x"]})
    if node.op.name != "log":
        return None
    if inner := producer(x, "softmax"):
        return StableForm("log(softmax(x))", "log_softmax(x)", "log_softmax", inner.args)
    if inner := producer(x, "sigmoid"):
        return StableForm("log(sigmoid(x))", "-softplus(-x)", "log_sigmoid", inner.args)
    if (inner := producer(x, "reduce_sum")) and (power := producer(inner.args["input_tensor"], "exp")):
        args = {**inner.args, "input_tensor": power.args["x"]}
        return StableForm("log(reduce_sum(exp(x)))", "reduce_logsumexp(x)", "reduce_logsumexp", args)
    if (inner := producer(x, "add")) and any(ones := [is_one(inner.args[key]) for key in "xy"]):
        other = inner.args["y" if ones[0] else "x"]
        if power := producer(other, "exp"):
            return StableForm("log(1 + exp(x))", "softplus(x)", "softplus", {"features": power.args["x"]})
        return StableForm("log(1 + x)", "log1p(x)", "log1p", {"x": other})
    return None
