"""Products and normalisations."""

from __future__ import annotations

from typing import Any

from tfl.graphio.importers.onnx.protos import dtype_name
from tfl.graphio.importers.onnx.rules import Node, rule, templates
from tfl.graphio.importers.onnx.values import (
    Value,
    as_type,
    call,
    moved_axis,
    per_channel,
    quoted,
)

templates({"Det": "det({0})"})


def product(a: Value | str, b: Value | str, a_is_vector: bool, b_is_vector: bool) -> str:
    text = f"{a}{'[None]' * a_is_vector} @ {b}{'[:, None]' * b_is_vector}"
    dropped = [axis for axis, is_vector in ((-2, a_is_vector), (-1, b_is_vector)) if is_vector]
    return call("squeeze", text, dropped) if dropped else text


def is_vector(x: Value) -> bool:
    return x.shape is not None and x.rank == 1


@rule("MatMul")
def _mat_mul(n: Node, a: Value, b: Value) -> str:
    return product(a, b, is_vector(a), is_vector(b))


@rule("Gemm")
def _gemm(
    n: Node, a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> str:
    rows, transA = (f"{a}[None]", 0) if is_vector(a) else (a.text, transA)
    terms = [
        (call("matmul", rows, b, transpose_a=bool(transA), transpose_b=bool(transB)) + "[0]" * is_vector(a), alpha)
    ]
    terms += [(c.text, beta)] if c and beta else []
    if not a.is_float and not all(factor.is_integer() for _, factor in terms):
        return call("cast", " + ".join(f"cast({text}, float64) * {factor}" for text, factor in terms), a.dtype)
    return " + ".join(text if factor == 1 else f"{text} * {factor}" for text, factor in terms)


@rule("Einsum")
def _einsum(n: Node, *operands: Value, equation: str) -> str:
    return call("einsum", quoted(equation), *operands)


@rule("BatchNormalization")
def _batch_normalization(
    n: Node,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[str]:
    used, updated = [as_type(mean, x.dtype), as_type(variance, x.dtype)], []
    if training_mode:
        batch = n.let("moments", call("moments", x, [0, *range(2, x.rank)]))
        used = [f"{batch}[0]", f"{batch}[1]"]
        updated = [
            f"{old} * {momentum} + cast({new}, {old.dtype}) * (1 - {momentum})"
            for old, new in zip((mean, variance), used, strict=True)
        ]
    trailing = max(x.rank - 2, 0) if spatial else 0
    operands = [per_channel(text, trailing) for text in (*used, as_type(offset, x.dtype), as_type(scale, x.dtype))]
    return [call("batch_normalization", x, *operands, epsilon), *updated]


def standardized(
    n: Node, x: Value, axes: Any, scale: Any, offset: Any, epsilon: float, stash_type: int = 1
) -> list[str]:
    """The result, the mean and the inverse deviation. float16 is worked on in float32."""
    stash = dtype_name(stash_type)
    wide = "float32" if x.dtype.endswith("float16") else x.dtype
    source = x.text if wide == x.dtype else n.let("wide", as_type(x, wide))
    moments = n.let("moments", call("moments", source, axes, keepdims=True))
    operands = [part if part is None or wide == x.dtype else f"cast({part}, {wide})" for part in (offset, scale)]
    result = call("batch_normalization", source, f"{moments}[0]", f"{moments}[1]", *operands, epsilon)
    statistics = [f"cast({moments}[0], {stash})", f"cast(rsqrt({moments}[1] + {epsilon}), {stash})"]
    return [result if wide == x.dtype else call("cast", result, x.dtype), *statistics]


def last_axes(x: Value, axis: int) -> range:
    return range(axis if axis < 0 else axis - x.rank, 0)


@rule("LayerNormalization")
def _layer_normalization(
    n: Node, x: Value, scale: Value, offset: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[str]:
    return standardized(n, x, last_axes(x, axis), scale, offset, epsilon, stash_type)


@rule("InstanceNormalization")
def _instance_normalization(n: Node, x: Value, scale: Value, offset: Value, *, epsilon: float) -> str:
    factor, shift = (per_channel(part, x.rank - 2) for part in (scale, offset))
    return standardized(n, x, range(2, x.rank), factor, shift, epsilon)[0]


@rule("GroupNormalization", typed=True)
def _group_normalization(
    n: Node, x: Value, scale: Value, offset: Value, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Value:
    """Before opset 21, the scale and the offset have one number for each group."""
    cut = [x.size(0), int(num_groups), f"{x.size(1)} // {int(num_groups)}", *map(x.size, range(2, x.rank))]
    groups = Value(n.let("groups", call("reshape", x, cut)), x.dtype)
    factor, shift = (call("reshape", part, [cut[1], -1, *[1] * (x.rank - 2)]) for part in (scale, offset))
    result = standardized(n, groups, range(2, x.rank + 1), factor, shift, float(epsilon), stash_type)[0]
    return Value(f"reshape({result}, shape({x}))", x.dtype, x.shape)


@rule("LpNormalization")
def _lp_normalization(n: Node, x: Value, *, axis: int, p: int) -> str:
    length = n.let("norm", call("norm", x, p, axis, keepdims=True))
    return f"{x} / where({length} == 0, 1, {length})"


@rule("LRN")
def _lrn(n: Node, x: Value, *, size: int, alpha: float, beta: float, bias: float) -> str:
    if x.dtype.endswith("float16"):  # Its squares overflow easily.
        wide = Value(as_type(x, "float32"), "float32", x.shape)
        return call("cast", _lrn(n, wide, size=size, alpha=alpha, beta=beta, bias=bias), x.dtype)
    if size % 2 and x.rank == 4:
        last = call("local_response_normalization", moved_axis(x, 4, 1, -1), size // 2, bias, alpha / size, beta)
        return moved_axis(last, 4, -1, 1)
    padding = [[0, 0], [(size - 1) // 2, size // 2], [0, 0]]
    squares = call("pad", call("reshape", f"square({x})", [x.size(0), x.size(1), -1]), padding)
    return f"{x} * ({bias} + {alpha} * reshape(avg_pool({squares}, {size}, 1), shape({x}))) ** {-beta}"
