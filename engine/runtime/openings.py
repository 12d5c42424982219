"""Decides which sizes of a step's feeds stay open, and traces the step with them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, TypeVar

from tfl.engine.graph.nodes import Ref
from tfl.engine.program.dims import Shape, dimension_name, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.open_sizes import Assumptions, assuming, dimension, is_open, names_in, terms_of
from tfl.engine.runtime.feeds import bind_dimensions, declared_shape

_T = TypeVar("_T")


class Opening(Enum):
    """Which of the sizes that the placeholders leave open also stay open in the compiled step."""

    NONE = auto()  # For long jobs of few shapes. The kernels then depend on nothing that ran before.
    LENGTHS = auto()  # All but the first axis, which is mostly a steady batch, until that is seen to change too.
    ALL = auto()


class Openings:
    """What has been learnt about the sizes of one kind of step."""

    def __init__(self) -> None:
        self.first: dict[str, int] = {}
        self.varied: set[str] = set()
        self.fixed: set[str] = set()  # The graph needs their numbers.

    def keep_fixed(self, names: Iterable[str], feeds: Mapping[Ref, Array]) -> None:
        """These dimensions, and all those of these feeds."""
        self.fixed.update(names, *(axis_names(ref, value.ndim) for ref, value in feeds.items()))

    def traced(
        self, trace: Callable[[Mapping[Ref, Shape]], _T], feeds: Mapping[Ref, Array], opening: Opening
    ) -> tuple[_T, Assumptions | None]:
        """Calls `trace` with the feeds' shapes, in which as many sizes are open as the graph allows."""
        shapes = {ref: value.shape for ref, value in feeds.items()}
        if opening is Opening.NONE:
            return trace(shapes), None
        names, values, sizes = self._first_try(shapes, opening)
        while sizes:
            assumptions = Assumptions(values)
            shapes_now = {
                ref: tuple(sizes.get(*axis) for axis in zip(names[ref], shape, strict=True))
                for ref, shape in shapes.items()
            }
            try:
                with assuming(assumptions):
                    result = trace(shapes_now)
            except Exception:  # Something needed a number, or the step has an error, which is best told in numbers.
                if not assumptions.fixed:
                    break
            else:
                if not assumptions.fixed and not _solve_one(assumptions, sizes):
                    return result, assumptions
            self.fixed |= assumptions.fixed
            sizes = {name: size for name, size in sizes.items() if assumptions.fixed.isdisjoint(size.names)}
        return trace(shapes), None

    def outline(self, feeds: Mapping[Ref, Array], opening: Opening) -> object:
        """All that `traced` goes by, apart from the values of the sizes that it will try to leave open."""
        shapes = {ref: value.shape for ref, value in feeds.items()}
        if opening is Opening.NONE:
            return list(shapes.values())
        names, _, sizes = self._first_try(shapes, opening)
        return [[sizes.get(*axis) for axis in zip(names[ref], shape, strict=True)] for ref, shape in shapes.items()]

    def _first_try(
        self, shapes: Mapping[Ref, Shape], opening: Opening
    ) -> tuple[dict[Ref, list[str]], dict[str, int], dict[str, Any]]:
        """The dimension of each axis, each dimension's value, and the open sizes."""
        bind_dimensions(shapes, {})  # For its errors.
        names = {ref: axis_names(ref, len(shape)) for ref, shape in shapes.items()}
        values = {name: size for ref in shapes for name, size in zip(names[ref], shapes[ref], strict=True) if name}
        self.varied.update(name for name, size in values.items() if self.first.setdefault(name, size) != size)
        lengths = {name for ref in shapes if declared_shape(ref) is not None for name in names[ref][1:]}
        wanted = values.keys() if opening is Opening.ALL else self.varied | lengths
        # A size of 0 or 1 gets kernels of its own, since those have less to do.
        sizes = {
            name: dimension(name) for name in values if name in wanted and name not in self.fixed and values[name] > 1
        }
        return names, values, sizes


def axis_names(ref: Ref, rank: int) -> list[str]:
    """The dimension of each axis that may have any size, and "" for the others. An unnamed one gets a name that no
    user's can have."""
    declared, number = declared_shape(ref), zlib.crc32(ref.name.encode(errors="replace"))
    if ref.node.is_variable:
        return [""] * rank
    return [
        f"?{number}.{axis}" if declared is None else _name_of(declared[axis], f"?{number}.{axis}")
        for axis in range(rank)
    ]


def _name_of(size: int, otherwise: str) -> str:
    return (dimension_name(size) or otherwise) if is_symbolic(size) else ""


def _solve_one(assumptions: Assumptions, sizes: dict[str, int]) -> bool:
    """Where the graph needs one dimension to be a number or to follow from others, writes it so in `sizes`.

    The compiler can then see that the axes are the same.
    """
    for size, relation in assumptions.conditions:
        terms = terms_of(size)
        for name in reversed(sizes) if relation == "==" else ():
            scale = terms.get((name,), 0)
            solution = dimension(name) - size * scale
            if abs(scale) == 1 and name not in names_in([solution]) and _is_plain(name, sizes):
                if is_open(solution):
                    sizes[name] = solution
                else:
                    del sizes[name]
                return True
    return False


def _is_plain(name: str, sizes: Mapping[str, int]) -> bool:
    """Whether it stands only for itself."""
    return [other for other, size in sizes.items() if name in names_in([size])] == [name]
