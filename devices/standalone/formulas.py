"""The sizes that a compiled model works out from its open dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tfl.devices.compiler.emit.operations import size_formula
from tfl.engine.program.open_sizes import dimension
from tfl.engine.program.sizes import Formula, terms_of


class Formulas:
    """Tables in C refer to a size by its number here."""

    def __init__(self, dimensions: Sequence[str]) -> None:
        self.dimensions = list(dimensions)
        self.numbers: dict[int, int] = {}

    def number(self, size: int) -> int:
        return self.numbers.setdefault(size, len(self.numbers))

    def functions(self, suffix: str) -> str:
        def variable(name: str) -> str:
            return f"sizes[{self.dimensions.index(name)}]"

        lines = [f"  values[{number}] = {size_formula(size, variable)};\n" for size, number in self.numbers.items()]
        terms = terms_of(sum(map(_reach, self.numbers))).items()
        reach = " + ".join(" * ".join([repr(float(scale)), *map(variable, names)]) for names, scale in terms if names)
        return (
            f"static int tfl_would_overflow{suffix}(const int64_t *sizes) {{ return {reach or 0} > 0x1p61; }}\n"
            f"static void tfl_evaluate{suffix}(const int64_t *sizes, int64_t *values) {{\n" + "".join(lines) + "}"
        )


def _reach(size: int) -> int:
    """A formula without quotients, than which no number that computing `size` meets is larger."""

    def of_factor(factor: str) -> int:
        return sum(map(_reach, factor.operands)) if isinstance(factor, Formula) else dimension(factor)

    return sum(abs(scale) * math.prod(map(of_factor, factors)) for factors, scale in terms_of(size).items())
