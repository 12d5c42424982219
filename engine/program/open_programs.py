"""Programs with open sizes: making their sizes computable, and giving the sizes numbers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tfl.engine.program import primitives as p
from tfl.engine.program.convolution import Sliding
from tfl.engine.program.dtypes import INT64
from tfl.engine.program.elementwise import cast
from tfl.engine.program.ir import (
    Instr,
    Program,
    Tensor,
    all_instrs,
    constant,
    copy_instr,
    emit,
    replay,
    rewritten_throughout,
)
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.sizes import value_of


def with_size_sources(program: Program) -> Program:
    """While a step is traced, open sizes sit in constants, where shapes can be computed from them. A device gets them
    from `size` instructions instead."""

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if not _holds_sizes(instr):
            return copy_instr(instr, inputs)
        like = instr.output
        assert like.value is not None
        parts = [
            cast(emit("size", (), INT64, (1,), size=x), like.dtype) if is_open(x) else constant([x], like.dtype)
            for x in like.value.flat
        ]
        return [p.reshape(p.concat(parts, 0), like.shape)]

    return rewritten_throughout(program, rewrite) if any(map(_holds_sizes, all_instrs(program))) else program


def _holds_sizes(instr: Instr) -> bool:
    return instr.prim == "constant" and instr.output.value is not None and instr.output.value.dtype == object


def at_sizes(program: Program, values: Mapping[str, int]) -> Program:
    """The same program for these values of its dimensions."""
    known: dict[int, int] = {}

    def number(size: Any) -> Any:
        if not is_open(size):
            return size
        if size not in known:
            known[size] = value_of(size, values)
        return known[size]

    def like(tensor: Tensor) -> Tensor:
        return Tensor(tensor.dtype, tuple(map(number, tensor.shape)), tensor.weak)

    def filled(part: Any) -> Any:
        if isinstance(part, Program):
            inputs = [like(tensor) for tensor in part.inputs]
            return Program(inputs, replay(part, inputs, rewrite))
        if isinstance(part, Sliding):
            return Sliding(*map(filled, part))
        if type(part) in (tuple, list):
            return type(part)(map(filled, part))
        return number(part)

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if instr.prim == "constant":
            return copy_instr(instr, inputs)
        attrs = {name: filled(value) for name, value in instr.attrs.items()}
        return Instr(instr.prim, inputs, [like(output) for output in instr.outputs], attrs).outputs

    result: Program = filled(program)
    return result
