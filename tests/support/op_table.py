"""One table of calls for every op. An expression is valid both in tfl and, for the oracle, in Python."""

import re
from typing import NamedTuple

import numpy as np

_random = np.random.default_rng(7)
FLOATS = ["float32", "float64", "float16"]
INTEGERS = ["int32", "int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64"]


class Row(NamedTuple):
    expression: str
    inputs: dict
    oracle: str | None  # In TensorFlow, where tfl differs on purpose or TensorFlow lacks the case.
    smooth: bool  # Finite differences apply, and so do gradients at all unless `values_only`.
    values_only: bool
    tensorflow_gradient: bool

    def __str__(self):
        return self.expression + " on " + ", ".join(f"{a.dtype}{list(a.shape)}" for a in self.inputs.values())

    @property
    def ops(self):
        return set(re.findall(r"(\w+)\(", self.expression))

    @property
    def is_sized_by_data(self):
        pattern = r"(nonzero|\w+_mask|unique\w*|repeat_elements|dynamic_partition|non_max_\w+|segment_\w+)\(x"
        return bool(re.match(pattern, self.expression)) and "float32)" not in self.expression


ROWS: list[Row] = []


def row(expression, *arrays, oracle=None, smooth=True, values_only=False, tensorflow_gradient=True):
    """The arrays are called x, y, z, u and v."""
    inputs = dict(zip("xyzuv", map(np.asarray, arrays), strict=False))
    finite = all(np.isfinite(a).all() for a in inputs.values() if a.dtype.kind == "f")
    ROWS.append(Row(expression, inputs, oracle, smooth and finite, values_only or not finite, tensorflow_gradient))


def f(*shape, low=-2.0, high=2.0, dtype="float32"):
    return np.asarray(_random.uniform(low, high, shape)).astype(dtype)


def positive(*shape, dtype="float32"):
    return f(*shape, low=0.3, high=2.5, dtype=dtype)


def i(*shape, low=-9, high=10, dtype="int32"):
    return np.asarray(_random.integers(max(low, 0) if dtype[0] == "u" else low, high, shape)).astype(dtype)


def b(*shape):
    return np.asarray(_random.random(shape) < 0.5)


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def text(*values):
    return np.array(values, "T")


def definite(*batch, size=4, dtype="float32"):
    a = f(*batch, size, size, dtype=dtype)
    return a @ a.swapaxes(-1, -2) + 2 * np.eye(size, dtype=dtype)


SPECIAL = floats(np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 0.5, -2.5, 1.5, 100, -100, 1e-20)
WITH_NAN = floats(
    [1, np.nan, 3, -np.inf, 2, 2, 7, 0, 1], [np.inf, 0, 1, 2, 3, 4, 5, 6, 7], [-1, -2, -3, -1, -5, -6, -7, -8, -9]
)

# Sources
row("placeholder(float32, [2], default=[1, 2]) + x", f(2), oracle="x + [1, 2]")
row("constant([1, 2, 3, 4], float64, [2, 2]) * constant(3, float64, [2, 2])")
row("[zeros([2, 0]), zeros([3], int8), ones([2, 3]), ones([], bool), fill([2, 3], x)]", f())
row("[zeros_like(x), ones_like(x), zeros_like(x, int32), ones_like(y)]", f(2, 3), i(3))
row("[eye(3), eye(2, 4, [2], int32), eye(0)]")
row("[range(5), range(2, 11, 3), range(5, 0, -2), range(0.5, 2, 0.25), range(0), range(3, dtype=float32)]")
row("[linspace(x, y, 5), linspace(x, y, 1), linspace(x, y, 4, axis=-1)]", f(3), f(3))
row("[one_hot(x, 4), one_hot(x, 3, 5, -1, 0), one_hot(x, 11, axis=1, dtype=float64)]", i(2, 3, low=-1, high=5))

# Arithmetic and logic
for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "squared_difference", "atan2"):
    row(f"{name}(x, y)", f(3, 11), positive(11))
    row(
        f"[{name}(x, y), {name}(x, z)]",
        f(2, 1, 3, dtype="float64"),
        positive(9, 1, dtype="float64"),
        positive(0, 1, dtype="float64"),
    )
    row(f"{name}(x, y)", f(17, dtype="float16"), positive(dtype="float16"))
    row(f"{name}(x, y)", SPECIAL[:, None], SPECIAL[:10])
row("[sub(x, y), mul(x, y), div(x, y), mod(x, y)]", f(5), positive(5))
row("[maximum(x, y), minimum(x, y)]", floats(1, 2, 3), floats(1, 3, 2), smooth=False)
for dtype in INTEGERS:
    whole, divisor = (
        i(19, low=-100, high=100, dtype=dtype),
        i(19, low=1, dtype=dtype) * (1 if dtype[0] == "u" else np.resize([1, -1], 19).astype(dtype)),
    )
    row(
        "[add(x, y), subtract(x, y), multiply(x, x), maximum(x, y), minimum(x, y), floordiv(x, y), floormod(x, y)]",
        whole,
        divisor,
    )
    row(
        "[less(x, y), equal(x, y), greater_equal(x, y), cast(x, float32), "
        "cast(x, int8), cast(x, uint64), cast(x, bool)]",
        whole,
        divisor,
    )
    row("[reduce_sum(x), reduce_max(x), reduce_min(x), argmax(x), cumsum(x), reduce_prod(y[:3])]", whole, divisor)
for dtype in INTEGERS[:4]:
    row(
        "[abs(x), sign(x), negative(x), square(x), pow(x, y), round(x), relu(x)]",
        i(13, dtype=dtype),
        i(13, low=0, high=6, dtype=dtype),
    )
row("[floordiv(x, y), floormod(x, y), add(x, x), negative(x)]", ints(-(2**31), 2**31 - 1, 7), ints(3, -1, -1))
row("divide(x, y)", i(9), i(9, low=1), oracle="cast(x / y, float32)")
for dtype in FLOATS:
    row(
        "[floordiv(x, y), floormod(x, y)]",
        f(11, low=-9, high=9, dtype=dtype),
        np.resize([1.5, -2.25], 11).astype(dtype),
    )
    row("pow(x, y)", positive(2, 9, dtype=dtype), f(9, dtype=dtype))
row("[pow(x, 2), pow(x, 3), pow(2.0, x), pow(x, 1)]", floats(-1.5, 0, 2))
row("pow(x, y)", SPECIAL[:10, None], SPECIAL[:10])
UNARY = {
    (
        -2,
        2,
    ): (
        "negative abs sign square exp expm1 sin cos atan sinh cosh tanh erf floor "
        "ceil round sigmoid relu relu6 leaky_relu elu gelu silu softplus"
    ),
    (0.2, 3): "sqrt rsqrt reciprocal log log1p",
    (-0.9, 0.9): "tan asin acos",
}
# TensorFlow rounds these two functions' constants to float32.
IN_FULL_PRECISION = {"leaky_relu": "where(x > 0, x, x * 0.2)", "gelu": "x * (1 + erf(x / 2**0.5)) / 2"}
for (low, high), names in UNARY.items():
    for name in names.split():
        row(f"[{name}(x), {name}(y)]", f(3, 7, low=low, high=high), f(0))
        row(f"{name}(x)", f(9, low=low, high=high, dtype="float64"), oracle=IN_FULL_PRECISION.get(name))
        row(f"{name}(x)", f(9, low=low, high=high, dtype="float16"))
        row(f"{name}(x)", SPECIAL[:10] if name in ("sin", "cos", "tan", "sinh", "cosh") else SPECIAL)
row(
    "[relu(x), relu6(x), abs(x), elu(x), leaky_relu(x, 0.3), sigmoid(x), tanh(x), softplus(x), silu(x)]",
    floats(-200, 0, 6, 200),
    smooth=False,
)
row("[gelu(x, True), silu(x, 1.7)]", f(21, low=-5, high=5))
row("clip_by_value(x, y, 1.0)", f(4, 5), f(5, low=-1, high=0))
row("add_n([x, y, x])", f(2, 5), f(2, 5))
row(
    "[cast(x, int32), cast(x, int8), cast(x, bool), cast(x, float64), cast(x, float16)]",
    floats(-3.7, 0, 0.25, 100.9, -0.5, 7, 1, 2, 3),
    smooth=False,
)
row(
    "[cast(x, float32), cast(x, uint8), cast(y, float16), cast(y, int64)]",
    b(11),
    f(11, low=-999, high=999, dtype="float64"),
    smooth=False,
)
row("cast_like(x, y)", i(3), f(2, dtype="float64"), oracle="cast(x, float64)")
for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
    row(f"[{name}(x, y), {name}(z, u)]", SPECIAL[:, None], SPECIAL, f(9, dtype="float64"), f(dtype="float64"))
row("[logical_and(x, y), logical_or(x, y), logical_xor(x, y), logical_not(x), equal(x, y)]", b(3, 11), b(11))
for dtype in FLOATS:
    row("[is_nan(x), is_inf(x), is_finite(x)]", SPECIAL.astype(dtype))
    row("where(x, y, z)", b(3, 1), f(3, 9, dtype=dtype), f(9, dtype=dtype))
row("[where(x, y, 0), where(x, x, z)]", b(17), i(17, dtype="int64"), b(17))
row("[x + y, x - 1, 2 * x, x / y, x // y, x % y, y ** x, -x, (x < y) & ~(x >= 0) | (x == y)]", f(6), positive(6))

# Reductions
for name in ("sum", "mean", "prod", "max", "min", "variance", "std", "logsumexp"):
    call = f"reduce_{name}"
    row(f"[{call}(x), {call}(x, -1), {call}(x, [0, 2], True), {call}(x, 1)]", f(2, 3, 9, low=0.6, high=1.4))
    row(f"[{call}(x, 0), {call}(x, 1, True)]", f(3, 19, low=0.6, high=1.4, dtype="float64"))
    row(f"{call}(x, 0)", f(4, 9, dtype="float16"))
    row(f"[{call}(x, 0), {call}(x, 1), {call}(y, 1), {call}(y, [])]", f(0, 3), f(2, 1), values_only=True)
    row(f"{call}(x, 1)", WITH_NAN, oracle=f"where(reduce_any(is_nan(x), 1), nan, {call}(x, 1))")
row("[reduce_sum(x), reduce_mean(x, 0), reduce_max(x)]", f(9001, 5), smooth=False)
row("reduce_sum(x)", np.ones(5000, np.float16), oracle="cast(reduce_sum(cast(x, float32)), float16)")
row("[reduce_max(x, 1), reduce_min(x), reduce_prod(x, -1)]", floats([2, 0, 2], [0, 0, 7], [1, 2, 3]), smooth=False)
row("reduce_mean(x, 1)", i(4, 5))
row(
    "[reduce_all(x), reduce_any(x), reduce_all(x, 0), reduce_any(x, -1, True), reduce_all(y), reduce_any(y)]",
    b(2, 19),
    b(0),
)
row("[argmax(x), argmin(x), argmax(x, 0), argmin(x, -2, int64), argmax(y), argmin(y)]", f(3, 21), ints(1, 5, 5, 1))
row(
    "[cumsum(x), cumsum(x, -1), cumsum(x, 1, True), cumsum(x, 0, False, True), cumsum(x, -1, True, True), cumsum(y)]",
    f(3, 4, 8),
    f(0),
)
row("[sort(x), sort(x, 0, DESCENDING)]", f(4, 9))
row("[argsort(x, stable=True), argsort(x, 0, DESCENDING, True), sort(x)]", i(5, 9, low=0, high=4))
row("top_k(x, 3)", f(2, 9))
row("top_k(x, 4)", ints(1, 3, 3, 0, 3, 2))

# Shapes
row("[shape(x), size(x), rank(x), shape(x, int64), shape(y), size(y)]", f(2, 0, 3), f(), values_only=True)
row(
    "[reshape(x, [-1]), reshape(x, [4, -1, 1]), reshape(transpose(x), [6, 4]), reshape(y, [3, -1, 2])]",
    f(2, 3, 4),
    f(0, 6),
)
row("flatten(x)", f(2, 3, 4), oracle="reshape(x, [2, 12])")
row("[transpose(x), transpose(x, [1, 0, 2]), transpose(x, [2, 0, 1])]", f(3, 10, 9))
row(
    "[expand_dims(x, -1), expand_dims(x, 1), squeeze(x), squeeze(x, [-1]), identity(x), broadcast_to(x, [2, 3, 3, 9])]",
    f(1, 3, 1),
)
row("[concat([x, y, z], -1), concat([x, x], 0), concat([x], 1)]", f(2, 9), f(2, 0), f(2, 4))
row("concat([x, y, x, y, x, y, x, y, x, y, x], 1)", f(3, 8), f(3, 16))
row("[stack([x, y]), stack([x, y, x], -1)]", f(2, 9), f(2, 9))
row("unstack(x, axis=-2)", f(2, 3, 4))
row("split(x, 3, -1)", f(2, 27))
row("split(x, [1, -1, 0, 2])", f(6, 3))
row("[slice(x, [1, 2], [2, -1]), slice(x, y, [2, 9]), slice(x, [0, 0], [0, 1])]", f(4, 12), ints(1, 3))
row(
    "[x[1], x[-1, ::2], x[:, 1:5:2, ::-1], x[..., None, 2], x[5:], x[:, 4:0:-3], x[y], x[:, -y]]",
    f(3, 5, 9),
    i(low=1, high=3),
)
row("[pad(x, [[1, 0], [2, 3]]), pad(x, [[1, 2], [0, 3]], REFLECT), pad(x, [[3, 1], [2, 0]], SYMMETRIC)]", f(3, 8))
row("[pad(x, [[1, 1], [0, 0]], CONSTANT, 7), pad(y, [[1, 2]])]", i(2, 9), f(0))
row("[tile(x, [2, 3]), tile(x, [0, 1]), reverse(x, [0]), reverse(x, [-1, 0])]", f(2, 9))
row(
    "[gather(x, y), gather(x, y, axis=-1), gather(x, 1, axis=1), gather(x, z)]",
    f(4, 3, 9),
    i(2, 5, low=0, high=4),
    i(0),
)
row(
    "[gather(x, y, batch_dims=1), gather(x, y, axis=2, batch_dims=1)]",
    f(2, 4, 5),
    i(2, 3, low=0, high=4, dtype="int64"),
)
row("[gather_nd(x, y), gather_nd(x, y[:, :1]), gather_nd(x, y, 1)]", f(3, 3, 8), i(3, 2, low=0, high=3))
row(
    "[scatter_nd(x, y, [4, 16]), scatter_nd(z, y[:, 0], [3, 3])]",
    i(6, 1, low=0, high=4),
    f(6, 16),
    i(6, 2, low=0, high=3),
)
row("scatter_nd(x, y, [5])", i(9, 1, low=0, high=5), i(9))
row("[band_part(x, -1, 0), band_part(x, 1, 2), band_part(x, 0, -1)]", f(2, 4, 9))
for dtype in ("float16", "int8", "uint64", "bool"):
    row(
        "[transpose(x), concat([x, x], 1), gather(x, [1, 0]), reverse(x, [1]), tile(x, [2, 1])]",
        i(2, 9, low=0, high=2).astype(dtype),
    )

# Linear algebra
for m, k, n in ((7, 5, 19), (1, 9, 33), (13, 17, 1), (1, 4, 1), (5, 1, 3), (2, 0, 2), (0, 3, 2), (37, 700, 50)):
    row("matmul(x, y)", f(m, k), f(k, n))
row("[matmul(x, y, True), matmul(x, z, True, True), matmul(y, y, transpose_b=True)]", f(11, 7), f(11, 18), f(9, 11))
row("[matmul(x, y), x @ z]", f(2, 1, 5, 4), f(3, 4, 9), f(4, 8))
for dtype in ("float64", "float16"):
    row("matmul(x, y)", f(6, 9, dtype=dtype), f(9, 10, dtype=dtype))
row("[matmul(x, y), matmul(z, z)]", i(5, 4), i(4, 9), i(2, 3, 3, dtype="int64"))
row("matmul(x, y)", WITH_NAN, floats(*range(18)).reshape(9, 2))
row(
    "[einsum('bij,bjk->bki', x, y), einsum('bij,bjk', x, y), "
    "einsum('...ij,...jk->...ik', x, y), einsum('bij,bjk->j', x, y)]",
    f(2, 3, 4),
    f(2, 4, 9),
)
row(
    "[einsum('ii->i', x), einsum('ii', x), einsum('ij->ji', x), einsum('i,j->ij', y, y), einsum('i,ij,j', y, x, y)]",
    f(4, 4),
    f(4),
)
for dtype in FLOATS[:2]:
    row(
        "[matrix_inverse(x), inv(x, True), det(x), solve(x, y), solve(x, y, True)]",
        definite(2, dtype=dtype) + f(4, 4, dtype=dtype),
        f(2, 4, 3, dtype=dtype),
    )
    row("cholesky((x + transpose(x)) / 2)", definite(dtype=dtype))
for shape in ((2, 5, 3), (4, 4), (3, 5)):
    row("[square(part) for part in qr(x)]", f(*shape, dtype="float64"))
    row("[square(part) for part in svd(x)]", f(*shape, dtype="float64"))
row("[svd(x, compute_uv=False), abs(svd(x, True)[2]), abs(qr(x, True)[1])]", f(4, 3), values_only=True)
row("[square(part) for part in eigh(x)]", definite(2, dtype="float64"))
row("[det(x), det(y), matrix_inverse(y)]", floats([1, 2], [2, 4]), f(0, 0), values_only=True)
row("[trace(x), trace(y)]", f(2, 3, 4), i(9, 9))
row("[norm(x), norm(x, 1), norm(x, inf, -1), norm(x, 3, 0, True), norm(x, 2, 1)]", f(2, 3, 9))
row("[norm(x, 'fro', [1, 2]), norm(x, 1, [-2, -1]), norm(x, inf, [0, 2], True), norm(x, 2, [1, 2])]", f(2, 3, 4))

# Networks
for dtype in FLOATS:
    row("[softmax(x), softmax(x, 0), log_softmax(x), log_softmax(x, -2)]", f(3, 21, dtype=dtype))
row("[softmax(x), log_softmax(x)]", floats([1000, 0, -1000], [-np.inf, 0, 1], [np.nan, 1, 2]))
row("[softmax(x), softmax(y)]", f(2, 0), f(2, 1))
row("[bias_add(x, y), l2_normalize(x), l2_normalize(x, -1)]", f(2, 3, 9), f(9))
row("[conv1d(x, y), conv1d(x, y, 2, SAME)]", f(2, 11, 3), f(4, 3, 9))
row("conv1d(x, y, 1, SAME, dilations=2)", f(2, 11, 3), f(3, 3, 2), tensorflow_gradient=False)
for strides in (1, 2, [1, 3, 2, 1]):
    for padding in ("SAME", "VALID"):
        row(f"conv2d(x, y, {strides}, {padding})", f(2, 8, 7, 9), f(3, 2, 9, 10))
        row(f"[max_pool(x, 3, {strides}, {padding}), avg_pool(x, [2, 3], {strides}, {padding})]", f(2, 8, 7, 9))
row("conv2d(x, y, 1, [[0, 0], [1, 2], [0, 3], [0, 0]])", f(1, 4, 4, 1), f(3, 3, 1, 1))
row("[conv2d(x, y), conv2d(x, y, 2), conv2d(z, y)]", f(2, 5, 5, 16), f(1, 1, 16, 8), f(0, 5, 5, 16))
row("conv2d(x, y, 1, SAME)", f(16, 12, 12, 8), f(3, 3, 8, 16))
row(
    "[conv2d(x, y, 1, SAME, dilations=2), conv2d(x, y, 2, VALID, dilations=[2, 3])]",
    f(2, 9, 9, 8),
    f(3, 2, 8, 5),
    tensorflow_gradient=False,
)
row("[conv2d(x, y, 1, SAME), conv2d(x, y, 2)]", f(2, 6, 6, 6), f(3, 3, 2, 12), tensorflow_gradient=False)
row(
    "conv2d(x, y, 1, SAME, NCHW)",
    f(2, 3, 5, 6),
    f(3, 3, 3, 4),
    oracle="transpose(conv2d(transpose(x, [0, 2, 3, 1]), y, 1, SAME), [0, 3, 1, 2])",
)
for dtype in FLOATS[1:]:
    row(
        "[conv2d(x, y, 1, SAME), max_pool(x, 2), avg_pool(x, 2)]",
        f(1, 5, 5, 2, dtype=dtype),
        f(2, 2, 2, 5, dtype=dtype),
    )
row(
    "[conv3d(x, y), conv3d(x, y, [1, 2, 1, 2, 1], SAME), max_pool(x, 2), avg_pool(x, 2, 1, SAME)]",
    f(2, 4, 5, 4, 2),
    f(2, 3, 2, 2, 3),
)
row("[depthwise_conv2d(x, y, 1, SAME), depthwise_conv2d(x, z, 2)]", f(2, 7, 7, 9), f(3, 3, 9, 1), f(2, 2, 9, 2))
row("depthwise_conv2d(x, y, 1, SAME, dilations=[2, 2])", f(1, 7, 7, 3), f(3, 3, 3, 2), tensorflow_gradient=False)
row(
    "[conv2d_transpose(x, y, [2, 7, 8, 9], 2, SAME), conv2d_transpose(x, y, [2, "
    "10, 9, 9], 2), conv2d_transpose(x, y, [2, 4, 4, 9], 1, SAME)]",
    f(2, 4, 4, 3),
    f(3, 3, 9, 3),
)
row("[max_pool(x, 2), max_pool(x, 2, 1, SAME), max_pool(x, 2, 3)]", np.ones((1, 5, 5, 2), np.float32), smooth=False)
row("[max_pool(x, 2), avg_pool(x, 3, 2, SAME)]", f(2, 9, 3))
row(
    "[conv1d_transpose(x, y, [2, 10, 3], 2, SAME), conv1d_transpose(x, y, [2, 7, 3], 1, VALID)]", f(2, 5, 4), f(3, 3, 4)
)
row("conv3d_transpose(x, y, [1, 4, 6, 4, 3], 2, SAME)", f(1, 2, 3, 2, 4), f(2, 3, 2, 3, 4))
row(
    "conv2d_transpose(x, y, [1, 6, 6, 6], 2, SAME)",
    f(1, 3, 3, 4),
    f(3, 3, 3, 4),
    oracle="concat([conv2d_transpose(x[..., :2], y[..., :2], [1, 6, 6, 3], 2, SAME), "
    "conv2d_transpose(x[..., 2:], y[..., 2:], [1, 6, 6, 3], 2, SAME)], 3)",
)
row(
    "[max_pool(x, 2, 1, dilations=2), avg_pool(x, 2, 1, dilations=2)]",
    f(1, 6, 5, 2),
    oracle="[pool(x, [2, 2], 'MAX', dilations=[2, 2]), pool(x, [2, 2], 'AVG', dilations=[2, 2])]",
)
row("max_pool_with_argmax(x, 3, 2, SAME)", f(2, 5, 6, 3))
row("max_pool_with_argmax(x, 2, 2, VALID, include_batch_in_index=True)", f(2, 4, 6, 3))
row("[asinh(x), acosh(y + 1), atanh(x / 3)]", f(3, 11), positive(11))
row("[asinh(x), acosh(x), atanh(x)]", SPECIAL)
row("[truncatediv(x, y), truncatemod(x, y)]", i(3, 11), ints(1, 2, 3, 4, 5, -1, -2, -3, -4, -5, 7))
row("[truncatediv(x, y), truncatemod(x, y)]", f(3, 11) * 4, positive(11) * floats(*[1, -1] * 5, 1), values_only=True)
for dtype in ("int32", "int8", "uint16", "int64", "uint64"):
    row(
        "[bitwise_and(x, y), bitwise_or(x, y), bitwise_xor(x, y), invert(x), left_shift(x, y), right_shift(x, y)]",
        i(3, 19, low=-120, high=120, dtype=dtype),
        i(19, low=0, high=8, dtype=dtype),
    )
row("nonzero([[0, 2, 1], [3, 0, 0]])", oracle="where([[0, 2, 1], [3, 0, 0]])")
row("nonzero(x)", ints([0, 2, 1], [3, 0, 0]), oracle="where(x)")
row("nonzero(x)", SPECIAL, oracle="where(x)")
row("widen(x) * 1000", f(3, dtype="float16"), oracle="cast(x, float32) * 1000")
row("boolean_mask(x, y)", f(5, 3), np.array([True, False, True, True, False]))
row("boolean_mask(x, y, 1)", f(2, 3, 4, 2), np.arange(12).reshape(3, 4) % 5 < 2)
row("boolean_mask(x, x > 5)", f(4, 3))
row("unique(x)", ints(7, 1, 7, -2, 1, 1, 9))
row("unique(x, int64)", text("b", "a", "b", ""))
row("unique_with_counts(x)", floats(1, np.nan, 0, -0.0, np.nan, 1, np.inf))
row("repeat_elements(x, y, 1)", f(2, 5), ints(0, 2, 0, 3, 0), oracle="repeat(x, y, 1)")
row("repeat_elements(x, y)", f(2, 3), ints(2), oracle="repeat(x, y)")
row("dynamic_partition(x, y, 3)", f(5, 2), ints(2, 0, 0, 2, 0))
row("sequence_mask(x)", ints([3, 0], [1, 4]))
row("sequence_mask(x, 3, float32)", ints(3, 0, -1, 7))
row(
    "non_max_suppression(x, y, 5, 0.2, -1.5)",
    np.random.default_rng(1).random((30, 4), np.float32),
    np.linspace(2, -2, 30, dtype=np.float32) * (-1) ** np.arange(30, dtype=np.int8),
    oracle="image.non_max_suppression(x, y, 5, 0.2, -1.5)",
    values_only=True,
)
for _name in ("sum", "mean", "prod", "max", "min"):
    _rows = np.random.default_rng(2).uniform(-2, 2, (6, 2)).astype(np.float32)
    row(f"segment_{_name}(x, y)", _rows, ints(1, 1, 1, 3, 4, 4))
    row(f"segment_{_name}(x, y)", ints(-7, 2, 1, 5), ints(0, 0, 2, 2))
    row(f"unsorted_segment_{_name}(x, y, 5)", _rows, ints(3, 0, -1, 3, 1, 0), smooth=_name not in ("max", "min"))
row("[cumprod(x), cumprod(x, 1, True), cumprod(x, -1, True, True)]", f(3, 7))
row(
    "[tensor_scatter_nd_update(x, y, z), tensor_scatter_nd_add(x, y, z), tensor_scatter_nd_max(x, y, z), "
    "tensor_scatter_nd_min(x, y, z)]",
    f(4, 3, 8),
    ints([0, 1], [3, 2], [1, 1]),
    f(3, 8),
)
row(
    "[tensor_scatter_nd_update(x, y, z), tensor_scatter_nd_max(x, y, z), tensor_scatter_nd_mul(x, y, z)]",
    f(3),
    ints([2], [0], [2]),
    f(3),
    oracle="[stack([z[1], x[1], z[2]]), maximum(x, [z[1], x[1], maximum(z[0], z[2])]), x * [z[1], 1, z[0] * z[2]]]",
)
row(
    "[gather_elements(x, y, 1), scatter_elements(x, y, z, 1), scatter_elements(x, y, z, 1, 'add')]",
    f(2, 4),
    ints([3, 0], [1, 2]),
    f(2, 2),
    oracle="[gather(x, y, batch_dims=1), *(change(x, stack([[[0, 0], [1, 1]], y], -1), z) "
    "for x, y, z in [(x, y, z)] for change in (tensor_scatter_nd_update, tensor_scatter_nd_add))]",
)
row(
    "[pad(x, [[0, 0], [2, 1]], 'EDGE'), pad(x, [[3, 1], [0, 0]], 'WRAP')]",
    f(2, 3),
    oracle="[gather(x, [0, 0, 0, 1, 2, 2], axis=1), gather(x, [1, 0, 1, 0, 1, 0])]",
)
row(
    "[reshape(x, [0, -1], copy_zeros=True), broadcast_to(x, broadcast_dynamic_shape(shape(x), [2, 1, 5, 1]))]",
    f(2, 1, 3),
    oracle="[reshape(x, [2, -1]), broadcast_to(x, broadcast_dynamic_shape(shape(x), [2, 1, 5, 1]))]",
)
row("[resize(x, [9, 4]), resize(x, [3, 14], 'nearest'), resize(x[0], [8, 8], 'bilinear', True)]", f(2, 6, 7, 9))
for method in ("bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"):
    row(f"resize(x, [3, 10], '{method}', antialias=True)", f(1, 11, 4, 2))
row("resize(x, [12, 8], 'bicubic')", f(1, 6, 4, 2))
row("resize(x, [4, 9], 'area')", f(1, 11, 4, 2), tensorflow_gradient=False)
row("[resize(x, [5, 5]), resize(x, [5, 5], 'nearest')]", i(1, 3, 4, 2, dtype="uint8"))
row(
    "[resize(x, [9, 4], coordinates='align_corners'), resize(x, [9, 4], coordinates='asymmetric'), "
    "resize(x, [9, 4], 'nearest', coordinates='align_corners'), "
    "resize(x, [9, 4], 'nearest', coordinates='asymmetric', rounding='floor')]",
    f(1, 5, 7, 2),
    oracle="[v1.resize_bilinear(x, [9, 4], True), v1.resize_bilinear(x, [9, 4]), "
    "v1.resize_nearest_neighbor(x, [9, 4], True), v1.resize_nearest_neighbor(x, [9, 4])]",
)
row("[local_response_normalization(x), local_response_normalization(x, 2, 2.0, 0.1, 0.75)]", f(2, 2, 3, 9))
row(
    "[batch_normalization(x, y, z, u, v, 1e-3), batch_normalization(x, y, z, None, None, 0.1)]",
    f(4, 9),
    f(9),
    positive(9),
    f(9),
    f(9),
)
row("moments(x, [0, -1])", f(3, 4, 9))
row("moments(x, [1], keepdims=True)", f(3, 40) + 1000, smooth=False, values_only=True)

# Losses
row(
    "[softmax_cross_entropy_with_logits(softmax(x), y), softmax_cross_entropy_with_logits(softmax(x, 0), y, 0)]",
    f(3, 11),
    f(3, 11),
)
row("sparse_softmax_cross_entropy_with_logits(x, y)", i(2, 3, low=0, high=11), f(2, 3, 11))
row(
    "sparse_softmax_cross_entropy_with_logits(x, y)",
    ints(0, 2),
    floats([1000, 0, -1000], [1000, 0, -1000]),
    smooth=False,
)
row("sparse_softmax_cross_entropy_with_logits(x, y)", ints(1), floats([-np.inf, 0, 1]))
row(
    "[sigmoid_cross_entropy_with_logits(x, y), l2_loss(y)]",
    f(9, low=0, high=1),
    floats(-90, -2, -1, 0, 0.5, 1, 2, 30, 90),
)
row("[log_poisson_loss(x, y), log_poisson_loss(x, y, True)]", f(9, low=0.1, high=5), f(9))

# Strings
row("[add(x, y), equal(x, y), string_length(x), string_length(x, unit='UTF8_CHAR')]", text("a", "", "héé"), text("a"))
row(
    "[concat([x, x], 0), reshape(x, [3, 1]), gather(x, 2), stack([x, x], 1), tile(x, [2]), x[::-1], where(y, x, 'no')]",
    text("a", "b", "c"),
    b(3),
)
row(
    "[as_string(x), as_string(x, 2), as_string(x, 1, True), as_string(y), "
    "as_string(y, width=4, fill='0'), as_string(z)]",
    floats(3.14159, -2, 1e-7, 1e20, 0.1, 123456.79),
    i(3),
    b(2),
    values_only=True,
)
row(
    "[string_to_number(x), string_to_number(y, int32), string_to_number(y, float64)]",
    text("1.5", " -2e3", "inf"),
    text("7", "-12"),
)

# Calculus and checks
row("x * stop_gradient(x)", f(5), smooth=False)
row("check_numerics(x, 'here')", f(9))

# Ops that have no counterpart to compare with, and the file that tests each.
TESTED_ELSEWHERE = {
    "engine/test_random.py": (
        "random_uniform random_normal truncated_normal glorot_uniform he_normal categorical dropout"
    ),
    "engine/test_state.py": "variable assign assign_add assign_sub group global_step training collection assert_that",
    "engine/test_control.py": "repeat scan while_loop cond",
    "engine/test_gradients.py": "gradients",
    "engine/test_optimizers.py": "minimize",
    "engine/test_partitions.py": "send recv",
    "engine/test_blocks.py": "load",
    "cli/test_llama.py": "setting",
    "cli/test_optimize_onnx.py": "dequantize",
    "graphio/test_onnx_exporters.py": "bitcast unsupported",
    "cli/test_whole_sets.py": "concat_batches sum_batches learnt class_name class_count",
    "cli/test_tables_in_one_command.py": "class_number",
}
