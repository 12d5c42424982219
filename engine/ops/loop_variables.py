"""Variables that a loop's body writes. The loop carries them from each iteration to the next, beside its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tfl.engine.ops.step import Variable, current_step
from tfl.engine.program.control import Carried
from tfl.engine.program.ir import Tensor

_T = TypeVar("_T")


class TracedBody(NamedTuple, Generic[_T]):
    result: _T
    variables: dict[Variable, Carried]

    def commit(self, finals: Sequence[Tensor]) -> None:
        """Writes the values that the loop ends with. They are the last of `finals`."""
        if self.variables:
            current_step().write(dict(zip(self.variables, finals[-len(self.variables) :], strict=True)))


def trace_body(trace: Callable[[], _T]) -> TracedBody[_T]:
    """Only tracing a body shows what it writes. If it writes anything, it is traced again with that carried."""
    step, parameters = current_step(), dict[Variable, Tensor]()
    while True:
        with step.writes_set_aside() as written:
            step.carry_in(parameters)
            result = trace()
        if written.keys() <= parameters.keys():
            break
        parameters = {variable: variable.start.like() for variable in (*parameters, *written)}
    carried = {v: Carried(step.read(v), parameter, written[v]) for v, parameter in parameters.items()}
    return TracedBody(result, carried)
