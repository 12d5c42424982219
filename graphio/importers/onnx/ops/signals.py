"""Fourier transforms, as products with the transform's matrix. A complex number is a last axis of two."""

from __future__ import annotations

import math
from typing import Any

from tfl.graphio.importers.onnx.protos import dtype_name
from tfl.graphio.importers.onnx.rules import Node, rule
from tfl.graphio.importers.onnx.values import (
    Unsupported,
    Value,
    call,
    spelled,
)


def _transformed(
    n: Node, x: str, dtype: str, parts: int | None, length: Any, given: Any, kept: Any, inverse: int
) -> str:
    """The first `kept` terms of a transform of `length`, of `given` values along the axis before the last."""
    if parts is None:
        raise Unsupported("of a signal that may be real or complex")
    turns = f"range({given}, dtype=int64)[:, None] * range({kept}, dtype=int64) % {length}"
    angle = n.let("angle", f"cast({turns}, float64) * {(2 if inverse else -2) * math.pi} / cast({length}, float64)")
    rows = [f"stack([cos({angle}), sin({angle})], -1)", f"stack([-sin({angle}), cos({angle})], -1)"][:parts]
    matrix = call("stack", rows, 1) + (f" / cast({length}, float64)" if inverse else "")
    return f"einsum('...tp,tpfq->...fq', {x}, cast({matrix}, {dtype}))"


@rule("DFT", sizing=[1, 2])
def _dft(
    n: Node,
    x: Value,
    count: Value | None = None,
    given: Value | None = None,
    *,
    inverse: int,
    onesided: int,
    axis: Any = -2,
) -> str:
    if inverse and not onesided:
        raise Unsupported("that is inverse and not one-sided")
    axis = given.numbers[0] if given else axis
    if isinstance(axis, str):
        before = f"{axis} % {x.rank}"
        order = n.let(
            "order", f"argsort(where(range({x.rank}) == cast({before}, int32), 2 * {x.rank} - 3, 2 * range({x.rank})))"
        )
    else:
        order = spelled([*(i for i in range(x.rank - 1) if i != axis % x.rank), axis % x.rank, x.rank - 1])
    moved = n.let("signal", call("transpose", x, order))
    have = f"shape({moved})[-2]"
    length = count.numbers[0] if count else f"(2 * {have} - 2)" if inverse else have
    half = f"({length} // 2 + 1)"
    used = n.let("used", f"minimum({have}, {half if inverse else length})")
    signal = f"{moved}[..., :{used}, :]"
    if inverse:  # Every term but the first and the middle one stands for its mirror image too.
        signal += f" * cast(where(2 * range({used}, dtype=int64) % {length} == 0, 1, 2), {x.dtype})[:, None]"
    kept = half if onesided and not inverse else length
    result = _transformed(n, signal, x.dtype, x.fixed_size(-1), length, used, kept, inverse)
    return call("transpose", result + "[..., :1]" * bool(inverse), f"argsort({order})")


@rule("STFT", sizing=[1, 3])
def _stft(
    n: Node, x: Value, step: Value, window: Value | None = None, size: Value | None = None, *, onesided: int
) -> str:
    length = size.numbers[0] if size else window.size(0) if window else x.size(1)
    starts = f"range(0, {x.size(1)} - {length} + 1, {step.numbers[0]}, int64)"
    signal, parts = (f"{x}[..., None]", 1) if x.rank == 2 else (x.text, x.fixed_size(-1))
    frames = f"gather({signal}, {starts}[:, None] + range({length}, dtype=int64), axis=1)"
    frames += f" * {window}[:, None]" if window else ""
    return _transformed(n, frames, x.dtype, parts, length, length, f"{length} // 2 + 1" if onesided else length, 0)


@rule("MelWeightMatrix", sizing=[0, 1, 2, 3, 4])
def _mel_weight_matrix(
    n: Node, count: Value, length: Value, rate: Value, lowest: Value, highest: Value, *, output_datatype: int
) -> str:
    """A triangle for each band, whose corners are whole bins of the transform."""
    low, high = (f"(2595 / {math.log(10)} * log1p(cast({hertz}, float64) / 700))" for hertz in (lowest, highest))
    mels = f"{low} + cast(range({count} + 2), float64) * ({high} - {low}) / cast({count} + 2, float64)"
    hertz = f"700 * (10 ** (({mels}) / 2595) - 1)"
    corners = n.let("corners", f"floor(cast({length} + 1, float64) * {hertz} / cast({rate}, float64))")
    at = n.let("bins", f"cast(range({length} // 2 + 1), float64)[:, None]")
    left, peak, right = f"{corners}[:-2]", f"{corners}[1:-1]", f"{corners}[2:]"
    rising = f"({at} - {left}) / maximum({peak} - {left}, 1)"
    falling = f"({right} - {at}) / maximum({right} - {peak}, 1)"
    weights = f"where({at} == {peak}, 1, maximum(where({at} < {peak}, {rising}, {falling}), 0))"
    return call("cast", weights, dtype_name(output_datatype))
