"""Finds, among a traced program's primitives, the ops that ONNX has whole."""

from __future__ import annotations

from tfl.engine.export.onnx_primitives import onnx, operand, scalar, sizes
from tfl.engine.graph.nodes import Node
from tfl.engine.program import primitives as p
from tfl.engine.program.dims import is_symbolic
from tfl.engine.program.elementwise import cast, maximum, minimum
from tfl.engine.program.ir import Instr, Tensor, ancestors, copy_instr, emit

# An index out of range is an error in these, and stays one. Other ops may count on its being clamped.
_CHECKING_INDICES = ("gather", "gather_nd", "gather_elements", "index", "slice", "scatter_nd", "sort", "top_k")


def recognized(instr: Instr, inputs: list[Tensor]) -> Tensor | None:
    """A rule for the program as it was traced, in which each op's primitives still stand together."""
    out = instr.output
    if instr.prim == "constant" and out.value is not None and out.value.dtype == object:
        return p.reshape(cast(sizes(list(out.value.flat)), out.dtype), out.shape)
    if not isinstance(instr.origin, Node) or any(x.size == 0 for x in inputs):
        return None
    if instr.prim in ("take", "scatter") and instr.origin.op.name not in _CHECKING_INDICES:
        rows = (inputs[0] if instr.prim == "take" else out).shape[0]
        return copy_instr(instr, [inputs[0], minimum(maximum(inputs[1], 0), cast(scalar(rows - 1), inputs[1].dtype))])[
            0
        ]
    if out.dtype.kind != "f":
        return None
    match instr.origin.op.name, instr.prim:
        case "relu", "composite":
            return onnx("Relu", inputs[1:], out.dtype, out.shape)
        case "softmax" | "log_softmax" as name, "composite":
            axis = next(step.attrs["axes"][0] for step in ancestors(inputs[:1], inputs[1:]) if step.prim == "reduce")
            return onnx("Softmax" if name == "softmax" else "LogSoftmax", inputs[1:], out.dtype, out.shape, axis=axis)
        case "max_pool", "composite":
            return _pool("MaxPool", inputs[0], instr)
        case "avg_pool", "divide":
            return _pool("AveragePool", inputs[0], instr)
    return None


def _pool(op: str, reduced: Tensor, last: Instr) -> Tensor | None:
    """A `pool` primitive on channels-last images, from the reduction of their padded windows."""
    if _uncast(reduced).prim != "reduce":  # A gradient's instructions belong to the same node.
        return None
    x, steps = _uncast(operand(_uncast(reduced))), list[Instr]()
    while x.producer and x.prim == "windows" and x.producer.origin is last.origin:
        steps.insert(0, x.producer)
        x = operand(x)
    if len(steps) != last.output.rank - 2:
        return None
    window = [step.output.shape[step.attrs["axis"] + 1] for step in steps]
    pads = [0] * (2 * len(steps))
    if x.producer and x.prim == "pad" and x.producer.origin is last.origin:
        before, images = x.producer.attrs["before"], operand(x)
        after = [padded - size - start for padded, size, start in zip(x.shape, images.shape, before, strict=True)]
        amounts = [*before[1:-1], *after[1:-1]]
        if all(not is_symbolic(n - size) and n < size for n, size in zip(amounts, window * 2, strict=True)):
            x, pads = images, amounts
        elif op == "AveragePool":  # It would count the padding.
            return None
    attributes = {"kernel_shape": window, "strides": [step.attrs["stride"] for step in steps], "pads": pads}
    if set(dilations := [step.attrs["dilation"] for step in steps]) != {1}:
        attributes["dilations"] = dilations
    if any(map(is_symbolic, [*window, *attributes["strides"], *dilations])):
        return None
    if op == "AveragePool" and "dilations" in attributes:  # It has none in this opset.
        return None
    return cast(emit("pool", [x], x.dtype, last.output.shape, op=op, attributes=attributes), last.output.dtype)


def _uncast(x: Tensor) -> Tensor:
    """float16 is reduced in float32."""
    return operand(x) if x.prim == "cast" else x
