"""Finds, among a traced program's primitives, the ops that ONNX has whole."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tfl.engine.export.onnx_primitives import onnx, scalar, sizes
from tfl.engine.graph.nodes import Node
from tfl.engine.program import primitives as p
from tfl.engine.program.convolution import Sliding
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.dtypes import FLOAT32
from tfl.engine.program.elementwise import cast, maximum, minimum
from tfl.engine.program.ir import Instr, Tensor, constant, copy_instr, emit
from tfl.engine.program.static_values import constant_value
from tfl.engine.program.storage_formats import decode
from tfl.graphio.data.tensors.floats import is_float

# An index out of range is an error in these, and stays one. Other ops may count on its being clamped.
_CHECKING_INDICES = ("gather", "gather_nd", "gather_elements", "index", "slice", "scatter_nd", "sort", "top_k")


def recognized(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    """A rule for the program as it was traced, which still has its composites."""
    out = instr.output
    if instr.prim == "constant" and out.value is not None and out.value.dtype == object:
        return p.reshape(cast(sizes(list(out.value.flat)), out.dtype), out.shape)
    if instr.prim == "decode" and (words := constant_value(inputs[0])) is not None:
        return constant(decode(words, instr.attrs["format"], out.shape))
    if any(x.size == 0 for x in inputs):
        return None
    if instr.prim == "composite" and is_float(out.dtype):
        composite = instr.attrs
        claim = _CLAIMS.get(composite["name"])
        return claim(out, *inputs[1:], **composite["settings"]) if claim else None
    is_clamping = isinstance(instr.origin, Node) and instr.origin.op.name not in _CHECKING_INDICES
    if instr.prim in ("take", "scatter") and is_clamping:
        rows = (inputs[0] if instr.prim == "take" else out).shape[0]
        clamped = minimum(maximum(inputs[1], 0), cast(scalar(rows - 1), inputs[1].dtype))
        return copy_instr(instr, [inputs[0], clamped])[0]
    return None


def _plain(op: str, out: Tensor, x: Tensor, **attributes: int) -> Tensor:
    return onnx(op, [x], out.dtype, out.shape, **attributes)


def _layer_norm(out: Tensor, x: Tensor, scale: Tensor, offset: Tensor, epsilon: Tensor) -> Tensor | None:
    """ONNX computes the statistics in float32, and takes epsilon as an attribute."""
    known = constant_value(epsilon)
    if known is None or known.ndim or x.dtype != FLOAT32 or not scale.shape == offset.shape == x.shape[-1:]:
        return None
    return onnx("LayerNormalization", [x, scale, offset], out.dtype, out.shape, epsilon=float(known))


def _pool(op: str, out: Tensor, x: Tensor, window: tuple[int, ...], sliding: Sliding) -> Tensor | None:
    """A `pool` primitive, on channels-last images."""
    strides, dilations = list(sliding.strides), list(sliding.dilations)
    if any(map(is_symbolic, [*window, *strides, *dilations])):
        return None
    pads = [amount for side in zip(*sliding.padding, strict=True) for amount in side]
    takes_pads = all(not is_symbolic(n) and n < size for n, size in zip(pads, window * 2, strict=True))
    is_dilated = set(dilations) != {1}
    if op == "AveragePool" and (is_dilated or not takes_pads):  # It has no dilations, and would count a frame of ours.
        return None
    if not takes_pads:
        x, pads = p.pad(x, [(0, 0), *sliding.padding, (0, 0)], float("-inf")), [0] * len(pads)
    attributes = {"kernel_shape": list(window), "strides": strides, "pads": pads}
    attributes |= {"dilations": dilations} if is_dilated else {}
    return emit("pool", [x], out.dtype, out.shape, op=op, attributes=attributes)


# By a composite's name. Each takes its result, its inputs and its settings, and may decline with None.
_CLAIMS: dict[str, Callable[..., Tensor | None]] = {
    "relu": functools.partial(_plain, "Relu"),
    "softmax": functools.partial(_plain, "Softmax"),
    "log_softmax": functools.partial(_plain, "LogSoftmax"),
    "layer_norm": _layer_norm,
    "max_pool": functools.partial(_pool, "MaxPool"),
    "avg_pool": functools.partial(_pool, "AveragePool"),
}
