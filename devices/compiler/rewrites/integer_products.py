"""Products of 8-bit integers, four terms at a time, as processors' dot-product instructions take them.

A quantized model computes `(a - a0) @ (b - b0)` in int32. With `a` as unsigned bytes and `b` as signed ones, that is
`a @ b - a0 * sum(b) - b0 * sum(a) + terms * a0 * b0`. The primitive `dot4` is `dot` on words of four such bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tfl.devices.compiler.loops.index import is_long
from tfl.engine.program import primitives as p
from tfl.engine.program.dtypes import INT32
from tfl.engine.program.ir import Instr, Tensor, constant, copy_instr, emit
from tfl.engine.program.open_sizes import is_open
from tfl.engine.program.primitives import Labels

_PER_WORD = 4
_LEAST_TERMS = 16  # Fewer do not repay packing the bytes.


class _Bytes(NamedTuple):
    """An operand, which is `values - zero`, with its inner axis last."""

    values: Tensor  # int32, in the range of a byte.
    zero: Tensor  # The same all along the inner axis.
    labels: Labels


def _as_bytes(x: Tensor, labels: Labels, inner: int, is_signed: bool) -> _Bytes | None:
    made = x.producer
    if made and made.prim == "transpose":
        moved = tuple(labels[axis] for axis in p.inverse_order(made.attrs["order"]))
        return _as_bytes(made.inputs[0], moved, inner, is_signed)
    wide, zero = made.inputs if made and made.prim == "subtract" else (x, constant(0, INT32))
    narrow = wide.producer.inputs[0] if wide.producer and wide.prim == "cast" else wide
    zero, axis = p.reshape(zero, (1,) * (x.rank - zero.rank) + zero.shape), labels.index(inner)
    if (
        narrow.dtype.kind not in "iu"
        or narrow.dtype.itemsize != 1
        or wide.shape != x.shape
        or is_long(zero.shape[axis])
    ):
        return None
    shift = 128 * ((narrow.dtype.kind == "i") - is_signed)
    values, zero = (p.move_axis(part + shift, axis, -1) for part in (wide, zero))
    return _Bytes(values, zero, (*p.with_size(labels, axis), inner))


def _words(values: Tensor) -> Tensor:
    values = p.pad_axis(values, values.rank - 1, 0, -values.shape[-1] % _PER_WORD)
    return emit("words", [values], INT32, (*values.shape[:-1], values.shape[-1] // _PER_WORD))


def _spread(x: Tensor, labels: Labels, result: Labels) -> Tensor:
    """Ready to broadcast over the result. Its last axis, the inner one, has the size 1."""
    moved = p.transpose(p.reshape(x, x.shape[:-1]), [labels.index(label) for label in result if label in labels])
    return p.reshape(moved, [x.shape[labels.index(label)] if label in labels else 1 for label in result])


def with_byte_products(instr: Instr, inputs: list[Tensor]) -> Sequence[Tensor]:
    if instr.prim != "dot" or instr.output.dtype != INT32:
        return copy_instr(instr, inputs)
    left, right, result = instr.attrs["labels"]
    inner = {label: size for label, size in zip(left, inputs[0].shape, strict=True) if label not in result}
    if len(inner) != 1 or not result or result[-1] in left or not is_long(instr.output.shape[-1]):
        return copy_instr(instr, inputs)
    ((label, terms),) = inner.items()
    a, b = _as_bytes(inputs[0], left, label, is_signed=False), _as_bytes(inputs[1], right, label, is_signed=True)
    if not a or not b or is_open(terms) or terms < _LEAST_TERMS:
        return copy_instr(instr, inputs)
    words = [_words(a.values), _words(b.values)]
    total = emit("dot4", words, INT32, instr.output.shape, labels=(a.labels, b.labels, result))
    a_zero, b_zero = (_spread(side.zero, side.labels, result) for side in (a, b))
    a_sum, b_sum = (_spread(p.total(side.values, [-1], keepdims=True), side.labels, result) for side in (a, b))
    return [total - a_zero * b_sum - b_zero * (a_sum - a_zero * terms)]
