"""Compiles a step once for each range of sizes that needs code of its own, as `x[:64]` does below and above 64."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tfl.devices.compiler.compiled import Compiled
from tfl.devices.compiler.pipeline import compile_step
from tfl.devices.compiler.step_cache import lift_constants
from tfl.devices.compiler.support import require_support
from tfl.devices.compiler.target import Target
from tfl.devices.standalone.header import Interface
from tfl.engine.program.dtypes import Array
from tfl.engine.program.open_sizes import Assumptions, Condition, assuming, dimension, names_in
from tfl.engine.program.sizes import value_of
from tfl.engine.runtime.device import Lifetimes
from tfl.engine.tools.lone_step import STEP_NUMBER, LoneStep, Misfit
from tfl.graphio.diagnostics import TflError, listed

_MOST_VARIANTS, _MOST_TRACES = 32, 200
_FAR = 2**24  # No real input has a longer axis.
_MOST_ELEMENTS = 2**30  # Nor is it worth code of its own to make a larger tensor.
_NEAR = 32  # Sizes this close to one that is known are all looked at, for conditions on remainders.


class Cell(NamedTuple):
    """The sizes that meet some conditions."""

    conditions: dict[Condition, None]
    sample: Mapping[str, int]  # One of them.

    @classmethod
    def of(cls, assumptions: Assumptions, names: Sequence[str]) -> Cell:
        sample = {name: assumptions.values[name] for name in names}
        own = (
            Condition(dimension(name) - size, "==")
            if name in assumptions.fixed
            else Condition(dimension(name) - 1, ">=")
            for name, size in sample.items()
        )
        return cls(dict.fromkeys(own) | assumptions.conditions, sample)

    @property
    def is_empty(self) -> bool:
        """Whether its inputs are."""
        return _is_empty(self.sample)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return all(condition.holds(sizes) for condition in self.conditions)

    def range_of(self, name: str) -> tuple[int, int | None]:
        """The least and the most that conditions on this dimension alone allow. Some between them may still fail."""
        own = [c for c in self.conditions if names_in([c.size]) == {name}]
        size = self.sample[name]
        if Condition(dimension(name) - size, "==") in self.conditions:
            return size, size

        def holds(size: int) -> bool:
            return all(condition.holds({name: size}) for condition in own if condition.relation == ">=")

        most = size + bisect.bisect(range(size + 1, _FAR + 1), False, key=lambda size: not holds(size))
        return bisect.bisect(range(size), False, key=holds), most if most < _FAR else None

    def neighbours(self) -> Iterator[dict[str, int]]:
        """Sizes that differ from the sample in one dimension: near it, and on both sides of each condition's edge."""
        for name, own in self.sample.items():
            sizes = {0, 1, 2, *range(own - _NEAR, own + _NEAR)}
            for formula, _ in self.conditions:
                edge = _root(formula, self.sample, name)
                sizes |= {edge - 1, edge, edge + 1} if edge < _FAR else set()
            nearest_first = sorted((size for size in sizes if size >= 0), key=lambda size: abs(size - own))
            yield from ({**self.sample, name: size} for size in nearest_first)


def _is_empty(sizes: Mapping[str, int]) -> bool:
    return 0 in sizes.values()


def _root(formula: int, sizes: Mapping[str, int], name: str) -> int:
    """Where the formula reaches 0 as one dimension grows, if it only rises or only falls."""
    sign = 1 if value_of(formula, {**sizes, name: 1}) < 0 else -1
    return bisect.bisect_left(range(_FAR), 0, 1, key=lambda size: sign * value_of(formula, {**sizes, name: size}))


class Variant(NamedTuple):
    step: LoneStep
    compiled: Compiled
    values: dict[int, Array]  # The step's own, and the large constants that were made inputs.
    cell: Cell


def _compiled(step: LoneStep, names: Sequence[str], target: Target) -> Variant:
    require_support(step.program)
    steady = [place for place in step.values if place not in step.carried and place != STEP_NUMBER]
    program, lifetimes, lifted = lift_constants(step.program, Lifetimes((), steady))
    with assuming(step.assumptions):
        compiled = compile_step(program, lifetimes, target, None)
    values = step.values | dict(enumerate(lifted, len(step.program.inputs)))
    return Variant(step, compiled, values, Cell.of(step.assumptions, names))


def _outline(step: LoneStep) -> object:
    """What must not depend on the sizes: the outputs' types and ranks, and the variables that last between runs."""
    outputs = [(name, step.program.outputs[i].dtype, step.program.outputs[i].rank) for name, i in step.outputs.items()]
    return outputs, {step.variables[place] for place in step.carried}


class Coverage(NamedTuple):
    variants: list[Variant]
    refused: list[Mapping[str, int]]  # Examples of sizes that none of them takes, empty ones aside.
    is_whole: bool  # Whether the graph refuses those too.

    def text(self, interface: Interface) -> str:
        """What the dimensions must meet, for people. A condition is left out unless it explains a refusal."""
        cells = [variant.cell for variant in self.variants if not variant.cell.is_empty][: None if self.is_whole else 1]
        texts, unexplained = [], self.refused
        for name, shown in interface.dimensions.items():
            ranges = [cell.range_of(name) for cell in cells]
            least, most = min(low for low, _ in ranges), max(high or _FAR for _, high in ranges)
            is_bounded = any(sizes[name] > most for sizes in self.refused)
            texts.append(f"{shown} from {least} to {most}" if is_bounded else f"{shown} of {least} or more")
            unexplained = [sizes for sizes in unexplained if least <= sizes[name] <= most]
        broken = (next(c for c in cells[0].conditions if not c.holds(sizes)) for sizes in unexplained)
        texts += [f"{interface.size_text(size)} {relation} 0" for size, relation in dict.fromkeys(broken)]
        return listed(texts, most=len(texts)) if texts else ""


def compile_variants(first: LoneStep, target: Target) -> Coverage:
    """Walks from each cell of sizes to those beside it, and traces the step wherever none holds yet."""
    names = sorted(names_in(size for place in first.inputs.values() for size in first.program.inputs[place].shape))
    variants, refused, is_whole = [_compiled(first, names, target)], list[Mapping[str, int]](), True
    cells, pending = [variants[0].cell], sorted(variants[0].cell.neighbours(), key=_is_empty)
    counts = {tensor.size for instr in first.program.instrs for tensor in instr.outputs}
    while pending:
        sizes = pending.pop(0)
        if any(cell.holds(sizes) for cell in cells) or any(value_of(n, sizes) > _MOST_ELEMENTS for n in counts):
            continue
        is_empty, variant = _is_empty(sizes), None
        if len(variants) == _MOST_VARIANTS or len(cells) == _MOST_TRACES:
            return Coverage(variants, refused + [sizes] * (not is_empty), is_whole and is_empty)
        try:
            step = first.retraced(sizes)
        except Misfit as misfit:
            cells.append(Cell.of(misfit.assumptions, names))
        else:
            with contextlib.suppress(TflError):  # At these sizes it needs an op that only numpy has.
                variant = _compiled(step, names, target) if _outline(step) == _outline(first) else None
            cells.append(Cell.of(step.assumptions, names))
            is_whole &= bool(variant) or is_empty
        variants += [variant] if variant else []
        refused += [] if variant or is_empty else [sizes]
        pending = sorted([*pending, *cells[-1].neighbours()], key=_is_empty)  # Empty inputs matter least.
    return Coverage(variants, refused, is_whole)
