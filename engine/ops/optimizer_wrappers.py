"""Gradient accumulation and the moving average of the weights, which wrap any update rule. They are Keras 3's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tfl.engine.ops.arguments import CONVERTERS
from tfl.engine.ops.optimizers import apply_gradients
from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program import primitives as p
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, INT64
from tfl.engine.program.elementwise import cast, equal, literal, select
from tfl.engine.program.errors import require
from tfl.engine.program.ir import Tensor

AVERAGE_SLOT = "moving_average"


class Wrapping(NamedTuple):
    gradient_accumulation_steps: int = 1
    use_ema: bool = False
    ema_momentum: float = 0.99


def read_wrapping(settings: Mapping[str, Any]) -> Wrapping:
    kinds = {"gradient_accumulation_steps": "int", "use_ema": "bool", "ema_momentum": "float"}
    given = {key: CONVERTERS[kind](settings[key], key) for key, kind in kinds.items() if settings.get(key) is not None}
    wrapping = Wrapping(**given)
    require(wrapping.gradient_accumulation_steps >= 1, "needs at least 1 for gradient_accumulation_steps")
    require(0 <= wrapping.ema_momentum <= 1, "needs a number from 0 to 1 for ema_momentum")
    require(wrapping.use_ema or "ema_momentum" not in given, "uses ema_momentum only with use_ema: true")
    return wrapping


def apply_wrapped(
    name: str, settings: Mapping[str, Any], wrapping: Wrapping, gradients: Mapping[Variable, Tensor]
) -> None:
    step, every = current_step(), wrapping.gradient_accumulation_steps
    if every == 1 and not wrapping.use_ema:
        apply_gradients(name, settings, gradients)
        return
    # The sum of several batches' gradients no longer tells which rows they looked up.
    require(every == 1 or not settings.get("lazy"), "cannot be lazy with gradient_accumulation_steps")
    counter = step.slot(f"{step.node.name}/batches", cast(literal(0), INT64))
    done = step.read(counter)
    if every == 1:
        apply_gradients(name, settings, gradients)
    else:
        _accumulate(name, settings, gradients, every, is_due=equal((done + 1) % every, 0))
    writes = {counter: done + 1}
    for variable in gradients if wrapping.use_ema else ():
        average = _slot(AVERAGE_SLOT, variable)
        value = cast(step.read(variable), average.start.dtype)
        moved = step.read(average) * wrapping.ema_momentum + value * (1 - wrapping.ema_momentum)
        writes[average] = select(done < every, value, moved)  # It starts from the first update's result.
    step.write(writes)


def _accumulate(
    name: str, settings: Mapping[str, Any], gradients: Mapping[Variable, Tensor], every: int, is_due: Tensor
) -> None:
    """The update is always computed, and kept when it is due, so that all steps are one program."""
    step = current_step()
    slots = {variable: _slot("accumulated_gradient", variable) for variable in gradients}
    totals = {v: step.read(slots[v]) + cast(gradient, slots[v].start.dtype) for v, gradient in gradients.items()}
    with step.writes_set_aside() as updated:
        apply_gradients(name, settings, {variable: total / every for variable, total in totals.items()})
    step.write(
        {variable: select(is_due, value, step.read(variable)) for variable, value in updated.items()}
        | {slots[variable]: select(is_due, 0, total) for variable, total in totals.items()}
    )


def _slot(name: str, variable: Variable) -> Variable:
    """At least `float32`, since small changes would be lost in less."""
    step, dtype = current_step(), FLOAT64 if variable.start.dtype == FLOAT64 else FLOAT32
    return step.slot(f"{step.node.name}/{name}/{variable.name}", p.full(variable.start.shape, 0, dtype))
