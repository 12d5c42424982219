"""Every device computes with exactly the weights that the gguf package decodes from GGML's blocks."""

import numpy as np
import pytest

from support import assert_close, machine, placeholders, session_of, with_target
from support.gguf_files import SCALES, random_blocks
from support.precisions import as_bytes, assert_near, count, started
from tfl.engine.program.storage_formats import QUANTIZED_TO, decode, encode
from tfl.engine.runtime.state.narrow_weights import Narrow
from tfl.graphio.data.tensors.stored import Storage, StoredTensor

X = np.random.default_rng(3).normal(size=(37, 768)).astype(np.float32)
PRODUCTS = {
    "one_row": "matmul(x[:1], w, transpose_b=true)",
    "looked_up": "gather(w, [0, 52, 17])",
    "three_rows": "relu(matmul(x[:3], w, transpose_b=true) + 1)",
    "many_rows": "matmul(x, w, transpose_b=true)",
    "by_columns": "x[:1] @ columns",
    "sliced": "matmul(x[:1, 5:], w[:, 5:], transpose_b=true)",
    "backward": "x[:, :53] @ w",
}


def _weights(name):
    """The small blocks come in an odd number."""
    shape = (53, 768 if name.endswith("K") else 160)
    data, values = random_blocks(np.random.default_rng(4), name, shape)
    stored = {
        "w": Narrow(StoredTensor(Storage(name), shape, lambda: data)),
        "columns": Narrow(StoredTensor(Storage(name, by_columns=True), shape[::-1], lambda: data)),
    }
    feeds = {"x": X[:, : shape[1]]}
    nodes = placeholders(feeds) | {key: f"variable(zeros({list(value.shape)}))" for key, value in stored.items()}
    return nodes | PRODUCTS, feeds, stored, values


def _check(name, device, fetches):
    nodes, feeds, stored, values = _weights(name)
    ours, oracle = session_of(nodes, device), session_of(nodes)
    ours.state.variables, oracle.state.variables = dict(stored), {"w": values, "columns": values.T}
    results, expected = ours.run(fetches, feeds), oracle.run(fetches, feeds)
    for fetch in fetches:
        assert_close(results[fetch], expected[fetch], note=fetch)
    assert np.array_equal(results["looked_up"], expected["looked_up"])
    assert {how and how.format for _, how in ours._encoded.words} == {name}
    assert np.array_equal(ours.values()["columns"], values.T)


@pytest.mark.parametrize("name", SCALES)
def test_on_numpy_and_for_one_row(name):
    _check(name, "numpy", list(PRODUCTS))
    _check(name, "cpu", list(PRODUCTS)[:2])


@pytest.mark.slow
@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("device", ["cpu", "opencl", "gpu-schedule", 32, 16, 4])
def test_on_every_schedule(name, device):
    _check(
        name, machine(device) if isinstance(device, str) else with_target("cpu", vector_bytes=device), list(PRODUCTS)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SCALES, *QUANTIZED_TO])
@pytest.mark.parametrize("device", ["gpu-schedule"])
def test_every_format_at_a_size_that_a_simulator_can_run(name, device):
    shape, random = (31, 256 if name.endswith("K") else 160), np.random.default_rng(4)
    if name in SCALES:
        data, values = random_blocks(random, name, shape)
        weight = Narrow(StoredTensor(Storage(name), shape, lambda: data))
    else:
        values = decode(encode(weight := random.normal(size=shape).astype(np.float32), name), name, shape)
    feeds = {"x": X[:5, : shape[1]]}
    nodes = {key: PRODUCTS[key] for key in ("one_row", "many_rows")}
    nodes |= {"looked_up": "gather(w, [0, 30])", "slope": "gradients(sin(many_rows / 99), x)"}
    nodes |= placeholders(feeds) | {"w": f"variable(zeros({list(shape)}))"}
    for fetches in (["one_row", "many_rows", "slope"], ["looked_up"]):  # A weight that has both uses would get int8.
        ours, oracle = session_of(nodes, device, quantize=None if name in SCALES else name), session_of(nodes)
        ours.state.variables, oracle.state.variables = {"w": weight}, {"w": values}
        assert_close(list(ours.run(fetches, feeds).values()), list(oracle.run(fetches, feeds).values()))
        assert {how and how.format for _, how in ours._encoded.words} == {name}


def _check_bytes(name, unit):
    nodes, feeds, stored, values = _weights(name)
    session = started(nodes, "int8", unit, stored, quantize="int8")
    results, expected = session.run(["one_row", "many_rows"], feeds), as_bytes(feeds["x"]) @ values.T
    assert_near(results["one_row"], expected[:1])
    assert_near(results["many_rows"], expected)
    assert count(session, "groups of bytes") == 2


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_int8_rounds_only_the_activations(name):
    _check_bytes(name, "avx512")


@pytest.mark.slow
@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize("unit", ["avx512", "avx2", "neon"])
def test_int8_on_every_vector_unit(name, unit):
    _check_bytes(name, unit)


def test_only_fewer_bits_replace_the_format_of_the_file():
    for name, expected in (("Q8_0", "int4"), ("Q4_K", "Q4_K")):
        nodes, feeds, stored, values = _weights(name)
        session = session_of(nodes, quantize="int4")
        session.state.variables = stored
        assert_near(session.run(["many_rows"], feeds)["many_rows"], feeds["x"] @ values.T, 0.2)
        assert [how.format for _, how in session._encoded.words] == [expected]
