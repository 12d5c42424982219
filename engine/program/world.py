"""The processes that take part in a run. This class is one process alone; `devices/cluster/mpi.py` has several."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # A rank must learn its share of the cores before numpy loads.
    from tfl.engine.program.dims import Shape
    from tfl.engine.program.dtypes import Array, DType

_T = TypeVar("_T")


class World:
    """Every rank must call the methods up to `largest` in the same order."""

    rank = 0
    size = 1
    local_rank = 0  # Among the ranks on its machine.

    def gather(self, value: _T) -> list[_T]:
        """Each rank's value."""
        return [value]

    def broadcast(self, value: _T, root: int = 0) -> _T:
        return value

    def add_up(self, values: Array) -> None:
        """Replaces the values by their sums over the ranks."""

    def add_up_part(self, values: Array) -> Array:
        """This rank's part of the sums over the ranks, when the values are cut into a part for each."""
        return values

    def join_parts(self, part: Array) -> Array:
        """The ranks' parts, which are equally long, one after another."""
        return part

    def largest(self, *numbers: int) -> Sequence[int]:
        return numbers

    def send(self, value: Array, rank: int, tag: int) -> Callable[[], bool]:
        """Starts a message without waiting. Gives a function that says whether it has gone."""
        raise NotImplementedError

    def receive(self, dtype: DType, shape: Shape, rank: int, tag: int) -> Callable[[], Array | None]:
        """Gives a function that gives the message once it is here."""
        raise NotImplementedError

    def wait_until(self, condition: Callable[[], Any]) -> None:
        """Asks again and again. It raises if another rank fails meanwhile."""
        raise NotImplementedError


ALONE = World()
