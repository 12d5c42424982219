"""Weights in fewer bits: what the formats lose, and that every device computes with exactly what they keep."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from support import assert_close, machine, placeholders, run, session_of, with_target
from tfl.engine.program.storage_formats import QUANTIZED_TO, decode, encode
from tfl.engine.tools.lone_step import lone_step

RANDOM = np.random.default_rng(5)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def kept(matrix, name):
    return decode(encode(matrix, name), name, matrix.shape)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_16_bits_round_as_a_cast_does(name):
    matrix = normal(17, 70)
    matrix[0, :5] = np.nan, np.inf, -np.inf, -0.0, 1e-7
    expected = matrix.astype(ml_dtypes.bfloat16 if name == "bfloat16" else name).astype(np.float32)
    assert kept(matrix, name).tobytes() == expected.tobytes()


@pytest.mark.parametrize(("name", "most"), [("int8", 0.006), ("int4", 0.085)])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_integers_lose_little_at_any_scale(name, most, scale):
    matrix = normal(33, 130) * np.float32(scale)
    matrix[3], matrix[4, ::2] = 0, 0
    result = kept(matrix, name)
    assert np.linalg.norm((result - matrix).astype(float)) < most * np.linalg.norm(matrix.astype(float))
    assert not result[matrix == 0].any()


# A product, the shape of its weight, and the weight as [outputs, inner].
PRODUCTS = {
    "one row": ("x[:1, :100] @ w", (100, 257), lambda w: w.T),
    "three rows": ("relu(matmul(x[:3, :128], w, transpose_b=true) + 1)", (48, 128), lambda w: w),
    "many rows": ("x @ w", (577, 50), lambda w: w.T),
    "on the left": ("w @ transpose(x[:, :200])", (40, 200), lambda w: w),
    "filters": (
        "conv2d(reshape(x[:, :560], [1, 28, 37, 20]), w, 1, SAME)",
        (3, 3, 20, 32),
        lambda w: w.reshape(-1, 32).T,
    ),
    "looked up": ("gather(w, [0, 99, 17])", (100, 120), lambda w: w),
}


def _check_products(name, device):
    feeds, nodes = {"x": normal(37, 577)}, {}
    exact, lossy = {}, {}
    for i, (label, (expression, shape, as_matrix)) in enumerate(PRODUCTS.items()):
        nodes |= {f"w{i}": f"variable(zeros({list(shape)}))", f"y{i}": expression.replace("w", f"w{i}")}
        exact[f"w{i}"], lossy[f"w{i}"] = (weight := normal(*shape)), weight.copy()
        as_matrix(lossy[f"w{i}"])[...] = kept(as_matrix(weight), name)
        assert not np.array_equal(lossy[f"w{i}"], weight), label
    ours, oracle = session_of(placeholders(feeds) | nodes, device), session_of(placeholders(feeds) | nodes)
    ours.quantize, ours.state.variables, oracle.state.variables = name, dict(exact), lossy
    fetches = [f"y{i}" for i in range(len(PRODUCTS))]
    results, expected = ours.run(fetches, feeds), oracle.run(fetches, feeds)
    for fetch, label in zip(fetches, PRODUCTS, strict=True):
        assert_close(results[fetch], expected[fetch], note=label)
    assert all(np.array_equal(value, exact[key]) for key, value in ours.values().items())


@pytest.mark.parametrize(
    ("name", "device"), [*((name, "numpy") for name in QUANTIZED_TO), ("int4", "cpu"), ("float16", "cpu")]
)
def test_products_use_what_the_format_keeps(name, device):
    _check_products(name, device)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUANTIZED_TO)
@pytest.mark.parametrize("device", ["cpu", "opencl", "gpu-schedule", 32, 16, 4])
def test_products_on_every_schedule(name, device):
    _check_products(name, machine(device) if isinstance(device, str) else with_target("cpu", vector_bytes=device))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_weights_stay_16_bits_and_lose_nothing(dtype):
    nodes = {
        "x": "random_normal([1, 512])",
        "w": f"variable(random_normal([512, 256], dtype={dtype}))",
        "y": "x @ cast(w, float32)",
    }
    session, plans = session_of(nodes, "cpu"), []
    session.on_compile = plans.append
    assert_close(session.run(["y"])["y"], run(nodes, optimize=False)["y"])
    assert plans[0].segments[0].executable.peak_bytes < 1.1 * 512 * 256 * 2


def test_a_weight_that_is_written_is_encoded_again():
    nodes = {"w": "variable(ones([64, 64]))", "y": "ones([1, 64]) @ w", "double": "assign(w, 2 * w + 1e-3)"}
    session = session_of(nodes)
    session.quantize = "bfloat16"
    assert session.run(["y"])["y"][0, 0] == 64
    assert session.run(["double"])["double"][0, 0] == np.float32(2.001)
    assert session.run(["y"])["y"][0, 0] == 128


def masked(value, share):
    return np.where(RANDOM.random((96, 64)) < share, np.float32(value), normal(96, 64))


SPOILED = {
    "a mask": ("int8", masked(-1e4, 0.5)),
    "a rare and mild mask": ("int8", masked(-30, 0.001)),
    "nearly all masked": ("int4", masked(-1e9, 0.97)),
    "an infinite mask": ("int4", masked(-np.inf, 0.2)),
    "NaN": ("int8", masked(np.nan, 0.001)),
    "the lowest float": ("bfloat16", masked(np.finfo(np.float32).min, 0.2)),
    "too large": ("float16", masked(1e9, 0.01)),
    "too small": ("float16", normal(96, 64) * np.float32(1e-8)),
    "six decades": ("int8", (10 ** RANDOM.uniform(-6, 0, (96, 64))).astype(np.float32)),
    "one column in other units": ("int4", normal(96, 64) * np.float32([1] + [1e-4] * 63)),
    "a mask of ones": ("int8", np.tri(96, 64, dtype=np.float32)),
    "a mild mask": ("int4", np.tri(96, 64, dtype=np.float32) * -9.7 + 0.3),
    "codes": ("int8", np.arange(96 * 64, dtype=np.float32).reshape(96, 64) % 19),
    "large codes": ("bfloat16", np.arange(96 * 64, dtype=np.float32).reshape(96, 64)),
}
LOOKUP = """
nodes:
  row: placeholder(int32, [3])
  table: {table}
  w: {w}
  looked_up: gather(table, row)
  product: gather(w, row)
outputs: [looked_up, product]
"""


def lookup_files(table, kind="{}"):
    """Gives the ordinary weight that stands beside the table."""
    np.save("table.npy", table)
    np.save("w.npy", w := normal(96, 64))
    Path("g.yaml").write_text(LOOKUP.format(table=kind.format("load('table.npy')"), w=kind.format("load('w.npy')")))
    return w


def check_lookup(tfl, model, table, w, *flags):
    assert tfl("run", model, "--feed", "row=[5, 40, 95]", "-o", "y.npz", *flags).code == 0
    with np.load("y.npz") as results:
        np.testing.assert_array_equal(results["looked_up"], table[[5, 40, 95]])
        assert 0 < np.abs(results["product"] - w[[5, 40, 95]]).max() < 0.5


@pytest.mark.parametrize("kind", ["{}", "variable({})"])
@pytest.mark.parametrize("case", SPOILED)
def test_a_weight_that_its_format_would_spoil_stays_as_it_is(tfl, case, kind):
    name, table = SPOILED[case]
    check_lookup(tfl, "g.yaml", table, lookup_files(table, kind), "--quantize", name)


@pytest.mark.parametrize("suffix", ["yaml", "onnx"])
def test_optimize_leaves_a_mask_too(tfl, suffix):
    w = lookup_files(table := masked(-1e4, 0.5))
    assert suffix == "yaml" or tfl("convert", "g.yaml", "-o", "g.onnx").code == 0
    assert tfl("optimize", f"g.{suffix}", "--quantize", "int8", "-o", f"small.{suffix}").code == 0
    check_lookup(tfl, f"small.{suffix}", table, w)


def test_compile_leaves_a_mask_too(folder):
    lookup_files(table := masked(-1e4, 0.5), "variable({})")
    session = session_of(Path("g.yaml").read_text())
    session.quantize = "int8"
    weights = [x for x in lone_step(session, session.graph.outputs, {}, [], {}, False).values.values() if x.ndim > 1]
    assert sorted(x.dtype.name for x in weights) == ["float32", "int32"]
    assert any(np.array_equal(x, table) for x in weights)


def test_a_variable_that_becomes_a_mask_is_no_longer_rounded():
    nodes = {"w": "variable(ones([64, 64]) / 3)", "y": "gather(w, 0)", "mask": "assign(w, w - 1e4 * eye(64))"}
    session = session_of(nodes)
    session.quantize = "int8"
    assert session.run(["y"])["y"][1] != np.float32(1 / 3)
    session.run(["mask"])
    assert session.run(["y"])["y"][1] == np.float32(1 / 3)
