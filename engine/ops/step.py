"""What ops can see of the step being traced: its variables, its number, its seed and its feeds."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from tfl.engine.ops.host_queries import Inquiry
from tfl.engine.ops.replicas import Replicas
from tfl.engine.program.dims import NotKnownYet, is_symbolic, symbol
from tfl.engine.program.dtypes import FLOAT64, INT64, UINT32, Array
from tfl.engine.program.elementwise import stop_gradient
from tfl.engine.program.errors import OpError
from tfl.engine.program.ir import Origin, Tensor, current_origin
from tfl.engine.program.primitives import standing_for
from tfl.graphio.syntax.expressions import OPTIMIZER_NAME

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
    setting: Callable[[str, Sequence[str], bool], Array | None]
    classes: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)  # By placeholder and column.
    widths: Mapping[str, int] = field(default_factory=dict)  # Of the placeholders that took theirs from the data.
    makes_up_classes: bool = False
    has_strings: bool = True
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
    inquiry: Inquiry = field(default_factory=Inquiry)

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

    def slot(self, name: str, initial: Tensor) -> Variable:
        """An optimizer's state. It is declared once, however often a loop's body is traced."""
        return self.variables.get(name) or self.declare(name, initial, initial)

    def is_start(self, x: Tensor) -> bool:
        """Whether it is a variable's value when the step begins."""
        return x.producer is None and any(variable.start is x for variable in self.variables.values())

    def read(self, variable: Variable) -> Tensor:
        return self.seen[variable].value if variable in self.seen else variable.start

    def final(self, variable: Variable) -> Tensor:
        return self.latest[variable].value if variable in self.latest else variable.start

    def write(self, values: Mapping[Variable, Tensor]) -> None:
        for variable in values:
            other = self.latest.get(variable)
            if self.acting and other and self.seen.get(variable) is not other:
                message = f"in {self.node.name} and {other.by.name} both write {variable.name}, in no fixed order"
                help = f"order them: give {self.node.name} after=[{_spelled(other.by.name)}]"
                raise OpError(message, help=help, code="write-conflict")
        self._record(values, in_loop=bool(self.iterations))

    def carry_in(self, values: Mapping[Variable, Tensor]) -> None:
        """Lets a loop's body see these as what the iteration before it wrote."""
        self._record(values, in_loop=True)

    def _record(self, values: Mapping[Variable, Tensor], in_loop: bool) -> None:
        writes = {}
        for variable, value in values.items():
            value = stop_gradient(value)
            if in_loop:  # A gradient cannot name a tensor in a body, so what reaches this one counts for the variable.
                value = standing_for(value, variable.start)
            else:
                variable.written.append(value)
            value.origin = variable.start.origin
            writes[variable] = Write(next(_write_order), value, self.node)
        self.seen = {**self.seen, **writes}
        if self.acting:
            self.latest |= writes

    @contextlib.contextmanager
    def writes_set_aside(self) -> Iterator[dict[Variable, Tensor]]:
        """Undoes the writes of a body. Once it has been traced, what this yields holds their values."""
        seen, latest, written = self.seen, self.latest, dict[Variable, Tensor]()
        self.latest = dict(latest)
        try:
            yield written
            written |= {v: write.value for v, write in self.seen.items() if seen.get(v) is not write}
        finally:
            self.seen, self.latest = seen, latest


def _spelled(name: str) -> str:
    """How an expression refers to a node."""
    is_plain = all(part.isidentifier() for part in name.split(".")) or OPTIMIZER_NAME.fullmatch(name)
    return name if is_plain else f'node("{name}")'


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
