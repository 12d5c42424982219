"""A plugin with all three parts: the op `mish`, a kernel for `softplus`, and the device `bfloat`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfl import api

Array = NDArray[Any]


def _mish_gradient(gradient: Any, result: Any, x: Any, *, beta: float) -> Any:
    gate = api.ops.tanh(api.ops.softplus(beta * x))
    return gradient * (gate + beta * x * (1 - gate * gate) * api.ops.sigmoid(beta * x))


_MISH = """
kernel void mish(global const T *x, global T *result) {
  const size_t i = get_global_id(0);
  result[i] = x[i] * tanh(log1p(exp(BETA * x[i])));
}
"""


def _same_floats(x: api.TensorType, *, beta: float) -> api.TensorType:
    if x.dtype.kind != "f":
        raise ValueError("needs floats")
    return x


@api.op(types=_same_floats, gradient=_mish_gradient, opencl=_MISH)
def mish(x: Array, *, beta: float = 1.0) -> Any:
    """`x * tanh(softplus(beta * x))`, a smooth relu."""
    return x * np.tanh(np.logaddexp(0, beta * x))


@api.kernel("softplus", device="numpy")
def softplus(features: Array) -> Any:
    """One pass of numpy's, in place of the several that the op is made of."""
    return np.logaddexp(0, features)


def _to_bfloat16(x: Array) -> Array:
    """Keeps the upper 16 bits of each float32, rounded to the nearest even."""
    bits = np.ascontiguousarray(x).view(np.uint32)
    rounded: Array = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(x), x, rounded.reshape(x.shape))


@api.device("bfloat")
class Bfloat(api.Device):
    description = "multiplies in bfloat16 and adds in float32, to show how a model would fare on such hardware"
    gflops = 20.0

    def compile(self, instruction: api.Instruction) -> Callable[..., Any] | None:
        if any(operand.dtype.kind == "T" or operand.dtype == np.float64 for operand in instruction.operands):
            return None
        is_product = instruction.name == "dot" or instruction.name.startswith("conv")
        if is_product and instruction.result.dtype == np.float32:
            return lambda a, b: instruction.reference(_to_bfloat16(a), _to_bfloat16(b))
        return instruction.reference
