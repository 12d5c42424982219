"""Keeps compiled steps on disk, which spares a later process the Python work of fusing and writing kernels."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Callable, Hashable, Mapping

from tfl.devices.cache.fingerprints import code_version
from tfl.devices.cache.store import recall, remember
from tfl.devices.compiler.compiled import Compiled
from tfl.engine.program.adjustable import is_adjustable
from tfl.engine.program.dtypes import Array
from tfl.engine.program.ir import Instr, Origin, Program, Tensor, bodies
from tfl.engine.program.open_sizes import (
    Assumptions,
    assuming,
    current_assumptions,
)
from tfl.engine.runtime.device import Lifetimes

_LARGE = 256  # Elements of a constant.
_MOST_VARIANTS = 4
_LEAST_INSTRUCTIONS = 20  # Fewer are compiled as quickly as they are read.


def lift_constants(program: Program, lifetimes: Lifetimes) -> tuple[Program, Lifetimes, list[Array]]:
    """Makes the large constants the last inputs, so that weights are neither hashed nor written to the cache. The
    adjustable ones go with them."""
    constants = [instr.output for instr in program.instrs if instr.prim == "constant"]
    chosen = [x for x in constants if is_adjustable(x) or (x.size > _LARGE and x not in program.outputs)]
    lifted = {tensor: tensor.value for tensor in chosen if tensor.value is not None}
    if not lifted:
        return program, lifetimes, []
    steady = [*lifetimes.steady, *range(len(program.inputs), len(program.inputs) + len(lifted))]
    return (
        Program([*program.inputs, *lifted], program.outputs, [i for i in program.instrs if i.outputs[0] not in lifted]),
        lifetimes._replace(steady=steady),
        list(lifted.values()),
    )


class StepCache:
    """One program's entry. With open sizes it may hold several results, each with what the compiler assumed."""

    def __init__(self, program: Program, lifetimes: Lifetimes, settings: object) -> None:
        """`settings` is whatever else decides the result, and has a `repr` that says it all."""
        self.key, stored = "", None
        if len(program.instrs) >= _LEAST_INSTRUCTIONS:
            self.key = repr(
                (
                    code_version(),
                    settings,
                    list(lifetimes.resident),
                    list(lifetimes.steady),
                    lifetimes.as_written,
                    lifetimes.replaces,
                    *_described(program),
                )
            )
            stored = recall("step", self.key)
        # Only tfl writes this folder, and it holds machine code anyway. Users' files are never unpickled.
        self.variants: list[tuple[Assumptions, Compiled]] = pickle.loads(stored) if stored else []

    def find(self, sizes: Mapping[str, int]) -> tuple[Assumptions, Compiled] | None:
        return next((variant for variant in self.variants if variant[0].hold_for(sizes)), None)

    def found_or(self, afresh: Callable[[], Compiled]) -> Compiled:
        outer = current_assumptions() or Assumptions({})
        if (found := self.find(outer.values)) is None:
            with assuming(own := Assumptions(outer.values)):
                found = own, afresh()
            if self.key:
                remember("step", self.key, pickle.dumps([*self.variants[-_MOST_VARIANTS:], found]))
        outer.conditions |= found[0].conditions
        outer.fixed |= found[0].fixed
        return found[1]


def _described(program: Program) -> tuple[object, ...]:
    """Operations and nodes repeat, so each is spelt out once, and the instructions are a list of numbers."""
    tensors = {tensor: i for i, tensor in enumerate(program.inputs)}
    operations: dict[Hashable, int] = {}
    nodes: dict[Origin | None, int] = {}
    numbers: list[int] = []
    for instr in program.instrs:
        operation = (instr.prim.name, len(instr.inputs), _settings(instr), *map(_type_of, instr.outputs))
        numbers += operations.setdefault(operation, len(operations)), nodes.setdefault(instr.origin, len(nodes))
        numbers += map(tensors.__getitem__, instr.inputs)
        for tensor in instr.outputs:
            tensors.setdefault(tensor, len(tensors))
    ends = list(map(_type_of, program.inputs)), [tensors[tensor] for tensor in program.outputs]
    return *ends, list(operations), [node and node.name for node in nodes], numbers


def _type_of(tensor: Tensor) -> Hashable:
    return tensor.dtype.char, tensor.shape


def _settings(instr: Instr) -> Hashable:
    if instr.prim == "constant" and instr.output.value is not None:
        return hashlib.sha256(instr.output.value.tobytes()).digest()[:16]
    return repr({**instr.attrs, "bodies": list(map(_described, bodies(instr)))}) if instr.attrs else None
