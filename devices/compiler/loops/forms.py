"""Recognises the computations of a Program that differ only in which tensors they read and write."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from tfl.devices.compiler.loops.expr import Region
from tfl.devices.compiler.loops.nests import Home
from tfl.engine.program.ir import Instr, Tensor


class Form(NamedTuple):
    """Two computations with equal `key` get the same nest, with each of one's `regions` in place of the other's."""

    key: Hashable
    regions: list[Region]
    instrs: list[Instr]


def form_of(result: Tensor, targets: Sequence[Home], homes: Mapping[Tensor, Home], ready: Container[Tensor]) -> Form:
    """Of computing `result`, and any others of its instruction, into `targets`, from the tensors that are `ready`."""
    regions: dict[Region, int] = {}

    def place(home: Home) -> Hashable:
        return regions.setdefault(home.region, len(regions)), home.region.dtype, tuple(home.strides), home.offset

    key: list[Hashable] = [tuple(map(place, targets))]
    tensors, numbers, instrs = [result], {result: 0}, []
    for tensor in tensors:  # It grows meanwhile.
        key += tensor.dtype, tensor.shape
        if tensor in ready:
            key.append(place(homes[tensor]))
            continue
        instr = tensor.producer
        assert instr
        instrs.append(instr)
        key += instr.prim, repr(instr.attrs) if instr.attrs else None
        if instr.prim == "constant" and tensor.value is not None:
            key.append(tensor.value.tobytes())
        elif len(instr.outputs) > 1:
            key.append((instr.outputs.index(tensor), *(output.shape for output in instr.outputs)))
        for operand in instr.inputs:
            if operand not in numbers:
                numbers[operand] = len(tensors)
                tensors.append(operand)
            key.append(numbers[operand])
    return Form(tuple(key), list(regions), instrs)
