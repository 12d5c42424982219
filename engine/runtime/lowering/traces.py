"""A traced step as plain data, and where a session looks for one before it traces."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Program
from tfl.engine.runtime.execution.partition import Variables
from tfl.engine.runtime.lowering.signature import Signature

_T = TypeVar("_T")


class Traced(NamedTuple):
    program: Program
    signature: Signature
    variables: Variables = Variables()
    trains: bool = False  # It writes a trainable variable.
    fixed: frozenset[str] = frozenset()  # The dimensions that turned out to need their numbers.


class Traces:
    """This class keeps nothing. `devices/cache/traces.py` keeps one graph's steps on disk."""

    keeps_any = False

    def found_or(self, key: object, feeds: Mapping[str, Array], afresh: Callable[[], Traced]) -> Traced:
        """A step that was kept under the same `repr` of `key` and holds for these feeds, or else a new one."""
        return afresh()

    def values_or(
        self, key: object, afresh: Callable[[], dict[str, Array]], last: Callable[[], bool] = lambda: True
    ) -> dict[str, Array]:
        """Likewise for variables' initial values, and for weights in their storage formats. Those that do not
        `last`, since more than the key decides them, are not kept."""
        return afresh()

    def facts_or(self, key: object, afresh: Callable[[], _T], lasts: Callable[[_T], bool] = lambda facts: True) -> _T:
        """Likewise for plain data that was found out about the graph. What does not last is not kept."""
        return afresh()

    def given(self, setting: object) -> Traces:
        """For steps that also depend on something which is not in the graph, and has a `repr` that says it all."""
        return self
