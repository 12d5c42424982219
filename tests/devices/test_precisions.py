"""Narrow products against numpy in float64, on operands that are rounded as the manual says.

The devices are scheduled for a precision whatever this processor has. Without its instructions, the kernels' portable
forms run.
"""

import ml_dtypes
import numpy as np
import pytest

from support import session_of
from support.precisions import as_bytes, assert_near, count, started
from tfl.devices.cpu.toolchain import Toolchain
from tfl.devices.cpu.vector_units import quick_precisions
from tfl.engine.program.storage_formats import quantized
from tfl.engine.runtime.lowering.dynamic_shapes import Opening

slow = pytest.mark.slow


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def placeholder(array, *named):
    return f"placeholder(float32, [{', '.join(map(str, [*named, *array.shape[len(named) :]]))}])"


def as_bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def as_stored(weight, format):
    """Of a weight whose last axis is its outputs."""
    matrix = weight.reshape(-1, weight.shape[-1]).T
    codes, scales = quantized(matrix, format)
    return (codes * scales.astype(np.float64)).reshape(len(matrix), -1)[:, : matrix.shape[1]].T.reshape(weight.shape)


def convolved(x, filters, stride=1, padding=0):
    x = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, filters.shape[:2], (1, 2))[:, ::stride, ::stride]
    return np.einsum("nhwcij,ijco->nhwo", windows, filters, optimize=True)


@pytest.mark.parametrize(
    ("format", "unit", "m", "k", "n"),
    [
        ("int8", "avx512", 1, 96, 77),
        ("int4", "avx512", 37, 100, 209),
        ("int4", "avx2", 2, 200, 65),
        ("int8", "avx2", 23, 64, 131),
        *(
            pytest.param(format, unit, *sizes, marks=slow)
            for format in ("int8", "int4")
            for unit in ("avx512", "avx2", "neon")
            for sizes in [(1, 4099, 17), (3, 33, 1000), (9, 24, 515), (301, 1536, 48), (64, 576, 1536)]
        ),
    ],
)
def test_a_product_in_bytes(format, unit, m, k, n):
    x, w, bias = normal(m, k) * np.exp(normal(k)), normal(k, n), normal(n)
    nodes = {"x": placeholder(x), "bias": placeholder(bias), "w": f"variable(zeros([{k}, {n}]))"}
    session = started(nodes | {"y": "relu(-x @ w + bias)"}, "int8", unit, {"w": w}, quantize=format)
    found = session.run(["y"], {"x": x, "bias": bias})["y"]
    assert count(session, "groups of bytes") == 1
    assert_near(found, np.maximum(as_bytes(-x) @ as_stored(w, format) + bias, 0))


def test_bytes_take_any_layout_and_any_number_of_rows():
    w = normal(64, 96)
    nodes = {
        "x": "placeholder(float32, [batch, length, 64])",
        "w": "variable(zeros([96, 64]))",
        "heads": "transpose(reshape(matmul(x, w, transpose_b=true), [shape(x)[0], -1, 4, 24]), [0, 2, 1, 3]) * 2",
        "turned": "einsum('ok,blk->bol', w, x)",
    }
    session = started(nodes, "int8", weights={"w": w.T.copy()}, quantize="int8", opening=Opening.ALL)
    for shape in [(2, 7), (3, 50), (1, 1), (5, 2), (0, 4)]:
        x = normal(*shape, 64)
        expected = as_bytes(x) @ as_stored(w, "int8") if x.size else np.zeros((*shape, 96))
        found = session.run(["turned", *["heads"] * bool(x.size)], {"x": x})
        np.testing.assert_allclose(found["turned"], expected.swapaxes(1, 2), atol=1e-4)
        if x.size:
            assert_near(found["heads"], 2 * expected.reshape(*shape, 4, 24).swapaxes(1, 2))
    assert count(session, "groups of bytes")


@pytest.mark.parametrize(
    ("taps", "channels", "stride", "format"),
    [(3, 32, 2, "int8"), (1, 120, 1, "int4"), pytest.param(5, 96, 1, "int4", marks=slow)],
)
def test_a_convolution_in_bytes(taps, channels, stride, format):
    x, w = normal(2, 9, 11, channels), normal(taps, taps, channels, 50)
    nodes = {"x": placeholder(x), "w": f"variable(zeros({list(w.shape)}))", "y": f"conv2d(x, w, {stride}, SAME)"}
    session = started(nodes, "int8", weights={"w": w}, quantize=format)
    found = session.run(["y"], {"x": x})["y"]
    assert count(session, "groups of bytes") == 1
    assert_near(found, convolved(as_bytes(x), as_stored(w, format), stride, taps // 2))


def test_filters_in_the_order_of_pytorch_are_multiplied_in_bytes():
    x, w = normal(1, 64, 7, 7), normal(3, 3, 64, 20)
    convolution = "conv2d(transpose(x, [0, 2, 3, 1]), transpose(w, [2, 3, 1, 0]), 1, VALID)"
    nodes = {"x": placeholder(x), "w": "variable(zeros([20, 64, 3, 3]))", "y": convolution}
    session = started(nodes, "int8", weights={"w": w.transpose(3, 2, 0, 1).copy()}, quantize="int8")
    assert_near(session.run(["y"], {"x": x})["y"], convolved(as_bytes(x.transpose(0, 2, 3, 1)), as_stored(w, "int8")))


def test_bytes_keep_special_values_to_their_rows_and_their_bits_to_any_threads():
    x, w = normal(40, 64), normal(64, 80)
    x[0], x[1], x[2], x[3], x[4, 40], x[5, 3] = 0, x[1] * 1e-20, x[2] * 1e30, 1, np.nan, -np.inf
    nodes = {"x": placeholder(x), "w": "variable(zeros([64, 80]))", "y": "x @ w"}
    one, many = (
        started(nodes, "int8", weights={"w": w}, threads=threads, quantize="int8").run(["y"], {"x": x})["y"]
        for threads in (1, 7)
    )
    np.testing.assert_array_equal(one, many)
    assert np.isnan(one[4:6]).all()
    assert not one[0].any()
    for row in (1, 2, 3, 6):
        assert_near(one[row], as_bytes(x[row]) @ as_stored(w, "int8"))


def test_a_product_that_sums_across_the_groups_stays_in_float32():
    x, w = normal(20, 64), normal(64, 80)
    nodes = {"x": placeholder(x), "w": "variable(zeros([64, 80]))", "y": "matmul(x @ w, w, transpose_b=true)"}
    session = started(nodes, "int8", weights={"w": w}, quantize="int8")
    stored = as_stored(w, "int8")
    assert_near(session.run(["y"], {"x": x})["y"], as_bytes(x) @ stored @ stored.T)


@pytest.mark.parametrize(
    ("unit", "m", "k", "n"),
    [
        ("avx512", 67, 75, 70),
        *(
            pytest.param(unit, *sizes, marks=slow)
            for unit in ("avx512", "neon")
            for sizes in [(64, 64, 16), (130, 2054, 34), (201, 66, 1030), (1026, 100, 50)]
        ),
    ],
)
def test_a_product_and_its_gradients_in_bfloat16(unit, m, k, n):
    x, w, slopes = normal(m, k), normal(k, n), normal(m, n)
    feeds = {"x": x, "w": w, "slopes": slopes}
    nodes = {name: placeholder(array) for name, array in feeds.items()}
    session = started(nodes | {"y": "x @ w", "g": "gradients(y * slopes, [x, w])"}, "bfloat16", unit)
    found = session.run(["y", "g"], feeds)
    assert count(session, "pairs of bfloat16") == 3
    x, w, slopes = map(as_bfloat16, feeds.values())
    for mine, expected in zip([found["y"], *found["g"]], [x @ w, slopes @ w.T, x.T @ slopes], strict=True):
        assert_near(mine, expected)


def test_a_convolution_and_an_open_batch_in_bfloat16():
    w = normal(3, 3, 10, 24)
    nodes = {
        "x": "placeholder(float32, [batch, 9, 7, 10])",
        "w": "variable(zeros([3, 3, 10, 24]))",
        "y": "conv2d(x, w, 2, SAME)",
        "rows": "reshape(x, [-1, 630])[:, :80]",
        "squares": "matmul(rows, rows, transpose_a=true)",
    }
    session = started(nodes, "bfloat16", weights={"w": w}, opening=Opening.ALL)
    for batch in (5, 6, 1, 301):
        x = normal(batch, 9, 7, 10)
        found, rows = session.run(["y", "squares"], {"x": x}), as_bfloat16(x).reshape(batch, -1)[:, :80]
        assert_near(found["y"], convolved(as_bfloat16(x), as_bfloat16(w), 2, 1))
        assert_near(found["squares"], rows.T @ rows)


def test_bfloat16_keeps_special_values():
    x, w = normal(32, 64), np.abs(normal(64, 48))
    x[0, 5], x[1, 40], x[2] = np.inf, np.nan, 0
    x[3, 9] = np.uint32(0x7FFFFFFF).view(np.float32)  # A NaN that rounding up would carry over to 0.
    session = started({"x": placeholder(x), "w": placeholder(w), "y": "x @ w"}, "bfloat16")
    found = session.run(["y"], {"x": x, "w": w})["y"]
    assert count(session, "pairs of bfloat16") == 1
    np.testing.assert_array_equal(found[:4], np.broadcast_to([[np.inf], [np.nan], [0], [np.nan]], (4, 48)))


@pytest.mark.parametrize(
    ("length", "depth"), [(45, 32), pytest.param(301, 64, marks=slow), pytest.param(33, 96, marks=slow)]
)
def test_attention_and_its_gradients_in_bfloat16(length, depth):
    feeds = dict(zip("qkvs", normal(4, 2, length, depth), strict=True))
    nodes = {name: placeholder(array) for name, array in feeds.items()} | {
        "visible": f"range({length}) <= range({length})[:, None]",
        "y": "softmax(where(visible, matmul(q, k, transpose_b=true) / 8, -inf)) @ v",
        "g": "gradients(y * s, [q, k, v])",
    }
    session = started(nodes, "bfloat16")
    found, expected = (one.run(["y", "g"], feeds) for one in (session, session_of(nodes)))
    assert count(session, "keys, block") == count(session, "pairs of bfloat16") == 2
    for mine, exact in zip([found["y"], *found["g"]], [expected["y"], *expected["g"]], strict=True):
        assert 1e-4 < np.abs(mine - exact).max() / np.abs(exact).max() < 1e-2


def test_winograd_stays_in_float32():
    x, w = normal(2, 24, 24, 128), normal(3, 3, 128, 128)
    nodes = {"x": placeholder(x), "w": "variable(zeros([3, 3, 128, 128]))", "y": "conv2d(x, w, 1, SAME)"}
    session = started(nodes, "bfloat16", weights={"w": w})
    assert_near(session.run(["y"], {"x": x})["y"], convolved(x, w, 1, 1), 2e-5)


@pytest.mark.parametrize(
    ("macros", "expected"),
    [
        ("__AVX512VL__ __AVX2__", []),
        ("__AVX512VL__ __AVX2__ __AVX512VNNI__", ["int8"]),
        ("__AVX512VL__ __AVX2__ __AVX512VNNI__ __AVX512BF16__", ["bfloat16", "int8"]),
        ("__AVX512VL__ __AVX2__ __AVX512VNNI__ __AVX512BF16__ __AMX_BF16__", ["int8"]),
        ("__AVX2__ __SSE2__", ["int8"]),
        ("__SSE2__", []),
        ("__aarch64__", []),
        ("__aarch64__ __ARM_FEATURE_DOTPROD __ARM_FEATURE_BF16_VECTOR_ARITHMETIC", ["bfloat16", "int8"]),
        ("__aarch64__ __ARM_FEATURE_DOTPROD __ARM_FEATURE_BF16_VECTOR_ARITHMETIC __APPLE__", ["int8"]),
    ],
)
def test_a_precision_is_used_only_where_it_is_quicker(macros, expected):
    assert quick_precisions(Toolchain(("cc",), "".join(f"#define {name} 1\n" for name in macros.split()))) == expected
