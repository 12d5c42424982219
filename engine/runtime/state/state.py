"""What changes from step to step."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from tfl.engine.runtime.device import Stored


@dataclass
class State:
    """A step replaces a value, and changes one in place only if nothing else holds it. So states can share values."""

    variables: dict[str, Stored] = field(default_factory=dict)  # One that is missing gets its initial value.
    step: int = 0
    written: set[str] = field(default_factory=set)  # The variables that steps have changed.

    def fork(self, without: Collection[str] = ()) -> State:
        kept = {name: value for name, value in self.variables.items() if name not in without}
        return State(kept, self.step, self.written - set(without))
