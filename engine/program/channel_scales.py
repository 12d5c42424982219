"""Moves constant scales and shifts of a convolution's channels, such as a batch norm's, into its filters and bias."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfl.engine.program.dtypes import FLOAT64, Array
from tfl.engine.program.ir import Instr, Program, Tensor, constant, copy_instr, emit, rewritten
from tfl.graphio.data.tensors.floats import is_float

# An addend this much smaller than what it is added to keeps fewer than 10 of float32's 24 bits.
_SWALLOWED = 2.0**-14


def swallows(total: Array, addend: Array) -> bool:
    """Whether adding `addend` to `total` ahead of time would lose it in some channel, as an epsilon is lost."""
    return bool(((addend != 0) & (np.abs(addend) < _SWALLOWED * np.abs(total))).any())


class _Scaled(NamedTuple):
    """`convolution * scale + shift`."""

    convolution: Instr
    scale: Array
    shift: Array


def _per_channel(x: Tensor) -> Array | None:
    if x.prim != "constant" or x.value is None or x.size not in (1, *x.shape[-1:]):
        return None
    return x.value.astype(FLOAT64).ravel()


def _extended(before: _Scaled, prim: str, by: Array) -> _Scaled:
    scale, shift = {"add": (1, by), "subtract": (1, -by), "multiply": (by, 0), "divide": (1 / by, 0)}[prim]
    return _Scaled(before.convolution, before.scale * scale, before.shift * scale + shift)


def _chains(program: Program) -> dict[Tensor, _Scaled]:
    """The ends of the chains that are worth folding."""
    uses = Counter([*(tensor for instr in program.instrs for tensor in instr.inputs), *program.outputs])
    chains: dict[Tensor, _Scaled] = {}
    for instr in program.instrs:
        if instr.prim == "conv" and instr.inputs[1].prim == "constant" and is_float(instr.output.dtype):
            chains[instr.output] = _Scaled(instr, np.ones(1), np.zeros(1))
        elif instr.prim in ("add", "subtract", "multiply", "divide"):
            swaps = instr.prim in ("add", "multiply") and instr.inputs[1] in chains
            x, other = instr.inputs[::-1] if swaps else instr.inputs
            if (
                x in chains
                and uses[x] == 1
                and x.shape == instr.output.shape
                and (by := _per_channel(other)) is not None
            ):
                if instr.prim in ("add", "subtract") and swallows(chains[x].shift, by):
                    del chains[x]  # The graph counts on an exact cancellation, which any folding may spoil.
                elif by.size > 1 or not chains[x].shift.any():  # Scalars after a shift are a formula, and no layer.
                    chains[instr.output] = _extended(chains.pop(x), instr.prim, by)
    return {end: chain for end, chain in chains.items() if (chain.scale != 1).any()}


def fold_scales(program: Program) -> Program:
    """Like `optimize`, it takes the images to be finite."""
    with np.errstate(all="ignore"):
        chains = _chains(program) if any(instr.prim == "conv" for instr in program.instrs) else {}
    if not chains:
        return program
    images: dict[Instr, Tensor] = {}

    def rewrite(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
        if instr.prim == "conv":
            images[instr] = inputs[0]
        if instr.output in chains:
            (convolution, scale, shift), dtype = chains[instr.output], instr.output.dtype
            with np.errstate(all="ignore"):
                filters, bias = convolution.inputs[1].value * scale.astype(dtype), shift.astype(dtype)
            if np.isfinite(filters).all() and np.isfinite(bias).all():
                operands = [images[convolution], constant(filters)]
                return [emit("conv", operands, dtype, instr.output.shape, **convolution.attrs) + constant(bias)]
        return copy_instr(instr, inputs)

    return rewritten(program, rewrite)
