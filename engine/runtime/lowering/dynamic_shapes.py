"""Decides which sizes of a step's feeds stay open, and traces the step with them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import TypeVar

from tfl.engine.graph.nodes import Ref
from tfl.engine.program.dims import Shape, dimension_name, is_symbolic
from tfl.engine.program.dtypes import Array
from tfl.engine.program.open_sizes import Assumptions, assuming, dimension, is_open, names_in
from tfl.engine.program.sizes import terms_of
from tfl.engine.runtime.feeds import bind_dimensions, declared_shape
from tfl.engine.runtime.lowering.stages import role_of

_T = TypeVar("_T")


class Opening(Enum):
    """Which of the sizes that the placeholders leave open also stay open in the compiled step."""

    STATIC = auto()  # Specialize every dimension, including data-dependent ones.
    DATA_DEPENDENT = auto()  # Only those, for long jobs of few shapes. Kernels then depend on no earlier step.
    LENGTHS = auto()  # All but the first axis, which is mostly a steady batch, until that is seen to change too.
    CARRIED = auto()  # Also the only axis of a feed, such as a prompt that later steps continue a token at a time.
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
        if _opens_nothing(shapes, opening):
            return trace(shapes), None
        names, values, wanted = self._dimensions(shapes, opening)
        # A size of 0 or 1 gets kernels of its own, since those have less to do. But one that the data decides will
        # probably not stay 1, so it is first traced as if it were 2.
        raised = values | {name: 2 for name in _decided(shapes) if values[name] == 1}
        for assumed in [values] if raised == values else [raised, values]:
            opened = [name for name in wanted if assumed[name] > 1]
            if found := self._opened(lambda sizes: trace(_with(sizes, names, shapes)), opened, assumed, values):
                return found
        return trace(shapes), None

    def _opened(
        self,
        trace: Callable[[Mapping[str, int]], _T],
        names: Iterable[str],
        assumed: Mapping[str, int],
        values: Mapping[str, int],
    ) -> tuple[_T, Assumptions] | None:
        """A trace at the `assumed` values that also holds for the true ones, unless none of `names` can stay open."""
        sizes = {name: dimension(name) for name in names if name not in self.fixed}
        while sizes:
            assumptions = Assumptions(assumed)
            try:
                with assuming(assumptions):
                    result = trace(sizes)
            except Exception:  # Something needed a number, or the step has an error, which is best told in numbers.
                if not assumptions.fixed:
                    break
            else:
                if not all(condition.holds(values) for condition in assumptions.conditions):
                    break
                if not assumptions.fixed and not _solve(assumptions, sizes):
                    assumptions.values = values
                    return result, assumptions
            self.fixed |= assumptions.fixed
            sizes = {name: size for name, size in sizes.items() if assumptions.fixed.isdisjoint(size.names)}
        return None

    def outline(self, feeds: Mapping[Ref, Array], opening: Opening) -> object:
        """All that `traced` goes by, apart from the values of the sizes that it will try to leave open."""
        shapes = {ref: value.shape for ref, value in feeds.items()}
        if _opens_nothing(shapes, opening):
            return list(shapes.values())
        names, values, wanted = self._dimensions(shapes, opening)
        return list(_with({name: dimension(name) for name in wanted if values[name] > 1}, names, shapes).values())

    def _dimensions(
        self, shapes: Mapping[Ref, Shape], opening: Opening
    ) -> tuple[dict[Ref, list[str]], dict[str, int], list[str]]:
        """The dimension of each axis, each dimension's value, and those to leave open."""
        bind_dimensions(shapes, {})  # For its errors.
        names = _names_by_length(shapes)
        values = {name: size for ref in shapes for name, size in zip(names[ref], shapes[ref], strict=True) if name}
        self.varied.update(name for name, size in values.items() if self.first.setdefault(name, size) != size)
        lengths = {name for ref in shapes if declared_shape(ref) is not None for name in names[ref][1:]}
        lengths |= {own[0] for own in names.values() if len(own) == 1 and opening is Opening.CARRIED}
        wanted = (
            set(values)
            if opening is Opening.ALL
            else set()
            if opening is Opening.DATA_DEPENDENT
            else self.varied | lengths
        )
        wanted = (wanted | _decided(shapes)) - self.fixed
        return names, values, [name for name in values if name in wanted]


def _names_by_length(shapes: Mapping[Ref, Shape]) -> dict[Ref, list[str]]:
    """Where an imported model is fed two lengths for one name, the later axis is a dimension of its own."""
    names, first = {ref: axis_names(ref, len(shape)) for ref, shape in shapes.items()}, dict[str, int]()
    for ref, shape in shapes.items():
        for axis, (name, size) in enumerate(zip(names[ref], shape, strict=True)):
            if name and first.setdefault(name, size) != size:
                names[ref][axis] = f"?{zlib.crc32(ref.name.encode(errors='replace'))}.{axis}"
    return names


def has_single(sizes: Mapping[str, int], feeds: Iterable[Ref]) -> bool:
    """Whether a feed makes an open size 1. Kernels for just that size would be several times as fast."""
    return 1 in sizes.values() and any(sizes[name] == 1 for name in sizes.keys() - _decided(feeds))


def _decided(refs: Iterable[Ref]) -> set[str]:
    """The dimensions that earlier stages of the step have found."""
    return {axis_names(ref, 2)[0] for ref in refs if role_of(ref) == "size"}


def _opens_nothing(refs: Iterable[Ref], opening: Opening) -> bool:
    return opening is Opening.STATIC or (opening is Opening.DATA_DEPENDENT and not _decided(refs))


def _with(sizes: Mapping[str, int], names: Mapping[Ref, list[str]], shapes: Mapping[Ref, Shape]) -> dict[Ref, Shape]:
    return {ref: tuple(sizes.get(*axis) for axis in zip(names[ref], shapes[ref], strict=True)) for ref in shapes}


def axis_names(ref: Ref, rank: int) -> list[str]:
    """The dimension of each axis that may have any size, and "" for the others. An unnamed one gets a name that no
    user's can have."""
    declared, number = declared_shape(ref), zlib.crc32(ref.name.encode(errors="replace"))
    if role_of(ref) == "size":
        return [f"?{number}", ""]
    if ref.node.is_variable or role_of(ref):
        return [""] * rank
    return [
        f"?{number}.{axis}" if declared is None else _name_of(declared[axis], f"?{number}.{axis}")
        for axis in range(rank)
    ]


def _name_of(size: int, otherwise: str) -> str:
    return (dimension_name(size) or otherwise) if is_symbolic(size) else ""


def _solve(assumptions: Assumptions, sizes: dict[str, int]) -> bool:
    """Where the graph needs a dimension to be a number or to follow from others, writes it so in `sizes`.

    The compiler can then see that the axes are the same.
    """
    solved: set[str] = set()
    for size, relation in assumptions.conditions:
        terms = terms_of(size)
        for name in reversed(sizes) if relation == "==" and solved.isdisjoint(names_in([size])) else ():
            scale = terms.get((name,), 0)
            solution = dimension(name) - size * scale
            if abs(scale) == 1 and name not in names_in([solution]) and _is_plain(name, sizes):
                if is_open(solution):
                    sizes[name] = solution
                else:
                    del sizes[name]
                solved.add(name)
                break
    return bool(solved)


def _is_plain(name: str, sizes: Mapping[str, int]) -> bool:
    """Whether it stands only for itself."""
    return [other for other, size in sizes.items() if name in names_in([size])] == [name]
