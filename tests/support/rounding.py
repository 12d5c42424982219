"""A device that rounds badly on purpose. How far its results move shows how far a correct device's may."""

import math

import numpy as np

from tfl.engine.program import primitives as p
from tfl.engine.program.cost import contraction_flops
from tfl.engine.program.elementwise import absolute, cast, equal, is_finite, select
from tfl.engine.program.ir import Program, bodies, constant, copy_instr, replay
from tfl.engine.program.simplify import with_bodies
from tfl.engine.runtime.device import Device

_ULPS = 4  # Vector math libraries are about this far off.
_NEVER_ROUND = {"negative", "abs", "sign", "maximum", "minimum", "floor", "ceil", "round"}
_SUMS = {"dot", "conv", "conv_input_grad", "conv_filter_grad", "cumsum", "overlap_add", "reduce", "scatter"}
# Their error is a share of 1, however small the result.
_ABSOLUTE_ERROR = {"sin", "cos"}


class SloppyDevice(Device):
    """`host`, with seeded noise after every rounding, except in the nodes called `exact`."""

    def __init__(self, host, seed, exact):
        self.host, self.exact = host, exact
        self.random, self.flushes = np.random.default_rng(seed), seed % 2 == 1
        self.name, self.rates = "sloppy", host.rates
        self.memory_bytes, self.largest_tensor_bytes = host.memory_bytes, host.largest_tensor_bytes

    def supports(self, instr):
        return True

    def compile(self, program, lifetimes):
        return self.host.compile(self._noisy(program, False), lifetimes)

    def _noisy(self, program, inputs_are_noisy):
        parameters = [tensor.like() for tensor in program.inputs]
        noisy = set(parameters if inputs_are_noisy else ())

        def rewrite(instr, inputs):
            is_exact = noisy.isdisjoint(inputs) and instr.origin and instr.origin.owner.split(".")[0] in self.exact
            results = with_bodies(instr, inputs, [self._noisy(body, not is_exact) for body in bodies(instr)])
            if not is_exact and _rounds(instr):
                results = [self._disturbed(results[0], _magnitude(instr, inputs, results[0]), inputs)]
            noisy.update(() if is_exact or not inputs else results)
            return results

        return Program(parameters, replay(program, parameters, rewrite))

    def _disturbed(self, result, magnitude, inputs):
        limits = np.finfo(result.dtype)
        # Never near 0, so that a few runs are enough to move every element.
        noise = self.random.uniform(0.5, 1, result.shape) * self.random.choice([-1, 1], result.shape)
        ulps = 1 if result.dtype == np.float16 else _ULPS
        moved = result + magnitude * constant(noise * ulps * float(limits.eps), result.dtype)
        is_subnormal = (absolute(result) < float(limits.tiny)) & ~equal(result, 0)
        moved = select(is_subnormal, 0 if self.flushes else result * 2, moved)
        # Whether finite terms overflow depends on their order, and on fused multiply-adds.
        return select(is_finite(magnitude), moved, constant(noise, result.dtype))


def _rounds(instr):
    if instr.output.dtype.kind != "f" or instr.attrs.get("kind") in _NEVER_ROUND:
        return False
    narrows = instr.prim == "cast" and instr.inputs[0].dtype.itemsize > instr.output.dtype.itemsize
    return narrows or instr.prim in _SUMS or (instr.prim.accepts and instr.prim not in _NEVER_ROUND)


def _finite_size(x):
    return select(is_finite(x), absolute(x), 0) if x.dtype.kind == "f" else x


def _terms(instr):
    """How many terms one element of the result may have."""
    if instr.prim == "cumsum":
        return instr.output.shape[instr.attrs["axis"]]
    return (contraction_flops(instr) // 2 or instr.inputs[0].size) // max(instr.output.size, 1)


def _magnitude(instr, inputs, result):
    """What the rounding error is a share of: for a sum, the size of its terms and not of its result."""
    if instr.prim in _SUMS or instr.prim == "multiply":
        size = copy_instr(instr, [_finite_size(x) for x in inputs])[0]
        # Rounding errors pile up along a sum, most of all where its terms are equal.
        growth = max(1.0, math.sqrt(_terms(instr)) / 4)
        return size * (8 * growth if instr.attrs.get("kind") == "multiply" else growth)
    return (
        p.broadcast(cast(constant(1), result.dtype), result.shape)
        if instr.prim in _ABSOLUTE_ERROR
        else _finite_size(result)
    )
