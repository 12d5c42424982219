"""Gradients, and updates that follow them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from fnmatch import fnmatchcase

from tfl.engine.ops.arguments import OptimizerName, Raw, Tensors, to_tensor
from tfl.engine.ops.optimizer_wrappers import Wrapping, apply_wrapped, read_wrapping
from tfl.engine.ops.optimizers import read_settings
from tfl.engine.ops.registry import op
from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program import elementwise as e
from tfl.engine.program import primitives as p
from tfl.engine.program.checks import current_checks, fail_unless_finite
from tfl.engine.program.dtypes import FLOATS
from tfl.engine.program.errors import OpError, require, require_family
from tfl.engine.program.gradients import backpropagate
from tfl.engine.program.ir import Tensor, ancestors, emit
from tfl.graphio.data.tensors.floats import is_float
from tfl.graphio.diagnostics import did_you_mean

FAMILY = "Calculus"


def _versions(x: Tensor | Variable) -> list[Tensor]:
    return [x.start, *x.written] if isinstance(x, Variable) else [x]


def _gradients(ys: list[Tensor], xs: Sequence[Tensor | Variable]) -> list[Tensor | None]:
    """The gradients of the sum of `ys`. A variable's is summed over the values that it has in the step."""
    groups = [_versions(x) for x in xs]
    found = iter(backpropagate(ys, [p.full(y.shape, 1, y.dtype) for y in ys], [t for group in groups for t in group]))
    reached = [[g for _ in group if (g := next(found))] for group in groups]
    return [functools.reduce(operator.add, parts) if parts else None for parts in reached]


@op
def gradients(ys: Tensors, xs: Raw) -> Tensors:
    """The gradient of the sum of `ys` with respect to each of `xs`, or to one tensor. Zeros where no path leads."""
    targets = [x if isinstance(x, Variable) else to_tensor(x, "xs") for x in (xs if isinstance(xs, list) else [xs])]
    ys, likes = ys if isinstance(ys, list) else [ys], [_versions(x)[0] for x in targets]
    for tensor in (*likes, *ys):
        if tensor.weak and not is_float(tensor.dtype):
            raise OpError("needs floats", tensor, help="write literals with a decimal point, as 3.0", code="type")
        require_family(tensor, FLOATS)
    if current_step().types_only:
        results = [emit("unknown", [*ys, x.like()], x.dtype, x.shape, x.weak) for x in likes]
    else:
        results = [
            e.cast(g or p.zeros_like(x), x.dtype, x.weak) for g, x in zip(_gradients(ys, targets), likes, strict=True)
        ]
    return results if isinstance(xs, list) else results[0]


@op(adapts=True)
def stop_gradient(input: Tensor) -> Tensor:
    """The same value, through which no gradient flows."""
    return e.stop_gradient(input)


def matches(name: str, pattern: str) -> bool:
    """Whether `name` is the pattern, in which `*` stands for anything, or lies in the scope that it names."""
    pattern = pattern.replace("[", "[[]").replace("?", "[?]")
    return any(fnmatchcase(name, pattern + suffix) for suffix in ("", ".*", "/*"))


def _trained(loss: Tensor, chosen: Raw) -> list[Variable]:
    step = current_step()
    read = {tensor for instr in ancestors([loss]) for tensor in instr.inputs} | {loss}
    usual = [v for v in step.variables.values() if v.trainable and not read.isdisjoint(_versions(v))]
    variables = usual if chosen is None else []
    for item in [] if chosen is None else chosen if isinstance(chosen, list) else [chosen]:
        require(isinstance(item, Variable | str), "needs variables, or patterns in quotes, for variables")
        found = [item] if isinstance(item, Variable) else [v for v in usual if matches(v.name, item)]
        if not found:
            message = f"finds no trainable variable that the loss uses and that matches {item}"
            raise OpError(message, help=did_you_mean(item, [v.name for v in usual]), code="unknown-name")
        variables += found
    for variable in variables:
        require_family(variable.start, FLOATS)
    return [variable for variable in dict.fromkeys(variables) if not step.frozen(variable.name)]


@op
def minimize(loss: Tensor, optimizer: OptimizerName = "sgd", variables: Raw = None, **settings: Raw) -> Tensor:
    """Makes one update, and yields the loss before it. The optimizers and their settings are those of `train`.
    `variables` defaults to every trainable variable that the loss depends on."""
    step = current_step()
    require_family(loss, FLOATS)
    require(loss.rank == 0, "needs a scalar loss", loss, help="average it with reduce_mean")
    values = read_settings(optimizer, {key: value for key, value in settings.items() if key not in Wrapping._fields})
    wrapping, trained = read_wrapping(settings), _trained(loss, variables)
    require(bool(trained), "finds no variable to train", help="the loss must depend on a trainable variable")
    if step.types_only:
        step.write({variable: variable.start.like() for variable in trained})
        return loss
    found = dict(zip(trained, _gradients([loss], trained), strict=True))
    step.without_gradient += [variable for variable, gradient in found.items() if gradient is None]
    apply_wrapped(optimizer, values, wrapping, {v: gradient or p.zeros_like(v.start) for v, gradient in found.items()})
    if (checks := current_checks.get()) and checks.of_gradients:
        for variable in trained:
            fail_unless_finite(step.read(variable), f"the update of {variable.name} makes", [variable.start])
    return loss
