"""The update rules behind `minimize`. They and their settings are Keras 3's."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tfl.engine.ops.arguments import CONVERTERS, to_tensor
from tfl.engine.ops.replicas import Replicas, part_length, part_name
from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program import primitives as p
from tfl.engine.program.adjustable import make_adjustable
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import FLOAT32, FLOAT64, INT64, NUMBERS, DType
from tfl.engine.program.elementwise import (
    cast,
    elementwise,
    is_finite,
    literal,
    log,
    maximum,
    minimum,
    select,
    sqrt,
    typed,
)
from tfl.engine.program.errors import OpError, require
from tfl.engine.program.ir import Origin, Tensor, constant, on_behalf_of
from tfl.engine.program.open_sizes import typical
from tfl.engine.program.row_updates import Rows, as_update, combined, replaced, rows_of_gradient
from tfl.engine.program.static_values import constant_value
from tfl.graphio.data.tensors.floats import is_float, is_half
from tfl.graphio.diagnostics import suggest

_Scalars = dict[tuple[str, DType, str | None], Tensor]  # By name, type and device.


class Update:
    """What a rule sees while it updates one variable: the settings, in its type, and the variable's slots."""

    def __init__(
        self, settings: Mapping[str, Any], count: Tensor, variable: Variable, prefix: str, scalars: _Scalars
    ) -> None:
        self.settings = settings
        self.count = count  # 1 in the first update.
        self.variable = variable
        self.prefix = prefix
        self.dtype = FLOAT32 if is_half(variable.start.dtype) else variable.start.dtype
        self.scalars = scalars
        self.writes: dict[Variable, Tensor] = {}
        self.indices: Tensor | None = None  # If the rule sees only these rows.
        self.sharers: Replicas | None = None  # If the rule sees only this rank's part, and keeps only its state.

    def __getitem__(self, setting: str) -> Tensor:
        return self.scalar(setting, lambda: self.settings[setting])

    def scalar(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """A number in the variable's type. It is traced once for all the variables of that type on one device."""
        if (key := (name, self.dtype, current_step().node.device)) not in self.scalars:
            self.scalars[key] = cast(compute(), self.dtype)
        return self.scalars[key]

    def complement(self, setting: str) -> Tensor:
        """One minus a setting, before rounding can eat the digits of 0.999."""
        return self.scalar(f"1 - {setting}", lambda: 1 - self.settings[setting])

    def is_on(self, setting: str) -> bool:
        value = self.settings[setting]
        if not isinstance(value, Tensor):
            return bool(value)
        known = constant_value(value)
        return known is None or bool(known)

    def advance(self, slot: str, rule: Callable[[Tensor], Tensor], initial: Tensor | None = None) -> Tensor:
        """Replaces a slot's value by `rule` of it."""
        name, shape = f"{self.prefix}/{slot}/{self.variable.name}", self.variable.start.shape
        if self.sharers:
            name, shape = part_name(name, shape), (part_length(self.variable.start.size, self.sharers.world),)
        state = current_step().slot(
            name, p.broadcast(initial or self.scalar("0", lambda: constant(0, self.dtype)), shape)
        )
        self.write(state, value := rule(self.read(state)))
        return value

    def read(self, variable: Variable) -> Tensor:
        whole = current_step().read(variable)
        if self.sharers and variable is self.variable:
            return self.sharers.own_part(whole)
        return p.take(whole, self.indices) if self.indices else whole

    def write(self, variable: Variable, value: Tensor) -> None:
        if self.indices:
            whole, rows = current_step().read(variable), Rows(self.indices, value)
            value = as_update(replaced(whole, rows), whole, rows)
        elif self.sharers and variable is self.variable:
            value = self.sharers.joined(value, variable.start.shape)
        self.writes[variable] = value


def _decay(u: Update) -> Tensor:
    return u.scalar("decay", lambda: u["weight_decay"] * u["learning_rate"])


def _sgd(u: Update, g: Tensor) -> Tensor:
    step = g * u["learning_rate"]
    if not u.is_on("momentum"):
        return step
    momentum = u.advance("momentum", lambda m: m * u["momentum"] - step)
    return step - momentum * u["momentum"] if u.is_on("nesterov") else -momentum


def _adagrad(u: Update, g: Tensor) -> Tensor:
    total = u.advance("accumulator", lambda total: total + g * g, u["initial_accumulator_value"])
    return u["learning_rate"] * g / sqrt(total + u["epsilon"])


def _rmsprop(u: Update, g: Tensor) -> Tensor:
    spread = u.advance("velocity", lambda v: u["rho"] * v + u.complement("rho") * (g * g))
    if u.is_on("centered"):
        average = u.advance("average_gradient", lambda a: u["rho"] * a + u.complement("rho") * g)
        spread = spread - average * average
    step = u["learning_rate"] * g / sqrt(spread + u["epsilon"])
    return u.advance("momentum", lambda m: u["momentum"] * m + step) if u.is_on("momentum") else step


def _adam(u: Update, g: Tensor) -> Tensor:
    def unbiased(beta: str) -> Tensor:  # 1 - beta ** count, without cancellation.
        return -elementwise("expm1", cast(u.count, u.dtype) * cast(log(u.settings[beta]), u.dtype))

    rate = u.scalar("rate", lambda: u["learning_rate"] * sqrt(unbiased("beta_2")) / unbiased("beta_1"))
    momentum = u.advance("momentum", lambda m: m + (g - m) * u.complement("beta_1"))
    velocity = u.advance("velocity", lambda v: v + (g * g - v) * u.complement("beta_2"))
    if u.is_on("amsgrad"):
        velocity = u.advance("velocity_hat", functools.partial(maximum, velocity))
    return momentum * rate / (sqrt(velocity) + u["epsilon"])


class Optimizer(NamedTuple):
    rule: Callable[[Update, Tensor], Tensor]  # From a gradient to what is subtracted from the variable.
    defaults: Mapping[str, float | None]


_CLIPPING = ("clipnorm", "clipvalue", "global_clipnorm")
_SHARED = {"learning_rate": 0.001, "weight_decay": None, **dict.fromkeys(_CLIPPING)}
_SGD = {**_SHARED, "learning_rate": 0.01, "momentum": 0.0, "nesterov": False}
_ADAM = {**_SHARED, "beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "amsgrad": False, "lazy": False}
OPTIMIZERS = {
    "sgd": Optimizer(_sgd, _SGD),
    "momentum": Optimizer(_sgd, {**_SGD, "momentum": 0.9}),
    "adagrad": Optimizer(_adagrad, {**_SHARED, "initial_accumulator_value": 0.1, "epsilon": 1e-7}),
    "rmsprop": Optimizer(_rmsprop, {**_SHARED, "rho": 0.9, "momentum": 0.0, "epsilon": 1e-7, "centered": False}),
    "adam": Optimizer(_adam, _ADAM),
    "adamw": Optimizer(_adam, {**_ADAM, "weight_decay": 0.004}),
}
_FEW_ROWS = 4  # Where more than one row in so many is looked up, a pass over the whole table is quicker.
_BELOW_ONE = ("beta_1", "beta_2")


def read_settings(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting of the optimizer, as a scalar tensor, a boolean, or None where it is off."""
    defaults = OPTIMIZERS[name].defaults
    settings: dict[str, Any] = {}
    for key, value in {**defaults, **given}.items():
        if key not in defaults:
            help = suggest("learning_rate" if key == "lr" else key, defaults)
            raise OpError(f"with {name} has no setting called {key}", help=help, code="argument")
        if isinstance(defaults[key], bool):
            settings[key] = CONVERTERS["bool"](value, key)
        else:
            settings[key] = None if value is None and defaults[key] is None else _number(to_tensor(value, key), key)
    require(sum(settings[key] is not None for key in _CLIPPING) <= 1, f"takes only one of {', '.join(_CLIPPING)}")
    make_adjustable(settings["learning_rate"])
    return settings


def _number(value: Tensor, key: str) -> Tensor:
    require(typed(value, NUMBERS).rank == 0, f"needs a scalar for {key}", value)
    known = constant_value(value)
    if known is not None:
        require(0 <= known.item() < (1 if key in _BELOW_ONE else float("inf")), f"cannot use {known} for {key}")
    return value if is_float(value.dtype) else cast(value, FLOAT64 if value.weak else FLOAT32, value.weak)


def _clipped(gradients: list[Tensor], settings: Mapping[str, Any]) -> list[Tensor]:
    def limit(key: str, dtype: DType) -> Tensor:
        return cast(settings[key], dtype)

    if settings["clipvalue"]:
        return [maximum(minimum(g, limit("clipvalue", g.dtype)), -limit("clipvalue", g.dtype)) for g in gradients]
    if settings["clipnorm"]:
        return [
            g * limit("clipnorm", g.dtype) / maximum(sqrt(p.total(g * g)), limit("clipnorm", g.dtype))
            for g in gradients
        ]
    if settings["global_clipnorm"]:
        dtype = max(g.dtype for g in gradients)
        norm = sqrt(functools.reduce(operator.add, [cast(p.total(g * g), dtype) for g in gradients]))
        scale = select(is_finite(norm), minimum(limit("global_clipnorm", dtype) / norm, 1), float("nan"))
        return [g * cast(scale, g.dtype) for g in gradients]
    return gradients


def apply_gradients(name: str, settings: Mapping[str, Any], gradients: Mapping[Variable, Tensor]) -> None:
    """Writes one update. The optimizer's state is kept in variables under the node's name."""
    step = current_step()
    require(not (step.replicas and step.iterations), "cannot run inside a loop when a batch is shared among workers")
    require(not (step.replicas and settings.get("lazy")), "cannot be lazy when a batch is shared among workers")
    prefix, zero = step.node.name, cast(literal(0), INT64)
    counter = step.slot(f"{prefix}/iterations", zero)
    writes = {counter: step.read(counter) + 1}
    scalars: _Scalars = {}
    updates = [Update(settings, writes[counter], variable, prefix, scalars) for variable in gradients]
    widened = [cast(g, u.dtype) for g, u in zip(gradients.values(), updates, strict=True)]
    if replicas := step.replicas:
        needs_norms = settings["clipnorm"] or settings["global_clipnorm"]  # Which only a whole gradient gives.
        for u in (u for u in updates if not needs_norms and replicas.can_share(u.variable.start)):
            u.sharers = replicas
        widened = replicas.gradient_means(widened, [u.sharers is not None for u in updates])
    holders: dict[Update, Tensor] = {}
    for i, u in enumerate(updates):
        if rows := _rows_to_update(name, u, widened[i]):
            with on_behalf_of(_part_for(step.node, u.variable)):
                u.indices, (widened[i], holders[u]) = rows.indices, combined(rows, u.variable.start.shape[0], "add")
    for u, g in zip(updates, _clipped(widened, settings), strict=True):
        with on_behalf_of(_part_for(step.node, u.variable)):
            value, g = cast(u.read(u.variable), u.dtype), p.take(g, holders[u]) if u in holders else g
            if u.is_on("weight_decay"):
                value = value - value * _decay(u)
            u.write(u.variable, cast(value - OPTIMIZERS[name].rule(u, g), u.variable.start.dtype))
        writes |= u.writes
    step.write(writes)


def _rows_to_update(name: str, u: Update, gradient: Tensor) -> Rows | None:
    """The rows that were looked up, where a gradient of 0 leaves the others as they are, or `lazy` says to."""
    is_lazy = u.settings.get("lazy")
    leaves_others = (name == "adagrad" or (name == "sgd" and not u.is_on("momentum"))) and not u.is_on("weight_decay")
    rows = rows_of_gradient(gradient) if (is_lazy or leaves_others) and gradient.size != 0 else None
    if rows is None or is_lazy:
        return rows
    is_few = not is_symbolic(rows.indices.size) and _FEW_ROWS * typical(rows.indices.size) <= gradient.shape[0]
    return rows if is_few else None


def _part_for(node: Origin, variable: Variable) -> Origin:
    """The node again, for the work and the slots that belong on one variable's device."""
    part = copy.copy(node)
    part.beside = variable.start.origin
    part.device = (part.beside and part.beside.device) or node.device
    return part
