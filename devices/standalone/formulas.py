"""The sizes that a compiled model works out from its open dimensions."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

from tfl.devices.compiler.emit.operations import size_formula
from tfl.engine.program.open_sizes import Assumptions, dimension
from tfl.engine.program.sizes import Formula, terms_of

_FAR = 2**16


class Formulas:
    """Tables in C refer to a size by its number here."""

    def __init__(self, dimensions: Sequence[str]) -> None:
        self.dimensions = list(dimensions)
        self.numbers: dict[int, int] = {}

    def number(self, size: int) -> int:
        return self.numbers.setdefault(size, len(self.numbers))

    def functions(self) -> str:
        def variable(name: str) -> str:
            return f"sizes[{self.dimensions.index(name)}]"

        lines = [f"  values[{number}] = {size_formula(size, variable)};\n" for size, number in self.numbers.items()]
        terms = terms_of(sum(map(_reach, self.numbers))).items()
        reach = " + ".join(" * ".join([repr(float(scale)), *map(variable, names)]) for names, scale in terms if names)
        return (
            f"static int tfl_would_overflow(const int64_t *sizes) {{ return {reach or 0} > 0x1p61; }}\n"
            "static void tfl_evaluate(const int64_t *sizes, int64_t *values) {\n" + "".join(lines) + "}"
        )


def _reach(size: int) -> int:
    """A formula without quotients, than which no number that computing `size` meets is larger."""

    def of_factor(factor: str) -> int:
        return sum(map(_reach, factor.operands)) if isinstance(factor, Formula) else dimension(factor)

    return sum(abs(scale) * math.prod(map(of_factor, factors)) for factors, scale in terms_of(size).items())


def range_of(name: str, assumptions: Assumptions) -> tuple[int, int | None]:
    """The least and the most that a dimension may be while the others stay as they were traced. A size between them
    may still fail, if the graph needs a multiple of something. A most that no real input would reach is None."""

    def holds(size: int) -> bool:
        values = {**assumptions.values, name: size}
        return all(condition.holds(values) for condition in assumptions.conditions if condition.relation == ">=")

    traced = assumptions.values[name]
    least = bisect.bisect(range(1, traced), False, key=holds) + 1
    most = traced + bisect.bisect(range(traced + 1, _FAR + 1), False, key=lambda size: not holds(size))
    return least, most if most < _FAR else None
