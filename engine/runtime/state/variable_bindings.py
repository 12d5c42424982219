"""The variables that a compiled step reads, each on its device and in its storage format."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable

import numpy as np

from tfl.engine.graph.nodes import error_at
from tfl.engine.program.dims import format_shape
from tfl.engine.program.dtypes import dtype_name
from tfl.engine.program.ir import Origin
from tfl.engine.runtime.device import Stored, to_host
from tfl.engine.runtime.execution.memory_limits import allocating_on
from tfl.engine.runtime.execution.partition import Plan
from tfl.engine.runtime.lowering.signature import Signature, Slot
from tfl.engine.runtime.state.encoded_weights import Forms, Words
from tfl.engine.runtime.state.narrow_weights import Narrow


class Reads:
    """A model has hundreds of weights that no step writes, so those are looked at again only if one is replaced."""

    def __init__(self, signature: Signature, plan: Plan) -> None:
        self.plan, self.encodings = plan, signature.encodings
        self.names = frozenset(slot.name for slot in signature.read)
        steady = set(plan.variables.steady)
        self.steady: list[tuple[int, Slot, Origin | None]] = []
        self.changing: list[tuple[int, Slot, Origin | None]] = []
        for i, (slot, (position, origin)) in enumerate(zip(signature.read, plan.variables.read.items(), strict=True)):
            (self.steady if position in steady else self.changing).append((i, slot, origin))
        self.overwriter = plan.overwriter
        replaced = set(self.overwriter.overwrites.values() if self.overwriter else ())
        self.overwritten = [
            slot.name for slot, at in zip(signature.read, plan.variables.read, strict=True) if at in replaced
        ]
        self.steady_names = [slot.name for _, slot, _ in self.steady]
        self.sources: list[Stored | None] = [None] * len(self.steady)
        self.values: list[Stored] = [np.empty(0)] * len(signature.read)

    def from_variables(self, variables: dict[str, Stored], encoded: Callable[[Forms], Words]) -> list[Stored]:
        if not all(map(operator.is_, map(variables.get, self.steady_names), self.sources)):
            self._take_steady(variables, encoded)
        for _, slot, _ in self.changing:
            if type(variables[slot.name]) is Narrow:
                variables[slot.name] = to_host(variables[slot.name])
        if self.overwriter:
            with allocating_on(self.plan.device.name):
                for name in self.overwritten:
                    is_shared = sys.getrefcount(variables[name]) > 2  # The mapping's own reference, and this call's.
                    variables[name] = self.overwriter.own(variables[name], is_shared)
        values = self.values.copy()  # Or it would hold the others too, and they could not be updated in place.
        for i, slot, origin in self.changing:
            _require_fit(slot, origin, value := variables[slot.name])
            if isinstance(value, np.ndarray):
                value = variables[slot.name] = self.plan.keep(origin, value)
            values[i] = value
        return values

    def _take_steady(self, variables: dict[str, Stored], encoded: Callable[[Forms], Words]) -> None:
        for _, slot, origin in self.steady:
            _require_fit(slot, origin, variables[slot.name])
        # One that this step needs widened stays narrow in the state, since other steps may read it so.
        forms = {name: None for name in self.steady_names if isinstance(variables[name], Narrow)} | {**self.encodings}
        words = encoded(forms)
        for i, (name, _, _), origin in self.steady:
            if name in forms:
                self.values[i] = words[name, forms[name]] = self._kept(origin, words[name, forms[name]])
            else:
                self.values[i] = variables[name] = self._kept(origin, variables[name])
        self.sources = list(map(variables.get, self.steady_names))

    def _kept(self, origin: Origin | None, value: Stored) -> Stored:
        return self.plan.keep(origin, value) if isinstance(value, np.ndarray) else value


def _require_fit(slot: Slot, origin: Origin | None, value: Stored) -> None:
    if value.shape != slot.shape or value.dtype != slot.dtype:
        kinds = [f"{dtype_name(x.dtype)} {format_shape(x.shape)}" for x in (value, slot)]
        message = f"the variable {slot.name} holds {kinds[0]}, and this step needs {kinds[1]}"
        raise error_at(origin, message, "a variable keeps its type and shape", "shape")
