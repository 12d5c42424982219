"""What ops can see of the step being traced: its variables, its number, its seed and its feeds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from tfl.engine.ops.replicas import Replicas
from tfl.engine.program.dims import NotKnownYet, is_symbolic, symbol
from tfl.engine.program.dtypes import FLOAT64, INT64, UINT32, Array
from tfl.engine.program.elementwise import stop_gradient
from tfl.engine.program.errors import OpError
from tfl.engine.program.ir import Origin, Tensor, current_origin

_write_order = itertools.count()


@dataclass(eq=False)
class Variable:
    name: str
    start: Tensor  # Its value when the step begins.
    initial: Tensor | None
    trainable: bool
    written: list[Tensor] = field(default_factory=list)


class Write(NamedTuple):
    order: int
    value: Tensor
    by: Origin


Writes = Mapping[Variable, Write]


def merge_writes(a: Writes, b: Writes) -> Writes:
    """The later write to each variable. Mappings are shared between nodes, so neither is changed."""
    if len(a) < len(b):
        a, b = b, a
    later = {} if a is b else {v: write for v, write in b.items() if v not in a or a[v].order < write.order}
    return {**a, **later} if later else a


@dataclass(eq=False)
class Step:
    load: Callable[[str, str | None], Array]
    training: bool | None = None  # None while a graph is checked for either use.
    frozen: Callable[[str], bool] = lambda name: False
    sizes: dict[str, int] = field(default_factory=dict)

    # The step's inputs, besides variables and feeds.
    number: Tensor = field(default_factory=lambda: Tensor(INT64, (), weak=True))
    seed: Tensor = field(default_factory=lambda: Tensor(UINT32, (2,)))
    # Of a step on part of a batch: its first example and the whole batch's size, and what part of the whole it is.
    share: Tensor = field(default_factory=lambda: Tensor(UINT32, (2,)))
    weight: Tensor = field(default_factory=lambda: Tensor(FLOAT64, ()))
    replicas: Replicas | None = None  # Set if other ranks compute the other parts.

    variables: dict[str, Variable] = field(default_factory=dict)
    unfed: dict[Tensor, Origin] = field(default_factory=dict)
    unsized: set[str] = field(default_factory=set)  # Dimensions that were used, and that no feed has sized.
    unshaped: list[Origin] = field(default_factory=list)  # Placeholders whose default fills a shape with such a one.
    latest: dict[Variable, Write] = field(default_factory=dict)
    without_gradient: list[Variable] = field(default_factory=list)  # Trained, though no gradient reaches them.

    # These describe the node being traced.
    seen: Writes = field(default_factory=dict)  # The writes that it depends on.
    acting: bool = False  # It runs in this step, so its writes count.
    types_only: bool = True  # Nothing will use its values.
    iterations: tuple[Tensor, ...] = ()  # The counters of the loops around it.
    batch_axes: Mapping[int, int] = field(
        default_factory=dict
    )  # Axes of its result that are a multiple of a split batch.

    @property
    def node(self) -> Origin:
        origin = current_origin.get()
        assert origin is not None
        return origin

    def size_of(self, dimension: str) -> int:
        if dimension not in self.sizes:
            self.unsized.add(dimension)
        return self.sizes.get(dimension, symbol(dimension))

    def declare(self, name: str, like: Tensor, initial: Tensor | None, trainable: bool = False) -> Variable:
        variable = self.variables[name] = Variable(name, like.like(), initial, trainable)
        variable.start.origin = self.node
        return variable

    def read(self, variable: Variable) -> Tensor:
        return self.seen[variable].value if variable in self.seen else variable.start

    def final(self, variable: Variable) -> Tensor:
        return self.latest[variable].value if variable in self.latest else variable.start

    def write(self, values: Mapping[Variable, Tensor]) -> None:
        if self.iterations:
            help = "carry the value in the loop's state, and assign the result afterwards"
            raise OpError("cannot write a variable inside scan or while_loop", help=help, code="write-in-loop")
        writes = {}
        for variable, value in values.items():
            other = self.latest.get(variable)
            if self.acting and other and self.seen.get(variable) is not other:
                message = f"in {self.node.name} and {other.by.name} both write {variable.name}, in no fixed order"
                help = f"order them: give {self.node.name} after=[{other.by.name}]"
                raise OpError(message, help=help, code="write-conflict")
            writes[variable] = Write(next(_write_order), stop_gradient(value), self.node)
            writes[variable].value.origin = variable.start.origin
            variable.written.append(writes[variable].value)
        self.seen = {**self.seen, **writes}
        if self.acting:
            self.latest |= writes


active_step: ContextVar[Step] = ContextVar("active_step")


def current_step() -> Step:
    return active_step.get()


def only_shape_matters(*sizes: int) -> bool:
    """For an op whose values cannot be written in symbolic sizes. It is put off if something will use them."""
    if not any(map(is_symbolic, sizes)):
        return False
    if not current_step().types_only:
        raise NotKnownYet
    return True
